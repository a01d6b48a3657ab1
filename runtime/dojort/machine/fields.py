"""What every kind of target file is made of: quantities with units, and the sections that all kinds have."""

from __future__ import annotations

from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from dojort.dtypes import Array, DType
from dojort.machine.units import not_boolean, parse_quantity

MAX_DIE_SIDE = 1024

Bytes = Annotated[int, BeforeValidator(lambda text: round(parse_quantity(text, "size"))), Field(gt=0, lt=2**62)]
Rate = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "rate")), Field(ge=1)]
Hertz = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "frequency")), Field(ge=1)]
Seconds = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "time")), Field(ge=0)]
Joules = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "energy")), Field(ge=0)]
Watts = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "power")), Field(ge=0)]
Count = Annotated[int, BeforeValidator(not_boolean), Field(gt=0, lt=2**31)]
Whole = Annotated[int, BeforeValidator(not_boolean), Field(ge=0, lt=2**31)]
Cycles = Whole
Efficiency = Annotated[float, Field(ge=0.001, le=1)]  # The share of a unit's peak that it sustains
Overlap = Annotated[float, Field(ge=0, le=1)]  # Of units that can work side by side: 1 if they always do, 0 if never
Skew = Annotated[float, Field(ge=1, le=2**31)]  # Of lookups: the load of the busiest owner of rows over the mean
Ratio = Annotated[float, BeforeValidator(not_boolean), Field(ge=2**-10, le=2**10)]

_BYTES, _FP8 = (DType.I8, DType.U8), (DType.F8_E4M3, DType.F8_E5M2)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)  # Few are ever read on their own.


class Multiplier(Section):
    """The formats that a unit multiplies. A rate counts the terms that it sums in the place of one of bfloat16."""

    formats: tuple[DType, ...]
    fp32_rate: Ratio = 1.0
    fp16_rate: Ratio = 1.0
    fp8_rate: Ratio = 1.0
    int8_rate: Ratio = 1.0

    def rate(self, dtype: DType) -> float:
        """Zero if it does not take them. Without a mode for 8-bit floats, it widens them as it reads them."""
        alike = next((kinds for kinds in (_BYTES, _FP8) if dtype in kinds), (dtype,))
        if not any(each in self.formats for each in alike):
            return self.rate(DType.BF16) if alike is _FP8 else 0
        rates = {DType.F32: self.fp32_rate, DType.F16: self.fp16_rate, _FP8[0]: self.fp8_rate, DType.I8: self.int8_rate}
        return rates.get(alike[0], 1)


class Tier(Section):
    """A rectangle of units, and what one die edge gets when it crosses this rectangle's border."""

    columns: Count
    rows: Count
    edge_bandwidth: Rate
    edge_latency: Seconds


class Grid(Tier):
    """A grid of cores, some of them dead."""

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


class Energy(Section):
    matrix_flop: Joules
    vector_op: Joules
    sram_byte: Joules
    link_byte: Joules
    dram_byte: Joules
    core_idle: Watts
