"""The machine: a grid of tiles, of dies, of cores, with DRAM along its edges or on each die. See docs/targets.md."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple, Self, TypeVar

from pydantic import model_validator

from dojort.dtypes import Array, DType
from dojort.machine.cautious import Uncertain
from dojort.machine.costs import Area, Idle, Parts, Price
from dojort.machine.fields import Energy
from dojort.machine.sections import Core, Die, Dram, Ethernet, Matrix, Noc, Replay, System, Tile
from dojort.machine.topology import Axes, Axis, size_of

MAX_CORES = 2**24

Amount = TypeVar("Amount", float, Array)


class Setting(NamedTuple):
    """What a machine owes to where it lies in a larger one. Pairs are down and across."""

    tile_edges: tuple[tuple[bool, ...], tuple[bool, ...]]  # Between each two dies, whether a tile ends there
    wraps: tuple[bool, bool]
    dram_ends: tuple[int, ...]  # The edges whose DRAM it uses: 0 west, 1 east
    passing: tuple[float, float] = (0.0, 0.0)  # The share of that DRAM whose traffic only passes through its links,
    dram_share: float = 1.0  # and the share that is its own
    axes: tuple[Axes, Axes] | None = None  # Of a network of devices


@cache
def _tile_edges(first: int, dies: int, per_tile: int) -> tuple[bool, ...]:
    return tuple((first + at) % per_tile == 0 for at in range(1, dies))


class Machine(Uncertain):
    format: Literal[1] = 1
    name: str
    description: str = ""
    caveat: str = ""
    core: Core
    matrix: Matrix
    noc: Noc
    die: Die
    tile: Tile
    system: System = System()
    dram: Dram
    ethernet: Ethernet | None = None
    replay: Replay | None = None
    energy: Energy
    area: Area | None = None
    idle: Idle | None = None
    price: Price | None = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        columns, rows = self._all_dies
        if self.is_network:
            self._check_network()
            columns = self.die_columns
        elif len(self.system.slice or ()) > 2:
            raise ValueError("its dies lie along two axes, so a slice has two numbers")
        if self.cores > MAX_CORES:
            raise ValueError(f"its {self.cores:,} cores are more than the limit of {MAX_CORES:,}")
        if self.die_columns > columns or self.system.slice_row + self.die_rows > rows:
            raise ValueError(f"the slice {self.die_columns}x{self.die_rows} is larger than its {columns}x{rows} dies")
        for x, y in self.system.dead:
            if not (0 <= x < columns and 0 <= y < rows):
                raise ValueError(f"system.dead names [{x}, {y}], outside its {columns}x{rows} dies")
        if not self.cores:
            raise ValueError("system.dead leaves no live die")
        if self.system.wrap and not self.dram.is_local:
            raise ValueError('system.wrap joins the edges at which the DRAM lies; set dram.place = "die"')
        return self

    def _check_network(self) -> None:
        tile, system = self.tile, self.system
        whole = tile.columns, tile.rows, tile.layers
        needs = {
            "one core on each die": self.die.columns * self.die.rows == 1,
            'dram.place = "die"': self.dram.is_local,
            "system.rows = 1": system.rows == 1,
            'system.topology = "switch" to join several tiles': system.topology == "switch" or system.columns == 1,
            "no system.dead, system.wrap or system.slice_row": not (system.dead or system.wrap or system.slice_row),
            "no ethernet section": self.ethernet is None,
            "tile.columns = 1 and tile.layers = 1 on a switch": tile.topology != "switch" or whole[::2] == (1, 1),
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(f"a switch, a tile's own torus or a third axis needs {' and '.join(unmet)}")
        if any(side > most for side, most in zip(self.tile_sides, whole)):
            sides = ("x".join(map(str, each[: 2 + (each[2] > 1)])) for each in (self.tile_sides, whole))
            raise ValueError("the slice {} is larger than a tile's {} dies; see --devices".format(*sides))

    @property
    def is_network(self) -> bool:
        """Whether it is devices on the axes of `topology.py`. They are still numbered as a grid of columns and rows."""
        return self.tile.topology != "mesh" or self.tile.layers > 1 or self.system.topology != "mesh"

    @property
    def tile_sides(self) -> tuple[int, ...]:
        """In a network, the dies in use across, down and deep in each tile."""
        return (*(self.system.slice or (self.tile.columns, self.tile.rows, self.tile.layers)), 1)[:3]

    def _axes(self) -> tuple[Axes, Axes]:
        """Layers lie side by side across the grid, and so do tiles."""
        tile, sides = self.tile, self.tile_sides

        def axis(count: int, whole: int) -> Axis:
            wraps = all(side % tile.block == 0 for side in sides) if tile.block else count == whole
            is_ring = tile.topology == "torus" and wraps and count > 1
            return Axis(count, "switch" if tile.topology == "switch" else "ring" if is_ring else "line")

        across, down, deep = map(axis, sides, (tile.columns, tile.rows, tile.layers))
        return (down,), (Axis(self.system.columns, "switch", joins_tiles=True), deep, across)

    def link_of(self, axis: Axis) -> tuple[float, float]:
        """The sustained rate and the latency of a link along an axis of a network."""
        if axis.joins_tiles:
            return self.tile.edge_bandwidth * (self.tile.efficiency or self.noc.efficiency), self.tile.edge_latency
        return self.die.edge_bandwidth * self.noc.efficiency, self.die.edge_latency

    def software_seconds(self, message_bytes: Amount) -> Amount:
        """What software adds to a message between devices. Chunks cost a latency each, and the first one's transit.

        At their best size the two are equal, and grow with the root of the message. So its rate grows with its size.
        """
        transit = message_bytes / (self.die.edge_bandwidth * self.noc.efficiency)
        return self.noc.handshake + 2 * (self.noc.chunk_latency * transit) ** 0.5

    @property
    def _all_dies(self) -> tuple[int, int]:
        return self.system.columns * self.tile.columns, self.system.rows * self.tile.rows

    @property
    def die_columns(self) -> int:
        if self.is_network:
            return self.system.columns * self.tile_sides[0] * self.tile_sides[2]
        return (self.system.slice or self._all_dies)[0]

    @property
    def die_rows(self) -> int:
        return (self.system.slice or self._all_dies)[1]

    @property
    def width(self) -> int:
        """In cores."""
        return self.die_columns * self.die.columns

    @property
    def height(self) -> int:
        return self.die_rows * self.die.rows

    @property
    def setting(self) -> Setting:
        """A slice is a ring only where it spans the machine, and reaches the east edge only if it is as wide."""
        if self.is_network:
            edges = (
                _tile_edges(0, self.die_rows, self.tile.rows),
                _tile_edges(0, self.die_columns, size_of(self._axes()[1][1:])),
            )
            return Setting(edges, (False, False), (0,), axes=self._axes())
        (columns, rows), tile, wrap = self._all_dies, self.tile, self.system.wrap
        return Setting(
            (
                _tile_edges(self.system.slice_row, self.die_rows, tile.rows),
                _tile_edges(0, self.die_columns, tile.columns),
            ),
            (wrap and self.die_rows == rows > 1, wrap and self.die_columns == columns > 1),
            (0, 1)[: self.dram.sides if self.die_columns == columns else 1],
        )

    @property
    def dead_dies(self) -> set[tuple[int, int]]:
        """Within the slice, and counted from its corner."""
        moved = {(x, y - self.system.slice_row) for x, y in self.system.dead}
        return {(x, y) for x, y in moved if x < self.die_columns and 0 <= y < self.die_rows}

    @property
    def cores(self) -> int:
        return self.die.live * (self.die_columns * self.die_rows - len(self.dead_dies))

    @property
    def wraps(self) -> tuple[bool, bool]:
        return self.setting.wraps

    @property
    def dram_sides(self) -> int:
        return len(self.setting.dram_ends)

    @property
    def dram_devices(self) -> int:
        if self.dram.is_local:
            return self.cores // self.die.live
        return self.die_rows * self.dram_sides * self.dram.devices

    @property
    def dram_bytes(self) -> int:
        return self.dram.size * self.dram_devices

    @property
    def dram_addresses(self) -> int:
        """The bytes that a program addresses: all of the DRAM, or each core's own share."""
        return self.dram.size // self.die.live if self.dram.is_local else self.dram_bytes

    @property
    def dram_rate(self) -> float:
        return min(self.dram.rate, self.dram.link_rate) * self.dram_devices

    @property
    def parts(self) -> Parts:
        core, dies = self.core, self.die_columns * self.die_rows
        cores, devices = dies * self.die.columns * self.die.rows, 0 if self.dram.on_host else self.dram_devices
        return Parts(
            die=dies,
            core=cores,
            sram_mib=cores * core.sram / 2**20,
            port_byte=cores * (core.load_width + core.store_width),
            multiply_add=cores * self.matrix.units * self.matrix.multiply_adds,
            vector_lane=cores * core.vector_lanes * core.vector_slots,
            noc_gb_s=cores * self.noc.bandwidth / 1e9,
            edge_gb_s=dies * 4 * self.die.edge_bandwidth / 1e9,
            dram_gb=devices * self.dram.size / 1e9,
            dram_gb_s=devices * self.dram.bandwidth / 1e9,
        )

    @property
    def launch_seconds(self) -> float:
        return self.core.launch_cycles / self.core.clock

    @property
    def setup_seconds(self) -> float:
        """To start a transfer and signal its end."""
        return self.noc.setup_cycles / self.core.clock

    def lanes(self, dtype: DType) -> float:
        """Lanes are 32 bits wide."""
        return self.core.vector_lanes * 4 / max(dtype.bytes, 4)

    def peak_flops(self, dtype: DType) -> float:
        """The FLOP/s of all cores, multiplying operands of `dtype`."""
        matrix = self.matrix.units * self.matrix.multiply_adds * self.matrix.rate(dtype)
        return 2 * max(matrix, self.lanes(dtype)) * self.core.clock * self.cores
