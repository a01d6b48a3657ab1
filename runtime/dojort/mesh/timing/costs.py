"""What each instruction costs on one region, worked out once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from dojort.machine.mesh import Fabric
from dojort.mesh.instructions import Compute, Fetch, Instruction, Repeat, Store, wire_type
from dojort.mesh.timing.compute import ComputeCost, compute_cost
from dojort.mesh.timing.demand import Demand, Load, demand_of, load_of
from dojort.mesh.turns import turn_of


class _Table(dict[Hashable, Any]):
    """A plain dict cannot be referred to weakly."""


_tables: WeakValueDictionary[Hashable, _Table] = WeakValueDictionary()


def _shared(basis: Hashable) -> _Table:
    """One table for all living `Costs` with that basis. So another rate, or another place, counts no traffic again."""
    return _tables.setdefault(basis, _Table())


class Costs:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self._bodies: dict[tuple[int, int], tuple[Repeat, tuple[Instruction, ...]]] = {}
        machine = fabric.machine
        # Also by id, since hashing an instruction is slow. Holding the instruction keeps its id from being reused.
        self._costs = _shared((machine.core, machine.matrix, machine.energy))
        self._loads = _shared(fabric.geometry)
        self._demands: dict[Load, Demand] = {}

    def compute(self, compute: Compute) -> ComputeCost:
        if id(compute) not in self._costs:
            self._costs[id(compute)] = compute, self._compute(compute)
        cost: ComputeCost = self._costs[id(compute)][1]
        return cost

    def demand(self, transfer: Fetch | Store) -> Demand:
        if id(transfer) not in self._loads:
            self._loads[id(transfer)] = transfer, self._load(transfer)
        if (load := self._loads[id(transfer)][1]) not in self._demands:
            self._demands[load] = demand_of(transfer, self.fabric, load)
        return self._demands[load]

    def body(self, repeat: Repeat, turn: int) -> tuple[Instruction, ...]:
        """The first turn's instructions, reading the rows of `turn`."""
        if not repeat.accesses:
            return repeat.body
        if (id(repeat), turn) not in self._bodies:
            self._bodies[id(repeat), turn] = repeat, turn_of(repeat, 0, reading_as=turn)
        return self._bodies[id(repeat), turn][1]

    def _compute(self, compute: Compute) -> ComputeCost:
        views = [(v.access, v.buffer.shape, v.buffer.dtype) for v in (*compute.operands, compute.result)]
        key = (compute.split, compute.body, compute.accumulate, compute.scratch and compute.scratch.bytes, *views)
        if key not in self._costs:
            self._costs[key] = compute_cost(compute, self.fabric.machine)
        cost: ComputeCost = self._costs[key]
        return cost

    def _load(self, transfer: Fetch | Store) -> Load:
        """Identical layers differ only in addresses, so they share one."""
        if isinstance(transfer, Fetch):
            home, detail = (
                transfer.source,
                (transfer.access, transfer.buffer.space, *(view.access for view in transfer.indices)),
            )
        else:
            home, detail = transfer.target, (transfer.combine, transfer.indices and transfer.access)  # type: ignore[assignment]
        key = (home.layout, home.buffer.space, home.buffer.dtype, wire_type(transfer), transfer.split, detail)
        if key not in self._loads:
            self._loads[key] = load_of(transfer, self.fabric)
        load: Load = self._loads[key]
        return load
