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
    """By each op's result: per operand, for how long its fetch can run beside the product before that op."""
    pace, leads = Pace(machine), {}
    for ops in graph.section_ops:
        since: set[Value] = set()  # What that product and the ops after it make
        lead = 0.0
        for op in ops:
            leads[op.result] = tuple(lead * (o.value not in since and not o.access.lookups) for o in op.operands)
            if op.has_dot:
                since, lead = set(), _LEAD_SHARE * pace.seconds(op)
            since.add(op.result)
    return leads
