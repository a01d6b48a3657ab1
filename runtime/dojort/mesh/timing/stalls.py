"""What a section gains from being held up: the transfers that it has already started go on meanwhile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dojort.mesh.instructions import Statement
from dojort.mesh.timing.clock import Clock, SectionTime
from dojort.mesh.turns import exchanges_in

_BLOCKING = ("receive", "await")
# A section that spends less of its time on latency gains too little to be timed twice.
_LATENCY_SHARE = 0.05


@dataclass(frozen=True)
class StallableTime(SectionTime):
    # For each exchange: by how much a long stall there shortens the way to the next one that others wait for
    head_starts: list[float]


def stallable_time(clock: Clock, section: Sequence[Statement]) -> StallableTime:
    time = clock.time(section)
    head_starts = [0.0] * len(time.moments)
    blocks = [each.action in _BLOCKING for each in exchanges_in(section)] if head_starts else []
    latency = sum(seconds for (_, limit), seconds in time.spent.items() if limit == "latency") if any(blocks) else 0
    if latency > _LATENCY_SHARE * time.seconds:
        stalled = clock.time(section, stalls=_BLOCKING)
        gained_by_next = time.seconds - stalled.seconds
        for at in reversed(range(len(blocks))):
            gained = time.moments[at] - stalled.moments[at]
            head_starts[at] = max(gained_by_next - gained, 0.0) * blocks[at]
            gained_by_next = gained_by_next if blocks[at] else gained
    return StallableTime(**vars(time), head_starts=head_starts)
