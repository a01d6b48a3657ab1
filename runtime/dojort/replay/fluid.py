"""Messages that share links as a program's transfers do: max-min fairly, and without blocking."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from itertools import count
from math import inf

import numpy as np

from dojort.mesh.timing.demand import Demand, Use
from dojort.mesh.timing.network import Network
from dojort.replay.agenda import Agenda
from dojort.replay.torus import Torus
from dojort.replay.trace import Message

_RESOURCES_PER_NODE = 10  # Two links and two ports on each network, and memory


class Fluid:
    def __init__(self, agenda: Agenda, torus: Torus) -> None:
        self._agenda, self._layout, self._route, self._network = agenda, torus.layout, torus.route, Network[int]()
        self._demand = cache(self._demand_of)
        self._numbers: dict[Hashable, int] = defaultdict(count().__next__)  # Of resources
        self._started: Counter[Hashable] = Counter()  # By port
        self._moving: dict[int, tuple[Message, Callable[[], None], Callable[[], None]]] = {}
        self._tags = count()

    def send(self, message: Message, left: Callable[[], None], arrived: Callable[[], None]) -> None:
        """A node deals its messages to its lanes in turn. In a lane, one that is held up holds up those behind it."""
        port = (message.sender, message.network)
        self._started[port] += 1
        self._moving[tag := next(self._tags)] = message, left, arrived
        self._network.start(self._demand(message), (port, self._started[port] % self._layout.lanes), tag)

    def run(self) -> None:
        agenda = self._agenda
        while (due := agenda.due) < inf or self._moving:
            if due <= agenda.now:
                agenda.do_next()
                continue
            elapsed, tags = self._network.progress(due - agenda.now)
            agenda.now = agenda.now + elapsed if tags else due
            for message, left, arrived in map(self._moving.pop, tags):
                agenda.at(agenda.now + self._demand(message).latency, arrived)
                left()

    def _demand_of(self, message: Message) -> Demand:
        """In cycles, where a program's are in seconds."""
        route, busy = self._route(message), np.zeros(_RESOURCES_PER_NODE * self._layout.columns * self._layout.rows)
        for hop in route.hops:
            busy[[self._numbers[each] for each in hop.cycles]] += list(hop.cycles.values())
        return Demand([Use.of("links", busy)], route.latency, 0, message.bytes, {})
