"""The machine: a grid of tiles, of dies, of cores, with DRAM along its west edge. See docs/targets.md."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from dojort.dtypes import Array, DType
from dojort.machine.units import parse_quantity

MAX_CORES = 2**24
MAX_DIE_SIDE = 1024

Bytes = Annotated[int, BeforeValidator(lambda text: round(parse_quantity(text, "size"))), Field(gt=0, lt=2**62)]
Rate = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "rate")), Field(ge=1)]
Hertz = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "frequency")), Field(ge=1)]
Seconds = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "time")), Field(ge=0)]
Joules = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "energy")), Field(ge=0)]
Watts = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "power")), Field(ge=0)]
Count = Annotated[int, Field(gt=0)]
Cycles = Annotated[int, Field(ge=0)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Core(Section):
    clock: Hertz
    sram: Bytes
    load_width: Bytes
    store_width: Bytes
    vector_lanes: Count
    issue_cycles: Cycles


class Matrix(Section):
    rows: Count
    columns: Count
    depth: Count
    formats: tuple[DType, ...]


class Noc(Section):
    bandwidth: Rate
    port_bandwidth: Rate | None = None
    packet: Bytes
    hop_cycles: Cycles
    setup_cycles: Cycles

    @property
    def port_rate(self) -> float:
        return self.port_bandwidth or self.bandwidth


class Tier(Section):
    """A rectangle of units, and what one die edge gets when it crosses this rectangle's border."""

    columns: Count
    rows: Count
    edge_bandwidth: Rate
    edge_latency: Seconds


class Die(Tier):
    dead: tuple[tuple[StrictInt, StrictInt], ...] = ()

    @model_validator(mode="after")
    def _check_cores(self) -> Self:
        if max(self.columns, self.rows) > MAX_DIE_SIDE:
            raise ValueError(f"die.columns and die.rows are limited to {MAX_DIE_SIDE}")
        for x, y in self.dead:
            if not (0 <= x < self.columns and 0 <= y < self.rows):
                raise ValueError(f"die.dead names [{x}, {y}], outside {self.columns} columns and {self.rows} rows")
        if self.live == 0:
            raise ValueError("die.dead leaves no live core")
        return self

    @property
    def live(self) -> int:
        return self.columns * self.rows - len(set(self.dead))

    def live_cores(self) -> Array:
        """(x, y) of each live core, row by row."""
        alive = np.ones((self.rows, self.columns), bool)
        x, y = np.array(self.dead, int).reshape(-1, 2).T
        alive[y, x] = False
        return np.argwhere(alive)[:, ::-1]


class System(Section):
    columns: Count = 1
    rows: Count = 1


class Dram(Section):
    """One device. Each row of dies has one, at its west end."""

    size: Bytes
    bandwidth: Rate
    link_bandwidth: Rate
    latency: Seconds


class Energy(Section):
    matrix_flop: Joules
    vector_op: Joules
    sram_byte: Joules
    link_byte: Joules
    dram_byte: Joules
    core_idle: Watts


class Machine(Section):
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
    energy: Energy

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.cores > MAX_CORES:
            raise ValueError(f"its {self.cores:,} cores are more than the limit of {MAX_CORES:,}")
        return self

    @property
    def die_columns(self) -> int:
        return self.system.columns * self.tile.columns

    @property
    def die_rows(self) -> int:
        return self.system.rows * self.tile.rows

    @property
    def cores(self) -> int:
        return self.die.live * self.die_columns * self.die_rows

    @property
    def dram_bytes(self) -> int:
        return self.dram.size * self.die_rows

    @property
    def dram_rate(self) -> float:
        return min(self.dram.bandwidth, self.dram.link_bandwidth) * self.die_rows

    def lanes(self, dtype: DType) -> float:
        """Lanes are 32 bits wide."""
        return self.core.vector_lanes * 4 / max(dtype.bytes, 4)

    def peak_flops(self, dtype: DType) -> float:
        """Of all cores, multiplying operands of `dtype`."""
        matrix = self.matrix.rows * self.matrix.columns * self.matrix.depth if dtype in self.matrix.formats else 0
        return 2 * max(matrix, self.lanes(dtype)) * self.core.clock * self.cores
