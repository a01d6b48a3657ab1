"""Runs each engine's events in order, against one network."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from math import inf

from dojort.machine.model import Machine
from dojort.mesh.timing.network import Network
from dojort.replay.torus import Torus
from dojort.replay.trace import Barrier, Event, Kind, Message, Node, Pause, Trace


def replay_seconds(trace: Trace, machine: Machine, issue_gap: float | None = None) -> float:
    """Until every engine has ended and every message has arrived. `issue_gap` is in cycles."""
    return _Replay(machine, issue_gap).run(trace)


@dataclass
class _Engine:
    events: Iterator[Event]
    unsent: Counter[Kind] = field(default_factory=Counter)  # Messages whose data has not all left
    arrival: dict[Kind, float] = field(default_factory=dict)  # Of the latest of the others
    blocked: Barrier | None = None


class _Replay:
    def __init__(self, machine: Machine, issue_gap: float | None) -> None:
        self._torus, self._network = Torus(machine), Network[int]()
        self._demand = cache(self._torus.demand)
        self._gap = (self._torus.layout.issue_gap if issue_gap is None else issue_gap) / machine.core.clock
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._moving: dict[int, tuple[_Engine, Message]] = {}
        self._started: Counter[tuple[Node, int]] = Counter()  # By sender and network
        self._serial = count()
        self._now = self._end = 0.0

    def run(self, trace: Trace) -> float:
        for _, events in sorted(trace.engines.items()):  # How a file interleaves its engines must not decide ties.
            self._begin_next(_Engine(iter(events)))
        while self._agenda or self._moving:
            due = self._agenda[0][0] if self._agenda else inf
            if due <= self._now:
                heapq.heappop(self._agenda)[2]()
                continue
            elapsed, tags = self._network.progress(due - self._now)
            self._now = self._now + elapsed if tags else due
            for tag in tags:
                self._sent(*self._moving.pop(tag))
        return max(self._now, self._end)

    def _after(self, seconds: float, action: Callable[..., None], *arguments: object) -> None:
        # Rounding to a femtosecond keeps ties as ties, whichever way each time was summed.
        due = round(self._now + seconds, 15)
        call: Callable[[], None] = partial(action, *arguments)
        heapq.heappush(self._agenda, (due, next(self._serial), call))

    def _begin_next(self, engine: _Engine) -> None:
        match next(engine.events, None):
            case Pause(gaps):
                self._after(gaps * self._gap, self._begin_next, engine)
            case Barrier() as barrier:
                self._after(self._gap, self._wait, engine, barrier)
            case Message() as message:
                engine.unsent[message.kind] += 1
                self._after(self._gap + self._torus.request_seconds(message), self._send, engine, message)
                self._after(self._gap, self._begin_next, engine)

    def _send(self, engine: _Engine, message: Message) -> None:
        """A node deals its messages to its lanes in turn. In a lane, one that is held up holds up those behind it."""
        port = (message.sender, message.network)
        self._started[port] += 1
        self._moving[tag := next(self._serial)] = engine, message
        self._network.start(self._demand(message), (port, self._started[port] % self._torus.layout.lanes), tag)

    def _sent(self, engine: _Engine, message: Message) -> None:
        arrival = self._now + self._demand(message).latency
        engine.unsent[message.kind] -= 1
        engine.arrival[message.kind] = max(engine.arrival.get(message.kind, 0.0), arrival)
        self._end = max(self._end, arrival)
        if engine.blocked:
            self._wait(engine, engine.blocked)

    def _wait(self, engine: _Engine, barrier: Barrier) -> None:
        engine.blocked = barrier if any(engine.unsent[kind] for kind in barrier.kinds) else None
        if not engine.blocked:
            arrival = 0.0 if barrier.flush else max(engine.arrival.get(kind, 0.0) for kind in barrier.kinds)
            self._after(max(arrival - self._now, 0.0), self._begin_next, engine)
