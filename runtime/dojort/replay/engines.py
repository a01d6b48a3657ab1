"""Runs each engine's events in order, against one network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from dojort.machine.model import Machine
from dojort.replay.agenda import Agenda
from dojort.replay.fluid import Fluid
from dojort.replay.routers import Routers
from dojort.replay.torus import Torus
from dojort.replay.trace import KERNEL_START, Barrier, Event, Kind, Message, Pause, Trace


def replay_seconds(trace: Trace, machine: Machine, issue_gap: float | None = None) -> float:
    """Until every engine has ended and every message has arrived. `issue_gap` is in cycles."""
    return _Replay(machine, issue_gap).cycles(trace) / machine.core.clock


@dataclass
class _Engine:
    events: Iterator[Event]
    unsent: Counter[Kind] = field(default_factory=Counter)  # Messages whose data has not all left
    under_way: Counter[Kind] = field(default_factory=Counter)  # Those that are not known to have arrived
    blocked: Barrier | None = None


class _Replay:
    def __init__(self, machine: Machine, issue_gap: float | None) -> None:
        self._torus, self._agenda = Torus(machine), Agenda()
        self._network = (Routers if self._torus.lane_bytes else Fluid)(self._agenda, self._torus)
        self._gap = self._torus.layout.issue_gap if issue_gap is None else issue_gap

    def cycles(self, trace: Trace) -> float:
        """From the start of the first kernel."""
        engines = sorted(trace.engines.items())  # How a file interleaves its engines must not decide ties.
        launches = {key: self._torus.launch_cycles(key[0]) for key, events in engines if KERNEL_START in events}
        first = min(launches.values(), default=0)
        for key, events in engines:
            self._agenda.at(launches.get(key, first) - first, self._begin_next, _Engine(iter(events)))
        self._network.run()
        return self._agenda.now

    def _begin_next(self, engine: _Engine) -> None:
        agenda, issued = self._agenda, self._agenda.now + self._gap
        match next(engine.events, None):
            case Pause(gaps):
                agenda.at(agenda.now + gaps * self._gap, self._begin_next, engine)
            case Barrier() as barrier:
                agenda.at(issued, self._wait, engine, barrier)
            case Message(kind) as message:
                engine.unsent[kind] += 1
                engine.under_way[kind] += 1
                ends = (partial(self._count_off, engine, each, kind) for each in (engine.unsent, engine.under_way))
                agenda.at(issued + self._torus.request_cycles(message), self._network.send, message, *ends)
                agenda.at(issued + (kind == "write") * self._torus.layout.write_cycles, self._begin_next, engine)

    def _count_off(self, engine: _Engine, messages: Counter[Kind], kind: Kind) -> None:
        messages[kind] -= 1
        if engine.blocked:
            self._wait(engine, engine.blocked)

    def _wait(self, engine: _Engine, barrier: Barrier) -> None:
        awaited = engine.unsent if barrier.flush else engine.under_way
        engine.blocked = barrier if any(awaited[kind] for kind in barrier.kinds) else None
        if not engine.blocked:
            self._begin_next(engine)
