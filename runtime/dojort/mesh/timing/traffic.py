"""The bytes that a transfer puts on every link and port.

Data goes along its owner's row and then along its readers' columns, and a multicast crosses each link once. A store
is a fetch run backwards: partial results merge where a multicast would fork. On a ring every reader is reached the
shorter way, so a multicast goes both ways; where they are equally long, each takes half of the bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import prod

import numpy as np
from scipy import sparse

from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric
from dojort.machine.topology import Axes, Trees
from dojort.mesh.instructions import Fetch, Shards, Store, looked_up_factors
from dojort.mesh.split import Axis, Side, Split
from dojort.mesh.timing.overlap import Key, Overlap, overlaps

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
    split, element_bytes = transfer.split, transfer.buffer.dtype.bytes
    looked_up = looked_up_factors(transfer)
    if isinstance(transfer, Store):
        reverse = _fetch_traffic(transfer.target, split, transfer.access, looked_up, element_bytes, fabric)
        dram = reverse.dram / element_bytes * transfer.target.buffer.dtype.bytes
        links = reverse.links[np.arange(len(reverse.links)) ^ 1]
        return Traffic(links, reverse.received, reverse.sent, dram, reverse.noc_bytes, reverse.route)
    return _fetch_traffic(transfer.source, split, transfer.access, looked_up, element_bytes, fabric)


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

    Every figure starts with an axis of (elements, messages). Overlaps that only scale whole lines are applied last,
    so that lines which are alike cost as much as one.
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
        along = [*sources, *groups.keys]
        shaping = [part for part in parts if not part.coordinates.keys().isdisjoint(along)]
        self._scale = _product([part for part in parts if part.coordinates.keys().isdisjoint(along)], lines)
        amounts = _product(shaping, [*lines, *along])
        amounts = amounts.reshape(*amounts.shape[: 1 + len(lines)], -1, len(groups.first))
        shared = len(positions) // amounts.shape[-2]  # DRAM is one owner at many positions.
        self._amounts = amounts if shared == 1 else np.repeat(amounts / shared, shared, axis=-2)

    def by_source(self) -> Array:
        return self._scaled(self._amounts.sum(axis=-1))

    def by_group(self) -> Array:
        return self._scaled(self._amounts.sum(axis=-2))

    def loads(self) -> Array:
        """(direction, line, link): each amount is added over the span that it crosses."""
        if self._trees:
            by_axis = self._trees.loads(self._amounts.reshape(*self._amounts.shape[:-2], -1))
            ways = np.moveaxis(by_axis.reshape(*by_axis.shape[:-3], -1, by_axis.shape[-1]), -2, 0)
            return np.pad(np.stack([self._scaled(way) for way in ways], axis=1), [(0, 0)] * 3 + [(0, 1)])
        if self._lap is not None:
            return self._ring_loads()
        amounts, sources = self._amounts, self._positions
        loads = []
        for ends, sign in [(self._groups.last, 1), (self._groups.first, -1)]:
            crosses = (sign * (ends - sources[:, None]) > 0) * float(sign)
            changes = np.zeros((*amounts.shape[:-2], len(self._arrivals) + 2))
            changes[..., sources + 1] += np.einsum("...sg,sg->...s", amounts, crosses)
            changes[..., ends + 1] -= np.einsum("...sg,sg->...g", amounts, crosses)
            loads.append(self._scaled(changes.cumsum(axis=-1)[..., :-1].clip(0)))
        return np.stack(loads, axis=1)

    def hops(self) -> Array:
        """The most along each axis of a network."""
        assert self._trees
        is_used = self._amounts[0].reshape(-1, self._trees.hops.shape[1]).any(axis=0)
        return np.asarray((self._trees.hops * is_used).max(axis=1))

    def farthest(self) -> tuple[Array, Array]:
        """Each source in use, and the two ends of all that it reaches."""
        length = len(self._arrivals)
        starts = self._positions.clip(0, length - 1)[:, None]
        if self._lap is None:
            lows, highs = self._groups.first, self._groups.last
        else:
            lows, highs = starts - self._reach(-1)[-1], starts + self._reach(1)[-1]
        is_used = self._amounts[0].reshape(-1, len(starts), len(self._groups.first)).any(axis=0)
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
        amounts = self._amounts.reshape(-1, len(self._positions) * len(self._groups.first))
        loads = []
        for sign in (1, -1):
            reach = self._reach(sign)
            starts = (self._positions[:, None] + 1 - reach * (sign < 0)) % length
            ends = np.stack([starts, starts + reach]).reshape(4, -1).T
            halves, rows = np.tile([0.5, 0.5, -0.5, -0.5], len(ends)), 4 * np.arange(len(ends) + 1)
            steps = sparse.csr_array((halves, ends.ravel(), rows), shape=(len(ends), 2 * length))
            ring = (amounts @ steps).cumsum(axis=-1).reshape(*self._amounts.shape[:-2], 2, length).sum(axis=-2)
            loads.append(self._scaled(np.concatenate([ring.clip(0), 0 * ring[..., :1]], axis=-1)))
        return np.stack(loads, axis=1)

    def _scaled(self, figures: Array) -> Array:
        return (figures * self._scale[..., None]).reshape(2, -1, figures.shape[-1])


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
