"""One section with its nodes wired and its buffers sized, before it has sites or its tensors have homes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.codegen.allocation import Allocation, Edge
from dojoc.rdu.codegen.kernels import Catalog, Tiled
from dojoc.rdu.codegen.streams import Pace
from dojort.rdu.code import Buffer, Input, Kernel, Load, Node, Store, Table


@dataclass(frozen=True)
class Member:
    """An op within a section. A source of 0 or more is another member, and ~source is else the number of a tensor."""

    tiled: Tiled
    sources: tuple[int, ...]
    stored: int | None


@dataclass(frozen=True)
class Seat:
    """Where a kernel runs, and how its PCUs cut a tile."""

    parts: tuple[int, ...]
    first_site: int
    sites: int


def members_of(catalog: Catalog, start: int, tilings: Sequence[Tiled]) -> tuple[tuple[Member, ...], list[Value]]:
    """With the values of the section's tensors. An update is stored into its state's tensor."""
    graph, stop = catalog.graph, start + len(tilings)
    tensors: dict[Value, int] = {}

    def tensor(value: Value) -> int:
        return tensors.setdefault(catalog.state_of.get(value, value), len(tensors))

    members = []
    for op, tiled in zip(graph.ops[start:stop], tilings):
        made = (catalog.position.get(operand.value, -1) - start for operand in op.operands)
        sources = tuple(at if at >= 0 else ~tensor(operand.value) for at, operand in zip(made, op.operands))
        is_stored = op.result in graph.results or catalog.last_reader.get(op.result, 0) >= stop
        members.append(Member(tiled, sources, tensor(op.result) if is_stored else None))
    return tuple(members), list(tensors)


class Draft:
    def __init__(self, members: Sequence[Member], ample_bytes: int) -> None:
        self.members = members
        self._paces = {
            (number, at): member.tiled.pace_from(members[source].tiled, at)
            for number, member in enumerate(members)
            for at, source in enumerate(member.sources)
            if source >= 0
        }
        self._nodes: list[Node] = []
        self._starts: list[float] = []  # Of each node, in the paced schedule
        self._numbers: list[int] = []  # Of each member's node
        self._readers: dict[int, list[int]] = defaultdict(list)  # The nodes that read each tensor
        self._loads: dict[Hashable, int] = {}
        self._ample_bytes = ample_bytes
        self.held: list[list[int]] = []  # Per member, the bytes of each buffer in its PMUs, and of its scratch
        for number, start in enumerate(self._member_starts()):
            self._add(number, start)

    def allocation(self, capacity: int, local_bytes: int, row_bytes: int) -> tuple[Allocation, list[int]] | None:
        """With the place in each menu where its options begin. None if the buffers do not fit."""
        sites, seconds, skipped = [], [], []
        for member, held in zip(self.members, self.held):
            if (least := least_sites(held, local_bytes, row_bytes)) is None or least > capacity:
                return None
            menu = member.tiled.menu
            skipped.append(int(np.searchsorted(menu.sites, least, "right")) - 1)
            sites.append(np.maximum(menu.sites[skipped[-1] :], least))
            seconds.append(menu.seconds[skipped[-1] :])
        edges = dict.fromkeys(
            Edge(self.members[number].sources[at], number, pace.lead, pace.tail, pace.is_barrier)
            for (number, at), pace in self._paces.items()
        )
        problem = Allocation(sites, seconds, list(edges), capacity)
        return (problem, skipped) if problem.fits([0] * len(sites)) else None

    def nodes(self, seats: Sequence[Seat]) -> tuple[Node, ...]:
        nodes = list(self._nodes)
        for number, seat in zip(self._numbers, seats):
            nodes[number] = replace(nodes[number], **vars(seat))
        return tuple(nodes)

    @cached_property
    def flows(self) -> list[tuple[int, int, int]]:
        """(member, member, bytes)."""
        return [(self.members[number].sources[at], number, pace.bytes) for (number, at), pace in self._paces.items()]

    def _member_starts(self) -> list[float]:
        """As early as can be, except that a member which makes more than it takes from others waits for its readers."""
        starts, readers, taken = [0.0] * len(self.members), defaultdict(list), [0] * len(self.members)
        for (number, at), pace in self._paces.items():
            source = self.members[number].sources[at]
            starts[number] = max(starts[number], starts[source] + pace.gap)
            readers[source].append((number, pace))
            taken[number] += pace.bytes
        for number in sorted(readers, reverse=True):
            if taken[number] < sum(pace.bytes for _, pace in readers[number]):
                starts[number] = max(starts[number], min(starts[reader] - pace.gap for reader, pace in readers[number]))
        return starts

    def _add(self, number: int, start: float) -> None:
        member = self.members[number]
        tiled, op = member.tiled, member.tiled.op
        feeds: list[Buffer | Table] = []
        for at, source in enumerate(member.sources):
            if source >= 0:
                feeds.append(self._buffer(self._numbers[source], self._paces[number, at], start))
            elif tiled.form.tables[at]:
                feeds.append(Table(~source))
            else:
                feeds.append(self._buffer(self._load(tiled, at, ~source, start), tiled.loadings[at].pace, start))
        inputs = tuple(Input(operand.access, feed) for operand, feed in zip(op.operands, feeds))
        kernel = Kernel(
            tiled.nest, op.body, inputs, op.rank, op.result.dtype, (), 0, 0, tiled.scratch_bytes, tiled.form.shares
        )
        self._numbers.append(own := self._append(kernel, start))
        self.held.append([tiled.scratch_bytes, *(feed.bytes for feed in feeds if isinstance(feed, Buffer))])
        for feed in feeds:
            if isinstance(feed, Table):
                self._readers[feed.tensor].append(own)
        if member.stored is not None:
            # An update in place follows the other readers of the old value. Its own tiles arrive before they change.
            fed_by = {feed.source for feed in feeds if isinstance(feed, Buffer)}
            after = tuple(node for node in self._readers[member.stored] if node not in fed_by)
            storing = max([start + tiled.storing.gap, *(self._starts[node] + 1 for node in after)])
            buffer = self._buffer(own, tiled.storing, storing)
            self._append(Store(member.stored, buffer, after), storing)
            self.held[-1].append(buffer.bytes)

    def _load(self, tiled: Tiled, at: int, tensor: int, start: float) -> int:
        """An earlier load of the same tiles serves too, if its buffer here need not hold too many of them."""
        loading = tiled.loadings[at]
        pace, earlier = loading.pace, self._loads.get(key := (tensor, loading.boxes))
        if earlier is not None:
            gap = start - self._starts[earlier]
            if gap >= pace.lead + 1e-9 and pace.room(gap) <= pace.least_room + self._ample_bytes:
                return earlier
        load = Load(tensor, loading.nest, tiled.op.operands[at].access, tiled.form.dtypes[at])
        self._loads[key] = number = self._append(load, -np.inf if pace.is_one_tile else start - pace.gap)
        self._readers[tensor].append(number)
        return number

    def _buffer(self, source: int, pace: Pace, start: float) -> Buffer:
        gap = start - self._starts[source]
        return Buffer(source, pace.least_room if gap < pace.gap + 1e-9 else pace.room(gap))

    def _append(self, node: Node, start: float) -> int:
        self._nodes.append(node)
        self._starts.append(start)
        return len(self._nodes) - 1


def least_sites(held: Sequence[int], local_bytes: int, row_bytes: int) -> int | None:
    """Each buffer takes whole rows of banks in every PMU."""
    rows = local_bytes // row_bytes
    if sum(size > 0 for size in held) > rows:
        return None
    sites = max(-(-sum(held) // (rows * row_bytes)), 1) if rows else 1
    while sum(-(-size // (sites * row_bytes)) for size in held) > rows:
        sites += 1 + sites // 64
    return sites
