"""What the machine's topology makes of a send between two regions, or of a collective among several."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import borders_of, hop_seconds
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, Rectangle
from dojort.mesh.code import Region
from dojort.mesh.instructions import Exchange, Shards
from dojort.mesh.split import Side
from dojort.mesh.timing.demand import is_at_edge

_SIDES: tuple[Side, Side] = "y", "x"

Hop = tuple[Region, Region]
Flow = tuple[tuple[int, int], list[Hop], float]  # The stages at its ends, its hops, and the bytes over each in a step
Leg = tuple[int, slice, Array]  # Down (0) or across (1), the lines of cores that it takes, and the borders it crosses


@dataclass(frozen=True)
class Passage:
    """One region's part in an exchange."""

    seconds: float  # For which it holds its queue
    latency: float  # From then until the data is in place
    dram_bytes: float
    noc_bytes: float
    hops: int
    loads: dict[str, float]  # The seconds for which it takes each kind of the region's resources
    target_loads: dict[str, float] = field(default_factory=dict)  # Likewise at the other end of a send
    lead: float = 0.0  # The part of the latency that passes before the data has left
    signal: float = 0.0  # For word of a free slot to reach the sender
    meshed_bytes: float = 0.0  # That cross the links of its way, in one direction


class _Route(NamedTuple):
    rate: float
    latency: float
    is_meshed: bool = True  # Or else it goes over Ethernet.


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

    def crossing_seconds(self, regions: Sequence[Sequence[Region]], flows: Sequence[Flow]) -> list[float]:
        """By stage, for how long the flows of other stages take the busiest link of its `regions`."""
        owners, seconds = np.full(self._is_live.shape, -1, np.int16), np.zeros((2, 2, *self._is_live.shape), np.float32)
        for number, region in ((number, region) for number, own in enumerate(regions) for region in own):
            owners[region.cells] = number
        for ends, hops, size in flows:
            for hop in hops:
                for axis, lines, crossed in self._legs(hop):
                    owner = _along(owners, axis)[crossed, lines]
                    is_other = (owner != ends[0]) & (owner != ends[1])
                    each = size / (lines.stop - lines.start) / self._rates[axis][crossed, None] * is_other
                    way = int(hop[0].middle[1 - axis] < hop[1].middle[1 - axis])
                    _along(seconds[way, axis], axis)[crossed, lines] += each
        return [max(float(seconds[:, :, *region.cells].max()) for region in own) for own in regions]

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
    ) -> Passage:
        size, region, (own, other) = _bytes(home), sources[0], (self._weakest(each) for each in (sources, targets))
        loads, target_loads = _loads([home], own), _loads([target], other)
        routes = self._routes(way, [(home, region, own), (target, targets[0], other)])
        across = _dies_across(home, target, region, own) * own.die.edge_latency
        routes[0] = routes[0]._replace(latency=routes[0].latency + across)
        least = max(*loads.values(), *target_loads.values())
        route = min(routes, key=lambda route: max(size / route.rate, least) + route.latency)
        links = {"links": size / route.rate * route.is_meshed}
        reading, writing = self._access_seconds(home, own), self._access_seconds(target, other)
        lead = own.setup_seconds + own.software_seconds(size / _holders(home)) + reading
        return Passage(
            max(size / route.rate, least),
            lead + route.latency + writing,
            _dram_bytes([home, target]),
            size,
            way.hops,
            loads | links,
            target_loads | links,
            lead=lead,
            signal=way.seconds,
            meshed_bytes=size * route.is_meshed,
        )

    def collective(self, exchange: Exchange, regions: Sequence[Region], way: Way) -> Passage:
        """A chunked chain between like cores. An all-reduce's sums flow one way while its results flow back.

        Each shard is summed towards its replica from both ends, or spreads from there. So the links at the two ends
        carry all shards but one.
        """
        homes, own, others = exchange.whole_and_shard, self._weakest(regions), 1 - 1 / len(regions)
        size, trips = _bytes(homes[0]), 2 if exchange.action == "allreduce" else 1
        share, loads = 1 if trips == 2 else others, _loads(homes, own)
        crossing = size * share
        routes = self._routes(way, [(homes[0], regions[0], own)], share)[: None if _dram_bytes(homes[1:]) else 1]
        least = max(loads.values())
        route = min(routes, key=lambda route: max(crossing / route.rate, least) + trips * route.latency)
        latency = trips * route.latency + sum(self._access_seconds(home, own) for home in homes)
        latency += own.setup_seconds + trips * own.software_seconds(size / _holders(homes[0]))
        if exchange.result and route.is_meshed:
            latency += _dies_across(*homes, regions[0], own) * own.die.edge_latency
        loads["links"] = crossing / route.rate * route.is_meshed
        if exchange.action != "allgather" and route.is_meshed:
            loads["network ports"] = max(loads["network ports"], crossing / _adding_rate(homes[0], own))
        passage = Passage(max(loads.values()), latency, _dram_bytes(homes), trips * size * others, way.hops, loads)
        return replace(passage, meshed_bytes=crossing * route.is_meshed)

    def _access_seconds(self, home: Shards, own: Machine) -> float:
        """The latency of a region's DRAM includes the way there and back, which this data goes only once."""
        return (own.dram.latency + self._machine.dram.latency) / 2 if home.buffer.space == "dram" else 0.0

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

    def _routes(self, way: Way, ends: Sequence[tuple[Shards, Region, Machine]], share: float = 1.0) -> list[_Route]:
        """Through the mesh and, between DRAM devices, over Ethernet, for that share of a tensor that is read whole."""
        own = ends[0][2]
        rates = [rate * _width(*end, side) for end in ends for rate, side in zip(way.rates, ("x", "y"))]
        if own.is_network:  # Each device has links of its own.
            rates = [way.rates[0] * _holders(home) / machine.cores for home, _, machine in ends]
        in_dram = [machine for home, _, machine in ends if home.buffer.space == "dram"]
        # From the edge it enters the mesh by the links at the ends of the region's rows.
        for each in (each for each in in_dram if not each.dram.is_local):
            rows, devices = each.height * each.dram_sides * each.noc.link_rate, each.dram.link_rate * each.dram_devices
            rates.append(share * min(rows, devices))
        routes = [_Route(float(min(rates)), way.seconds)]
        if own.ethernet and len(in_dram) == len(ends):
            routes.append(_Route(own.ethernet.bandwidth * own.dram_devices, own.ethernet.latency, False))
        return routes


def _along(cells: Array, axis: int) -> Array:
    """A view of [y, x] as [border, line]."""
    return cells.T if axis else cells


def _holders(home: Shards) -> int:
    return prod(axis.count for axis in home.layout.axes)


def _loads(homes: Sequence[Shards], own: Machine) -> dict[str, float]:
    """To read one of them and write the other. DRAM does the two in turn, and a core's port does them at once."""
    at_ports = (_bytes(each) / _holders(each) / own.noc.port_rate for each in homes if each.buffer.space == "sram")
    in_dram = (_bytes(each) / _dram_rate(each, own) for each in homes if each.buffer.space == "dram")
    return {"DRAM": sum(in_dram), "network ports": max(at_ports, default=0.0)}


def _adding_rate(home: Shards, own: Machine) -> float:
    """Each core adds what it passes on. What lies at the edge is spread over them all."""
    adders, dtype = own.cores if is_at_edge(home, own) else _holders(home), home.buffer.dtype
    return adders * own.lanes(dtype) * dtype.bytes * own.core.clock


def _dram_bytes(homes: Sequence[Shards]) -> int:
    return sum(_bytes(home) for home in homes if home.buffer.space == "dram")


def _dram_rate(home: Shards, own: Machine) -> float:
    """Where each core has DRAM of its own, only that of the tensor's holders helps. Routes count an edge's links."""
    return own.dram_rate * _holders(home) / own.cores if own.dram.is_local else own.dram.rate * own.dram_devices


def _width(home: Shards, region: Region, machine: Machine, side: str) -> float:
    """The share of a region's columns ("x") or rows that the tensor can take: those of its holders."""
    if is_at_edge(home, machine):
        return 1.0
    extent, per_die, dies = (
        (home.layout.extent("x"), region.mesh.die_columns, machine.die_columns)
        if side == "x"
        else (home.layout.extent("y"), region.mesh.die_rows, machine.die_rows)
    )
    return (-(-extent // per_die) if machine.die.shared_edges else extent / per_die) / dies


def _dies_across(home: Shards, target: Shards, region: Region, machine: Machine) -> int:
    """The edges that a link crosses within its regions: out to every column and back, or from one layout to another."""
    if not machine.dram.is_local and "dram" in (home.buffer.space, target.buffer.space):
        columns = min(machine.die_columns * machine.die.columns, _bytes(home) // machine.noc.packet)
        return 2 * (max(columns - 1, 0) // machine.die.columns)
    if machine.is_network:
        return int(home.layout != target.layout and machine.cores > 1)
    edges, per_die = 0, (region.mesh.die_rows, region.mesh.die_columns)
    for side, cores, dies, wraps in zip(_SIDES, per_die, (machine.die_rows, machine.die_columns), machine.wraps):
        edges += min((max(home.layout.extent(side), target.layout.extent(side)) - 1) // cores, dies // (1 + wraps))
    return edges * (home.layout != target.layout)


def _bytes(home: Shards) -> int:
    return prod(home.layout.sizes) * home.buffer.dtype.bytes
