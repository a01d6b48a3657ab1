"""Transfers in flight, sharing links, ports and DRAM."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.mesh.instructions import Fetch, Store
from dojort.mesh.timing.fairness import fair_speeds
from dojort.mesh.timing.traffic import traffic_of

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


def rates_of(transfer: Fetch | Store, fabric: Fabric) -> dict[str, Array]:
    """The bytes a second at which each resource serves it, by kind, in the order of `Demand.usage`."""
    machine, cores = fabric.machine, fabric.rows * fabric.columns
    port_rate = machine.noc.port_rate
    if isinstance(transfer, Store) and transfer.combine:  # Each core adds what it passes on.
        dtype = transfer.buffer.dtype
        port_rate = min(port_rate, machine.lanes(dtype) * dtype.bytes * machine.core.clock)
    dram_rate = machine.dram_rate / machine.cores if machine.dram.is_local else machine.dram.rate * machine.dram_devices
    return {
        "DRAM": np.broadcast_to(dram_rate, cores if machine.dram.is_local else 1),
        "network ports": np.broadcast_to(port_rate, 2 * cores),
        "links": fabric.link_rates,
    }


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
    return Demand(*drain(busy), traffic.latency, traffic.dram_bytes, traffic.noc_bytes, joules)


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
