"""Event-driven links. A message is cut into bursts, which queue at every link of its route."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple


class Sizes(NamedTuple):
    """A burst as each kind of link measures it."""

    wire: float  # Bytes, with at least a packet
    stored: float  # Bytes in DRAM
    sums: float  # Operations of 32-bit lanes that add it to another


WIRE, STORED, SUMS = range(3)

# Called with each sink of a message, and the time by which all of it is there
Arrive = Callable[[int, float], None]


@dataclass(eq=False, slots=True)
class Link:
    """Whatever serves one burst at a time: a wire, a core's port, a DRAM device, or an adder.

    Channels with bursts waiting get equal shares (start-time fair queueing). Of a region's bursts that wait in one
    channel, those of the earlier instruction go first, although its ready signal may have held them back.
    """

    rate: float
    latency: float = 0.0
    measure: int = WIRE
    free_at: float = 0.0
    waiting: list[Any] = field(default_factory=list)  # A turn for each burst, with the queue that it is in
    queues: dict[Hashable, list[Any]] = field(default_factory=dict)  # By channel and region
    served: float = 0.0  # The start mark of the burst last served
    marks: dict[str, float] = field(default_factory=dict)  # Where each channel's next burst starts


@dataclass(eq=False, slots=True)
class Leg:
    """A stretch of a route. A burst enters it once all `inputs` have brought theirs, and leaves into all `onward`."""

    links: tuple[Link, ...]
    onward: Sequence[Leg] = ()
    inputs: int = 1
    sink: int | None = None  # Whom its end is reported as
    early: float = 0.0  # The report leaves out this latency


class Lane(NamedTuple):
    """One of a message's alternative routes, and the share of the bytes that it takes."""

    entries: Sequence[Leg]
    share: float = 1.0
    device: Hashable = None  # The DRAM device at its end
    distances: tuple[tuple[int, float], ...] = ()  # Each worker, and how long a signal between it and the owner takes


@dataclass(eq=False, slots=True)
class _Message:
    channel: str
    region: Hashable
    position: int
    bursts: int
    arrive: Arrive
    landed: dict[int, tuple[int, float]] = field(default_factory=dict)  # Per sink: so many bursts, by this time


@dataclass(eq=False, slots=True)
class _Burst:
    message: _Message
    sizes: Sizes
    joins: dict[Leg, tuple[int, float, float]] = field(default_factory=dict)


# A burst's head reaches the link numbered so in a leg, and its tail will at that time; or a link comes free.
_Event = tuple[Leg, int, _Burst, float] | Link


class _Calendar(dict[float, list[_Event]]):
    """Events by their time, in the order in which they were made."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __missing__(self, seconds: float) -> list[_Event]:
        heappush(self.times, seconds)
        return self.setdefault(seconds, [])


class Network:
    """Routers cut through: a burst's head moves on after a link's latency, while its tail is still arriving."""

    def __init__(self, packet: int) -> None:
        self.packet = packet
        self.crossings = 0  # Of a link by a burst
        self._calendar = _Calendar()
        self._launches: dict[float, list[tuple[tuple[int, ...], _Event]]] = {}
        self._serial = count()

    def send(
        self,
        seconds: float,
        bursts: Sequence[tuple[Lane, Sizes]],
        channel: str,
        arrive: Arrive,
        turn: tuple[int, int],
        region: Hashable = None,
    ) -> None:
        """Messages that start together go in the order of `turn`. Those with the same `turn[0]` take turns by burst."""
        message = _Message(channel, region, turn[0], len(bursts), arrive)
        self._calendar[seconds] += []
        launches = self._launches.setdefault(seconds, [])
        for at, (lane, sizes) in enumerate(bursts):
            burst = _Burst(message, sizes)
            launches += [((turn[0], at, turn[1]), (leg, 0, burst, seconds)) for leg in lane.entries]

    def run(self, interruptions: Sized = ()) -> bool:
        """Handles events until there is something in `interruptions`. False if it runs out of events first."""
        calendar = self._calendar
        while calendar.times and not interruptions:
            now = heappop(calendar.times)
            events = calendar.pop(now)
            if now in self._launches:
                events += [event for _, event in sorted(self._launches.pop(now), key=itemgetter(0))]
            self._handle(now, events)
        return bool(interruptions)

    def _handle(self, now: float, events: Sequence[_Event]) -> None:
        calendar = self._calendar
        for event in events:
            if isinstance(event, tuple):
                leg, at, burst, tail = event
                link = leg.links[at]
                if link.waiting or link.free_at > now:
                    if not link.waiting:
                        calendar[link.free_at].append(link)
                    channel = burst.message.channel
                    mark = max(link.served, link.marks.get(channel, 0.0))
                    link.marks[channel] = mark + burst.sizes[link.measure]
                    queue, serial = link.queues.setdefault((channel, burst.message.region), []), next(self._serial)
                    heappush(queue, (burst.message.position, serial, event))
                    heappush(link.waiting, (mark, serial, queue))
                    continue
            else:
                link = event
                link.served, _, queue = heappop(link.waiting)
                leg, at, burst, tail = heappop(queue)[-1]
            self.crossings += 1
            link.free_at = end = now + burst.sizes[link.measure] / link.rate
            if link.waiting:
                calendar[end].append(link)
            tail = (tail if tail > end else end) + link.latency
            if at + 1 < len(leg.links):
                calendar[now + link.latency].append((leg, at + 1, burst, tail))
            else:
                self._leave(leg, burst, now + link.latency, tail)

    def _leave(self, leg: Leg, burst: _Burst, head: float, tail: float) -> None:
        if leg.sink is not None:
            message = burst.message
            bursts, latest = message.landed.get(leg.sink, (0, 0.0))
            message.landed[leg.sink] = bursts, latest = bursts + 1, max(latest, tail - leg.early)
            if bursts == message.bursts:
                message.arrive(leg.sink, latest)
        for onward in leg.onward:
            first, last = head, tail
            if onward.inputs > 1:
                inputs, first, last = burst.joins.get(onward, (0, 0.0, 0.0))
                burst.joins[onward] = inputs, first, last = inputs + 1, max(first, head), max(last, tail)
                if inputs < onward.inputs:
                    continue
            if onward.links:
                self._calendar[first].append((onward, 0, burst, last))
            else:
                self._leave(onward, burst, first, last)
