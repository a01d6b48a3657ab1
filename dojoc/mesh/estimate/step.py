"""A step's critical path through the stages' schedules, with the exchanges between them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from dojoc.mesh.estimate.exchanges import Cost, ExchangeCosts
from dojoc.mesh.estimate.sections import Milestone
from dojoc.mesh.pipeline.pipeline import Partition
from dojort.mesh.instructions import Exchange, Shards

_Landing = tuple[str, int]  # A link's tensor, and the stage that it goes to


class Outline(NamedTuple):
    """A stage's plan, as far as other stages can tell."""

    sections: Sequence[Sequence[Milestone]]
    linked: Mapping[str, Shards]  # By name, the homes of what it exchanges


class _Event(NamedTuple):
    """A milestone that a run stops at."""

    after_start: float
    after_previous: float
    awaits: int | None = None  # A buffer
    receives: _Landing | None = None
    releases: tuple[_Landing, float] | None = None  # With the time until the sender knows
    starts: Sequence[tuple[_Landing | None, Cost]] = ()  # Sends, or a collective, which lands in no other stage
    buffers: tuple[int, ...] = ()  # That those use


class Step:
    def __init__(self, parts: Partition, outlines: Sequence[Outline], costs: ExchangeCosts) -> None:
        self._parts, self._outlines, self._costs = parts, outlines, costs
        self._arrivals: dict[_Landing, deque[float]] = defaultdict(deque)
        self._free_slots = {  # When the sender knows of each
            (link.name, link.target): deque([0.0] * outlines[link.target].linked[link.name].buffer.copies)
            for link in parts.links
        }
        self._end = 0.0

    def seconds(self) -> float:
        """Without its launch. Each stage in turn goes on until it needs data or a slot from another."""
        running = [self._run(stage) for stage, outline in enumerate(self._outlines) if outline.sections]
        while running:
            running = [each for each in running if next(each, False)]
        return self._end

    def _run(self, stage: int) -> Iterator[bool]:
        schedule, events = self._parts.schedule[stage], cache(partial(self._events, stage))
        now, runs = 0.0, Counter(section for section, _ in schedule)
        drained: dict[bool, float] = defaultdict(float)  # Sends have one queue, and collectives another.
        in_use: dict[int | None, float] = {}  # By buffer, until when
        for section, microbatch in schedule:
            start = now
            for event in events(section, microbatch == 0, microbatch == runs[section] - 1):
                now = max(start + event.after_start, now + event.after_previous, in_use.get(event.awaits, 0.0))
                if event.receives:
                    now = max(now, (yield from _taken(self._arrivals[event.receives])))
                if event.releases:
                    self._free_slots[event.releases[0]].append(now + event.releases[1])
                for landing, cost in event.starts:
                    slot = (yield from _taken(self._free_slots[landing])) if landing else 0.0
                    left = drained[not landing] = max(drained[not landing], now, slot) + cost.drain
                    in_use.update(dict.fromkeys(event.buffers, left + (cost.lead if landing else cost.latency)))
                    if landing:
                        self._arrivals[landing].append(left + cost.latency)
        self._end = max([self._end, now, *in_use.values()])

    def _events(self, stage: int, section: int, is_first: bool, is_last: bool) -> list[_Event]:
        found, gap = [], 0.0
        for exchange, after_start, after_previous in self._outlines[stage].sections[section]:
            gap += after_previous
            if not exchange or exchange.acts(is_first, is_last):
                event, gap = _Event(after_start, gap), 0.0
                found.append(self._with(event, stage, exchange) if exchange else event)
        return found

    def _with(self, event: _Event, stage: int, exchange: Exchange) -> _Event:
        home = exchange.home
        if exchange.action == "await":
            return event._replace(awaits=home.buffer.address)
        event = event._replace(buffers=(home.buffer.address, exchange.target.buffer.address))
        if exchange.is_collective:
            return event._replace(starts=[(None, self._costs.collective(stage, exchange))])
        name = next(name for name, its in self._outlines[stage].linked.items() if its.buffer == home.buffer)
        if exchange.action == "receive":
            return event._replace(receives=(name, stage))
        if exchange.action == "release":
            source = next(link.source for link in self._parts.links if (link.target, link.name) == (stage, name))
            return event._replace(releases=((name, stage), self._costs.signal(source, stage)))
        targets = [link.target for link in self._parts.links if (link.source, link.name) == (stage, name)]
        sends = [((name, to), self._costs.send(stage, home, to, self._outlines[to].linked[name])) for to in targets]
        return event._replace(starts=sends)


def _taken(times: deque[float]) -> Generator[bool, None, float]:
    """The oldest. Other stages run until there is one, which their rings' sizes ensure."""
    while not times:
        yield True
    return times.popleft()
