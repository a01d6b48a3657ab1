"""What each instruction costs on one band, worked out once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.mesh.instructions import Compute, Fetch, Instruction, Repeat, Store
from dojort.mesh.timing.compute import ComputeCost, compute_cost
from dojort.mesh.timing.network import Demand, demand_of, drain, latency_of, rates_of
from dojort.mesh.turns import turn_of


class Costs:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        # By id, since hashing an instruction is slow. Holding the instruction keeps its id from being reused.
        self._computes: dict[int, tuple[Compute, ComputeCost]] = {}
        self._transfers: dict[int, tuple[Fetch | Store, Demand]] = {}
        self._bodies: dict[tuple[int, int], tuple[Repeat, tuple[Instruction, ...]]] = {}
        self._costs: dict[Hashable, ComputeCost] = {}
        self._demands: dict[Hashable, Demand] = {}

    def compute(self, compute: Compute) -> ComputeCost:
        if id(compute) not in self._computes:
            self._computes[id(compute)] = compute, self._compute(compute)
        return self._computes[id(compute)][1]

    def demand(self, transfer: Fetch | Store) -> Demand:
        if id(transfer) not in self._transfers:
            self._transfers[id(transfer)] = transfer, self._demand(transfer)
        return self._transfers[id(transfer)][1]

    def body(self, repeat: Repeat, turn: int) -> tuple[Instruction, ...]:
        """Its first turn, but reading the rows of that one."""
        if not repeat.accesses:
            return repeat.body
        if (id(repeat), turn) not in self._bodies:
            self._bodies[id(repeat), turn] = repeat, turn_of(repeat, 0, reading_as=turn)
        return self._bodies[id(repeat), turn][1]

    def by_kind(self, transfer: Fetch | Store, figures: Array) -> dict[str, Array]:
        """Cuts an array that is ordered like a demand's `usage`."""
        rates = rates_of(transfer, self.fabric)
        return dict(zip(rates, np.split(figures, np.cumsum([len(each) for each in rates.values()])[:-1])))

    def _compute(self, compute: Compute) -> ComputeCost:
        views = [(v.access, v.buffer.shape, v.buffer.dtype) for v in (*compute.operands, compute.result)]
        key = (compute.split, compute.body, compute.accumulate, compute.scratch and compute.scratch.bytes, *views)
        return self._costs.get(key) or self._costs.setdefault(key, compute_cost(compute, self.fabric.machine))

    def _demand(self, transfer: Fetch | Store) -> Demand:
        """Identical layers differ only in addresses, so they share one."""
        if isinstance(transfer, Fetch):
            home, detail = transfer.source, (transfer.access, *(view.access for view in transfer.indices))
        else:
            home, detail = transfer.target, (transfer.combine,)  # type: ignore[assignment]
        key = (home.layout, home.buffer.space, home.buffer.dtype, transfer.buffer.dtype, transfer.split, detail)
        if key not in self._demands:
            self._demands[key] = demand_of(transfer, self.fabric)
        return self._demands[key]


class RescaledCosts(Costs):
    """On a fabric of the same shape, with other rates, latencies or units. No traffic is counted again."""

    def __init__(self, fabric: Fabric, known: Costs) -> None:
        super().__init__(fabric)
        self._known, self._bodies = known, known._bodies
        new, old = fabric.machine, known.fabric.machine
        reclocked = old.core.model_copy(update={"clock": new.core.clock})
        self._has_same_units = (new.matrix, new.core) == (old.matrix, reclocked)

    def _compute(self, compute: Compute) -> ComputeCost:
        if not self._has_same_units:
            return super()._compute(compute)
        cost = self._known.compute(compute)
        speedup = self.fabric.machine.core.clock / self._known.fabric.machine.core.clock
        return cost if speedup == 1 else replace(cost, seconds=cost.seconds / speedup)

    def _demand(self, transfer: Fetch | Store) -> Demand:
        known = self._known.demand(transfer)
        if known not in self._demands:
            latency = latency_of(transfer, known.route, self.fabric)
            self._demands[known] = replace(self._rescaled(known, transfer), latency=latency)
        return self._demands[known]

    def _rescaled(self, known: Demand, transfer: Fetch | Store) -> Demand:
        old, new = rates_of(transfer, self._known.fabric), rates_of(transfer, self.fabric)
        changed = [kind for kind in old if not np.array_equal(old[kind], new[kind])]
        if not changed:
            return known
        shares = self.by_kind(transfer, known.usage.copy())
        for kind in changed:
            shares[kind] *= old[kind] / new[kind]
        stretch, usage, limit = drain(shares)
        return replace(known, seconds=known.seconds * stretch, usage=usage, limit=limit)
