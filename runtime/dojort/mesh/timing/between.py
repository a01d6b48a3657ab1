"""The time of transfers between bands: a pipeline's links, and the replicas' all-reduces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from dojort.machine.model import Machine
from dojort.mesh.code import Band
from dojort.mesh.instructions import Shards

Span = tuple[int, int]  # The rows of cores at its two ends, northern first


@dataclass(frozen=True)
class Exchange:
    """One band's part in a transfer."""

    busy_seconds: float
    latency: float  # From then until the data is in place
    dram_bytes: float
    noc_bytes: float
    hops: int
    lead: float = 0.0  # The part of the latency that passes before the data has left


class Spine:
    """The machine seen from north to south. Bands are full width, so traffic between them uses every column's links."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        die, tile = machine.die, machine.tile
        row = np.arange(machine.die_rows * die.rows)
        on_machine = row + machine.system.slice_row * die.rows
        border = (on_machine % die.rows == 0).astype(int) + (on_machine % (die.rows * tile.rows) == 0)
        per_die = np.minimum(
            np.take([np.inf, die.edge_bandwidth, tile.edge_bandwidth], border), die.columns * machine.noc.link_rate
        )
        dead = np.bincount([y for _, y in machine.dead_dies], minlength=machine.die_rows)[row // die.rows]
        # A dead die's share goes round it, through the dies beside it.
        self._rates = per_die * np.maximum(machine.die_columns - dead, 1e-3)
        delays = np.take([machine.noc.hop_cycles / machine.core.clock, die.edge_latency, tile.edge_latency], border)
        self.arrivals = np.cumsum(delays + 2 * die.edge_latency * (dead > 0) * (border > 0))

    def send(self, home: Shards, target: Shards, span: Span, band: Band, rivals: Sequence[Span]) -> Exchange:
        """From one band's DRAM to another's. `rivals` are all the spans that carry such sends at the same time."""
        size, machine = _bytes(home), self._machine.band(band.first_row, band.rows)
        routes = self._routes(span, rivals, machine, _width(home, band, machine), _dram_rate(home, machine))
        routes[0] = (routes[0][0], routes[0][1] + _dies_across(home, target, band, machine) * machine.die.edge_latency)
        rate, latency = min(routes, key=lambda route: size / route[0] + route[1])
        latency += 2 * machine.dram.latency
        lead = machine.noc.setup_cycles / machine.core.clock + machine.dram.latency
        return Exchange(size / rate, latency, 2 * size, size, span[1] - span[0], lead)

    def all_reduce(self, home: Shards, bands: Sequence[Band], rivals: Sequence[Span]) -> Exchange:
        """A chunked chain between like cores: sums flow south while results flow back north."""
        size, span, in_dram = _bytes(home), span_of(bands), home.buffer.space == "dram"
        machine = self._machine.band(bands[0].first_row, bands[0].rows)
        # A band's DRAM both gives its part and takes the result. A core's port does the two at once.
        local = _dram_rate(home, machine) / 2 if in_dram else _holders(home) * machine.noc.port_rate
        routes = self._routes(span, rivals, machine, _width(home, bands[0], machine), local, via_dram=in_dram)
        busy, latency = min(((size / rate, 2 * latency) for rate, latency in routes), key=sum)
        latency += 2 * in_dram * machine.dram.latency
        passed = 2 * size * (len(bands) - 1) / len(bands)
        return Exchange(busy, latency, 2 * size * in_dram, passed, (span[1] - span[0]) // (len(bands) - 1))

    def _routes(
        self, span: Span, rivals: Sequence[Span], band: Machine, width: float, local: float, via_dram: bool = True
    ) -> list[tuple[float, float]]:
        """(bytes a second, latency) through the mesh and, between DRAM devices, over Ethernet. `local` caps both."""
        crossed = np.arange(span[0] + 1, span[1] + 1)
        north, south = np.array(rivals).T[..., None]
        sharers = ((north < crossed) & (crossed <= south)).sum(axis=0)
        setup = band.noc.setup_cycles / band.core.clock
        rate = (self._rates[crossed] / sharers).min() * width
        if via_dram and not band.dram.is_local:  # It enters the mesh by the links at the ends of the band's rows.
            rate = min(rate, band.die_rows * band.die.rows * band.dram_sides * band.noc.link_rate)
        routes = [(rate, self.arrivals[span[1]] - self.arrivals[span[0]] + setup)]
        if band.ethernet and via_dram:
            share = band.dram_devices * band.die.rows / self._machine.die.rows
            routes.append((band.ethernet.bandwidth * share, band.ethernet.latency + setup))
        return [(float(min(rate, local)), float(latency)) for rate, latency in routes]


def span_of(bands: Sequence[Band]) -> Span:
    middles = [band.first_row + band.rows // 2 for band in bands]
    return min(middles), max(middles)


def _holders(home: Shards) -> int:
    return prod(axis.count for axis in home.layout.axes)


def _dram_rate(home: Shards, band: Machine) -> float:
    """Where each core has DRAM of its own, only that of the tensor's holders helps."""
    return band.dram_rate * _holders(home) / band.cores if band.dram.is_local else band.dram_rate


def _width(home: Shards, band: Band, machine: Machine) -> float:
    """The share of the links down the machine that the tensor can take: those in its holders' columns."""
    if home.buffer.space == "dram" and not machine.dram.is_local:
        return 1.0
    if machine.die.shared_edges:
        return -(-home.layout.extent("x") // band.mesh.die_columns) / machine.die_columns
    return home.layout.extent("x") / (machine.die_columns * band.mesh.die_columns)


def _dies_across(home: Shards, target: Shards, band: Band, machine: Machine) -> int:
    """The edges that a link crosses along its rows: out to every column and back, or from one layout to another."""
    if not machine.dram.is_local:
        columns = min(machine.die_columns * machine.die.columns, _bytes(home) // machine.noc.packet)
        return 2 * (max(columns - 1, 0) // machine.die.columns)
    dies = (max(home.layout.extent("x"), target.layout.extent("x")) - 1) // band.mesh.die_columns
    return 0 if home.layout == target.layout else min(dies, machine.die_columns // 2) if machine.wraps[1] else dies


def _bytes(home: Shards) -> int:
    return prod(home.layout.sizes) * home.buffer.dtype.bytes
