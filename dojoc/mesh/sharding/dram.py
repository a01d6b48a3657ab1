"""Where tensors lie in DRAM. At the edge they are striped; beside the cores they have layouts, as in SRAM."""

from __future__ import annotations

from math import prod

import numpy as np

from dojoc.analysis.profile import profiles_of
from dojoc.ir.graph import Graph, Operand, Value
from dojoc.mesh.sharding.layout import result_layout, sharded_layout, split_of, spread_layout
from dojoc.plan.mesh import Plan
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.machine.model import Machine
from dojort.mesh.split import Split


class DramBudget:
    """Shares out each core's own DRAM, in proportion to size, among the tensors that come from the host."""

    def __init__(self, graph: Graph, machine: Machine, mesh: tuple[int, int]) -> None:
        self._sides = (mesh[0] * machine.die_rows, mesh[1] * machine.die_columns)
        reads = [operand.value for op in graph.ops for operand in op.operands]
        given = sum(value.bytes * graph.copies.get(value, 1) for value in reads if value not in graph.producers)
        made = sum(value.bytes * graph.copies.get(value, 1) for value in graph.producers)
        spare = machine.dram_addresses - (given + made) / prod(self._sides)
        self._share = tuning.DRAM_FOR_SPEED * spare / max(given, 1)
        self._slight = tuning.SLIGHT_DRAM * machine.dram_addresses

    def allowance(self, tensor_bytes: Array | int) -> Array:
        """The bytes of each core's DRAM that a tensor may take for one reader."""
        return np.asarray(np.maximum(self._share * tensor_bytes, self._slight))

    def layout(self, operand: Operand, split: Split) -> Split:
        """Near the cores that read it, unless they are too few to hold it."""
        near = sharded_layout(operand, split)
        if prod(near.tile) * operand.value.dtype.bytes <= self.allowance(operand.value.bytes):
            return near
        return min(near, self.spread(operand.value), key=lambda layout: prod(layout.tile))

    def spread(self, value: Value) -> Split:
        return spread_layout(value.shape, *self._sides)


def dram_layouts(graph: Graph, plan: Plan, machine: Machine) -> dict[Value, Split]:
    """A result stays with the cores that make it, and state with its update. The rest suits its heaviest reader."""
    if not machine.dram.is_local:
        return {}
    budget = DramBudget(graph, machine, plan.mesh)
    given = (*graph.inputs, *(each.value for each in graph.constants), *(each.value for each in graph.state))
    layouts = {value: budget.spread(value) for value in given}
    for op, profile in sorted(zip(graph.ops, profiles_of(graph).values()), key=lambda each: prod(each[0].sizes)):
        split = split_of(profile, plan.ops[op.result.name].tiling)
        layouts[op.result] = result_layout(op.result.shape, split)
        for operand, alike in zip(op.operands, profile.op.operands):
            if operand.value not in graph.producers:
                layouts[operand.value] = budget.layout(alike, split)
    return layouts | {state.value: layouts[state.update] for state in graph.state}
