"""Which part of a tensor each firing of a node touches, and hence which tiles wait for which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.rdu.code import Nest, block_of


@dataclass(frozen=True, eq=False)
class Boxes:
    """Corners as (rank, firing, dimension). The first axis has length 1 if all ranks have the same boxes."""

    start: Array
    stop: Array

    @cached_property
    def elements(self) -> Array:
        return np.maximum(self.stop - self.start, 0).prod(axis=-1)

    @property
    def count(self) -> int:
        return self.start.shape[1]

    def of(self, rank: int, firing: int) -> tuple[list[int], list[int]]:
        at = (rank % len(self.start), firing)
        return self.start[at].tolist(), self.stop[at].tolist()


@dataclass(frozen=True, eq=False)
class Needs:
    """What a reader asks of the tiles that pass through its buffer, on the rank that asks most."""

    last: Array  # Per firing, the last tile that it reads, or -1
    kept: Array  # Per firing, and once more for the end, the first tile that it or a later one reads
    elements: Array  # Per tile

    @staticmethod
    def of(first: Array, last: Array, elements: Array) -> Needs:
        kept = np.minimum.accumulate(np.append(first, len(elements))[::-1])[::-1]
        return Needs(np.maximum.accumulate(last), kept, elements)

    @staticmethod
    def in_turn(elements: Array) -> Needs:
        return Needs.of(np.arange(len(elements)), np.arange(len(elements)), elements)


def extents(nest: Nest, ranks: int) -> Boxes:
    """Each tile's range of the factors. Loops that are left out of `nest.loops` stay at their first tile."""
    starts, stops, grid = _ranges(nest, ranks)
    return _boxes(starts, stops, grid)


def _ranges(nest: Nest, ranks: int) -> tuple[list[Any], list[Any], tuple[int, ...]]:
    """Each factor's starts and stops, as numbers or as arrays that broadcast to a grid of the ranks and the loops."""
    grid = (1 if nest.shard is None else ranks, *nest.trips(ranks))
    rank, *counters = np.indices(grid, sparse=True)
    starts: list[Any] = [0] * len(nest.sizes)
    stops: list[Any] = list(map(min, nest.tile, nest.sizes))
    for factor, counter in zip(nest.loops, counters):
        starts[factor] = counter * nest.tile[factor]
        stops[factor] = np.minimum(starts[factor] + nest.tile[factor], nest.sizes[factor])
    if (shard := nest.shard) is not None:
        block = block_of(nest.sizes, shard, ranks)[shard]
        starts[shard] = starts[shard] + rank * block
        stops[shard] = np.minimum(np.minimum(stops[shard], block) + rank * block, nest.sizes[shard])
    return starts, stops, grid


def _boxes(starts: Sequence[Any], stops: Sequence[Any], grid: tuple[int, ...]) -> Boxes:
    corners = np.empty((2, len(starts), *grid), np.int64)  # Each dimension lies together, since it is used alone.
    for dim, (start, stop) in enumerate(zip(starts, stops)):
        corners[0, dim], corners[1, dim] = start, stop
    return Boxes(*corners.reshape(2, len(starts), grid[0], prod(grid[1:])).transpose(0, 2, 3, 1))


def result_nest(nest: Nest, rank: int) -> Nest:
    shard = nest.shard if nest.shard is not None and nest.shard < rank else None
    return Nest(nest.sizes[:rank], nest.tile[:rank], tuple(f for f in nest.loops if f < rank), shard)


def loading_nest(nest: Nest, access: Access, ranks: int) -> Nest:
    """Without the inner loops, during which the window stays the same."""
    depth = max((level + 1 for level, factor in enumerate(nest.loops) if factor in access.factors), default=0)
    if nest.shard in access.factors:
        return replace(nest, loops=nest.loops[:depth])
    return Nest(block_of(nest.sizes, nest.shard, ranks), nest.tile, nest.loops[:depth])  # All ranks read the same.


def windows(nest: Nest, access: Access, shape: tuple[int, ...], ranks: int) -> Boxes:
    """The box around what each firing reads of a tensor. It is all zeros where that is nothing."""
    starts, stops, grid = _ranges(nest, ranks)
    lows: list[Any] = [0] * len(shape)
    highs: list[Any] = list(shape)
    is_read: Any = True if nest.shard is None else starts[nest.shard] < stops[nest.shard]
    for index in access.indexes:
        if index.lookup is not None:
            continue
        length = index.length(shape)
        first = last = index.offset
        for factor, coefficient in index.terms:
            ends = coefficient * starts[factor], coefficient * (stops[factor] - 1)
            first, last = first + ends[coefficient < 0], last + ends[coefficient > 0]
        is_read = is_read & (last >= 0) & (first < length)
        first, last = np.maximum(first, 0), np.minimum(last, length - 1)
        if len(index.dims) == 1:
            lows[index.dims[0]], highs[index.dims[0]] = first, last + 1
            continue
        is_narrow = np.True_  # Once two ends differ in a merged dimension, the later ones are whole.
        for dim in index.dims:
            length //= max(shape[dim], 1)
            (low, first), (high, last) = np.divmod(first, max(length, 1)), np.divmod(last, max(length, 1))
            lows[dim], highs[dim] = low * is_narrow, np.where(is_narrow, high + 1, shape[dim])
            is_narrow = is_narrow & (low == high)
    if not np.all(is_read):
        lows, highs = ([end * is_read for end in ends] for ends in (lows, highs))
    return _boxes(lows, highs, grid)


@lru_cache(maxsize=64)
def loaded(nest: Nest, access: Access, shape: tuple[int, ...], ranks: int) -> tuple[Boxes, Array]:
    """The tiles that a load brings, and for each the first tile that its window reaches back to.

    A window that has only slid along one dimension needs just its new part, so a halo is read once.
    """
    whole = windows(nest, access, shape, ranks)
    start, stop, firings = whole.start, whole.stop, np.arange(whole.count)
    # Only a factor that shares its index with another, or that the window lacks, can make windows overlap.
    is_plain = all(len(index.terms) < 2 and len(index.dims) < 2 for index in access.indexes)
    if whole.count == 1 or (is_plain and access.factors.issuperset(nest.loops)):
        return whole, firings
    moved = (start[:, 1:] != start[:, :-1]) | (stop[:, 1:] != stop[:, :-1])
    forward = (start[:, 1:] >= start[:, :-1]) & (start[:, 1:] < stop[:, :-1]) & (stop[:, 1:] >= stop[:, :-1])
    slides = (forward.all(axis=-1) & (moved.sum(axis=-1) <= 1)).all(axis=0)
    along = moved.sum(axis=(0, 1), where=slides[:, None])
    if not along.any():
        return whole, firings
    dim = int(along.argmax())
    slides &= ~np.delete(moved, dim, axis=-1).any(axis=(0, 2))
    new = start.copy("K")
    new[:, 1:, dim] = np.where(slides, stop[:, :-1, dim], start[:, 1:, dim])
    # Positions grow within a run of slides, and the offset makes them grow from run to run too.
    offset = np.append(0, np.cumsum(~slides)) * (shape[dim] + 1)
    by_rank = zip(stop[..., dim] + offset, start[..., dim] + offset)
    first = np.min([np.searchsorted(ends, starts, "right") for ends, starts in by_rank], axis=0)
    return Boxes(new, stop), np.minimum(first, firings)


def staged(tiles: int, rows: int) -> Array:
    """Whether each tile of a load lies in a staging tensor of so many rows."""
    return np.arange(tiles) * rows % tiles < rows


def needs_of_load(tiles: Boxes, first: Array, firings: int) -> Needs:
    turn = np.arange(firings) * tiles.count // firings
    return Needs.of(first[turn], turn, tiles.elements.max(axis=0))


@lru_cache(maxsize=256)
def result_elements(result: Nest, shares: bool, ranks: int) -> Array:
    """The size of each tile of a kernel's result, in one rank's buffers."""
    elements = extents(result, ranks).elements
    return elements.sum(axis=0) if shares else elements.max(axis=0)


@lru_cache(maxsize=256)
def needs_of_result(result: Nest, shares: bool, reader: Nest, access: Access, ranks: int) -> Needs:
    """What a reader needs of the tiles that a kernel makes, in the order of the `result` nest."""
    boxes, elements = windows(reader, access, result.sizes, ranks), result_elements(result, shares, ranks)
    block = block_of(result.sizes, result.shard, ranks)
    first = last = np.zeros(boxes.elements.shape, np.int64)
    for dim, trips in zip(result.loops, result.trips(ranks)):
        (owner, low), (last_owner, high) = (
            np.divmod(end[..., dim], block[dim]) for end in (boxes.start, boxes.stop - 1)
        )
        first = first * trips + np.where(owner == last_owner, low // result.tile[dim], 0)
        last = last * trips + np.where(owner == last_owner, high // result.tile[dim], trips - 1)
    is_read = boxes.elements > 0
    return Needs.of(
        np.where(is_read, first, len(elements)).min(axis=0), np.where(is_read, last, -1).max(axis=0), elements
    )
