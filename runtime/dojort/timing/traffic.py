"""The bytes that a transfer puts on every link and port.

Data goes along its owner's row and then along its readers' columns, and a multicast crosses each link once. A store
is a fetch run backwards: partial results merge where a multicast would fork.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.machine.mesh import EAST, NORTH, SOUTH, WEST, Fabric
from dojort.program.instructions import Fetch, Shards, Store
from dojort.program.split import Axis, Side, Split
from dojort.timing.overlap import Key, Overlap, overlaps


@dataclass(frozen=True)
class Traffic:
    """Per iteration. On links and ports, a message takes at least a packet."""

    links: Array  # (direction, row, column) of the logical mesh
    sent: Array  # (row, column)
    received: Array
    dram_bytes: float
    noc_bytes: float  # Payload into the readers of a fetch, or out of the writers of a store
    latency: float


def traffic_of(transfer: Fetch | Store, fabric: Fabric) -> Traffic:
    split, element_bytes = transfer.split, transfer.buffer.dtype.bytes
    if isinstance(transfer, Store):
        access = Access.plain(range(len(transfer.buffer.shape)))
        reverse = _fetch_traffic(transfer.target, split, access, frozenset(), element_bytes, fabric)
        dram_bytes = reverse.dram_bytes / element_bytes * transfer.target.buffer.dtype.bytes
        links = reverse.links[[WEST, EAST, NORTH, SOUTH]]
        return Traffic(links, reverse.received, reverse.sent, dram_bytes, reverse.noc_bytes, reverse.latency)
    looked_up = frozenset().union(*(view.access.factors for view in transfer.indices))
    return _fetch_traffic(transfer.source, split, transfer.access, looked_up, element_bytes, fabric)


def _fetch_traffic(
    source: Shards, split: Split, access: Access, looked_up: frozenset[int], element_bytes: int, fabric: Fabric
) -> Traffic:
    machine, layout, in_dram = fabric.machine, source.layout, source.buffer.space == "dram"
    parts = overlaps(layout, split, access, looked_up)
    varying = access.factors | looked_up
    row_groups, column_groups = (_Groups(split, side, varying) for side in ("y", "x"))
    owner_rows, owner_columns = ([(True, a) for a in layout.grid_axes if a.side == side] for side in ("y", "x"))

    def table(*groups: Sequence[Key]) -> tuple[Array, Array]:
        """Payload bytes, and bytes as packets, with one axis per group."""
        elements, messages = _product(parts, groups)
        if access.lookups:
            messages = elements / _looked_up_row(split, access)
        return elements * element_bytes, np.maximum(elements * element_bytes, messages * machine.noc.packet)

    _, across = table(owner_rows, owner_columns, column_groups.keys)
    payload, down = table(column_groups.keys, owner_rows, row_groups.keys)
    if in_dram:  # An equal share enters at the west end of every row.
        across = np.repeat(across / fabric.rows, fabric.rows, axis=0)
        down = np.repeat(down / fabric.rows, fabric.rows, axis=1)

    links = np.zeros((4, fabric.rows, fabric.columns))
    at_row, at_column = fabric.arrival_seconds
    from_columns, from_rows = np.arange(across.shape[1]) - in_dram, np.arange(down.shape[1])
    links[[EAST, WEST], : len(across)] = column_groups.line_loads(across, from_columns, fabric.columns)
    vertical = row_groups.line_loads(down, from_rows, fabric.rows)[:, column_groups.of_position]
    links[[SOUTH, NORTH], :, : vertical.shape[1]] = vertical.swapaxes(1, 2)

    def per_reader(amounts: Array) -> Array:
        return amounts.sum(axis=1).T[np.ix_(row_groups.of_position, column_groups.of_position)]

    latency = (
        machine.noc.setup_cycles / machine.core.clock
        + in_dram * machine.dram.latency
        + column_groups.farthest(across, at_column[from_columns.clip(0)], at_column)
        + row_groups.farthest(down, at_row[from_rows], at_row)
    )
    sent = _on_mesh(across.sum(axis=2) * (not in_dram), fabric)
    received = _on_mesh(per_reader(down), fabric)
    return Traffic(links, sent, received, payload.sum() * in_dram, per_reader(payload).sum(), latency)


class _Groups:
    """The readers along one side, in groups that read the same thing."""

    def __init__(self, split: Split, side: Side, varying: frozenset[int]) -> None:
        axes: list[Axis] = [axis for axis in split.grid_axes if axis.side == side and axis.factor in varying]
        self.keys: list[Key] = [(False, axis) for axis in axes]
        positions = np.arange(split.extent(side))
        self.of_position = reduce(lambda g, a: g * a.count + positions // a.stride % a.count, axes, 0 * positions)
        members = np.argsort(self.of_position, kind="stable").reshape(prod(axis.count for axis in axes), -1)
        self.first, self.last = members[:, 0], members[:, -1]

    def line_loads(self, amounts: Array, sources: Array, length: int) -> Array:
        """From (line, source, group) to (direction, line, link): each amount is added over the span that it crosses."""
        changes = np.zeros((2, len(amounts), length + 1))
        for way, (ends, sign) in enumerate([(self.last, 1), (self.first, -1)]):
            crossing = amounts * (sign * (ends - sources[:, None]) > 0)
            changes[way][:, sources + 1] += sign * crossing.sum(axis=2)
            changes[way][:, ends + 1] -= sign * crossing.sum(axis=1)
        return changes.cumsum(axis=2)[..., :length].clip(0)

    def farthest(self, amounts: Array, source_times: Array, times: Array) -> float:
        spans = np.maximum(times[self.last] - source_times[:, None], source_times[:, None] - times[self.first])
        return float(spans[amounts.any(axis=0)].max(initial=0))


def _product(parts: Sequence[Overlap], groups: Sequence[Sequence[Key]]) -> Array:
    keys = [key for group in groups for key in group]
    tables = sorted((part.dense(keys) for part in parts), key=np.size)
    total = reduce(np.multiply, tables, np.ones((2,) + (1,) * len(keys)))
    return total.reshape(2, *(prod(axis.count for _, axis in group) for group in groups))


def _looked_up_row(split: Split, access: Access) -> int:
    """The elements that lie together behind one looked-up position."""
    last = max(index.dims[-1] for index in access.indexes if index.lookup is not None)
    return prod(split.tile[factor] for index in access.indexes if index.dims[0] > last for factor, _ in index.terms)


def _on_mesh(amounts: Array, fabric: Fabric) -> Array:
    spread = np.zeros((fabric.rows, fabric.columns))
    spread[: amounts.shape[0], : amounts.shape[1]] = amounts
    return spread
