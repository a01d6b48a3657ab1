"""Everything in a program except its weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, with_config

from dojort.dtypes import DType, Scalar
from dojort.machine.mesh import Mesh
from dojort.machine.model import Machine
from dojort.program.instructions import Instruction, Shards


@dataclass(frozen=True)
class Port:
    """A tensor that the host reads or writes. The host converts between its `dtype` and the one that is stored."""

    home: Shards
    dtype: DType
    default: Scalar | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.home.layout.sizes


@dataclass(frozen=True)
class Facts:
    """What only the compiler knows. Reports quote these; neither values nor times depend on them."""

    flops: int
    recomputed_flops: int
    precision: DType  # The operand type whose peak applies
    bound_seconds: float
    strategy: str
    solver_status: str
    solver_gap: float
    predicted_seconds: float
    notes: tuple[str, ...] = ()  # Fallbacks taken


@with_config(ConfigDict(ser_json_inf_nan="constants", extra="forbid"))
@dataclass(frozen=True)
class Code:
    machine: Machine
    mesh: Mesh
    setup: tuple[Instruction, ...]  # Loads what stays in SRAM; not part of a step's time
    step: tuple[Instruction, ...]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    images: dict[str, Shards]  # Where each of the program's arrays is put in DRAM before the setup
    state: dict[str, Shards]  # Where those that steps change live from then on
    state_dict: dict[str, str]  # The user's keys for arrays
    layers: tuple[tuple[str, ...], ...]  # The user's names for what each origin computes
    facts: Facts
    plan: dict[str, Any]
