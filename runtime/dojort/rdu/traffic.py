"""What each node of a configuration sends over the links, to memory and to other ranks, and how long that takes."""

from __future__ import annotations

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


def stream_ends(wiring: Wiring, stream: Stream, floor: Floor) -> tuple[Array, Array]:
    """The units at its two ends."""
    configuration = wiring.configuration
    source, reader = configuration.nodes[stream.source], configuration.nodes[stream.reader]
    patches = [floor.patch(node.first_site, node.sites) for node in (source, reader) if isinstance(node, Kernel)]
    if not isinstance(source, Kernel):
        return floor.entrances(configuration.tensors[source.tensor].space, patches[0]), patches[0]
    if not isinstance(reader, Kernel):
        return patches[0], floor.entrances(configuration.tensors[reader.tensor].space, patches[0])
    return patches[0], patches[1]


class Traffic:
    """Of one rank. A transfer belongs to the node that sends it, or to the store or the lookup that asks for it."""

    def __init__(self, wiring: Wiring, floor: Floor) -> None:
        self._wiring, self._floor = wiring, floor
        nodes = wiring.configuration.nodes
        self._devices = np.zeros((len(nodes), len(_DEVICES)))  # Seconds
        self._links = np.zeros((len(nodes), 4, floor.height, floor.width), np.float32)  # Bytes
        self.memory_bytes: dict[Space, float] = {"pmu": 0.0, "hbm": 0.0, "ddr": 0.0}
        self.dram_bytes, self.noc_bytes = np.zeros((2, len(nodes)))
        self.peer_bytes = 0.0
        self.delays = np.zeros(len(nodes))  # From each node's firing until its effect, apart from the route
        self.latencies: dict[Stream, float] = {}
        for number, node in enumerate(nodes):
            if isinstance(node, Kernel):
                self._add_lookups(number, node)
                self._add_exchange(number, node)
            elif isinstance(node, Load) and not node.once:
                elements = wiring.loaded(node)[0].elements.max(axis=0).sum()
                self._add_memory(number, node.tensor, float(elements))
        for stream in wiring.streams:
            source, reader = nodes[stream.source], nodes[stream.reader]
            if isinstance(source, Load) and source.once:
                self.latencies[stream] = 0.0
                continue
            if isinstance(reader, Store):
                self._add_memory(stream.reader, reader.tensor, stream.bytes / stream.element_bytes)
            owner = stream.reader if isinstance(reader, Store) else stream.source
            route = self._add_route(owner, *stream_ends(wiring, stream, floor), stream.bytes, stream.buffer.y_first)
            self.latencies[stream] = route + self.delays[list({stream.source, owner})].sum()
        self.link_bytes = self._links.sum(axis=0, dtype=float)
        self.hop_bytes = self._links.sum(axis=(1, 2, 3))  # Per node
        self._usage = np.hstack([self._devices, (self._links / floor.link_rates).reshape(len(nodes), -1)])
        del self._links

    def busiest(self) -> tuple[str, float]:
        """The resource that all nodes together keep busy longest."""
        totals = self._usage.sum(axis=0)
        return _resource(int(totals.argmax())), float(totals.max())

    def seconds(self) -> tuple[Array, list[str], Array]:
        """Per node: the time for all its transfers, what limits it, and when the first may start.

        Loads of one tile go first and in order. Streams of several tiles run together, and share each resource equally
        while they use it.
        """
        usage, wiring = self._usage, self._wiring
        is_stream = np.array(wiring.firings) > 1
        is_early = ~is_stream & np.array([isinstance(node, Load) for node in wiring.configuration.nodes])
        times = usage.copy()
        times[is_early] = np.where(usage[is_early] > 1e-15, usage[is_early].cumsum(axis=0), 0)
        if is_stream.sum() > 1:
            order = usage[is_stream].argsort(axis=0)
            ordered = np.take_along_axis(usage[is_stream], order, axis=0)
            ends = ordered.cumsum(axis=0) + ordered * np.arange(len(ordered))[::-1, None]
            np.put_along_axis(ordered, order, ends, axis=0)
            times[is_stream] = ordered
        seconds = np.where(is_early, usage.max(axis=1), times.max(axis=1))
        return seconds, [_resource(column) for column in times.argmax(axis=1).tolist()], times.max(axis=1) - seconds

    def _add_memory(self, number: int, tensor: int, elements: float, is_random: bool = False) -> None:
        stored = self._wiring.configuration.tensors[tensor]
        self.memory_bytes[stored.space] += (size := elements * stored.dtype.bytes)
        if stored.space != "pmu":
            self.dram_bytes[number] += size
            memory = self._floor.machine.memories[stored.space]
            rate = self._floor.memory_rate(stored.space) * (memory.random_share if is_random else 1)
            self._devices[number, _COLUMN[stored.space]] += size / rate
            self.delays[number] = max(self.delays[number], memory.latency)

    def _add_route(self, number: int, source: Array, target: Array, size: float, y_first: bool = False) -> float:
        """Gives the route's mean latency."""
        shares = self._floor.link_shares(source, target, y_first)
        self._links[number] += shares * np.float32(size)
        self.noc_bytes[number] += size
        return float(np.vdot(shares, self._floor.link_delays))

    def _add_lookups(self, number: int, kernel: Kernel) -> None:
        nest, floor = kernel.nest, self._floor
        block, trips = block_of(nest.sizes, nest.shard, floor.ranks), nest.trips(floor.ranks)
        for each, factors in zip(kernel.inputs, operand_factors([each.access for each in kernel.inputs])):
            if isinstance(each.feed, Table):
                table = self._wiring.configuration.tensors[each.feed.tensor]
                again = prod(count for factor, count in zip(nest.loops, trips) if factor not in factors)
                elements = again * prod(block[factor] for factor in factors)
                self._add_memory(number, each.feed.tensor, elements, is_random=True)
                patch = floor.patch(kernel.first_site, kernel.sites)
                self._add_route(number, floor.entrances(table.space, patch), patch, elements * table.dtype.bytes)

    def _add_exchange(self, number: int, kernel: Kernel) -> None:
        """An all-gather or, with a reduce-scatter of the unrounded sums before it, an all-reduce."""
        floor, shard = self._floor, kernel.nest.shard
        if kernel.shares and shard is not None:
            combines = shard >= kernel.rank
            width = kernel.dtype.bytes + combines * kernel.dtype.wide.bytes
            self.peer_bytes += (size := prod(kernel.shape) * width * (floor.ranks - 1) / floor.ranks)
            self._devices[number, _PEERS] += size / floor.peer_rate
            self.delays[number] += (1 + combines) * floor.peer_latency
            patch = floor.patch(kernel.first_site, kernel.sites)
            self._add_route(number, floor.entrances("ddr", patch), patch, size)


def _resource(column: int) -> str:
    return _DEVICES[column] if column < len(_DEVICES) else "links"
