"""Rough times of ops, for decisions that are made without their tilings."""

from __future__ import annotations

from dojoc.analysis.profile import profiles_of
from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.update import base_of, work_done
from dojort.dtypes import DType
from dojort.kernel import work
from dojort.machine.model import Machine

_MOMENT = 1e-12


def multiplied_type(op: Op) -> DType:
    return work.multiplied_type(op.body)


def touched_bytes(op: Op) -> int:
    """A lookup reads no more of its table than it gives."""
    if base_of(op):
        return 2 * work_done(op).result.bytes
    read = {o.value: op.result.size * o.value.dtype.bytes if o.access.lookups else o.value.bytes for o in op.operands}
    return op.result.bytes + sum(read.values())


class Roofline:
    def __init__(self, region: Machine) -> None:
        self.peaks = {dtype: region.peak_flops(dtype) * region.matrix.sustained for dtype in DType}
        # Assumed: the other work of an op handles a byte in each lane and cycle.
        self.moving = region.cores * region.core.vector_lanes * region.core.clock
        self.dram = region.dram_rate

    def seconds(self, op: Op) -> float:
        flops = op.flops / self.peaks[multiplied_type(op)] if op.has_dot or op.call else 0.0
        return flops + touched_bytes(op) / self.moving

    def of_ops(self, graph: Graph) -> list[float]:
        profiles = profiles_of(graph).values()
        seconds = {profile: self.seconds(profile.op) for profile in set(profiles)}
        return [seconds[profile] for profile in profiles]


def leads_of(graph: Graph, machine: Machine) -> dict[Value, tuple[float, ...]]:
    """By each op's result: per operand, for how long its fetch can run beside the matmul before that op.

    The others that are ready before the op's newest operand start a moment ahead of it, and so share its latency.
    A kernel fetches nothing before its launch.
    """
    seconds, profiles, leads = iter(Roofline(machine).of_ops(graph)), profiles_of(graph), {}
    matmuls = {profile for profile in set(profiles.values()) if profile.op.has_dot}
    for ops in graph.section_ops:
        made: dict[Value, int] = {}
        matmul, lead = 0, 0.0
        for at, (op, own) in enumerate(zip(ops, seconds)):
            ages = [made.get(operand.value, -1) for operand in op.operands]
            newest = max(ages, default=0)
            leads[op.result] = tuple(
                0.0
                if operand.access.lookups or machine.core.runs_kernels
                else lead
                if age < matmul and lead
                else _MOMENT * (age < newest)
                for operand, age in zip(op.operands, ages)
            )
            if profiles[op.result] in matmuls:
                matmul, lead = at, own / 2  # What one later fetch can count on
            made[op.result] = at
    return leads
