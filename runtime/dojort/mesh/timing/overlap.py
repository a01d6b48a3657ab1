"""Who sends how much to whom in a transfer, one index at a time, so that pairs of cores are never listed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.access import Access, Index
from dojort.machine.topology import expand_ranges
from dojort.mesh.split import Axis, Positions, Split, window

# A grid axis of the tensor's owners (True) or of its readers (False)
Key = tuple[bool, Axis]


@dataclass(frozen=True)
class Overlap:
    """A sparse table over some owner and reader axes. A transfer's traffic is the product of its overlaps."""

    coordinates: dict[Key, Array]
    elements: Array  # Averaged over the loop iterations, as are the messages
    messages: Array

    def dense(self, keys: Sequence[Key]) -> Array:
        """(elements, messages) over `keys`, summed along its other axes. Axes that it lacks have length 1."""
        shape = [key[1].count if key in self.coordinates else 1 for key in keys]
        flat = self.numbers([key for key in keys if key in self.coordinates])
        tables = [np.bincount(flat, counts, prod(shape)) for counts in (self.elements, self.messages)]
        return np.reshape(tables, (2, *shape))

    def numbers(self, keys: Sequence[Key]) -> Array:
        """Each entry's place in a flat table over those of its axes."""
        flat = np.zeros(len(self.elements), np.int64)
        for key in keys:
            flat = flat * key[1].count + self.coordinates[key]
        return flat


def joined(parts: Sequence[Overlap], keys: Sequence[Key]) -> Overlap:
    """Their product, over all of `keys` and summed along other axes."""
    factors = []
    for part in parts:
        own = [key for key in keys if key in part.coordinates]
        _, firsts, entry = np.unique(part.numbers(own), return_index=True, return_inverse=True)
        sums = (np.bincount(entry, counts, len(firsts)) for counts in (part.elements, part.messages))
        factors.append(Overlap({key: part.coordinates[key][firsts] for key in own}, *sums))
    for key in keys:
        if not any(key in part.coordinates for part in parts):
            factors.append(Overlap({key: np.arange(key[1].count)}, *np.ones((2, key[1].count))))
    return reduce(_times, factors)


def _times(left: Overlap, right: Overlap) -> Overlap:
    shared = [key for key in left.coordinates if key in right.coordinates]
    a, b = np.nonzero(left.numbers(shared)[:, None] == right.numbers(shared))
    coordinates = {key: each[at] for part, at in ((left, a), (right, b)) for key, each in part.coordinates.items()}
    return Overlap(coordinates, left.elements[a] * right.elements[b], left.messages[a] * right.messages[b])


def overlaps(layout: Split, split: Split, access: Access, looked_up: Collection[int] = ()) -> list[Overlap]:
    """Between a tensor's `layout` and the windows of `split`. `looked_up` are the factors of the lookups' indices."""
    found = []
    for index, run in zip(access.indexes, window(access, split.tile).runs):
        found.append(_spread(layout, index) if index.lookup is not None else _overlap(layout, split, index, run))
    for factor in set(looked_up) - access.factors:
        own = Index((0,), ((factor, 1),))
        whole = Split.whole((split.sizes[factor],))
        found.append(_overlap(whole, split, own, Positions(0, ((1, split.tile[factor]),))))
    return found


def _segments(layout: Split, index: Index) -> tuple[Array, dict[Key, Array]]:
    """Cuts the positions along `index` wherever their owner changes: the cuts, and each segment's owner."""
    lengths = [layout.sizes[dim] for dim in index.dims]
    divided = [at for at, dim in enumerate(index.dims) if layout.axes_of(dim)]
    if not divided:
        return np.array([0, prod(lengths)]), {}
    last = divided[-1]
    block_starts = np.arange(0, lengths[last], layout.tile[index.dims[last]])
    starts = np.add.outer(np.arange(prod(lengths[:last])) * lengths[last], block_starts).ravel()
    positions = np.unravel_index(starts, lengths[: last + 1])
    owners = {
        (True, axis): positions[at] // layout.steps[axis] % axis.count
        for at in divided
        for axis in layout.axes_of(index.dims[at])
    }
    return np.append(starts * prod(lengths[last + 1 :]), prod(lengths)), owners


def _spread(layout: Split, index: Index) -> Overlap:
    """Looked-up positions are not known without values, so they are taken to spread evenly."""
    cuts, owners = _segments(layout, index)
    shares = np.diff(cuts) / cuts[-1]
    return Overlap(owners, shares, shares)


def _overlap(layout: Split, split: Split, index: Index, run: Positions) -> Overlap:
    coefficients = dict(index.terms)
    axes = [axis for axis in split.axes if axis.factor in coefficients]
    loops = [(coefficients[f] * split.tile[f], trips) for f, trips in split.loops if f in coefficients]
    tiles = [*loops, *((coefficients[axis.factor] * split.steps[axis], axis.count) for axis in axes)]
    strided, length = (run.dims[:-1], run.dims[-1][1]) if run.dims[-1][0] == 1 else (run.dims, 1)
    starts = np.array([run.start])
    for stride, count in (*tiles, *strided):
        starts = np.add.outer(starts, stride * np.arange(count)).ravel()

    cuts, owners = _segments(layout, index)
    low, high = starts.clip(0, cuts[-1]), (starts + length).clip(0, cuts[-1])
    first = np.searchsorted(cuts, low, "right") - 1
    segment, interval = expand_ranges(first, np.where(high > low, np.searchsorted(cuts, high) - first, 0))
    elements = np.minimum(high[interval], cuts[segment + 1]) - np.maximum(low[interval], cuts[segment])

    # One message per iteration, owner and reader
    pair = interval // prod(count for _, count in strided)
    for key, coordinate in owners.items():
        pair = pair * key[1].count + coordinate[segment]
    pairs, message = np.unique(pair, return_inverse=True)
    keys = [*((False, axis) for axis in axes), *owners]
    iterations = prod(trips for _, trips in loops)
    _, *coordinates = np.unravel_index(pairs, (iterations, *(axis.count for _, axis in keys)))
    totals = np.bincount(message, elements, len(pairs))
    return Overlap(dict(zip(keys, coordinates)), totals / iterations, np.full(len(pairs), 1 / iterations))
