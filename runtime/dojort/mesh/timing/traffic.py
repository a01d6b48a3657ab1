"""The bytes that a transfer puts on every link and port.

Data goes along its owner's row and then along its readers' columns, and a multicast crosses each link once. A store
is a fetch run backwards: partial results merge where a multicast would fork. On a ring every reader is reached the
shorter way, so a multicast goes both ways; where they are equally long, each takes half of the bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from math import prod

import numpy as np
from scipy import sparse

from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric
from dojort.machine.topology import Axes, Trees
from dojort.mesh.instructions import Fetch, Shards, Store, looked_up_factors, wire_type
from dojort.mesh.split import Axis, Side, Split
from dojort.mesh.timing.overlap import Key, Overlap, overlaps
from dojort.mesh.timing.pairs import Listed, Pairs, Table

_LARGEST_TABLE = 2**18  # Entries by line, source and group, beyond which only those in use are listed

# Down the mesh and across it: the starts and ends of the spans in use that may be longest, counted over three laps.
# On a network, the most hops along each axis.
Route = tuple[tuple[Array, Array], ...] | Array


@dataclass(frozen=True)
class Traffic:
    """Per iteration. A link or a port takes at least a packet for each message."""

    links: Array  # (direction, row, column) of the logical mesh
    sent: Array  # (row, column)
    received: Array
    dram: Array  # Bytes at each core's own DRAM, or one total for DRAM at the edge
    noc_bytes: float  # Payload into the readers of a fetch, or out of the writers of a store
    route: Route

    @property
    def dram_bytes(self) -> float:
        return float(self.dram.sum())


def traffic_of(transfer: Fetch | Store, fabric: Fabric) -> Traffic:
    split, element_bytes = transfer.split, wire_type(transfer).bytes
    looked_up = looked_up_factors(transfer)
    if isinstance(transfer, Store):
        reverse = _fetch_traffic(transfer.target, split, transfer.access, looked_up, element_bytes, fabric)
        dram = reverse.dram / element_bytes * transfer.target.buffer.dtype.bytes
        links = reverse.links[np.arange(len(reverse.links)) ^ 1]
        return Traffic(links, reverse.received, reverse.sent, dram, reverse.noc_bytes, reverse.route)
    traffic = _fetch_traffic(transfer.source, split, transfer.access, looked_up, element_bytes, fabric)
    return (
        replace(traffic, dram=traffic.dram + traffic.received.ravel()) if transfer.buffer.space == "dram" else traffic
    )


def _fetch_traffic(
    source: Shards, split: Split, access: Access, looked_up: frozenset[int], element_bytes: int, fabric: Fabric
) -> Traffic:
    machine, layout, in_dram = fabric.machine, source.layout, source.buffer.space == "dram"
    parts = overlaps(layout, split, access, looked_up)
    varying = access.factors | looked_up
    row_groups, column_groups = (_Groups(split, side, varying) for side in ("y", "x"))
    owner_rows, owner_columns = ([(True, a) for a in layout.grid_axes if a.side == side] for side in ("y", "x"))
    from_rows, from_columns = np.arange(layout.extent("y")), np.arange(layout.extent("x"))
    from_edge = in_dram and not machine.dram.is_local
    if from_edge:  # An equal share enters at the ends of every row.
        from_rows, from_columns = np.arange(fabric.rows), np.take([-1, fabric.columns], machine.setting.dram_ends)
    (at_row, at_column), (lap_down, lap_across) = fabric.arrival_seconds, fabric.lap_seconds
    axes_down, axes_across = fabric.axes or ((), ())
    across = _Lines(parts, owner_rows, owner_columns, column_groups, from_columns, at_column, lap_across, axes_across)
    down = _Lines(parts, column_groups.keys, owner_rows, row_groups, from_rows, at_row, lap_down, axes_down)

    def as_packets(counts: Array) -> Array:
        elements, messages = counts
        if access.lookups:
            messages = elements / _looked_up_row(split, access, layout)
        return np.maximum(elements * element_bytes, messages * machine.noc.packet)

    links, horizontal = fabric.no_loads(), as_packets(across.loads())
    links[: len(horizontal), : len(from_rows)] = horizontal / (fabric.rows if from_edge else 1)
    vertical = as_packets(down.loads())[:, column_groups.of_position, :-1]
    links[len(horizontal) :, :, : vertical.shape[1]] = vertical.swapaxes(1, 2) * column_groups.leads(
        fabric.columns_per_link
    )

    by_group = down.by_group()
    delivered = by_group.swapaxes(1, 2)[:, row_groups.of_position][:, :, column_groups.of_position]
    sent = _on_mesh(np.zeros((0, 0)) if in_dram else as_packets(across.by_source()), fabric)
    dram = np.zeros(sent.size if machine.dram.is_local else 1)
    if from_edge:
        dram[0] = by_group[0].sum() * element_bytes
    elif in_dram:
        dram = _on_mesh(across.by_source()[0] * element_bytes, fabric).ravel()
    route = np.r_[across.hops(), down.hops()] if fabric.axes else (down.farthest(), across.farthest())
    return Traffic(
        links, sent, _on_mesh(as_packets(delivered), fabric), dram, delivered[0].sum() * element_bytes, route
    )


class _Groups:
    """The readers along one side, in groups that read the same thing."""

    def __init__(self, split: Split, side: Side, varying: frozenset[int]) -> None:
        axes: list[Axis] = [axis for axis in split.grid_axes if axis.side == side and axis.factor in varying]
        self.keys: list[Key] = [(False, axis) for axis in axes]
        positions = np.arange(split.extent(side))
        self.of_position = reduce(lambda g, a: g * a.count + positions // a.stride % a.count, axes, 0 * positions)
        members = np.argsort(self.of_position, kind="stable").reshape(prod(axis.count for axis in axes), -1)
        self.first, self.last = members[:, 0], members[:, -1]
        self.offsets = members[0]  # Of any group's members from its first

    def leads(self, width: int) -> Array:
        """Whether each reader is the first of its group within a strip of that width."""
        positions = np.arange(len(self.of_position))
        _, firsts = np.unique(positions // width * len(self.first) + self.of_position, return_index=True)
        return np.bincount(firsts, minlength=len(positions))


class _Lines:
    """What parallel lines of the mesh carry, from sources at `positions` to groups of readers.

    Every figure starts with an axis of (elements, messages). What a source sends to a group is the product of three
    tables, by source, by group and by both. It is seldom formed: with every line, it takes hundreds of megabytes.
    """

    def __init__(
        self,
        parts: Sequence[Overlap],
        lines: Sequence[Key],
        sources: Sequence[Key],
        groups: _Groups,
        positions: Array,
        arrivals: Array,
        lap: float | None,
        axes: Axes,
    ) -> None:
        self._trees = _trees(axes, len(positions), tuple(groups.of_position.tolist())) if axes else None
        self._groups, self._positions, self._arrivals, self._lap = groups, positions, arrivals, lap
        tables: dict[tuple[bool, bool], list[Overlap]] = defaultdict(list)
        for part in parts:
            varies = part.coordinates.keys()
            tables[not varies.isdisjoint(sources), not varies.isdisjoint(groups.keys)].append(part)

        def table(by_source: bool, by_group: bool) -> Array:
            """(figure, the lines' axes..., source, group), of the overlaps that vary along just those."""
            rows, columns = sources if by_source else [], groups.keys if by_group else []
            amounts = _product(tables[by_source, by_group], [*lines, *rows, *columns])
            lead, whole = amounts.shape[: 1 + len(lines)], [[key[1].count for key in keys] for keys in (rows, columns)]
            return np.broadcast_to(amounts, (*lead, *whole[0], *whole[1])).reshape(*lead, *map(prod, whole))

        self._scale = table(False, False)[..., 0]
        self._of_source, self._of_group = table(True, False), table(False, True)
        both = tables[True, True]
        varying = prod(key[1].count for key in lines if any(key in part.coordinates for part in both))
        is_vast = varying > 1 and varying * len(positions) * len(groups.first) > _LARGEST_TABLE
        self._of_both = Listed.of(both, lines, sources, groups.keys) if is_vast else Table(table(True, True))
        if (shared := len(positions) // self._of_source.shape[-2]) > 1:  # DRAM is one owner at many positions.
            self._of_source = np.repeat(self._of_source / shared, shared, axis=-2)
            self._of_both = Table(np.repeat(self._of_both.dense(), shared, axis=-2))

    def by_source(self) -> Array:
        return self._scaled(self._sent(self._of_both))

    def by_group(self) -> Array:
        return self._scaled(self._received(self._of_both))

    def _sent(self, pairs: Pairs) -> Array:
        return np.asarray(self._of_source[..., 0] * pairs.over_groups(self._of_group))

    def _received(self, pairs: Pairs) -> Array:
        return np.asarray(self._of_group[..., 0, :] * pairs.over_sources(self._of_source))

    def loads(self) -> Array:
        """(direction, line, link): each amount is added over the span that it crosses."""
        if self._trees:
            by_axis = self._trees.loads(self._by_pair())
            ways = np.moveaxis(by_axis.reshape(*by_axis.shape[:-3], -1, by_axis.shape[-1]), -2, 0)
            return np.pad(np.stack([self._scaled(way) for way in ways], axis=1), [(0, 0)] * 3 + [(0, 1)])
        if self._lap is not None:
            return self._ring_loads()
        sources, loads = self._positions, []
        for ends, sign in [(self._groups.last, 1), (self._groups.first, -1)]:
            crossing = self._of_both.where(sign * (ends - sources[:, None]) > 0)
            sent = self._sent(crossing)
            changes = np.zeros((*sent.shape[:-1], len(self._arrivals) + 2))
            changes[..., sources + 1] += sign * sent
            changes[..., ends + 1] -= sign * self._received(crossing)
            loads.append(self._scaled(changes.cumsum(axis=-1)[..., :-1].clip(0)))
        return np.stack(loads, axis=1)

    def hops(self) -> Array:
        """The most along each axis of a network."""
        assert self._trees
        return np.asarray((self._trees.hops * self._is_used().ravel()).max(axis=1))

    def _is_used(self) -> Array:
        """(source, group), on any line"""
        return self._of_both.used(self._of_source[0, ..., 0] > 0, self._of_group[0, ..., 0, :] > 0)

    def _by_pair(self) -> Array:
        amounts = self._of_source * self._of_group * self._of_both.dense()
        return np.asarray(amounts.reshape(*amounts.shape[:-2], -1))

    def farthest(self) -> tuple[Array, Array]:
        """Each source in use, and the two ends of all that it reaches."""
        length = len(self._arrivals)
        starts = self._positions.clip(0, length - 1)[:, None]
        if self._lap is None:
            lows, highs = self._groups.first, self._groups.last
        else:
            lows, highs = starts - self._reach(-1)[-1], starts + self._reach(1)[-1]
        is_used = self._is_used()
        ends = [np.where(is_used, lows, starts).min(axis=1), np.where(is_used, highs, starts).max(axis=1)]
        return starts[:, 0] + length, np.array(ends) + length

    def _reach(self, sign: int) -> Array:
        """(tie, source, group): the hops one way round a ring, without and with a reader that lies just opposite."""
        length = len(self._arrivals)
        hops = sign * (self._groups.offsets - np.arange(length)[:, None]) % length
        reach = np.stack([np.where(2 * hops < length + tie, hops, 0).max(axis=1) for tie in (0, 1)])
        return reach[:, (self._positions[:, None] - self._groups.first) % length]

    def _ring_loads(self) -> Array:
        """Spans are laid on two laps, which are then added together."""
        length = len(self._arrivals)
        by_pair = self._by_pair()
        amounts = by_pair.reshape(-1, by_pair.shape[-1])
        loads = []
        for sign in (1, -1):
            reach = self._reach(sign)
            starts = (self._positions[:, None] + 1 - reach * (sign < 0)) % length
            ends = np.stack([starts, starts + reach]).reshape(4, -1).T
            halves, rows = np.tile([0.5, 0.5, -0.5, -0.5], len(ends)), 4 * np.arange(len(ends) + 1)
            steps = sparse.csr_array((halves, ends.ravel(), rows), shape=(len(ends), 2 * length))
            ring = (amounts @ steps).cumsum(axis=-1).reshape(*by_pair.shape[:-1], 2, length).sum(axis=-2)
            loads.append(self._scaled(np.concatenate([ring.clip(0), 0 * ring[..., :1]], axis=-1)))
        return np.stack(loads, axis=1)

    def _scaled(self, figures: Array) -> Array:
        return (figures * self._scale).reshape(2, -1, figures.shape[-1])


@lru_cache(maxsize=256)
def _trees(axes: Axes, sources: int, readers: tuple[int, ...]) -> Trees:
    """From each source to each group. `readers` has the group of each position."""
    source, group = np.indices((sources, max(readers) + 1)).reshape(2, -1)
    return Trees(axes, source, group, np.arange(len(readers)), np.array(readers), range(len(axes)))


def _product(parts: Sequence[Overlap], keys: Sequence[Key]) -> Array:
    tables = sorted((part.dense(keys) for part in parts), key=np.size)
    return reduce(np.multiply, tables, np.ones((2,) + (1,) * len(keys)))


def _looked_up_row(split: Split, access: Access, layout: Split) -> int:
    """The elements that lie together, with one owner, behind one looked-up position."""
    last = max(index.dims[-1] for index in access.indexes if index.lookup is not None)
    along = [index for index in access.indexes if index.dims[0] > last]
    return prod(min(prod(split.tile[factor] for factor, _ in i.terms), i.length(layout.tile)) for i in along)


def _on_mesh(amounts: Array, fabric: Fabric) -> Array:
    spread = np.zeros((fabric.rows, fabric.columns))
    spread[: amounts.shape[0], : amounts.shape[1]] = amounts
    return spread
