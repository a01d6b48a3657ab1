"""A time that no plan can beat."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from math import prod

from dojoc.analysis.op_classes import weights_of
from dojoc.ir.graph import Graph, Op, Operand, Value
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
    shares: dict[Value, float] = defaultdict(float)
    for op in map(work_done, graph.ops):
        for at, operand in enumerate(op.operands):
            shares[operand.value] = max(shares[operand.value], _share_read(op, at))
    read = {value for value, share in shares.items() if share == 1}
    read |= {base for op in graph.ops if op.result in read and (base := base_of(op))}
    held = weights_of(graph) | {state.value for state in graph.state}
    overflow = sum(value.bytes * shares[value] for value in held) - machine.cores * machine.core.sram
    written = {op.result for op in graph.ops if base_of(op) is None}
    ports = (read - held).intersection(graph.inputs) | written.intersection(graph.outputs.values())
    passing = sum(value.bytes for value in ports if value.name not in in_sram)
    return max(flops / machine.peak_flops(precision), (passing + max(overflow, 0)) / machine.dram_rate)


def _share_read(op: Op, at: int) -> float:
    """Of that operand. A product's lookups choose among experts, and are taken to spread evenly, as the clock does."""
    operand = op.operands[at]
    if not _covers(op, operand) or (operand.access.lookups and not op.has_dot):
        return 0.0
    return min(prod(op.sizes[factor] for factor in op.operand_factors[at]) / max(operand.value.size, 1), 1.0)


def _covers(op: Op, operand: Operand) -> bool:
    """Whether it reads every position along the dimensions that it does not look up."""
    for index in (index for index in operand.access.indexes if index.lookup is None):
        covered = 1
        for factor, coefficient in sorted(index.terms, key=lambda term: abs(term[1])):
            if abs(coefficient) > covered:
                return False
            covered += abs(coefficient) * (op.sizes[factor] - 1)
        first, last = index.bounds(op.sizes)
        if first > 0 or last < index.length(operand.value.shape) - 1:
            return False
    return True
