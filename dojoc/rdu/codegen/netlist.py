"""One section with its nodes wired and its buffers sized, before it has sites or its tensors have homes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dojoc.rdu.codegen.allocation import Allocation, Edge
from dojoc.rdu.codegen.kernels import Subgraph, Tiled
from dojoc.rdu.codegen.streams import Dependence
from dojort.dtypes import Array, DType
from dojort.machine.rdu import Socket
from dojort.rdu.code import Buffer, Configuration, Input, Kernel, Load, Node, Store, Table, Tensor
from dojort.rdu.floor import Floor


@dataclass(frozen=True)
class Patch:
    """Where a kernel runs, and how its PCUs cut a tile."""

    parts: tuple[int, ...]
    first_site: int
    sites: int


class Netlist:
    def __init__(self, subgraph: Subgraph, tilings: Sequence[Tiled], ample_bytes: int) -> None:
        self._subgraph, self.tilings, self._ample_bytes = subgraph, tilings, ample_bytes
        self._streams: dict[tuple[int, int, int], Dependence] = {}  # By source, reader and operand
        self._types: dict[int, set[DType]] = defaultdict(set)  # In which each tensor is read
        for reader, (tiled, sources) in enumerate(zip(tilings, subgraph.sources)):
            for at, source in enumerate(sources):
                if source >= 0:
                    self._streams[source, reader, at] = tiled.dependence_on(tilings[source], at)
                else:
                    self._types[~source].add(tiled.form.dtypes[at])
        self._nodes: list[Node] = []
        self._starts: list[float] = []  # Of each node, in the paced schedule
        self._numbers: list[int] = []  # Of each op's node
        self._readers: dict[int, list[int]] = defaultdict(list)  # The nodes that read each tensor
        self._loads: dict[Hashable, int] = {}
        self.held: list[list[int]] = []  # Per op, the bytes of each buffer in its PMUs, and of its scratch
        for number, start in enumerate(self._op_starts()):
            self._add(number, start)

    def allocation(self, floor: Floor, local_bytes: int) -> Allocation | None:
        """None if some kernel's buffers do not fit."""
        sites, seconds = [], []
        for tiled, held in zip(self.tilings, self.held):
            if (least := least_sites(held, local_bytes, floor.machine.pmu.row_bytes)) > floor.stage_sites:
                return None
            first = tiled.scaling.option_on(int(least))
            sites.append(np.maximum(tiled.scaling.sites[first:], int(least)))
            seconds.append(tiled.scaling.seconds[first:])
        edges = (Edge(source, reader, d.lead, d.tail, d.is_barrier) for (source, reader, _), d in self._streams.items())
        return Allocation(sites, seconds, list(dict.fromkeys(edges)), floor.stage_sites, (0,) * len(sites))

    def configured(self, patches: Sequence[Patch], tensors: tuple[Tensor, ...]) -> Configuration:
        nodes = list(self._nodes)
        for number, patch in zip(self._numbers, patches):
            nodes[number] = replace(nodes[number], **vars(patch))
        return Configuration(tensors, tuple(nodes))

    def memory_seconds(self, tensors: Sequence[Tensor], floor: Floor) -> Iterator[float]:
        """Per op, of the tiles that it streams from and to DRAM. More sites make it no faster than that."""
        for tiled, sources, stored in zip(self.tilings, self._subgraph.sources, self._subgraph.stored):
            operands = zip(sources, tiled.loadings, tiled.form.tables)
            loads = [(~source, each.dependence) for source, each, is_table in operands if source < 0 and not is_table]
            yield sum(
                stream.elements * tensors[at].dtype.bytes / floor.memory_rate(tensors[at].space)
                for at, stream in [*loads, (stored, tiled.storing)]
                if at is not None and not stream.is_one_tile
            )

    @cached_property
    def flows(self) -> Array:
        """Rows of (source, reader, bytes)."""
        return np.array([(*key[:2], each.bytes) for key, each in self._streams.items()], int).reshape(-1, 3)

    def flows_between(self, socket: Socket) -> Array:
        """As `flows`, with what the socket links could carry while a stream waits for its tiles and its credits."""
        waits = np.array([2 * each.refills - 1 for each in self._streams.values()]) * socket.latency
        return self.flows + np.outer(waits * socket.bandwidth, [0, 0, 1]).astype(int)

    def _op_starts(self) -> list[float]:
        """As early as can be, except that an op which makes more than it takes from others waits for its readers."""
        starts, readers, taken = [0.0] * len(self.tilings), defaultdict(list), [0] * len(self.tilings)
        for (source, reader, _), stream in self._streams.items():
            starts[reader] = max(starts[reader], starts[source] + stream.gap)
            readers[source].append((reader, stream))
            taken[reader] += stream.bytes
        for number, own in sorted(readers.items(), reverse=True):
            if taken[number] < sum(stream.bytes for _, stream in own):
                starts[number] = max(starts[number], min(starts[reader] - stream.gap for reader, stream in own))
        return starts

    def _add(self, number: int, start: float) -> None:
        tiled, op, stored = self.tilings[number], self.tilings[number].op, self._subgraph.stored[number]
        feeds: list[Buffer | Table] = []
        for at, source in enumerate(self._subgraph.sources[number]):
            if source >= 0:
                feeds.append(self._buffer(self._numbers[source], self._streams[source, number, at], start))
            else:
                feeds.append(Table(~source) if tiled.form.tables[at] else self._loaded(tiled, at, ~source, start))
        inputs = tuple(Input(operand.access, feed) for operand, feed in zip(op.operands, feeds))
        kernel = Kernel(
            tiled.nest, op.body, inputs, op.rank, op.result.dtype, (), 0, 0, tiled.scratch_bytes, tiled.form.shares
        )
        self._numbers.append(own := self._append(kernel, start))
        self.held.append([tiled.scratch_bytes, *(feed.bytes for feed in feeds if isinstance(feed, Buffer))])
        for feed in feeds:
            if isinstance(feed, Table):
                self._readers[feed.tensor].append(own)
        if stored is not None:
            # An update in place follows the other readers of the old value. Its own tiles arrive before they change.
            fed_by = {feed.source for feed in feeds if isinstance(feed, Buffer)}
            after = tuple(node for node in self._readers[stored] if node not in fed_by)
            storing = max([start + tiled.storing.gap, *(self._starts[node] + 1 for node in after)])
            buffer = self._buffer(own, tiled.storing, storing)
            self._append(Store(stored, buffer, after, tiled.form.updated_dim), storing)
            self.held[-1].append(buffer.bytes)

    def _loaded(self, tiled: Tiled, at: int, tensor: int, start: float) -> Buffer:
        """An earlier load of the same tiles serves too, if its buffer here need not hold too many of them.

        So a weight's update and the gradient before it share one, although they read it in different types.
        """
        loading, operand, dtype = tiled.loadings[at], tiled.op.operands[at], tiled.form.dtypes[at]
        stream, number = loading.dependence, self._loads.get(key := (tensor, loading.boxes))
        sent = dtype if len(self._types[tensor]) == 1 else operand.value.dtype
        gap = -np.inf if number is None else start - self._starts[number]
        if number is None or gap < stream.lead + 1e-9 or stream.room(gap) > stream.least_room + self._ample_bytes:
            load = Load(
                tensor, loading.nest, operand.access, sent, tensor in self._subgraph.kept and not loading.nest.loops
            )
            self._loads[key] = number = self._append(load, -np.inf if stream.is_one_tile else start - stream.gap)
            self._readers[tensor].append(number)
        return self._buffer(number, stream, start, None if dtype == sent else dtype)

    def _buffer(self, source: int, stream: Dependence, start: float, dtype: DType | None = None) -> Buffer:
        gap = start - self._starts[source]
        return Buffer(source, stream.least_room if gap < stream.gap + 1e-9 else stream.room(gap), dtype=dtype)

    def _append(self, node: Node, start: float) -> int:
        self._nodes.append(node)
        self._starts.append(start)
        return len(self._nodes) - 1


def least_sites(held: Sequence[int], local_bytes: int, row_bytes: int) -> float:
    """Each buffer takes whole rows of banks in every PMU."""
    rows = local_bytes // row_bytes
    if sum(size > 0 for size in held) > rows:
        return np.inf
    sites = max(-(-sum(held) // (rows * row_bytes)), 1) if rows else 1
    while sum(-(-size // (sites * row_bytes)) for size in held) > rows:
        sites += 1 + sites // 64
    return sites
