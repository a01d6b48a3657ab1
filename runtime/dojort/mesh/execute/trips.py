"""Holds an instruction that was carried out for all its trips at once to what each of those trips then finds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from dojort.errors import ProgramError
from dojort.mesh.execute.memory import Extent, Windows
from dojort.mesh.instructions import Buffer, Compute, Fetch, Loop, Store, walk

Counters = tuple[int, ...]


class Trips:
    """Every trip still runs the instruction, and gets its part of `result` only if its buffers hold its own tiles."""

    def __init__(self, counts: Counters, read: Sequence[Extent], result: Windows) -> None:
        self.result, self.are_done = result, False
        self._last = tuple(count - 1 for count in counts)
        self._coming = product(*map(range, counts))
        self._held = [(extent.held, len(extent.trip)) for extent in read]

    def take(self, read: Sequence[Extent], counters: Counters) -> None:
        if counters != next(self._coming):
            raise ProgramError(_ANOTHER)
        for extent, (held, depth) in zip(read, self._held):
            if extent.held is not held or extent.trip != counters[:depth]:
                raise ProgramError(_ANOTHER)
        self.are_done = counters == self._last

    def continued(self, extent: Extent | None, counters: Counters) -> Extent:
        """What the trip before left of the result, which this one adds to."""
        if extent is None or extent.held is not self.result or extent.trip != counters[: self.result.depth]:
            raise ProgramError(_ANOTHER)
        return extent

    def is_early(self, counters: Counters) -> bool:
        """Whether trips to come still write into this one's part of the result."""
        return counters[self.result.depth :] != self._last[self.result.depth :]


_ANOTHER = "a trip of its loop finds the tiles of another in its buffers"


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
