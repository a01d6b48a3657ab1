"""Transfers in flight, sharing links, ports and DRAM."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar

from dojort.mesh.timing.demand import Demand
from dojort.mesh.timing.fairness import shared_speeds

Tag = TypeVar("Tag", bound=Hashable)

_REMEMBERED = 2**16  # Sets of transfers whose speeds are kept


@dataclass(eq=False, slots=True)
class Job(Generic[Tag]):
    demand: Demand
    tag: Tag
    remaining: float
    latency: float


class State(NamedTuple):
    """All that is under way, with numbers for tags."""

    jobs: tuple[tuple[Hashable, Demand, int, float, float], ...]  # Each with its queue first
    landing: tuple[tuple[int, float], ...]
    signalled: tuple[tuple[int, float], ...]
    served: tuple[tuple[int, float], ...]
    edge_signal: float


class Network(Generic[Tag]):
    """Each queue sends its transfers in order. Those at the heads slow each other where they share a resource.

    It keeps no clock, only how long things have left, so the caller can skip steady iterations.

    The DRAM at the edge waits only for its own transfers. So it signals that it is ready for a store as soon as the
    last of those has arrived. That signal reaches every core within `edge_seconds`.
    """

    def __init__(self, edge_seconds: float = 0.0) -> None:
        self._edge_seconds = edge_seconds
        self._edge_signal = edge_seconds  # Until the DRAM's signal has reached every core
        self._served: dict[Tag, float] = {}  # Per tag: the same, had the DRAM waited for that transfer of its own
        self._queues: dict[Hashable, deque[Job[Tag]]] = defaultdict(deque)
        self._landing: dict[Tag, float] = {}  # Per tag: its last bytes have left, and arrive in this time
        self._signalled: dict[Tag, float] = {}  # Per tag: for how long its ready signal has been under way
        self._speeds: dict[tuple[Demand, ...], list[float]] = {}
        self._heads: list[tuple[deque[Job[Tag]], Job[Tag], float]] | None = None  # With their speeds, if known
        # If set, it is told of each stretch of time: its length, and the tag, demand and speed of what moves in it.
        self.watch: Callable[[float, list[tuple[Tag, Demand, float]]], None] | None = None

    def signal(self, tag: Tag) -> None:
        """Sends the ready signal of the next transfer with that tag."""
        self._signalled[tag] = 0.0

    def hold_edge(self) -> None:
        """The DRAM goes on from here together with the cores."""
        self._edge_signal = self._edge_seconds

    def start(self, demand: Demand, queue: Hashable, tag: Tag) -> None:
        latency = demand.latency
        if tag in self._signalled:
            latency -= min(self._signalled.pop(tag), demand.signal)
        elif demand.at_edge == "store":
            latency -= min(self._edge_seconds - self._edge_signal, demand.signal)
        if not (jobs := self._queues[queue]):
            self._heads = None
        jobs.append(Job(demand, tag, demand.seconds, latency))

    def state(self, numbers: dict[Tag, int]) -> State:
        """Tags that have none of the `numbers` are given the next ones."""

        def number(tag: Tag) -> int:
            return numbers.setdefault(tag, len(numbers))

        jobs = [(q, j.demand, number(j.tag), j.remaining, j.latency) for q, own in self._queues.items() for j in own]
        landing, signalled, served = (
            tuple([(number(t), s) for t, s in each.items()]) for each in (self._landing, self._signalled, self._served)
        )
        return State(tuple(jobs), landing, signalled, served, self._edge_signal)

    def restore(self, state: State, tags: Sequence[Tag]) -> None:
        for jobs in self._queues.values():
            jobs.clear()
        for queue, demand, number, remaining, latency in state.jobs:
            self._queues[queue].append(Job(demand, tags[number], remaining, latency))
        self._landing, self._signalled, self._served = ({tags[n]: s for n, s in each} for each in state[1:4])
        self._edge_signal, self._heads = state.edge_signal, None

    def backlog(self) -> dict[Job[Tag], float]:
        """What each transfer has left."""
        return {job: job.remaining for queue in self._queues.values() for job in queue}

    def advance(self, seconds: float) -> None:
        while seconds > 0 and (self._landing or self.watch or any(self._queues.values())):
            seconds -= self.progress(seconds)[0]
        if seconds:
            self._age_signals(seconds)

    def _age_signals(self, seconds: float) -> None:
        for tag in self._signalled:
            self._signalled[tag] += seconds
        if self._edge_signal:
            self._edge_signal = self._edge_signal - seconds if self._edge_signal > seconds else 0.0
        if self._served:
            self._served = {tag: left - seconds for tag, left in self._served.items() if left > seconds}

    def wait(self, tags: Collection[Tag], following: Collection[Tag] = ()) -> list[tuple[str, float]]:
        """Advances until the transfers with those tags have arrived, and says what took how long.

        Latency is not to blame for as long as the `following` transfers keep their resource busy.
        """
        spent = []
        while queue := self._holding(tags):
            spent.append((queue[0].demand.limit, self.progress(inf)[0]))
        latency = 0.0
        for tag in tags:
            if tag in self._landing:
                latency = max(latency, self._landing.pop(tag))
        while latency > 0 and (queue := self._holding(following)):
            spent.append((queue[0].demand.limit, self.progress(latency)[0]))
            latency -= spent[-1][1]
        if latency:
            self.advance(latency)
        for tag in tags:
            if tag in self._served:
                self._edge_signal = max(self._edge_signal, min(self._served.pop(tag), self._edge_seconds))
        spent.append(("latency", latency))
        return spent

    def _holding(self, tags: Collection[Tag]) -> deque[Job[Tag]] | None:
        for queue in self._queues.values():
            for job in queue:
                if job.tag in tags:
                    return queue
        return None

    def progress(self, most: float) -> tuple[float, list[Tag]]:
        """Advances to the next transfer's end, or by `most` if sooner. Gives the time, and the tags that ended."""
        heads, elapsed, ended = self._heads or self._shared(), most, []
        for _, job, speed in heads:
            if job.remaining / speed < elapsed:
                elapsed = job.remaining / speed
        if self.watch:
            self.watch(elapsed, [(job.tag, job.demand, speed) for _, job, speed in heads])
        if self._landing:
            self._landing = {tag: left - elapsed for tag, left in self._landing.items() if left > elapsed}
        self._age_signals(elapsed)
        for queue, job, speed in heads:
            if job.remaining / speed > elapsed:
                job.remaining -= elapsed * speed
            else:
                ended.append(queue.popleft().tag)
                self._landing[job.tag], self._heads = max(job.latency, self._landing.get(job.tag, 0.0)), None
                if job.demand.at_edge:
                    self._served[job.tag] = self._landing[job.tag] + self._edge_seconds
        return elapsed, ended

    def _shared(self) -> list[tuple[deque[Job[Tag]], Job[Tag], float]]:
        heads = [(queue, queue[0], 1.0) for queue in self._queues.values() if queue]
        if len(heads) > 1:
            demands = tuple([job.demand for _, job, _ in heads])
            if not (speeds := self._speeds.get(demands)):
                if len(self._speeds) == _REMEMBERED:
                    self._speeds.clear()
                speeds = self._speeds[demands] = shared_speeds(demands)
            heads = [(queue, job, speed) for (queue, job, _), speed in zip(heads, speeds)]
        self._heads = heads
        return heads
