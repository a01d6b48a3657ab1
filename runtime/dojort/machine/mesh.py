"""Logical meshes: full rectangles laid over the live cores, and the physical links under their logical links."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
from scipy import sparse

from dojort.dtypes import Array
from dojort.machine.fields import Grid
from dojort.machine.model import Machine
from dojort.machine.topology import Axes, expand_ranges, size_of, strides_of

EAST, WEST, SOUTH, NORTH = range(4)


@dataclass(frozen=True)
class Mesh:
    """Every die holds the same `die_rows` x `die_columns` part of the mesh."""

    die_rows: int
    die_columns: int
    table: tuple[tuple[int, int], ...]  # The (x, y) within the die of each of those cores, row by row

    @staticmethod
    def fit(machine: Machine, die_rows: int, die_columns: int) -> Mesh:
        """Keeps neighbours close. Lines that fit the die's own just skip their dead cores; longer ones wrap."""
        return _fitted(machine.die, die_rows, die_columns)

    @cached_property
    def positions(self) -> Array:
        """The table as (row, column, coordinate)."""
        flat = np.fromiter(chain.from_iterable(self.table), int, 2 * len(self.table))
        return flat.reshape(self.die_rows, self.die_columns, 2)


@lru_cache(maxsize=4)  # Every plan that is tried asks again, and a table may have a million cores.
def _fitted(die: Grid, die_rows: int, die_columns: int) -> Mesh:
    cores = die.live_cores()
    if (table := _by_lines(cores, 1, die_rows, die_columns)) is None:
        table = _by_lines(cores, 0, die_columns, die_rows)
        table = None if table is None else table.swapaxes(0, 1)
    if table is None:
        lines = cores[: die_rows * die_columns].reshape(die_rows, die_columns, 2)
        table = np.take_along_axis(lines, np.argsort(lines[..., :1], axis=1, kind="stable"), axis=1)
    numbers = np.arange(max(die.rows, die.columns), dtype=object)  # Shared, so that each core costs only its pair
    return Mesh(die_rows, die_columns, tuple(zip(*numbers[table.reshape(-1, 2).T].tolist())))


def _by_lines(cores: Array, coordinate: int, lines: int, length: int) -> Array | None:
    """The first `length` cores of each of the first `lines` physical lines that have so many."""
    ordered = cores[np.argsort(cores[:, coordinate], kind="stable")]
    _, starts, counts = np.unique(ordered[:, coordinate], return_index=True, return_counts=True)
    starts = starts[counts >= length][:lines]
    return ordered[starts[:, None] + np.arange(length)] if len(starts) == lines else None


class Fabric:
    """A mesh on a machine.

    Traffic follows the logical mesh, and each logical link is a route along x and then y; a dead core's router still
    forwards. Link arrays are (direction, row, column). A link is numbered like the core at its east or south end, and
    there is one column more than there are cores: the first and the last hold the links to and from DRAM. On a
    ring, the link numbered 0 joins the last core to the first.

    A network's links are its own logical ones: two directions for each of its axes, those across the grid first.
    """

    def __init__(self, machine: Machine, mesh: Mesh) -> None:
        self.machine, self.axes = machine, machine.setting.axes
        self.rows, self.columns = mesh.die_rows * machine.die_rows, mesh.die_columns * machine.die_columns
        self.height, self.width = machine.height, machine.width
        row, column = np.indices((self.rows, self.columns), sparse=True)
        within = np.tile(mesh.positions, (machine.die_rows, machine.die_columns, 1))
        self.x = within[..., 0] + column // mesh.die_columns * machine.die.columns
        self.y = within[..., 1] + row // mesh.die_rows * machine.die.rows
        # Columns that share every link down the mesh need only one copy of a multicast between them.
        self.columns_per_link = mesh.die_columns if machine.die.shared_edges and machine.die.rows == 1 else 1

    @cached_property
    def geometry(self) -> Hashable:
        """All that the bytes on each link, port and device depend on. No rate or latency is among it."""
        machine, places = self.machine, (self.x.shape, self.x.tobytes(), self.y.tobytes(), self.height, self.width)
        return (
            *places,
            self.columns_per_link,
            machine.wraps,
            self.axes,
            machine.dram.place,
            machine.setting.dram_ends,
            machine.noc.packet,
        )

    @cached_property
    def link_costs(self) -> Array:
        """How many times slower each physical link is than one within a die."""
        return (self.machine.noc.link_rate / self.link_rates).astype(np.float32)

    @cached_property
    def lapped_arrivals(self) -> list[Array]:
        """`arrival_seconds` for the lap before, this one and the next."""
        laps = (np.array([-1, 0, 1]) * (lap or 0) for lap in self.lap_seconds)
        return [np.add.outer(each, arrivals).ravel() for each, arrivals in zip(laps, self.arrival_seconds)]

    def no_loads(self) -> Array:
        """Zero for every logical link."""
        return np.zeros((2 * len(self.axis_links) if self.axes else 4, self.rows, self.columns + 1))

    @cached_property
    def axis_links(self) -> Array:
        """(axis, rate or latency) of a network."""
        return np.array([self.machine.link_of(axis) for axes in (self.axes or ())[::-1] for axis in axes])

    @cached_property
    def link_rates(self) -> Array:
        """Bytes a second of each physical link, flattened."""
        if self.axes:
            return np.repeat(self.axis_links[:, 0], 2 * self.rows * (self.columns + 1))
        machine, die = self.machine, self.machine.die
        rates = []
        sides = zip(self._borders, (die.rows, die.columns), ((1, -1), (-1, 1)), machine.setting.passing[::-1])
        for border, side, shape, passing in sides:
            edges = [
                np.inf,
                die.edge_bandwidth,
                machine.tile.edge_bandwidth,
                machine.dram.link_rate * machine.dram.devices,
            ]
            along = np.minimum(np.take(edges, border) / (1 if die.shared_edges else side), machine.noc.link_rate)
            if passing:
                whole = machine.dram.rate * machine.dram.devices / machine.setting.dram_share
                per_link = whole / np.where(die.shared_edges & (border > 0), 1, die.rows)
                along -= passing * np.minimum(per_link, along) * (border < 3)
            rates += [np.broadcast_to(along.reshape(shape), (self.height, self.width + 1))] * 2
        return np.ravel(rates)

    @cached_property
    def arrival_seconds(self) -> tuple[Array, Array]:
        """When a packet passes each logical row and column, so that differences are latencies."""
        if self.axes:
            return _reached(self.machine, self.axes[0]), _reached(self.machine, self.axes[1])
        at_x, at_y = map(np.cumsum, self._hop_seconds)

        def walked(axis: int) -> Array:
            steps = sum(
                np.abs(np.diff(at, axis=axis, prepend=at.take([0], axis))) for at in (at_x[self.x], at_y[self.y])
            )
            return np.cumsum(np.mean(steps, axis=1 - axis))

        return walked(0), walked(1)

    @cached_property
    def lap_seconds(self) -> tuple[float | None, float | None]:
        """The latency once round a logical column and a logical row; None where it is not a ring."""
        down, across = (
            float(arrivals[-1] + hops[0]) if wraps else None
            for arrivals, hops, wraps in zip(self.arrival_seconds, self._hop_seconds[::-1], self.machine.wraps)
        )
        return down, across

    @cached_property
    def _hop_seconds(self) -> list[Array]:
        return [hop_seconds(self.machine)[at] for at in self._borders]

    @cached_property
    def routes(self) -> sparse.csr_array:
        """The share of each logical link's bytes (columns) that each physical link carries (rows)."""
        if self.axes:
            return sparse.eye_array(len(self.link_rates), format="csr")
        link = np.arange(self.rows * (self.columns + 1)).reshape(self.rows, -1)
        # Every port along a DRAM edge serves the logical rows beside it, all ports and all rows equally.
        cuts = np.union1d(np.arange(self.rows + 1) * self.height, np.arange(self.height + 1) * self.rows)
        row, port, served = cuts[:-1] // self.height, cuts[:-1] // self.rows, np.diff(cuts) / self.height
        x, y = self.x, self.y
        legs: list[tuple[int, Array, tuple[Array, Array], tuple[Array, Array], Array | float]] = [
            (EAST, link[:, 1:-1], (x[:, :-1], y[:, :-1]), (x[:, 1:], y[:, 1:]), 1.0),
            (SOUTH, link[1:, :-1], (x[:-1], y[:-1]), (x[1:], y[1:]), 1.0),
        ]
        if not self.machine.dram.is_local:
            legs += [
                (EAST, link[row, 0], (np.full_like(port, -1), port), (x[row, 0], y[row, 0]), served),
                (WEST, link[row, -1], (np.full_like(port, self.width), port), (x[row, -1], y[row, -1]), served),
            ]
        if self.machine.wraps[0]:
            legs.append((SOUTH, link[0, :-1], (x[-1], y[-1] - self.height), (x[0], y[0]), 1.0))
        if self.machine.wraps[1]:
            legs.append((EAST, link[:, 0], (x[:, -1] - self.width, y[:, -1]), (x[:, 0], y[:, 0]), 1.0))
        entries = []
        for direction, links, start, end, share in legs:
            for way, (physical, route) in enumerate([self._hops(start, end), self._hops(end, start, y_first=True)]):
                logical = (direction ^ way) * link.size + links.ravel()[route]
                entries.append((np.broadcast_to(share, links.size)[route], physical, logical))
        shares, physical, logical = map(np.concatenate, zip(*entries))
        return sparse.csr_array((shares, (physical, logical)), shape=(len(self.link_rates), 4 * link.size))

    @cached_property
    def _borders(self) -> tuple[Array, Array]:
        """For each x and each y, what its incoming link crosses: 0 nothing, 1 a die's edge, 2 a tile's, 3 the rim."""
        down, across = borders_of(self.machine)
        across = np.append(across, 3)
        across[0] = across[0] if self.machine.wraps[1] else 3
        return across, down

    def _hops(self, start: tuple[Array, Array], end: tuple[Array, Array], y_first: bool = False) -> tuple[Array, Array]:
        """The physical links on the routes from `start` to `end`, and the number of the route that each is on."""
        (x0, y0), (x1, y1) = (map(np.ravel, point) for point in (start, end))
        row, column = (y1, x0) if y_first else (y0, x1)
        x, across = expand_ranges(np.minimum(x0, x1) + 1, np.abs(x1 - x0))
        y, down = expand_ranges(np.minimum(y0, y1) + 1, np.abs(y1 - y0))
        row, column, die = row[across] % self.height, column[down] % self.width, self.machine.die
        x, y = np.where(x < 0, x + self.width, x), y % self.height  # A route round a ring starts before the origin.
        if die.shared_edges:  # The first link along an edge stands for them all.
            row = row - row % die.rows * (x % die.columns == 0)
            column = column - column % die.columns * (y % die.rows == 0)
        horizontal = (np.where(x1 > x0, EAST, WEST)[across] * self.height + row) * (self.width + 1) + x
        vertical = (np.where(y1 > y0, SOUTH, NORTH)[down] * self.height + y) * (self.width + 1) + column
        return np.concatenate([horizontal, vertical]), np.concatenate([across, down])


def borders_of(machine: Machine) -> tuple[Array, Array]:
    """For each y and each x, what its incoming link crosses: 0 nothing, 1 a die's edge, 2 a tile's."""
    die, system = machine.die, machine.system
    down, across = np.zeros(machine.height, int), np.zeros(machine.width, int)
    sides = zip((down, across), (die.rows, die.columns), (system.rows, system.columns), machine.setting.tile_edges)
    for side, step, tiles, tile_edges in sides:
        side[::step] = 1 + np.array([tiles > 1, *tile_edges])
    return down, across


def hop_seconds(machine: Machine) -> Array:
    """The time of a hop, by the kind of border that it crosses. The rim is kind 3."""
    hop = machine.noc.hop_cycles / machine.core.clock
    return np.array([hop, machine.die.edge_latency, machine.tile.edge_latency, hop])


def _reached(machine: Machine, axes: Axes) -> Array:
    """The latency from the first device of a network's side to the farthest of the first so many."""
    seconds = np.zeros(size_of(axes))
    for axis, stride in zip(axes, strides_of(axes)):
        steps = np.arange(len(seconds)) // stride % axis.count
        seconds += (np.minimum(steps, axis.count - steps) if axis.kind == "ring" else steps) * machine.link_of(axis)[1]
    return np.maximum.accumulate(seconds)
