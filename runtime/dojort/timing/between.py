"""The time of transfers between bands: a pipeline's links, and the replicas' all-reduces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from dojort.machine.model import Machine
from dojort.program.code import Band
from dojort.program.instructions import Shards

Span = tuple[int, int]  # The rows of cores at its two ends, northern first


@dataclass(frozen=True)
class Exchange:
    """One band's part in a transfer."""

    busy_seconds: float
    latency: float  # From then until the data is in place
    dram_bytes: float
    noc_bytes: float
    hops: int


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

    def send(self, home: Shards, span: Span, band: Band, rivals: Sequence[Span]) -> Exchange:
        """From one band's DRAM to another's. `rivals` are all the spans that carry such sends at the same time."""
        size, machine = _bytes(home), self._machine.band(band.first_row, band.rows)
        routes = self._routes(span, rivals, machine, 1.0, via_dram=True)
        rate, latency = min(routes, key=lambda route: size / min(route[0], machine.dram_rate) + route[1])
        latency += 2 * machine.dram.latency
        return Exchange(size / min(rate, machine.dram_rate), latency, 2 * size, size, span[1] - span[0])

    def all_reduce(self, home: Shards, bands: Sequence[Band], rivals: Sequence[Span]) -> Exchange:
        """A chunked chain between like cores: sums flow south while results flow back north."""
        size, span, in_dram = _bytes(home), span_of(bands), home.buffer.space == "dram"
        machine = self._machine.band(bands[0].first_row, bands[0].rows)
        columns = machine.die_columns * bands[0].mesh.die_columns
        width = home.layout.extent("x") / columns if home.layout.axes or not in_dram else 1.0
        cores = prod(axis.count for axis in home.layout.axes)
        # A band in the middle reads its part and writes the result; its cores take in and pass on both.
        local = 2 * size / (machine.dram_rate if in_dram else cores * machine.noc.port_rate)
        routes = self._routes(span, rivals, machine, width, via_dram=in_dram)
        busy, latency = min(((max(size / rate, local), 2 * latency) for rate, latency in routes), key=sum)
        latency += 2 * in_dram * machine.dram.latency
        passed = 2 * size * (len(bands) - 1) / len(bands)
        return Exchange(busy, latency, 2 * size * in_dram, passed, (span[1] - span[0]) // (len(bands) - 1))

    def _routes(
        self, span: Span, rivals: Sequence[Span], band: Machine, width: float, via_dram: bool
    ) -> list[tuple[float, float]]:
        """(bytes a second, latency) through the mesh and, between DRAM devices, over Ethernet."""
        crossed = np.arange(span[0] + 1, span[1] + 1)
        north, south = np.array(rivals).T[..., None]
        sharers = ((north < crossed) & (crossed <= south)).sum(axis=0)
        setup = band.noc.setup_cycles / band.core.clock
        routes = [
            ((self._rates[crossed] / sharers).min() * width, self.arrivals[span[1]] - self.arrivals[span[0]] + setup)
        ]
        if band.ethernet and via_dram:
            share = band.dram_devices * band.die.rows / self._machine.die.rows
            routes.append((band.ethernet.bandwidth * share, band.ethernet.latency + setup))
        return [(float(rate), float(latency)) for rate, latency in routes]


def span_of(bands: Sequence[Band]) -> Span:
    middles = [band.first_row + band.rows // 2 for band in bands]
    return min(middles), max(middles)


def _bytes(home: Shards) -> int:
    return prod(home.layout.sizes) * home.buffer.dtype.bytes
