"""Processes, and the jobs with which they compete for links, ports and memories."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from dojort.checked.rdu.sharing import Job, fair_rates

_MOST_REMEMBERED = 2**14


@dataclass(eq=False)
class Signal:
    """Processes sleep on it, and look again at what they wait for whenever it is raised."""

    sleepers: list[Process] = field(default_factory=list)


# A process goes on when its job is done, when its signal is raised, or after so many seconds.
Process = Iterator[Job | Signal | float]


class Events:
    """Jobs flow at steady rates, which are set anew whenever one begins or ends."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calendar: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = count()
        self._left: dict[Process, tuple[Job, float]] = {}  # The share of each job that is yet to be done
        self._rates: dict[tuple[Job, ...], dict[Job, float]] = {}

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heappush(self._calendar, (self.now + seconds, next(self._serial), action))

    def start(self, process: Process, seconds: float = 0.0) -> None:
        self.after(seconds, lambda: self._resume(process))

    def wake(self, signal: Signal) -> None:
        sleepers, signal.sleepers = signal.sleepers, []
        for process in sleepers:
            self.start(process)

    def run(self) -> None:
        """Until nothing more can happen."""
        while self._calendar or self._left:
            if not self._calendar or self._calendar[0][0] > self.now:
                self._flow(self._calendar[0][0] if self._calendar else float("inf"))
            while self._calendar and self._calendar[0][0] <= self.now:
                heappop(self._calendar)[2]()

    def _resume(self, process: Process) -> None:
        match wish := next(process, None):
            case Job():
                self._left[process] = wish, 1.0
            case Signal():
                wish.sleepers.append(process)
            case float():
                self.start(process, wish)

    def _flow(self, until: float) -> None:
        """Up to that time, or the end of the first job."""
        jobs = tuple(sorted((job for job, _ in self._left.values()), key=lambda job: job.order))
        if jobs not in self._rates:
            if len(self._rates) > _MOST_REMEMBERED:
                self._rates.clear()
            self._rates[jobs] = dict(zip(jobs, fair_rates(jobs)))
        rates = self._rates[jobs]
        seconds = min((left / rates[job] for job, left in self._left.values() if rates[job]), default=float("inf"))
        seconds, self.now = min(seconds, until - self.now), min(self.now + seconds, until)
        for process, (job, before) in list(self._left.items()):
            if (left := before - rates[job] * seconds) > 1e-9:
                self._left[process] = job, left
            else:
                del self._left[process]
                self.start(process)
