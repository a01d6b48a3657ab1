"""Plays the stages' schedules against each other, with their sends and collectives under way beside them.

A section's own time is known, and so is where in it each exchange stands. A stage has one queue for its sends and one
for its collectives. An exchange slows the work that it runs beside, by the time for which it takes a resource times
the share of the time for which the stage's own transfers keep that resource busy. So does one that only
crosses a stage, which is taken to be spread evenly over the step.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from dojort.mesh.code import Code
from dojort.mesh.instructions import Exchange, Space
from dojort.mesh.order import ENDS, SectionRun, Wiring, run_order
from dojort.mesh.timing.between import Passage
from dojort.mesh.timing.clock import SectionTime
from dojort.mesh.timing.passages import Passages

SECTION, LINKS, BUBBLE = "section", "links between stages", "pipeline bubble"
COLLECTIVES = {"allreduce": "all-reduce", "reducescatter": "reduce-scatter", "allgather": "all-gather"}

_Act = Callable[[float], float]  # From the time at which a stage reaches an instruction to that at which it goes on
_Script = tuple[list[tuple[float, _Act]], float]  # Each act after so many seconds of work, and the work that is left
_Address = tuple[Space, int]


class Event(NamedTuple):
    """A run's SECTION, the time for which one kind of exchange holds it up, or an exchange under way beside it."""

    run: SectionRun
    activity: str
    start: float
    seconds: float
    is_beside: bool = False


class _Link:
    def __init__(self, passage: Passage, slots: int) -> None:
        self.passage = passage
        self.arrivals: deque[float] = deque()
        self.free_slots = deque([0.0] * slots)  # When the sender knows of each


class _Stage:
    def __init__(self, start: float, busy_shares: Mapping[str, float]) -> None:
        self.now, self._busy_shares = start, busy_shares
        self.held_up: dict[str, float] = defaultdict(float)  # Seconds, by the kind of exchange
        self.moved: list[tuple[str, float, float]] | None = None  # If set, it is told of each exchange.
        self._sends_end = self._collectives_end = 0.0
        # By buffer: when its exchange ends, that one's kind, and how much of a wait is its fault and not a bubble
        self._ends: dict[_Address, tuple[float, str, float]] = {}
        self._arrivals: dict[int, float] = {}  # Of its own transfers, by tag
        self._regained = 0.0  # Of this run's waits for those

    def slowdown(self, loads: Mapping[str, float]) -> float:
        return max((seconds * self._busy_shares.get(kind, 0.0) for kind, seconds in loads.items()), default=0.0)

    def send(self, link: _Link, source: _Address, slowdown: float, now: float) -> float:
        passage = link.passage
        start = max(now, self._sends_end, link.free_slots.popleft())
        self._sends_end = end = start + passage.seconds
        link.arrivals.append(end + passage.latency)
        self._ends[source] = end + passage.lead, LINKS, passage.seconds + passage.lead
        self.held_up[LINKS] += slowdown
        if self.moved is not None:
            self.moved.append((LINKS, start, passage.seconds))
        return now + slowdown

    def receive(self, link: _Link, slowdown: float, now: float) -> float:
        self.held_up[LINKS] += slowdown
        return max(now + slowdown, link.arrivals.popleft())

    def release(self, link: _Link, now: float) -> float:
        link.free_slots.append(now + link.passage.signal)
        return now

    def collective(
        self, kind: str, passage: Passage, buffers: Sequence[_Address], slowdown: float, now: float
    ) -> float:
        start = max(now, self._collectives_end)
        self._collectives_end = end = start + passage.seconds
        self._ends |= dict.fromkeys(buffers, (end + passage.latency, kind, end + passage.latency))
        self.held_up[kind] += slowdown
        if self.moved is not None:
            self.moved.append((kind, start, passage.seconds))
        return now + slowdown

    def wait(self, buffer: _Address, now: float) -> float:
        end, kind, most = self._ends.pop(buffer, (0.0, "", 0.0))
        if end <= now:
            return now
        self.held_up[kind] += min(end - now, most)
        return end

    def start_transfer(self, tag: int, seconds: float, now: float) -> float:
        self._arrivals[tag] = now + seconds
        return now

    def wait_for_transfer(self, tag: int, usual_seconds: float, now: float) -> float:
        end = max(now, self._arrivals.pop(tag))
        self._regained += usual_seconds - (end - now)
        return end

    def run(self, script: _Script, seconds: float) -> None:
        """A section of so many seconds. What it regains after stalls is taken from all their causes alike."""
        now, (acts, rest), before, self._regained = self.now, script, dict(self.held_up), 0.0
        for work, act in acts:
            now = act(now + work)
        late, self.now = max(now + rest - self.now - seconds, 0.0), now + rest
        for kind, total in self.held_up.items() if self._regained > 0 else ():
            self.held_up[kind] -= (total - before.get(kind, 0.0)) * self._regained / (late + self._regained)

    def finish(self) -> None:
        for buffer in sorted(self._ends, key=self._ends.__getitem__):
            self.now = self.wait(buffer, self.now)


class Timeline:
    """The stages' schedules, to be played against each other once."""

    def __init__(self, code: Code, times: Sequence[Sequence[SectionTime]], passages: Passages) -> None:
        self._code, self._passages, self._wiring = code, passages, Wiring(code)
        self._links = [_Link(passages.link(link), slots) for link, slots in zip(code.links, self._wiring.slots)]
        self.stages = [
            _Stage(code.machine.launch_seconds, _busy_shares(stage.runs, own)) for stage, own in zip(code.stages, times)
        ]
        self._times = times
        step = max(sum(s.runs[at] * each.seconds for at, each in enumerate(own)) for s, own in zip(code.stages, times))
        # By stage, the share by which the exchanges of others slow it
        self._crossed = [
            stage.slowdown({"links": seconds}) / (step or 1)
            for stage, seconds in zip(self.stages, passages.crossing_seconds())
        ]
        self._scripts = [
            [(stage.runs[at] - 1, self._scripts_of(number, own, time)) for at, (own, time) in enumerate(sections)]
            for number, stage in enumerate(code.stages)
            for sections in [zip(stage.exchanges, times[number])]
        ]

    def play(self) -> float:
        """Gives the step's seconds."""
        for run in run_order(self._code):
            self._run(*run)
        for stage in self.stages:
            stage.finish()
        return max(stage.now for stage in self.stages)

    def events(self) -> Iterator[Event]:
        """All that holds a run up is shown before its section, which ends when it really does."""
        for run in run_order(self._code):
            stage, seconds = self.stages[run[0]], self._times[run[0]][run[1]].seconds
            stage.moved, stage.held_up = [], defaultdict(float)
            self._run(*run)
            start = stage.now - seconds - sum(stage.held_up.values())
            for kind, held_up in stage.held_up.items():
                yield from [Event(run, kind, start, held_up)] * (held_up > 0)
                start += held_up
            yield Event(run, SECTION, start, seconds)
            yield from (Event(run, *moved, is_beside=True) for moved in stage.moved)

    def _run(self, number: int, section: int, microbatch: int) -> None:
        stage, (last, scripts) = self.stages[number], self._scripts[number][section]
        seconds, crossed = self._times[number][section].seconds, self._crossed[number]
        stage.run(scripts[(microbatch == 0) + 2 * (microbatch == last)], seconds * (1 + crossed))
        if crossed:
            stage.held_up[LINKS] += crossed * seconds

    def _scripts_of(self, number: int, exchanges: Sequence[Exchange], time: SectionTime) -> list[_Script]:
        stage, stretch, left = self.stages[number], 1 + self._crossed[number], iter(exchanges)
        acts: list[tuple[Exchange | None, float, float, _Act]] = []  # Each with the moments that it stands for
        for moment, kind, tag, seconds in time.stops:
            if kind == "exchange":
                exchange = next(left)
                acts += [(exchange, moment, moment, act) for act in self._acts(number, exchange)]
            elif kind == "start":
                acts.append((None, moment, moment, partial(stage.start_transfer, tag, seconds * stretch)))
            else:
                acts.append((None, moment, moment + seconds, partial(stage.wait_for_transfer, tag, seconds * stretch)))
        scripts = []
        for ends in ENDS:
            script, done = list[tuple[float, _Act]](), 0.0
            for own, start, end, act in acts:
                if not own or own.acts(*ends):
                    script.append(((start - done) * stretch, act))
                    done = end
            scripts.append((script, (time.seconds - done) * stretch))
        return scripts

    def _acts(self, number: int, exchange: Exchange) -> Iterator[_Act]:
        stage = self.stages[number]
        buffers = [(home.buffer.space, home.buffer.address) for home in (exchange.home, exchange.target)]
        if exchange.action == "await":
            yield partial(stage.wait, buffers[0])
        elif exchange.action in COLLECTIVES:
            passage = self._passages.collective(number, exchange)
            yield partial(
                stage.collective, COLLECTIVES[exchange.action], passage, buffers, stage.slowdown(passage.loads)
            )
        for link in (self._links[at] for at in self._wiring.links(number, exchange)):
            if exchange.action == "send":
                yield partial(stage.send, link, buffers[0], stage.slowdown(link.passage.loads))
            elif exchange.action == "receive":
                yield partial(stage.receive, link, stage.slowdown(link.passage.target_loads))
            else:
                yield partial(stage.release, link)


def _busy_shares(runs: Mapping[int, int], times: Sequence[SectionTime]) -> dict[str, float]:
    total, busy = sum(runs[at] * time.seconds for at, time in enumerate(times)), defaultdict[str, float](float)
    for at, time in enumerate(times):
        for kind, seconds in time.busy.items():
            busy[kind] += runs[at] * seconds
    return {kind: min(seconds / total, 1.0) for kind, seconds in busy.items() if total}
