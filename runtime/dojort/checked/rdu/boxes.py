"""The counters of a node, and the boxes of tensors that they touch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, product
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.rdu.code import Kernel, Nest

Box = tuple[range, ...]
# A box, or None where there is nothing: a rank's block may end before its counters do, and a window may lie in padding.
Tile = Box | None


def volume(box: Tile) -> int:
    return 0 if box is None else prod(map(len, box))


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def common(one: Tile, other: Tile) -> Tile:
    if one is None or other is None:
        return None
    if one == other:
        return one if all(one) else None
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other))
    return box if all(box) else None


def corners(tiles: Sequence[Tile], dims: int) -> Array:
    """(tile, dimension, start and stop). A last dimension is added, which is empty where there is no box."""
    rows = [[(0, 0)] * (dims + 1) if box is None else [*((r.start, r.stop) for r in box), (0, 1)] for box in tiles]
    return np.array(rows, int).reshape(len(tiles), dims + 1, 2)


def overlaps_any(box: Box, others: Array) -> bool:
    """`others` are corners."""
    (own,) = corners([box], len(box))
    return bool((np.maximum(others[..., 0], own[:, 0]) < np.minimum(others[..., 1], own[:, 1])).all(axis=1).any())


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """Selects `box` from an array that holds `outer`."""
    return tuple(slice(own.start - its.start, own.stop - its.start) for own, its in zip(box, outer))


def piece_of(whole: range, length: int, number: int) -> range:
    return whole[number * length : (number + 1) * length]


def block(sizes: Sequence[int], shard: int | None, rank: int, ranks: int) -> Box:
    return tuple(piece_of(range(n), -(-n // ranks), rank) if at == shard else range(n) for at, n in enumerate(sizes))


def counted(nest: Nest, rank: int, ranks: int) -> list[Tile]:
    """The factors' ranges at each firing."""
    own, tiles = block(nest.sizes, nest.shard, rank, ranks), list[Tile]()
    for counters in product(*map(range, nest.trips(ranks))):
        at = dict(zip(nest.loops, counters))
        box = tuple(piece_of(whole, nest.tile[factor], at.get(factor, 0)) for factor, whole in enumerate(own))
        tiles.append(box if all(box) else None)
    return tiles


def parts_of(kernel: Kernel, tile: Box) -> list[Box]:
    """Each PCU's part of this tile, if it has one, in the order of their sites. The first is the largest."""
    cuts = [
        [part for at in range(count) if (part := piece_of(whole, -(-full // count), at))]
        for whole, full, count in zip(tile, kernel.nest.tile, kernel.parts)
    ]
    return list(product(*cuts))


def window(tile: Tile, access: Access, shape: Sequence[int]) -> Tile:
    """The box around all that a tile reads."""
    if tile is None:
        return None
    box = [range(size) for size in shape]
    for index in access.indexes:
        if index.lookup is not None:
            continue
        first = last = index.offset
        for factor, step in index.terms:
            first += step * tile[factor][0 if step > 0 else -1]
            last += step * tile[factor][-1 if step > 0 else 0]
        stride = index.length(shape)
        first, last = max(first, 0), min(last, stride - 1)
        if first > last:
            return None
        for dim in index.dims:
            stride //= shape[dim]
            box[dim] = range(first // stride % shape[dim], last // stride % shape[dim] + 1)
            if len(box[dim]) > 1:
                break
    return tuple(box) if all(box) else None


def without_halos(windows: Sequence[Sequence[Tile]]) -> tuple[list[list[Tile]], list[int]]:
    """What a load brings for each of its windows, by rank, and the last firing before or at each that brought all."""
    moves = [[_slid(*pair) for pair in pairwise(own)] for own in windows]
    by_firing = list(zip(*moves))
    tally = Counter(dim for each in by_firing if None not in each for dims in each for dim in dims)
    along = min(tally, key=lambda dim: (-tally[dim], dim), default=None)
    brought, fresh = [list(own) for own in windows], [0]
    for firing, each in enumerate(by_firing, 1):
        slides = along is not None and all(dims in ((), (along,)) for dims in each)
        fresh.append(fresh[-1] if slides else firing)
        for own, tiles in zip(windows, brought) if slides else ():
            old, new = own[firing - 1] or (), own[firing] or ()
            box = tuple(range(a.stop, b.stop) if dim == along else b for dim, (a, b) in enumerate(zip(old, new)))
            tiles[firing] = box if all(box) else None
    return brought, fresh


def _slid(old: Tile, new: Tile) -> tuple[int, ...] | None:
    """The dimension, if any, along which a window has moved forward. None if it has jumped."""
    if old is None or new is None:
        return None
    dims = tuple(dim for dim, (a, b) in enumerate(zip(old, new)) if a != b)
    overlaps = all(new[dim].start in old[dim] and new[dim].stop >= old[dim].stop for dim in dims)
    return dims if overlaps and len(dims) < 2 else None
