"""The time of transfers between regions: a pipeline's links, and the replicas' all-reduces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import borders_of, hop_seconds
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, Rectangle
from dojort.mesh.code import Region
from dojort.mesh.instructions import Shards

Hop = tuple[Region, Region]
Leg = tuple[int, slice, Array]  # Down (0) or across (1), the lines of cores that it takes, and the borders it crosses


@dataclass(frozen=True)
class Exchange:
    """One region's part in a transfer."""

    busy_seconds: float
    latency: float  # From then until the data is in place
    dram_bytes: float
    noc_bytes: float
    hops: int
    lead: float = 0.0  # The part of the latency that passes before the data has left


@dataclass(frozen=True)
class Way:
    """Through the mesh, for a tensor that is spread over whole regions."""

    rates: tuple[float, float]  # Of its slowest legs down and across
    seconds: float
    hops: int


class Between:
    """Data goes from the middle of one region to that of another: down the columns of the one, then along the rows."""

    def __init__(self, floorplan: Floorplan) -> None:
        self._floorplan, self._machine = floorplan, floorplan.machine
        machine, die, tile = self._machine, self._machine.die, self._machine.tile
        self._is_live = np.ones((machine.height, machine.width), bool)
        for x, y in machine.dead_dies:
            self._is_live[Rectangle(x * die.columns, y * die.rows, die.columns, die.rows).cells] = False
        self._weakests: dict[int, Machine] = {}
        self._borders = borders_of(machine)
        self._rates = [
            np.minimum(np.take([np.inf, die.edge_bandwidth, tile.edge_bandwidth], at) / side, machine.noc.link_rate)
            for at, side in zip(self._borders, (die.columns, die.rows))
        ]
        self._delays = [hop_seconds(machine)[at] for at in self._borders]

    def sharers(self, hops: Sequence[Hop]) -> Array:
        """(down or across, y, x): how many of these hops take each link."""
        counts = np.zeros((2, *self._is_live.shape), np.int16)
        for axis, lines, crossed in (leg for hop in hops for leg in self._legs(hop)):
            _along(counts[axis], axis)[crossed, lines] += 1
        return counts

    def way(self, hops: Sequence[Hop], sharers: Array, total: Callable[[list[float]], float]) -> Way:
        """The `total` of the hops' latencies is their sum in a chain, and their maximum side by side."""
        rates, seconds, length = [np.inf, np.inf], [], 0
        for hop in hops:
            seconds.append(0.0)
            for axis, lines, crossed in self._legs(hop):
                is_live, width = _along(self._is_live, axis), lines.stop - lines.start
                live = open_lines = is_live[crossed, lines].sum(axis=1)
                if not live.all():  # What dead dies would carry goes round them, and shares the links there.
                    open_lines = np.where(live, live, np.clip(is_live[crossed].sum(axis=1), 1e-3, width) / 2)
                crowd = _along(sharers[axis], axis)[crossed, lines].max(axis=1)
                rates[axis] = min(rates[axis], float((self._rates[axis][crossed] * open_lines / crowd).min()))
                detours = np.count_nonzero((live < width) & (self._borders[axis][crossed] > 0))
                seconds[-1] += float(self._delays[axis][crossed].sum() + 2 * detours * self._machine.die.edge_latency)
                length += len(crossed)
        return Way((rates[0], rates[1]), total(seconds), length // len(hops))

    def send(
        self, home: Shards, target: Shards, sources: Sequence[Region], targets: Sequence[Region], way: Way
    ) -> Exchange:
        """From one region's DRAM to another's."""
        size, region, ends = _bytes(home), sources[0], [self._weakest(each) for each in (sources, targets)]
        own, local = ends[0], min(_dram_rate(home, ends[0]), ends[1].dram_rate)
        routes = self._routes(way, home, region, own, local)
        routes[0] = (routes[0][0], routes[0][1] + _dies_across(home, target, region, own) * own.die.edge_latency)
        rate, latency = min(routes, key=lambda route: size / route[0] + route[1])
        # The latency of a region's DRAM includes the way there and back, which this data goes only once.
        near = self._machine.dram.latency
        latency += sum(end.dram.latency + near for end in ends) / 2
        lead = own.noc.setup_cycles / own.core.clock + (own.dram.latency + near) / 2
        return Exchange(size / rate, latency, 2 * size, size, way.hops, lead)

    def all_reduce(self, home: Shards, regions: Sequence[Region], way: Way) -> Exchange:
        """A chunked chain between like cores: sums flow one way while results flow back."""
        size, in_dram, own = _bytes(home), home.buffer.space == "dram", self._weakest(regions)
        # A region's DRAM both gives its part and takes the result. A core's port does the two at once.
        local = _dram_rate(home, own) / 2 if in_dram else _holders(home) * own.noc.port_rate
        routes = self._routes(way, home, regions[0], own, local)
        busy, latency = min(((size / rate, 2 * latency) for rate, latency in routes), key=sum)
        latency += in_dram * (own.dram.latency + self._machine.dram.latency)
        return Exchange(busy, latency, 2 * size * in_dram, 2 * size * (len(regions) - 1) / len(regions), way.hops)

    def _weakest(self, regions: Sequence[Region]) -> Machine:
        if id(regions) not in self._weakests:
            self._weakests[id(regions)] = self._floorplan.weakest(regions)
        return self._weakests[id(regions)]

    def _legs(self, hop: Hop) -> Iterator[Leg]:
        source, target = hop
        for axis, lines in enumerate((source.cells[1], target.cells[0])):
            start, end, lap = source.middle[1 - axis], target.middle[1 - axis], len(self._borders[axis])
            if self._machine.wraps[axis]:
                end += lap * round((start - end) / lap)
            if start != end:
                yield axis, lines, np.arange(min(start, end) + 1, max(start, end) + 1) % lap

    def _routes(self, way: Way, home: Shards, region: Region, own: Machine, local: float) -> list[tuple[float, float]]:
        """(bytes a second, latency) through the mesh and, between DRAM devices, over Ethernet. `local` caps both."""
        setup, via_dram = own.noc.setup_cycles / own.core.clock, home.buffer.space == "dram"
        rate = min(rate * _width(home, region, own, side) for rate, side in zip(way.rates, ("x", "y")))
        if via_dram and not own.dram.is_local:  # It enters the mesh by the links at the ends of the region's rows.
            rate = min(rate, own.height * own.dram_sides * own.noc.link_rate)
        routes = [(rate, way.seconds + setup)]
        if own.ethernet and via_dram:
            routes.append((own.ethernet.bandwidth * own.dram_devices, own.ethernet.latency + setup))
        return [(float(min(rate, local)), float(latency)) for rate, latency in routes]


def _along(cells: Array, axis: int) -> Array:
    """A view of [y, x] as [border, line]."""
    return cells.T if axis else cells


def _holders(home: Shards) -> int:
    return prod(axis.count for axis in home.layout.axes)


def _dram_rate(home: Shards, own: Machine) -> float:
    """Where each core has DRAM of its own, only that of the tensor's holders helps."""
    return own.dram_rate * _holders(home) / own.cores if own.dram.is_local else own.dram_rate


def _width(home: Shards, region: Region, machine: Machine, side: str) -> float:
    """The share of a region's columns ("x") or rows that the tensor can take: those of its holders."""
    if home.buffer.space == "dram" and not machine.dram.is_local:
        return 1.0
    extent, per_die, dies = (
        (home.layout.extent("x"), region.mesh.die_columns, machine.die_columns)
        if side == "x"
        else (home.layout.extent("y"), region.mesh.die_rows, machine.die_rows)
    )
    return (-(-extent // per_die) if machine.die.shared_edges else extent / per_die) / dies


def _dies_across(home: Shards, target: Shards, region: Region, machine: Machine) -> int:
    """The edges that a link crosses along its rows: out to every column and back, or from one layout to another."""
    if not machine.dram.is_local:
        columns = min(machine.die_columns * machine.die.columns, _bytes(home) // machine.noc.packet)
        return 2 * (max(columns - 1, 0) // machine.die.columns)
    dies = (max(home.layout.extent("x"), target.layout.extent("x")) - 1) // region.mesh.die_columns
    return 0 if home.layout == target.layout else min(dies, machine.die_columns // 2) if machine.wraps[1] else dies


def _bytes(home: Shards) -> int:
    return prod(home.layout.sizes) * home.buffer.dtype.bytes
