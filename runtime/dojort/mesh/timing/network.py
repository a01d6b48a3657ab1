"""Transfers in flight, sharing links, ports and DRAM."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dojort.mesh.timing.demand import Demand
from dojort.mesh.timing.fairness import shared_speeds

Tag = TypeVar("Tag", bound=Hashable)

_REMEMBERED = 2**16  # Sets of transfers whose speeds are kept


@dataclass(eq=False)
class Job(Generic[Tag]):
    demand: Demand
    tag: Tag
    remaining: float
    latency: float


class Network(Generic[Tag]):
    """Each queue sends its transfers in order. Those at the heads slow each other where they share a resource.

    It keeps no clock, only how long things have left, so the caller can skip steady iterations.
    """

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Job[Tag]]] = defaultdict(deque)
        self._landing: dict[Tag, float] = {}  # Per tag: its last bytes have left, and arrive in this time
        self._signalled: dict[Tag, float] = {}  # Per tag: for how long its ready signal has been under way
        self._speeds: dict[tuple[Demand, ...], list[float]] = {}
        # If set, it is told of each stretch of time: its length, and the tag, demand and speed of what moves in it.
        self.watch: Callable[[float, list[tuple[Tag, Demand, float]]], None] | None = None

    def signal(self, tag: Tag) -> None:
        """Sends the ready signal of the next transfer with that tag."""
        self._signalled[tag] = 0.0

    def start(self, demand: Demand, queue: Hashable, tag: Tag) -> None:
        latency = demand.latency - min(self._signalled.pop(tag, 0.0), demand.signal)
        self._queues[queue].append(Job(demand, tag, demand.seconds, latency))

    def backlog(self) -> dict[Job[Tag], float]:
        """What each transfer has left."""
        return {job: job.remaining for queue in self._queues.values() for job in queue}

    def advance(self, seconds: float) -> None:
        while seconds > 0 and (self._landing or self.watch or any(self._queues.values())):
            seconds -= self.progress(seconds)[0]
        self._age_signals(seconds)

    def _age_signals(self, seconds: float) -> None:
        for tag in self._signalled:
            self._signalled[tag] += seconds

    def wait(self, tags: Collection[Tag], following: Collection[Tag] = ()) -> list[tuple[str, float]]:
        """Advances until the transfers with those tags have arrived, and says what took how long.

        Latency is not to blame for as long as the `following` transfers keep their resource busy.
        """
        spent = []
        while queue := self._holding(tags):
            spent.append((queue[0].demand.limit, self.progress(np.inf)[0]))
        latency = max(self._landing.pop(tag, 0.0) for tag in tags)
        while latency > 0 and (queue := self._holding(following)):
            spent.append((queue[0].demand.limit, self.progress(latency)[0]))
            latency -= spent[-1][1]
        self.advance(latency)
        return [*spent, ("latency", latency)]

    def _holding(self, tags: Collection[Tag]) -> deque[Job[Tag]] | None:
        for queue in self._queues.values():
            for job in queue:
                if job.tag in tags:
                    return queue
        return None

    def progress(self, most: float) -> tuple[float, list[Tag]]:
        """Advances to the next transfer's end, or by `most` if sooner. Gives the time, and the tags that ended."""
        active = [queue for queue in self._queues.values() if queue]
        speeds = self._share(tuple(queue[0].demand for queue in active))
        ends = [queue[0].remaining / speed for queue, speed in zip(active, speeds)]
        elapsed = min([most, *ends])
        if self.watch:
            self.watch(elapsed, [(queue[0].tag, queue[0].demand, speed) for queue, speed in zip(active, speeds)])
        self._landing = {tag: left - elapsed for tag, left in self._landing.items() if left > elapsed}
        self._age_signals(elapsed)
        ended = []
        for queue, speed, end in zip(active, speeds, ends):
            queue[0].remaining -= elapsed * speed
            if end <= elapsed:
                job = queue.popleft()
                ended.append(job.tag)
                self._landing[job.tag] = max(job.latency, self._landing.get(job.tag, 0.0))
        return elapsed, ended

    def _share(self, demands: tuple[Demand, ...]) -> list[float]:
        if len(demands) < 2:
            return [1.0] * len(demands)
        if demands not in self._speeds:
            if len(self._speeds) == _REMEMBERED:
                self._speeds.clear()
            self._speeds[demands] = shared_speeds(demands)
        return self._speeds[demands]
