"""The machine: a grid of tiles, of dies, of cores, with DRAM along its edges or on each die. See docs/targets.md."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from dojort.dtypes import DType
from dojort.machine.cautious import Uncertain
from dojort.machine.costs import Area, Idle, Parts, Price
from dojort.machine.fields import Energy, Tier
from dojort.machine.sections import Core, Die, Dram, Ethernet, Matrix, Noc, Replay, System

MAX_CORES = 2**24


class Setting(NamedTuple):
    """What a machine owes to where it lies in a larger one. Pairs are down and across."""

    tile_edges: tuple[tuple[bool, ...], tuple[bool, ...]]  # Between each two dies, whether a tile ends there
    wraps: tuple[bool, bool]
    dram_ends: tuple[int, ...]  # The edges whose DRAM it uses: 0 west, 1 east
    passing: tuple[float, float] = (0.0, 0.0)  # The share of that DRAM whose traffic only passes through its links,
    dram_share: float = 1.0  # and the share that is its own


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
    tile: Tier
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

    @property
    def _all_dies(self) -> tuple[int, int]:
        return self.system.columns * self.tile.columns, self.system.rows * self.tile.rows

    @property
    def die_columns(self) -> int:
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
        cores = dies * self.die.columns * self.die.rows
        return Parts(
            die=dies,
            core=cores,
            sram_mib=cores * core.sram / 2**20,
            port_byte=cores * (core.load_width + core.store_width),
            multiply_add=cores * self.matrix.units * self.matrix.multiply_adds,
            vector_lane=cores * core.vector_lanes * core.vector_slots,
            noc_gb_s=cores * self.noc.bandwidth / 1e9,
            edge_gb_s=dies * 4 * self.die.edge_bandwidth / 1e9,
            dram_gb=self.dram_bytes / 1e9,
            dram_gb_s=self.dram_devices * self.dram.bandwidth / 1e9,
        )

    @property
    def launch_seconds(self) -> float:
        return self.core.launch_cycles / self.core.clock

    def lanes(self, dtype: DType) -> float:
        """Lanes are 32 bits wide."""
        return self.core.vector_lanes * 4 / max(dtype.bytes, 4)

    def peak_flops(self, dtype: DType) -> float:
        """Of all cores, multiplying operands of `dtype`."""
        matrix = self.matrix.units * self.matrix.multiply_adds if dtype in self.matrix.formats else 0
        return 2 * max(matrix, self.lanes(dtype)) * self.core.clock * self.cores
