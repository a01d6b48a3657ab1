"""The clock's own walk through a section, with a record of what was busy when. Only reports pay for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dojort.dtypes import Array
from dojort.mesh.instructions import Compute, Fetch, Instruction, Statement, Store
from dojort.mesh.timing.clock import Action, Clock, Tally, add, as_timed, seconds_of
from dojort.mesh.timing.costs import Costs
from dojort.mesh.timing.demand import Demand

# A transfer that takes less of a resource than this is rounding error.
_LEAST_LOAD = 1e-6


@dataclass(frozen=True, slots=True)
class Span:
    start: float
    seconds: float
    origin: int
    limit: str
    load: float  # The mean share of its track's busiest resource that is in use


@dataclass
class OpCounts:
    seconds_by_limit: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    compute_seconds: float = 0.0
    dram_bytes: float = 0.0
    noc_bytes: float = 0.0
    joules: float = 0.0


@dataclass(frozen=True)
class Recording:
    moments: list[float]  # When each outermost instruction starts, and then when the last one ends
    spans: dict[str, list[Span]]  # Of the tracks "ops", "compute", "network" and "DRAM". None overlap on a track.
    ops: dict[int, OpCounts]  # By origin
    busy_seconds: dict[str, Array]  # Of each link, port and DRAM device, by kind. Empty if nothing moves.


def record(statements: Sequence[Statement], costs: Costs) -> Recording:
    section = list(as_timed(statements))
    recorder = _Recorder(costs)
    moments = [0.0]
    ops: dict[int, OpCounts] = defaultdict(OpCounts)
    transfers: dict[Demand, float] = defaultdict(float)
    for instruction in section:
        tally, op = recorder.run(instruction), ops[instruction.origin]
        limits = {key: seconds for key, seconds in tally.items() if isinstance(key, str)}
        if seconds := sum(limits.values()):
            recorder.add("ops", Span(moments[-1], seconds, instruction.origin, max(limits, key=limits.__getitem__), 1))
        moments.append(moments[-1] + seconds)
        for key, amount in tally.items():
            if isinstance(key, str):
                op.seconds_by_limit[key] += amount
                continue
            op.joules += amount * sum(key.joules.values())
            if isinstance(key, Demand):
                op.dram_bytes += amount * key.dram_bytes
                op.noc_bytes += amount * key.noc_bytes
                transfers[key] += amount
            else:
                op.compute_seconds += amount * key.seconds
    return Recording(moments, recorder.spans, dict(ops), recorder.busy_seconds(transfers))


class _Recorder(Clock):
    def __init__(self, costs: Costs) -> None:
        super().__init__(costs)
        self.network.watch = self._moved
        self.spans: dict[str, list[Span]] = {"ops": [], "compute": [], "network": [], "DRAM": []}
        self._transfers: dict[int, Fetch | Store] = {}
        self._loads: dict[tuple[Demand, ...], dict[str, tuple[float, int]]] = {}
        self._now = 0.0
        self._rounds: list[tuple[float, dict[str, int]]] = []  # Where each open one began, in time and in spans
        self._closed = dict.fromkeys(self.spans, 0)  # Spans before these belong to what came before the round.

    def run(self, instruction: Instruction) -> Tally:
        return self._walk(instruction)

    def _action(self, instruction: Instruction) -> Action:
        action = super()._action(instruction)

        def recorded(counters: tuple[int, ...], total: Tally) -> None:
            start, tally = self._now, Tally()
            if isinstance(instruction, Fetch | Store):  # The turns of a repeat share their tags.
                self._transfers[instruction.tag] = instruction
            action(counters, tally)
            seconds = seconds_of(tally)
            if isinstance(instruction, Compute):
                self.add("compute", Span(start, seconds, instruction.origin, self.costs.compute(instruction).limit, 1))
            self._now = start + seconds
            add(total, tally)

        return recorded

    def add(self, track: str, span: Span) -> None:
        """Lengthens the last span instead, if this one only continues it."""
        spans = self.spans[track]
        if len(spans) > self._closed[track]:
            last = spans[-1]
            touches = span.start - last.start <= last.seconds * (1 + 1e-9)
            if touches and (last.origin, last.limit) == (span.origin, span.limit) and abs(last.load - span.load) < 1e-6:
                spans[-1] = replace(last, seconds=last.seconds + span.seconds)
                return
        if span.seconds > 0:
            spans.append(span)

    def busy_seconds(self, transfers: dict[Demand, float]) -> dict[str, Array]:
        total: dict[str, Array] = {}
        for demand, times in transfers.items():
            total = {kind: total.get(kind, 0) + times * each for kind, each in demand.busy_seconds().items()}
        return total

    def _round(self, body: Sequence[Action], counters: tuple[int, ...], trips: range) -> Tally:
        self._closed = {track: len(spans) for track, spans in self.spans.items()}
        self._rounds.append((self._now, self._closed))
        return super()._round(body, counters, trips)

    def _repeat(self, total: Tally, tally: Tally, times: int) -> None:
        """Iterations that the clock skips become one span on each track, at their mean load."""
        super()._repeat(total, tally, times)
        start, firsts = self._rounds.pop()
        seconds = seconds_of(tally)
        self._now = start + seconds * times
        for track, spans in self.spans.items():
            if times > 1 and (repeated := spans[firsts[track] :]):
                work: dict[tuple[int, str], float] = defaultdict(float)
                for span in repeated:
                    work[span.origin, span.limit] += span.seconds * span.load
                origin, limit = max(work, key=work.__getitem__)
                spans[firsts[track] :] = [Span(start, seconds * times, origin, limit, sum(work.values()) / seconds)]
        self._closed = self._rounds[-1][1] if self._rounds else dict.fromkeys(self.spans, 0)

    def _moved(self, seconds: float, moving: list[tuple[int, Demand, float]]) -> None:
        if moving:
            demands = tuple(demand for _, demand, _ in moving)
            if demands not in self._loads:
                self._loads[demands] = self._loads_of(moving)
            for track, (load, heaviest) in self._loads[demands].items():
                semaphore, demand, _ = moving[heaviest]
                self.add(track, Span(self._now, seconds, self._transfers[semaphore // 2].origin, demand.limit, load))
        self._now += seconds

    def _loads_of(self, moving: list[tuple[int, Demand, float]]) -> dict[str, tuple[float, int]]:
        """For each track in use, the load of its busiest resource and which transfer puts most of it there."""
        shares = [
            {kind: each * speed / (demand.seconds or 1) for kind, each in demand.busy_seconds().items()}
            for _, demand, speed in moving
        ]
        loads: dict[str, tuple[float, int]] = {}
        for kind in shares[0]:
            track, usage = "DRAM" if kind == "DRAM" else "network", np.array([share[kind] for share in shares])
            busiest = usage[:, usage.sum(axis=0).argmax()]
            if busiest.sum() > loads.get(track, (_LEAST_LOAD,))[0]:
                loads[track] = min(float(busiest.sum()), 1.0), int(busiest.argmax())
        return loads
