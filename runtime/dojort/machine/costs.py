"""What hardware costs in area, idle power and dollars: a count of each part of a machine, times a constant for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from pydantic import BeforeValidator, Field

from dojort.machine.fields import Section, Watts
from dojort.machine.units import not_boolean

Amount = Annotated[float, BeforeValidator(not_boolean), Field(ge=0, allow_inf_nan=False)]
T = TypeVar("T", bound=float)

_SECONDS_A_YEAR = 365.25 * 86_400


@dataclass(frozen=True)
class Parts:
    """How much of each part a machine or slice has. Dead cores and dies count, since they were built."""

    die: float
    core: float
    sram_mib: float
    port_byte: float  # That SRAM reads and writes in a cycle
    multiply_add: float  # Of the matrix units, in a cycle
    vector_lane: float
    noc_gb_s: float  # Of one link of each router
    edge_gb_s: float  # Leaving each die
    dram_gb: float
    dram_gb_s: float


class PerPart(Section, Generic[T]):
    die: T | None = None
    core: T | None = None
    sram_mib: T | None = None
    port_byte: T | None = None
    multiply_add: T | None = None
    vector_lane: T | None = None
    noc_gb_s: T | None = None
    edge_gb_s: T | None = None
    dram_gb: T | None = None
    dram_gb_s: T | None = None

    def total(self, parts: Parts) -> float:
        return float(sum(count * (getattr(self, part) or 0) for part, count in vars(parts).items()))


class Area(PerPart[Amount]):
    """In square millimetres."""


class Idle(PerPart[Watts]):
    pass


class Price(PerPart[Amount]):
    """In dollars."""

    mm2: Amount = 0.0  # Beside the parts' own prices
    years: Annotated[Amount, Field(ge=0.001)] = 4.0  # Over which the price is spread
    kwh: Amount = 0.1

    def of_machine(self, parts: Parts, area_mm2: float | None) -> float | None:
        if self.mm2 and area_mm2 is None:
            return None
        return self.total(parts) + self.mm2 * (area_mm2 or 0) or None

    def of_use(self, price_dollars: float, seconds: float, joules: float) -> float:
        return price_dollars * seconds / (self.years * _SECONDS_A_YEAR) + self.kwh * joules / 3.6e6
