"""What each node of a configuration sends over the links, to memory and to other ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from dojort.kernel.access import operand_factors
from dojort.rdu.code import Kernel, Load, Space, Store, Table, Tensor, block_of
from dojort.rdu.firings import KernelCost
from dojort.rdu.floor import Floor, Units, legs, link_shares, route_latency
from dojort.rdu.pcu import summed_bytes
from dojort.rdu.wiring import Stream, Wiring, task_of

_DEVICES = ("DRAM", "HBM", "socket links", "socket links")  # Of each stage
_COLUMN = {"ddr": 0, "hbm": 1}
_OUT, _IN = 2, 3
PORTS = "SRAM ports"


def stream_ends(wiring: Wiring, stream: Stream, floor: Floor) -> tuple[Units, Units]:
    """The units at its two ends."""
    configuration = wiring.configuration
    source, reader = configuration.nodes[stream.source], configuration.nodes[stream.reader]
    holders = floor.holders(configuration.kernels[stream.source if isinstance(reader, Store) else stream.reader])
    if not isinstance(source, Kernel):
        return floor.entrances(configuration.tensors[source.tensor], holders), holders
    if not isinstance(reader, Kernel):
        return holders, floor.entrances(configuration.tensors[reader.tensor], holders)
    return floor.senders(source), holders


def _run_bytes(tensor: Tensor, tile: Sequence[int]) -> int:
    """How many of a tile's bytes lie together."""
    last_cut = max((dim for dim, length in enumerate(tile) if length < tensor.shape[dim]), default=0)
    return max(prod(map(min, tile[last_cut:], tensor.shape[last_cut:])), 1) * tensor.dtype.bytes


class Traffic:
    """Of one rank. A transfer belongs to the node that sends it, or to the store or the lookup that asks for it."""

    def __init__(self, wiring: Wiring, floor: Floor, costs: Mapping[int, KernelCost]) -> None:
        self._wiring, self._floor = wiring, floor
        nodes = wiring.configuration.nodes
        self._devices = np.zeros((len(nodes), floor.stages, len(_DEVICES)))  # Seconds
        self._links = np.zeros((len(nodes), 4, floor.height, floor.width), np.float32)  # Bytes
        kernels = wiring.configuration.kernels
        self._sites = np.array([kernel.sites for kernel in kernels.values()])
        self._stages = np.array([kernel.first_site // floor.stage_sites for kernel in kernels.values()])
        self._patches = {number: at for at, number in enumerate(kernels)}
        self._ports = np.zeros((len(nodes), len(kernels)))  # Bytes through the PMUs of each kernel
        self.memory_bytes: dict[Space, float] = {"pmu": 0.0, "hbm": 0.0, "ddr": 0.0}
        self.dram_bytes, self.noc_bytes = np.zeros((2, len(nodes)))
        self.patch_bytes = np.zeros(len(nodes))  # Within each kernel's patch, beside its `noc_bytes`
        self.peer_bytes = self.stage_bytes = 0.0
        self.delays = np.zeros(len(nodes))  # From each node's firing until its effect, apart from the route
        self.latencies: dict[Stream, float] = {}
        self.credit_latencies: dict[Stream, float] = {}  # Until its source learns that its reader has made room
        self._to_peers = np.zeros(len(nodes))  # One way, between a kernel's PCUs and those of its twins
        self.tails = np.zeros(len(nodes))  # From a store's or a prefetch's last firing until the memory has it
        self.staged_seconds: dict[int, float] = {}  # By load, for an element that it takes from staging
        for number, node in enumerate(nodes):
            if isinstance(node, Kernel):
                self._add_lookups(number, node)
                self._add_exchange(number, node)
                levels = (prod(node.parts[node.rank :]) - 1).bit_length()
                self.delays[number] += levels * floor.machine.pcu.sum_cycles / floor.machine.core.clock
                self._add_patch(number, node, costs[number])
            elif isinstance(node, Load) and not node.once:
                self._add_load(number, node)
        for stream in wiring.streams:
            source, reader = nodes[stream.source], nodes[stream.reader]
            if isinstance(source, Load) and source.once:
                self.latencies[stream] = self.credit_latencies[stream] = 0.0
                continue
            if isinstance(reader, Store):
                elements = stream.bytes / stream.element_bytes
                assert isinstance(source, Kernel)
                tile = source.nest.tile[: source.rank] if reader.dim is None else None
                self.delays[stream.reader] = self._add_memory(stream.reader, reader.tensor, elements, tile)
            owner, holder = (
                (stream.reader, stream.source) if isinstance(reader, Store) else (stream.source, stream.reader)
            )
            self._ports[list({stream.source, owner}), self._patches[holder]] += stream.bytes
            route = self._add_stream(owner, stream)
            if isinstance(reader, Store):  # Its buffer lies beside the source, so the way to memory comes after it.
                self.tails[owner], route = route + self.delays[owner], 0.0
            self.latencies[stream] = route + self.delays[stream.source]
            self.credit_latencies[stream] = route + self._to_peers[stream.source]
        self.link_bytes = self._links.sum(axis=0, dtype=float)
        self.hop_bytes = self._links.sum(axis=(1, 2, 3))  # Per node
        # Seconds, by node and resource
        devices = self._devices.reshape(len(nodes), -1)
        ports = self._ports / (self._sites * floor.machine.pmu.bandwidth)
        is_used = self.link_bytes.ravel() > 0
        links = self._links.reshape(len(nodes), -1).compress(is_used, axis=1) / floor.link_rates.ravel()[is_used]
        self.usage = np.hstack([devices, ports, links])
        del self._links

    def resource(self, column: int) -> str:
        if column < (devices := self._devices[0].size):
            return _DEVICES[column % len(_DEVICES)]
        return PORTS if column < devices + len(self._sites) else "links"

    def _add_patch(self, number: int, kernel: Kernel, cost: KernelCost) -> None:
        """Between its PMUs and its PCUs. Its results are counted where they land."""
        floor = self._floor
        results = prod(block_of(kernel.nest.sizes, kernel.nest.shard, floor.ranks)[: kernel.rank])
        self._ports[number, self._patches[number]] += max(cost.sram_bytes - results * kernel.dtype.bytes, 0)
        if size := cost.patch_bytes + float(summed_bytes(task_of(kernel), np.array(kernel.parts), results)):
            self._links[number] += link_shares(floor.holders(kernel), floor.senders(kernel)) * np.float32(size)
            self.patch_bytes[number] = size

    def _add_load(self, number: int, load: Load) -> None:
        elements, floor = self._wiring.loaded(load)[0].elements.max(axis=0), self._floor
        staged = float(elements[self._wiring.staged(load)].sum())
        fetched = staged if load.prefetch else elements.sum() - staged
        boxes = self._wiring.loaded(load)[0]
        tile = (boxes.stop - boxes.start).max(axis=(0, 1)).tolist()
        self.delays[number] = self._add_memory(number, load.tensor, fetched, tile)
        if load.staging is not None:
            self._add_memory(number, load.staging, staged, ())
        if load.staging is not None and load.prefetch:
            home, store = (
                floor.entrances(self._wiring.configuration.tensors[each]) for each in (load.tensor, load.staging)
            )
            self.tails[number] = self.delays[number] + self._add_route(number, home, store, staged * load.dtype.bytes)

    def _add_stream(self, number: int, stream: Stream) -> float:
        """Gives its route's latency."""
        wiring, floor, size = self._wiring, self._floor, stream.bytes
        (source, target), load = stream_ends(wiring, stream, floor), wiring.configuration.nodes[stream.source]
        if isinstance(load, Load) and load.staging is not None:
            store = floor.entrances(wiring.configuration.tensors[load.staging])
            size -= (staged := int(stream.needs.elements[wiring.staged(load)].sum()) * stream.element_bytes)
            self._add_route(number, store, target, staged, stream.buffer.y_first)
            link = (link_shares(store, target, stream.buffer.y_first) / floor.link_rates).max()
            seconds = max(link, target.shares.max() / floor.machine.pmu.bandwidth) * stream.element_bytes
            self.staged_seconds[number] = max(self.staged_seconds.get(number, 0), seconds)
        return self._add_route(number, source, target, size, stream.buffer.y_first)

    def _add_memory(self, number: int, tensor: int, elements: float, tile: Sequence[int] | None) -> float:
        """Gives the memory's latency. Rows that are looked up have no `tile`."""
        stored = self._wiring.configuration.tensors[tensor]
        self.memory_bytes[stored.space] += (size := float(elements) * stored.dtype.bytes)
        if stored.space == "pmu":
            self._ports[number] += size * self._sites * (self._stages == stored.stage) / self._floor.stage_sites
            return 0.0
        self.dram_bytes[number] += size
        memory = self._floor.machine.memories[stored.space]
        share = memory.random_share if tile is None else min(_run_bytes(stored, tile) / memory.burst, 1)
        rate = self._floor.memory_rate(stored.space) * share
        self._devices[number, stored.stage, _COLUMN[stored.space]] += size / rate
        return memory.latency

    def _add_route(self, number: int, source: Units, target: Units, size: float, y_first: bool = False) -> float:
        """Gives the route's latency."""
        floor, latency = self._floor, 0.0
        for leg in legs(source, target):
            self._links[number] += link_shares(*leg, y_first) * np.float32(size)
            latency += route_latency(*leg)
        self.noc_bytes[number] += size
        if source.stage != target.stage:
            stages = [source.stage, target.stage]
            self._devices[number, stages, [_OUT, _IN]] += size / floor.machine.socket.bandwidth
            self.stage_bytes += size
            latency += floor.machine.socket.latency
        return latency

    def _add_lookups(self, number: int, kernel: Kernel) -> None:
        nest, floor = kernel.nest, self._floor
        block, trips = block_of(nest.sizes, nest.shard, floor.ranks), nest.trips(floor.ranks)
        for each, factors in zip(kernel.inputs, operand_factors([each.access for each in kernel.inputs])):
            if isinstance(each.feed, Table):
                table = self._wiring.configuration.tensors[each.feed.tensor]
                again = prod(count for factor, count in zip(nest.loops, trips) if factor not in factors)
                elements = again * prod(block[factor] for factor in factors)
                latency = self._add_memory(
                    number, each.feed.tensor, elements, None if each.access.looks_up_rows else table.shape
                )
                entrances = floor.entrances(table, floor.holders(kernel))
                latency += self._add_route(number, entrances, floor.senders(kernel), elements * table.dtype.bytes)
                self.delays[number] = max(self.delays[number], latency)

    def _add_exchange(self, number: int, kernel: Kernel) -> None:
        """An all-gather or, with a reduce-scatter of the unrounded sums before it, an all-reduce."""
        floor, shard = self._floor, kernel.nest.shard
        if kernel.shares and shard is not None and floor.ranks > 1:
            combines = shard >= kernel.rank
            width = kernel.dtype.bytes + combines * kernel.dtype.wide.bytes
            whole, dim = ((prod(kernel.shape),), 0) if combines else (kernel.shape, shard)
            self.peer_bytes += (size := prod(block_of(whole, dim, floor.ranks)) * width * (floor.ranks - 1))
            self._devices[number, kernel.first_site // floor.stage_sites, _OUT:] += size / floor.peer_rate
            pcus, edges = floor.senders(kernel), floor.holders(kernel).address_units
            routes = self._add_route(number, pcus, edges, size) + self._add_route(number, edges, pcus, size)
            self._to_peers[number] = floor.peer_latency + routes
            self.delays[number] += (1 + combines) * self._to_peers[number]
