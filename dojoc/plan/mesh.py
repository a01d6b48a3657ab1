"""A plan: the decisions that map a graph onto a machine, and nothing that follows from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dojort.dtypes import Array

# Where an op finds a weight: streamed from DRAM on every step, kept in SRAM just as the op reads it (replicated where
# cores share it), or kept in SRAM once, sharded over the op's cores and gathered at use. Where each core has
# DRAM of its own, a weight may also be replicated there just as the op reads it, and streamed without the network.
Residence = Literal["streamed", "resident", "sharded", "replicated"]
# Where a result lies. One that is parked is used in SRAM, and waits in DRAM between uses that are far apart.
Home = Literal["sram", "dram", "parked"]

# The search holds many tilings as one array of (tiling, row, factor). The first two rows are y and x. An outer factor
# has FIRST for its order, and any other 1.
TRIPS, ORDER, ROWS = 2, 3, 4
FIRST = 0


@dataclass(frozen=True)
class Tiling:
    """Per factor of an op: into how many parts it is cut down the mesh, across the mesh, and over time."""

    y: tuple[int, ...]
    x: tuple[int, ...]
    trips: tuple[int, ...]
    outer: tuple[int, ...] = ()  # The factors that vary slowest along the mesh, before the op's usual order

    @staticmethod
    def of(counts: Array) -> Tiling:
        y, x, trips, order = counts.tolist()
        return Tiling(tuple(y), tuple(x), tuple(trips), tuple(f for f, rank in enumerate(order) if rank == FIRST))

    @property
    def counts(self) -> Array:
        order = [FIRST if factor in self.outer else 1 for factor in range(len(self.y))]
        return np.array([self.y, self.x, self.trips, order], np.int64)


@dataclass(frozen=True)
class OpPlan:
    tiling: Tiling
    home: Home  # Of the result
    weights: tuple[Residence | None, ...]  # Per operand; None where it is not a weight


@dataclass(frozen=True)
class Plan:
    mesh: tuple[int, int]  # Logical rows and columns on each die
    ops: dict[str, OpPlan]  # By the name of the result
    sram_inputs: tuple[str, ...] = ()  # Only a pinned plan has them.


@dataclass(frozen=True)
class Solved:
    plan: Plan
    status: str
    gap: float | None
    notes: tuple[str, ...] = ()
    options: str = ""  # Those among which the status and the gap hold, in words
