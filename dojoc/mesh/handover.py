"""Keeps what a stage receives and sends in SRAM, where that fits. The planner takes it all to lie in DRAM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from dojoc.analysis.profile import profiles_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.sharding.layout import result_layout, sharded_layout, split_of
from dojoc.mesh.sharding.op_options import block_bytes
from dojoc.plan.crossing import Crossing
from dojoc.plan.mesh import Plan
from dojoc.search import tuning
from dojort.mesh.code import Stage

HANDED_OVER = ("send", "receive", "allgather")


def handed_over(graph: Graph, plan: Plan, crossings: Sequence[Crossing], sram: int) -> Plan:
    """Links go first, since the next stage waits for them, and then gathered weights. Of each, the smallest do."""
    profiles = profiles_of(graph)

    def ring_bytes(value: Value) -> int:
        op = graph.producers.get(value) or max(reversed(graph.consumers[value]), key=lambda op: prod(op.sizes))
        split = split_of(profiles[op.result], plan.ops[op.result.name].tiling)
        read = [sharded_layout(operand, split) for operand in op.operands if operand.value == value]
        layout = read[-1] if read else result_layout(value.shape, split)
        return block_bytes(layout.tile, value.dtype) * graph.copies.get(value, 1)

    ranked = [
        (each.action == "allgather", ring_bytes(value), value.name, value in graph.producers)
        for each in crossings
        if each.action in HANDED_OVER and not each.is_brief
        if (value := each.whole).size and (value in graph.producers or graph.consumers[value])
    ]
    room, inputs, results = tuning.HANDOVER_SHARE * sram, list[str](), list[str]()
    for _, size, name, is_result in sorted(ranked):
        if size <= room:
            room -= size
            (results if is_result else inputs).append(name)
    return _in_sram(plan, inputs, results)


def as_emitted(graph: Graph, plan: Plan, stage: Stage) -> Plan:
    inputs = [name for name, home in stage.inputs.items() if home.buffer.space == "sram"]
    results = [graph.outputs[name].name for name, home in stage.outputs.items() if home.buffer.space == "sram"]
    return _in_sram(plan, inputs, [name for name in results if name in plan.ops and plan.ops[name].home == "dram"])


def _in_sram(plan: Plan, inputs: Sequence[str], results: Sequence[str]) -> Plan:
    if not inputs and not results:
        return plan
    ops = plan.ops | {name: replace(plan.ops[name], home="sram") for name in results}
    return replace(plan, ops=ops, sram_inputs=tuple(inputs))
