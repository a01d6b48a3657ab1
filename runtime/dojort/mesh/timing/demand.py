"""What one transfer asks of the machine: the bytes that it puts on each resource, and the time that they take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.machine.model import Machine
from dojort.mesh.instructions import Fetch, Shards, Store, looked_up_factors, wire_type
from dojort.mesh.timing.traffic import Route, traffic_of


class Use(NamedTuple):
    """A transfer keeps each of some resources busy for `amounts * costs * scale` seconds."""

    kind: str
    amounts: Array
    scale: float
    costs: Array | None  # The same for all transfers
    longest: float
    busiest: int

    @staticmethod
    def of(kind: str, amounts: Array, scale: float = 1.0, costs: Array | None = None) -> Use:
        seconds = amounts if costs is None else amounts * costs
        busiest = int(seconds.argmax())
        return Use(kind, amounts, scale, costs, float(seconds[busiest]) * scale, busiest)

    def seconds(self, at: Array | slice) -> Array:
        """Of those resources."""
        seconds = self.amounts[at].astype(float) * self.scale
        return seconds if self.costs is None else seconds * self.costs[at]


@dataclass(frozen=True, eq=False)
class Demand:
    uses: Sequence[Use]  # Of the same resources, in the same order, for all transfers
    latency: float
    dram_bytes: float
    noc_bytes: float
    joules: dict[str, float]  # By unit
    copying: float = 0.0  # For which it keeps the cores from computing
    signal: float = 0.0  # The part of the latency for which the receivers' ready signal is under way
    at_edge: str = ""  # Its kind, if its home is the DRAM at the edge
    seconds: float = field(init=False)  # To drain with the machine to itself
    limit: str = field(init=False)

    def __post_init__(self) -> None:
        busiest = max(self.uses, key=lambda use: use.longest)
        vars(self).update(seconds=busiest.longest, limit=busiest.kind)

    def busy_seconds(self) -> dict[str, Array]:
        """For how long each resource is busy, by kind."""
        by_kind: dict[str, list[Array]] = {}
        for use in self.uses:
            by_kind.setdefault(use.kind, []).append(use.seconds(slice(None)))
        return {kind: np.concatenate(parts) for kind, parts in by_kind.items()}


@dataclass(frozen=True, eq=False)
class Load:
    """A transfer's traffic on the physical machine. It is dear to count, and no rate or latency changes it."""

    dram: Array
    sent: Array
    received: Array
    links: Array
    totals: tuple[float, float, float]  # In DRAM, at ports and on links
    noc_bytes: float
    route: Route


def load_of(transfer: Fetch | Store, fabric: Fabric) -> Load:
    traffic = traffic_of(transfer, fabric)
    amounts = (traffic.dram, traffic.sent, traffic.received, fabric.routes @ traffic.links.ravel())
    dram, sent, received, links = (each.ravel().astype(np.float32) for each in amounts)
    totals = traffic.dram_bytes, float(traffic.sent.sum() + traffic.received.sum()), float(amounts[-1].sum())
    return Load(dram, sent, received, links, totals, traffic.noc_bytes, traffic.route)


def demand_of(transfer: Fetch | Store, fabric: Fabric, load: Load | None = None) -> Demand:
    machine, load = fabric.machine, load or load_of(transfer, fabric)
    sharers, share, skew = _sharers(transfer), 1.0, 1.0
    if sharers > 1:
        share = machine.noc.reduce_efficiency if isinstance(transfer, Store) else machine.noc.multicast_efficiency
    port_rate = machine.noc.port_rate * share
    if isinstance(transfer, Store) and transfer.combine:  # Each core adds what it passes on.
        dtype = transfer.buffer.dtype
        padding = float(load.sent.sum()) / load.noc_bytes if load.noc_bytes else 1.0  # Nothing adds that.
        port_rate = min(port_rate, machine.lanes(dtype) * dtype.bytes * machine.core.clock * padding)
    dram_rate = machine.dram_rate / machine.cores if machine.dram.is_local else machine.dram.rate * machine.dram_devices
    # The rows in demand lie with a few of their owners.
    if transfer.indices and (isinstance(transfer, Store) or transfer.access.looks_up_rows):
        skew = min(machine.noc.lookup_skew, _row_owners(transfer, machine))
        dram_rate *= machine.dram.random_share / skew
    uses = (
        Use.of("DRAM", load.dram, 1 / dram_rate),
        Use.of("network ports", load.sent, (skew if isinstance(transfer, Fetch) else 1) / port_rate),
        Use.of("network ports", load.received, (skew if isinstance(transfer, Store) else 1) / port_rate),
        Use.of("links", load.links, skew / share / machine.noc.link_rate, fabric.link_costs),
    )
    energy, (in_dram, at_ports, on_links) = machine.energy, load.totals
    joules = {
        "SRAM": at_ports * energy.sram_byte,
        "links": on_links * energy.link_byte,
        "DRAM": in_dram * energy.dram_byte,
    }
    # The receivers' ready signal crosses the longest route one way, and then the data the other.
    signal = _route_seconds(load.route, fabric)
    latency = _starting_seconds(transfer, sharers, machine) + 2 * signal
    if on_links:
        latency += machine.software_seconds(float(prod(transfer.buffer.shape) * wire_type(transfer).bytes))
    copying, at_edge = uses[-1].longest * machine.core.runs_kernels, is_at_edge(_home(transfer), machine)
    return Demand(uses, latency, in_dram, load.noc_bytes, joules, copying, signal, transfer.kind * at_edge)


def _home(transfer: Fetch | Store) -> Shards:
    return transfer.source if isinstance(transfer, Fetch) else transfer.target


def is_at_edge(home: Shards, machine: Machine) -> bool:
    return home.buffer.space == "dram" and not machine.dram.is_local


def _starting_seconds(transfer: Fetch | Store, sharers: int, machine: Machine) -> float:
    home = _home(transfer)
    seconds = machine.setup_seconds + (home.buffer.space == "dram") * machine.dram.latency
    return seconds + (sharers - 1).bit_length() * machine.noc.relay_latency


def _route_seconds(route: Route, fabric: Fabric) -> float:
    if not isinstance(route, tuple):
        return float(route @ fabric.axis_links[:, 1])
    sides = zip(route, fabric.lapped_arrivals)
    return sum(float(abs(arrivals[ends] - arrivals[starts]).max(initial=0)) for (starts, ends), arrivals in sides)


def _sharers(transfer: Fetch | Store) -> int:
    """The cores that get one message of a fetch, or whose parts add up to one of a store."""
    varying = transfer.access.factors | looked_up_factors(transfer)
    return prod(axis.count for axis in transfer.split.axes if axis.factor not in varying)


def _row_owners(transfer: Fetch | Store, machine: Machine) -> int:
    home = _home(transfer)
    if is_at_edge(home, machine):
        return 1  # Stripes are shorter than a row, so every row loads all devices.
    dims = {dim for index in transfer.access.indexes if index.lookup is not None for dim in index.dims}
    return prod(axis.count for axis in home.layout.axes if axis.factor in dims)
