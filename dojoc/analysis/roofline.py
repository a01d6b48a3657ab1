"""Rough times of ops, for decisions that are made without their tilings."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dojoc.ir.graph import Graph, Op, Value
from dojort.dtypes import Array, DType
from dojort.kernel import work
from dojort.machine.model import Machine

# Assumed: the share of this pace that large tiles reach
EFFICIENCY = 0.7
# Of a product's time, what one later fetch can count on
_LEAD_SHARE = 0.5
_MOMENT = 1e-12


def multiplied_type(op: Op) -> DType:
    return work.multiplied_type(op.body)


def touched_bytes(op: Op) -> int:
    """A lookup reads no more of its table than it gives."""
    read = {o.value: op.result.size * o.value.dtype.bytes if o.access.lookups else o.value.bytes for o in op.operands}
    return op.result.bytes + sum(read.values())


class Pace:
    def __init__(self, band: Machine) -> None:
        self.peaks = {dtype: band.peak_flops(dtype) * band.matrix.efficiency for dtype in DType}
        # Assumed: the other work of an op handles a byte in each lane and cycle.
        self.moving = band.cores * band.core.vector_lanes * band.core.clock
        self.dram = band.dram_rate

    def seconds(self, op: Op) -> float:
        flops = op.flops / self.peaks[multiplied_type(op)] if op.has_dot or op.call else 0.0
        return flops + touched_bytes(op) / self.moving

    def starts(self, ops: Iterable[Op]) -> Array:
        """When each op starts, and when the last one ends."""
        return np.cumsum([0.0, *map(self.seconds, ops)])


def leads_of(graph: Graph, machine: Machine) -> dict[Value, tuple[float, ...]]:
    """By each op's result: per operand, for how long its fetch can run beside the product before that op.

    The others that are ready before the op's newest operand start a moment ahead of it, and so share its latency.
    """
    pace, leads = Pace(machine), {}
    for ops in graph.section_ops:
        made: dict[Value, int] = {}
        product, lead = 0, 0.0
        for at, op in enumerate(ops):
            ages = [made.get(operand.value, -1) for operand in op.operands]
            leads[op.result] = tuple(
                0.0 if operand.access.lookups else lead if age < product and lead else _MOMENT * (age < max(ages))
                for operand, age in zip(op.operands, ages)
            )
            if op.has_dot:
                product, lead = at, _LEAD_SHARE * pace.seconds(op)
            made[op.result] = at
    return leads
