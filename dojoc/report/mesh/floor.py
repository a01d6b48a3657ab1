"""A mesh machine as a grid, and a stage's cores and loads on it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojoc.report.description import Block, Device, Grid, HeatMap, Kind, Patch
from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle
from dojort.machine.units import format_si

_CAPTIONS = {
    "Compute": "The share of the step in which each core computes on more than padding.",
    "SRAM": "The most of each core's SRAM that holds live data at one time.",
    "Links": "The share of the step in which the busiest link on each node's west or north side is busy.",
    "Network ports": "The share of the step in which each core's busier port, in or out, is busy.",
    "DRAM": "The share of the step in which each core's own DRAM is busy.",
}


def grid_of(machine: Machine) -> Grid:
    die, tile, dram = machine.die, machine.tile, machine.dram
    one = np.full((die.rows, die.columns), Kind.DEAD, np.uint8)
    one[tuple(die.live_cores().T[::-1])] = Kind.CORE
    kinds = np.tile(one, (machine.die_rows, machine.die_columns))
    for x, y in machine.dead_dies:
        kinds[y * die.rows : (y + 1) * die.rows, x * die.columns : (x + 1) * die.columns] = Kind.DEAD
    blocks = [Block("die", die.columns, die.rows), Block("tile", die.columns * tile.columns, die.rows * tile.rows)]
    if machine.is_network:
        blocks[1] = Block("tile", machine.width // machine.system.columns, machine.height)
    count = f"{dram.devices} x " * (dram.devices > 1)
    kind = "Host memory" if dram.on_host else "DRAM"
    name = f"{kind}: {count}{format_si(dram.size, 'B')} at {format_si(dram.bandwidth, 'B/s')}"
    devices = [
        Device(name, bool(side), row * die.rows, die.rows)
        for row in range(0 if dram.is_local else machine.die_rows)
        for side in range(machine.dram_sides)
    ]
    rings = " and ".join(side for side, wraps in zip(("columns", "rows"), machine.wraps) if wraps)
    notes = [f"{rings} wrap round"] * bool(rings) + ["each die has its own DRAM"] * (dram.is_local and not dram.on_host)
    if machine.is_network:
        sides = "x".join(map(str, machine.tile_sides[: 2 + (tile.layers > 1)]))
        notes.insert(
            0, f"each tile is a {sides} {tile.topology}" + ", with its layers side by side" * (tile.layers > 1)
        )
    return Grid(kinds, blocks, devices, "; ".join(notes))


def on_region(fabric: Fabric, values: Array, fill: float) -> Array:
    """From the mesh's (row, column), which may stop short, to the region's [y, x]."""
    rows, columns = values.shape
    placed = np.full((fabric.height, fabric.width), fill, values.dtype)
    placed[fabric.y[:rows, :columns], fabric.x[:rows, :columns]] = values
    return placed


def patches(fabric: Fabric, areas: Sequence[Rectangle], used: Array) -> list[Patch]:
    mask = on_region(fabric, used, False)
    return [Patch(mask, area.x, area.y) for area in areas]


class Heat:
    """The maps of a whole machine, filled in region by region."""

    def __init__(self, grid: Grid, step_seconds: float, is_divided: bool) -> None:
        self._kinds, self._seconds, self._is_divided = grid.kinds, step_seconds or 1.0, is_divided
        self._maps: dict[str, Array] = {}

    def add(
        self, fabric: Fabric, areas: Sequence[Rectangle], computing: Array, sram_bytes: Array, busy: dict[str, Array]
    ) -> None:
        """`computing` is in seconds for each core of the mesh, and `busy` for each resource, by kind."""
        machine, mesh = fabric.machine, (fabric.rows, fabric.columns)
        found = {
            "Compute": on_region(fabric, computing / self._seconds, 0),
            "SRAM": on_region(fabric, sram_bytes / machine.core.sram, 0),
        }
        if busy:
            found["Links"] = _by_node(fabric, busy["links"]) / self._seconds
            ports = busy["network ports"].reshape(-1, *mesh).max(axis=0)
            found["Network ports"] = on_region(fabric, ports / self._seconds, 0)
            if machine.dram.is_local:
                found["DRAM"] = on_region(fabric, busy["DRAM"].reshape(mesh) / self._seconds, 0)
        for name, shares in found.items():
            whole = self._maps.setdefault(name, np.zeros(self._kinds.shape, np.float32))
            for area in areas:
                whole[area.cells] = shares

    def maps(self) -> list[HeatMap]:
        found = []
        for name, shares in self._maps.items():
            if name == "Links":  # A dead core's router still forwards.
                note = (
                    " Transfers between regions, and those that only pass through one, are left out." * self._is_divided
                )
                found.append(HeatMap(name, _CAPTIONS[name] + note, shares))
            else:
                found.append(HeatMap(name, _CAPTIONS[name], np.where(self._kinds == Kind.CORE, shares, np.nan)))
        return found


def _by_node(fabric: Fabric, links: Array) -> Array:
    """A link is numbered like the node at its east or south end. Those on the east rim go to the last column."""
    most, die = links.reshape(-1, fabric.height, fabric.width + 1).max(axis=0), fabric.machine.die
    nodes = most[:, :-1].copy()
    nodes[:, -1] = most[:, -2:].max(axis=1)
    if not die.shared_edges:
        return nodes
    by_die = nodes.reshape(-1, die.rows, fabric.width // die.columns, die.columns).max(axis=(1, 3))
    return np.kron(by_die, np.ones((die.rows, die.columns)))
