"""Evaluates a compute for several trips of its loops at once, as though each trip had cores of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from dojort.dtypes import Array, convert
from dojort.errors import ProgramError
from dojort.kernel.body import step_factors
from dojort.kernel.evaluate import UFUNCS, evaluate
from dojort.kernel.views import broadcast
from dojort.mesh.execute import blocks
from dojort.mesh.execute.memory import Extent
from dojort.mesh.execute.tape import Tape, Value
from dojort.mesh.instructions import Buffer, Compute, Fetch, Loop, Store, View, walk
from dojort.mesh.split import Axis, Split

Counters = tuple[int, ...]

# Taking more trips at once must not grow an array past this. Larger ones cost fresh memory and gain little.
_ELEMENTS = 2**22


class Trips:
    """All the trips of the loops from `_first` inward, which may be none of them.

    They are evaluated on the first, from the windows that the operands' fetches are going to deliver. Every trip still
    runs its instructions, and gets its result only if it finds those very windows in its buffers.
    """

    tiles: Value  # The results as blocks, after an axis for each loop that is not summed over

    def __init__(self, compute: Compute, operands: Sequence[Extent], counters: Counters, is_in_place: bool) -> None:
        self._compute, self._split = compute, blocks.shared(compute.split)
        self._operands, self._counters = operands, counters
        self._offsets = blocks.tile_offsets(self._split, counters)
        self._first = len(counters)
        while self._first and not is_in_place and self._can_take(self._first - 1):
            self._first -= 1
        self._counts = tuple(trips for _, trips in self._split.loops[self._first : len(counters)])
        self._summed = max(self._first, compute.result.buffer.depth) if compute.accumulate else len(counters)
        self._coming = product(*map(range, self._counts))
        self.are_done = False
        # Summing partial results inside the kernel spares making each core's. Only a combining store may read them.
        is_partial = any(axis.factor >= len(compute.result.buffer.shape) for axis in self._split.axes)
        self.merged = compute.body[-1].combine if is_partial else None

    def record(self, tape: Tape, sources: Sequence[Value], total: Value | None, microbatch: int, replica: int) -> None:
        """`sources` are what the operands' extents hold for all trips."""
        compute, buffer, loops = self._compute, self._compute.result.buffer, len(self._counts)
        split = _side_by_side(self._split, self._first, len(self._counters)) if loops else self._split
        rank, kept = len(buffer.shape), self._counts[: self._summed - self._first]
        frame, across = blocks.frame_of(split, self._offsets, microbatch, replica), blocks.reducing_axes(split, rank)
        readers = [self._reader(view, extent, split) for view, extent in zip(compute.operands, self._operands)]

        def computed(*arrays: Array) -> Array:
            operands = [read(array) for read, array in zip(readers, arrays)]
            tiles = blocks.out_of_frame(evaluate(compute.body, operands, frame, across), split, rank)
            tiles = tiles.reshape(tiles.shape[: len(kept)] + tiles.shape[loops:])
            if compute.accumulate and total:
                with np.errstate(all="ignore"):
                    tiles = UFUNCS[compute.accumulate](arrays[-1], tiles)
            return broadcast(convert(tiles, buffer.dtype), kept + tiles.shape[len(kept) :])

        self.tiles = tape.add(computed, *sources, *([total] if total else []), trips=kept)

    def take(self, operands: Sequence[Extent], total: Extent | None, counters: Counters) -> Counters:
        """Where in `tiles` this trip's result lies."""
        inner = counters[self._first :]
        is_foreseen = inner == next(self._coming)
        if any(inner):
            for view, extent, first in zip(self._compute.operands, operands, self._operands):
                own = counters[self._first : view.buffer.depth]
                is_foreseen &= extent.held is first.held and extent.trip == (*_outer(first, len(own)), *own)
            if total and any(counters[self._summed :]):
                is_foreseen &= total.held is self.tiles and total.trip == counters[self._first : self._summed]
        if not is_foreseen:
            raise ProgramError("a trip of its loop finds the tiles of another in its buffers")
        self.are_done = _are_last(inner, self._counts)
        return counters[self._first : self._summed]

    def is_early(self, counters: Counters) -> bool:
        return not _are_last(counters[self._summed :], self._counts[self._summed - self._first :])

    def _can_take(self, level: int) -> bool:
        """Whether the loop at `level` can join those within it."""
        return (
            self._counters[level] == 0
            and len(self._counters) <= len(self._split.loops)
            and self._keeps_results_apart(level)
            and all(self._is_foreseeable(*operand, level) for operand in zip(self._compute.operands, self._operands))
            and self._largest_along(level) <= _ELEMENTS
        )

    def _keeps_results_apart(self, level: int) -> bool:
        """Each trip makes its own part of the result, or else adds to a total just as the body would."""
        compute, factor = self._compute, self._split.loops[level][0]
        result, last = compute.result, compute.body[-1]
        is_reduced = factor >= len(result.buffer.shape)
        if not compute.accumulate:
            return not is_reduced and (result.whole or result.buffer.depth == len(self._counters))
        if result.whole or result.buffer.depth > len(self._counters):
            return False
        if level < result.buffer.depth:
            return not is_reduced
        is_unrounded = result.buffer.dtype == last.dtype == last.dtype.wide
        return is_reduced and is_unrounded and factor in last.factors and last.combine == compute.accumulate

    def _is_foreseeable(self, view: View, extent: Extent, level: int) -> bool:
        """It stays as it is, or holds the first of a series of tiles with one for each trip. A lookup's does not."""
        counts = tuple(trips for _, trips in self._split.loops[level : view.buffer.depth])
        if not counts:
            return True
        is_first = view.buffer.depth <= len(self._counters) and extent.trip[-len(counts) :] == (0,) * len(counts)
        return is_first and extent.held.trips[-len(counts) :] == counts

    def _largest_along(self, level: int) -> int:
        """The elements of the largest new array that would grow with that loop."""
        split, compute = _side_by_side(self._split, level, len(self._counters)), self._compute
        lengths = [length * prod(axis.count for axis in split.axes_of(f)) for f, length in enumerate(split.tile)]
        accesses = [view.access for view in compute.operands]
        steps = zip(compute.body, step_factors(compute.body, [access.factors for access in accesses]))
        # An operand is there already, unless a product unfolds its overlapping windows.
        unfolds = [any(len(index.terms) > 1 for index in access.indexes) for access in accesses]
        made = {factors for step, factors in steps if step.fn != "load" or unfolds[step.number]}
        if any(step.call or step.fn.startswith("scatter") for step in compute.body):  # What these make is not seen.
            made = {frozenset(range(len(lengths)))}
        growing = (factors for factors in made if self._split.loops[level][0] in factors)
        return max((prod(lengths[factor] for factor in factors) for factors in growing), default=0)

    def _reader(self, view: View, extent: Extent, split: Split) -> Callable[[Array], Array]:
        """From what the extent holds for all trips, to the operand of these."""
        loops, access, is_changing = len(self._counts), blocks.shared(view.access), extent.canvas is not None
        own = max(view.buffer.depth - self._first, 0) if loops else 0  # How many of the loops it changes with
        these: Any = (*_outer(extent, own), *[slice(None)] * own, *[None] * (loops - own), ...)
        offsets = self._offsets if view.whole else (0,) * len(self._offsets)

        def read(trips: Array) -> Array:
            operand = blocks.into_frame(trips[these], split, access, offsets, loops * view.whole)
            return operand.copy() if is_changing else operand

        return read


def _outer(extent: Extent, inner: int) -> Counters:
    return extent.trip[: len(extent.trip) - inner]


def _are_last(counters: Counters, counts: Counters) -> bool:
    return all(counter + 1 == count for counter, count in zip(counters, counts))


@lru_cache(maxsize=4096)
def _side_by_side(split: Split, first: int, end: int) -> Split:
    """`split` with those loops as further axes of the grid. Their strides put them before the mesh's own, in order."""
    axes = (Axis("y", 2**62 - at, trips, factor) for at, (factor, trips) in enumerate(split.loops[first:end]))
    return blocks.shared(Split(split.sizes, split.tile, (*split.axes, *axes), split.loops[:first] + split.loops[end:]))


def updates_in_place(loop: Loop) -> bool:
    """Whether it writes into a tensor that it reads, so that a trip may see what an earlier one wrote."""
    read: list[Buffer] = []
    written: list[Buffer] = []
    for each in walk(loop.body):
        if isinstance(each, Fetch):
            read += [each.source.buffer, *(view.buffer for view in each.indices)]
        elif isinstance(each, Store):
            written.append(each.target.buffer)
        elif isinstance(each, Compute):
            read += [view.buffer for view in each.operands]
            written += [each.result.buffer] * each.result.whole
    return any((one.space, one.address) == (other.space, other.address) for one in read for other in written)
