"""Transfers in flight, sharing links, ports and DRAM."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from math import prod
from typing import Generic, TypeVar

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.machine.model import Machine
from dojort.mesh.instructions import Fetch, Store
from dojort.mesh.timing.fairness import fair_speeds
from dojort.mesh.timing.traffic import Route, traffic_of

Tag = TypeVar("Tag", bound=Hashable)

_REMEMBERED = 2**16  # Sets of transfers whose speeds are kept


@dataclass(frozen=True, eq=False)
class Demand:
    """What one transfer asks of the machine."""

    seconds: float  # To drain with the machine to itself
    usage: Array  # The share of each resource that it takes meanwhile
    limit: str
    latency: float
    dram_bytes: float
    noc_bytes: float
    joules: dict[str, float]  # By unit
    route: Route = ()


def rates_of(transfer: Fetch | Store, fabric: Fabric) -> dict[str, Array]:
    """The bytes a second at which each resource serves it, by kind, in the order of `Demand.usage`."""
    machine, cores = fabric.machine, fabric.rows * fabric.columns
    share = 1.0
    if _sharers(transfer) > 1:
        share = machine.noc.reduce_efficiency if isinstance(transfer, Store) else machine.noc.multicast_efficiency
    port_rate = machine.noc.port_rate * share
    if isinstance(transfer, Store) and transfer.combine:  # Each core adds what it passes on.
        dtype = transfer.buffer.dtype
        port_rate = min(port_rate, machine.lanes(dtype) * dtype.bytes * machine.core.clock)
    dram_rate = machine.dram_rate / machine.cores if machine.dram.is_local else machine.dram.rate * machine.dram_devices
    skew = 1.0
    if isinstance(transfer, Fetch) and transfer.indices:  # The rows in demand lie with a few of their owners.
        skew = min(machine.noc.lookup_skew, _row_owners(transfer, machine))
        dram_rate *= machine.dram.random_share / skew
    return {
        "DRAM": np.broadcast_to(dram_rate, cores if machine.dram.is_local else 1),
        "network ports": np.repeat([port_rate / skew, port_rate], cores),
        "links": fabric.link_rates if share / skew == 1 else fabric.link_rates * (share / skew),
    }


def latency_of(transfer: Fetch | Store, route: Route, fabric: Fabric) -> float:
    """The receivers' ready signal crosses the route one way, and then the data the other."""
    machine, home = fabric.machine, transfer.source if isinstance(transfer, Fetch) else transfer.target
    fixed = machine.noc.setup_cycles / machine.core.clock + (home.buffer.space == "dram") * machine.dram.latency
    relays = (_sharers(transfer) - 1).bit_length() * machine.noc.relay_latency
    return fixed + relays + 2 * sum(_span_seconds(fabric, side, *ends) for side, ends in enumerate(route))


def _span_seconds(fabric: Fabric, side: int, start: int, end: int) -> float:
    """Between two logical rows (side 0) or columns (1). An end past those of a ring lies on another lap."""
    arrivals, lap = fabric.arrival_seconds[side], fabric.lap_seconds[side] or 0.0
    laps, at = divmod(end, len(arrivals))
    return float(abs(arrivals[at] + laps * lap - arrivals[start]))


def _sharers(transfer: Fetch | Store) -> int:
    """The cores that get one message of a fetch, or whose parts add up to one of a store."""
    if isinstance(transfer, Store):
        varying: Collection[int] = range(len(transfer.buffer.shape))
    else:
        varying = transfer.access.factors.union(*(view.access.factors for view in transfer.indices))
    return prod(axis.count for axis in transfer.split.axes if axis.factor not in varying)


def _row_owners(fetch: Fetch, machine: Machine) -> int:
    if fetch.source.buffer.space == "dram" and not machine.dram.is_local:
        return 1  # Stripes are shorter than a row, so every row loads all devices.
    dims = {dim for index in fetch.access.indexes if index.lookup is not None for dim in index.dims}
    return prod(axis.count for axis in fetch.source.layout.axes if axis.factor in dims)


def drain(busy: dict[str, Array]) -> tuple[float, Array, str]:
    """A demand's seconds, usage and limit, from the seconds for which it keeps each resource busy."""
    limit = max(busy, key=lambda resource: busy[resource].max())
    seconds = float(busy[limit].max())
    return seconds, (np.concatenate(list(busy.values())) / (seconds or 1)).astype(np.float32), limit


def demand_of(transfer: Fetch | Store, fabric: Fabric) -> Demand:
    energy, traffic = fabric.machine.energy, traffic_of(transfer, fabric)
    link_bytes, port_bytes = fabric.routes @ traffic.links.ravel(), np.ravel([traffic.sent, traffic.received])
    amounts = {"DRAM": traffic.dram, "network ports": port_bytes, "links": link_bytes}
    busy = {kind: amounts[kind] / rates for kind, rates in rates_of(transfer, fabric).items()}
    joules = {
        "SRAM": port_bytes.sum() * energy.sram_byte,
        "links": link_bytes.sum() * energy.link_byte,
        "DRAM": traffic.dram_bytes * energy.dram_byte,
    }
    latency = latency_of(transfer, traffic.route, fabric)
    return Demand(*drain(busy), latency, traffic.dram_bytes, traffic.noc_bytes, joules, traffic.route)


@dataclass(eq=False)
class Job(Generic[Tag]):
    demand: Demand
    tag: Tag
    remaining: float


class Network(Generic[Tag]):
    """Each queue sends its transfers in order. Those at the heads slow each other where they share a resource.

    It keeps no clock, only how long things have left, so the caller can skip steady iterations.
    """

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Job[Tag]]] = defaultdict(deque)
        self._landing: dict[Tag, float] = {}  # Per tag: its last bytes have left, and arrive in this time
        self._speeds: dict[tuple[Demand, ...], list[float]] = {}
        # If set, it is told of each stretch of time: its length, and the tag, demand and speed of what moves in it.
        self.watch: Callable[[float, list[tuple[Tag, Demand, float]]], None] | None = None

    def start(self, demand: Demand, queue: Hashable, tag: Tag) -> None:
        self._queues[queue].append(Job(demand, tag, demand.seconds))

    def backlog(self) -> dict[Job[Tag], float]:
        """What each transfer has left."""
        return {job: job.remaining for queue in self._queues.values() for job in queue}

    def advance(self, seconds: float) -> None:
        while seconds > 0:
            seconds -= self.progress(seconds)[0]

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
        return next((queue for queue in self._queues.values() if any(job.tag in tags for job in queue)), None)

    def progress(self, most: float) -> tuple[float, list[Tag]]:
        """Advances to the next transfer's end, or by `most` if sooner. Gives the time, and the tags that ended."""
        active = [queue for queue in self._queues.values() if queue]
        speeds = self._share(tuple(queue[0].demand for queue in active))
        ends = [queue[0].remaining / speed for queue, speed in zip(active, speeds)]
        elapsed = min([most, *ends])
        if self.watch:
            self.watch(elapsed, [(queue[0].tag, queue[0].demand, speed) for queue, speed in zip(active, speeds)])
        self._landing = {tag: left - elapsed for tag, left in self._landing.items() if left > elapsed}
        ended = []
        for queue, speed, end in zip(active, speeds, ends):
            queue[0].remaining -= elapsed * speed
            if end <= elapsed:
                job = queue.popleft()
                ended.append(job.tag)
                self._landing[job.tag] = max(job.demand.latency, self._landing.get(job.tag, 0.0))
        return elapsed, ended

    def _share(self, demands: tuple[Demand, ...]) -> list[float]:
        if len(demands) < 2:
            return [1.0] * len(demands)
        if demands not in self._speeds:
            if len(self._speeds) == _REMEMBERED:
                self._speeds.clear()
            self._speeds[demands] = fair_speeds(np.array([demand.usage for demand in demands])).tolist()
        return self._speeds[demands]
