"""What each node of a configuration sends over the links, to memory and to other ranks."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.access import operand_factors
from dojort.rdu.code import Kernel, Load, Space, Store, Table, block_of
from dojort.rdu.floor import Floor
from dojort.rdu.wiring import Stream, Wiring

_DEVICES = ("DRAM", "HBM", "socket links")
_COLUMN = {"ddr": 0, "hbm": 1}
_PEERS = 2
PORTS = "SRAM ports"


def stream_ends(wiring: Wiring, stream: Stream, floor: Floor) -> tuple[Array, Array]:
    """The units at its two ends."""
    configuration = wiring.configuration
    source, reader = configuration.nodes[stream.source], configuration.nodes[stream.reader]
    holders = floor.holders(configuration.kernels[stream.source if isinstance(reader, Store) else stream.reader])
    if not isinstance(source, Kernel):
        return floor.entrances(configuration.tensors[source.tensor].space, holders), holders
    if not isinstance(reader, Kernel):
        return holders, floor.entrances(configuration.tensors[reader.tensor].space, holders)
    return floor.senders(source), holders


class Traffic:
    """Of one rank. A transfer belongs to the node that sends it, or to the store or the lookup that asks for it."""

    def __init__(self, wiring: Wiring, floor: Floor, sram_bytes: Mapping[int, float]) -> None:
        """`sram_bytes` is what each kernel's PCUs read and write."""
        self._wiring, self._floor = wiring, floor
        nodes = wiring.configuration.nodes
        self._devices = np.zeros((len(nodes), len(_DEVICES)))  # Seconds
        self._links = np.zeros((len(nodes), 4, floor.height, floor.width), np.float32)  # Bytes
        kernels = wiring.configuration.kernels
        self._sites = np.array([kernel.sites for kernel in kernels.values()])
        self._patches = {number: at for at, number in enumerate(kernels)}
        self._ports = np.zeros((len(nodes), len(kernels)))  # Bytes through the PMUs of each kernel
        self.memory_bytes: dict[Space, float] = {"pmu": 0.0, "hbm": 0.0, "ddr": 0.0}
        self.dram_bytes, self.noc_bytes = np.zeros((2, len(nodes)))
        self.peer_bytes = 0.0
        self.delays = np.zeros(len(nodes))  # From each node's firing until its effect, apart from the route
        self.latencies: dict[Stream, float] = {}
        self.credit_latencies: dict[Stream, float] = {}  # Until its source learns that its reader has made room
        self._to_peers = np.zeros(len(nodes))  # One way, between a kernel's PCUs and those of its twins
        self.tails = np.zeros(len(nodes))  # From a store's last firing until the memory has it
        for number, node in enumerate(nodes):
            if isinstance(node, Kernel):
                self._add_lookups(number, node)
                self._add_exchange(number, node)
                # Its results are counted where they land.
                results = prod(block_of(node.nest.sizes, node.nest.shard, floor.ranks)[: node.rank]) * node.dtype.bytes
                self._ports[number, self._patches[number]] += max(sram_bytes[number] - results, 0)
            elif isinstance(node, Load) and not node.once:
                elements = wiring.loaded(node)[0].elements.max(axis=0).sum()
                self.delays[number] = self._add_memory(number, node.tensor, float(elements))
        for stream in wiring.streams:
            source, reader = nodes[stream.source], nodes[stream.reader]
            if isinstance(source, Load) and source.once:
                self.latencies[stream] = self.credit_latencies[stream] = 0.0
                continue
            if isinstance(reader, Store):
                elements = stream.bytes / stream.element_bytes
                self.delays[stream.reader] = self._add_memory(stream.reader, reader.tensor, elements)
            owner, holder = (
                (stream.reader, stream.source) if isinstance(reader, Store) else (stream.source, stream.reader)
            )
            self._ports[list({stream.source, owner}), self._patches[holder]] += stream.bytes
            route = self._add_route(owner, *stream_ends(wiring, stream, floor), stream.bytes, stream.buffer.y_first)
            if isinstance(reader, Store):  # Its buffer lies beside the source, so the way to memory comes after it.
                self.tails[owner], route = route + self.delays[owner], 0.0
            self.latencies[stream] = route + self.delays[stream.source]
            self.credit_latencies[stream] = route + self._to_peers[stream.source]
        self.link_bytes = self._links.sum(axis=0, dtype=float)
        self.hop_bytes = self._links.sum(axis=(1, 2, 3))  # Per node
        # Seconds, by node and resource
        ports = self._ports / (self._sites * floor.machine.pmu.bandwidth)
        self.usage = np.hstack([self._devices, ports, (self._links / floor.link_rates).reshape(len(nodes), -1)])
        del self._links

    def resource(self, column: int) -> str:
        is_port = column < len(_DEVICES) + len(self._sites)
        return _DEVICES[column] if column < len(_DEVICES) else PORTS if is_port else "links"

    def _add_memory(self, number: int, tensor: int, elements: float, is_random: bool = False) -> float:
        """Gives the memory's latency."""
        stored = self._wiring.configuration.tensors[tensor]
        self.memory_bytes[stored.space] += (size := elements * stored.dtype.bytes)
        if stored.space == "pmu":
            self._ports[number] += size * self._sites / self._floor.sites
            return 0.0
        self.dram_bytes[number] += size
        memory = self._floor.machine.memories[stored.space]
        rate = self._floor.memory_rate(stored.space) * (memory.random_share if is_random else 1)
        self._devices[number, _COLUMN[stored.space]] += size / rate
        return memory.latency

    def _add_route(self, number: int, source: Array, target: Array, size: float, y_first: bool = False) -> float:
        """Gives the route's latency."""
        shares = self._floor.link_shares(source, target, y_first)
        self._links[number] += shares * np.float32(size)
        self.noc_bytes[number] += size
        return self._floor.latency(source, target)

    def _add_lookups(self, number: int, kernel: Kernel) -> None:
        nest, floor = kernel.nest, self._floor
        block, trips = block_of(nest.sizes, nest.shard, floor.ranks), nest.trips(floor.ranks)
        for each, factors in zip(kernel.inputs, operand_factors([each.access for each in kernel.inputs])):
            if isinstance(each.feed, Table):
                table = self._wiring.configuration.tensors[each.feed.tensor]
                again = prod(count for factor, count in zip(nest.loops, trips) if factor not in factors)
                elements = again * prod(block[factor] for factor in factors)
                latency = self._add_memory(number, each.feed.tensor, elements, is_random=True)
                entrances = floor.entrances(table.space, floor.holders(kernel))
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
            self._devices[number, _PEERS] += size / floor.peer_rate
            pcus, edges = floor.senders(kernel), floor.entrances("ddr", floor.holders(kernel))
            routes = self._add_route(number, pcus, edges, size) + self._add_route(number, edges, pcus, size)
            self._to_peers[number] = floor.peer_latency + routes
            self.delays[number] += (1 + combines) * self._to_peers[number]
