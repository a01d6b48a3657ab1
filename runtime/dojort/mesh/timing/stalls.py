"""Where in a section others can hold it up, and which of its transfers go on meanwhile.

A section is timed once, as if nothing held it up. After a stall, a transfer that began before it is waited for less.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dojort.mesh.instructions import Exchange, Fetch, Instruction, Loop, Store, Wait, walk
from dojort.mesh.timing.costs import Costs

_BLOCKING = ("receive", "await")
# A section that could regain less of its time is not worth following transfer by transfer in every run.
_LEAST_SHARE = 0.03

Stretch = tuple[Sequence[Instruction], Sequence[float], int]  # Instructions, the seconds of each, and so many turns


class Stop(NamedTuple):
    moment: float
    kind: Literal["exchange", "start", "wait"]
    tag: int = 0
    seconds: float = 0.0  # For which the transfer is under way or, without a stall, is waited for


@dataclass(slots=True)
class _Flight:
    transfer: Fetch | Store
    start: float
    place: int  # Of its start among the stops
    spans_stall: bool = False
    spans_gain: bool = False  # A wait that a stall can shorten


def stops_of(stretches: Sequence[Stretch], costs: Costs, seconds: float) -> list[Stop]:
    """In their order."""
    exchanges = [each for own, _, _ in stretches for each in own if isinstance(each, Exchange)]
    if not exchanges:
        return []
    stops = _stops(stretches, costs)
    if sum(stop.seconds for stop in stops if stop.kind == "wait") > _LEAST_SHARE * seconds:
        return stops
    return [stop for stop in stops if stop.kind == "exchange"]


def _timed(stretches: Sequence[Stretch]) -> Iterator[tuple[Instruction, float, float]]:
    now = 0.0
    for instructions, durations, turns in stretches:
        for instruction, seconds in [*zip(instructions, durations)] * turns:
            yield instruction, now, (now := now + seconds)


def _stops(stretches: Sequence[Stretch], costs: Costs) -> list[Stop]:
    stops: list[Stop | None] = []
    flights: dict[int, _Flight] = {}
    for instruction, now, end in _timed(stretches):
        if isinstance(instruction, Exchange):
            stops.append(Stop(now, "exchange"))
            for flight in flights.values() if instruction.action in _BLOCKING else ():
                flight.spans_stall = True
        elif isinstance(instruction, Fetch | Store):
            flights[instruction.tag] = _Flight(instruction, now, len(stops))
            stops.append(None)
        for tag in _awaited(instruction) if flights else ():
            if not (own := flights.pop(tag, None)) or not (own.spans_stall or own.spans_gain):
                continue
            demand = costs.demand(own.transfer)
            is_exact = end > now and isinstance(instruction, Wait)
            arrival = end if is_exact else min(own.start + demand.seconds + demand.latency, end)
            waited = max(arrival - now, 0.0) * own.spans_stall
            now = max(now, arrival)
            stops[own.place] = Stop(own.start, "start", tag, arrival - own.start)
            stops.append(Stop(now - waited, "wait", tag, waited))
            for flight in flights.values() if waited else ():
                flight.spans_gain = True
    return [stop for stop in stops if stop]


def _awaited(instruction: Instruction) -> list[int]:
    if isinstance(instruction, Loop):
        return [each.tag for each in walk(instruction.body) if isinstance(each, Wait)]
    return [instruction.tag] if isinstance(instruction, Wait) else []
