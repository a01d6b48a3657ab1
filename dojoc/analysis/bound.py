"""A time that no plan can beat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from dojoc.analysis.op_classes import weights_of
from dojoc.ir.graph import Graph, Op, Operand
from dojoc.ir.update import base_of, work_done
from dojort.dtypes import DType
from dojort.kernel.work import multiplied_type
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu


def multiplied_types(graph: Graph) -> Counter[DType]:
    """FLOPs by the type of the operands."""
    flops: Counter[DType] = Counter()
    for op in graph.ops:
        if op.has_dot or op.flops:
            flops[multiplied_type(op.body)] += op.flops
    return flops


def bound_seconds(
    graph: Graph, flops: int, precision: DType, machine: Machine | Rdu, in_sram: Collection[str] = ()
) -> float:
    """The longer of the `flops` at peak, and of the bytes that must pass through DRAM at its full rate.

    `in_sram` names the inputs and outputs that a pinned plan keeps out of DRAM.
    """
    read = {o.value for op in map(work_done, graph.ops) for o in op.operands if _reads_everything(op, o)}
    held = weights_of(graph) | {state.value for state in graph.state}
    overflow = sum(value.bytes for value in read & held) - machine.cores * machine.core.sram
    written = {op.result for op in graph.ops if base_of(op) is None}
    ports = (read - held).intersection(graph.inputs) | written.intersection(graph.outputs.values())
    passing = sum(value.bytes for value in ports if value.name not in in_sram)
    return max(flops / machine.peak_flops(precision), (passing + max(overflow, 0)) / machine.dram_rate)


def _reads_everything(op: Op, operand: Operand) -> bool:
    for index in operand.access.indexes:
        covered = 1
        for factor, coefficient in sorted(index.terms, key=lambda term: abs(term[1])):
            if abs(coefficient) > covered:
                return False
            covered += abs(coefficient) * (op.sizes[factor] - 1)
        first, last = index.bounds(op.sizes)
        if index.lookup is not None or first > 0 or last < index.length(operand.value.shape) - 1:
            return False
    return True
