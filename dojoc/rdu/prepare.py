"""Rewrites that suit a graph to streaming."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod

from dojoc.analysis.op_classes import profiles_of, weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.update import base_of
from dojoc.passes.accesses import identity_access
from dojoc.passes.legalize import legalize
from dojoc.passes.reductions import extract_reduction
from dojoc.passes.rewrite import Namer, copy_op
from dojoc.plan.file import Fusion
from dojoc.plan.names import Names
from dojoc.rdu.axes import Axes, axes_of, cuttable
from dojoc.rdu.ranks import Sharding
from dojoc.search import tuning
from dojort.kernel.body import Step
from dojort.rdu.floor import Floor


@dataclass(frozen=True)
class Prepared:
    """A graph that is ready to be cut into sections."""

    graph: Graph
    axes: Mapping[Value, Axes]
    totals: Mapping[Value, Value]  # The reduction that was taken out of each op
    sharding: Sharding
    floor: Floor
    fusion: Fusion
    names: Names
    gathers_weights: bool = False  # Whether the graph is one of `gathering_weights`


def prepare(graph: Graph, floor: Floor, fusion: Fusion, names: Names, apart: frozenset[str]) -> Prepared:
    """With the reductions of the results named in `apart` as ops of their own, and nothing sharded yet."""
    graph, totals = separated(graph, apart)
    return Prepared(graph, axes_of(graph), totals, Sharding(), floor, fusion, names)


def with_room(graph: Graph) -> Graph:
    """An input that an update extends takes the shape of the result. The host fills the front of it."""
    grown = {b: replace(b, shape=op.result.shape) for op in graph.ops if (b := base_of(op)) and b.size < op.result.size}
    if not grown:
        return graph
    ops = (
        replace(op, operands=tuple(replace(o, value=grown.get(o.value, o.value)) for o in op.operands))
        for op in graph.ops
    )
    return replace(graph, inputs=tuple(grown.get(value, value) for value in graph.inputs), ops=tuple(ops))


def reading_masters(graph: Graph) -> Graph:
    """Drops the narrow copies of stored values, since an address unit converts as it loads.

    An operand's value is then the master, while the body's load keeps the narrow type.
    """
    masters = {
        op.result: op.operands[0].value
        for op in graph.ops
        if [step.fn for step in op.body] in (["load"], ["load", "cast"])
        and op.body[-1].dtype in (op.result.dtype, op.operands[0].value.dtype)
        and op.operands[0].value not in graph.producers
        and op.operands[0].value.dtype.is_float
        and op.operands[0].value.shape == op.result.shape
        and op.operands[0].value.dtype != op.result.dtype
        and op.operands[0].access == identity_access(op.result.shape)
        and op.result not in graph.results
    }
    if not masters:
        return graph
    ops = tuple(
        replace(op, operands=tuple(replace(o, value=masters.get(o.value, o.value)) for o in op.operands))
        for op in graph.ops
        if op.result not in masters
    )
    return legalize(replace(graph, ops=ops))


def gathering_weights(graph: Graph) -> Graph:
    """Each op but an update reads a copy of each weight, so that the ranks can hold it in parts and gather it there."""
    weights, updates = weights_of(graph).union(graph.state_dict.values()), {state.update for state in graph.state}
    namer, ops = Namer(graph), []
    for op in graph.ops:
        loaded, operands = {step.number: step.dtype for step in op.body if step.fn == "load"}, list(op.operands)
        for at, value in enumerate(operand.value for operand in op.operands):
            is_weight = value in weights and value.size > 1 and at in loaded
            if is_weight and op.result not in updates and not base_of(op):
                copy = namer.value(f"{op.result.name}.gathered{at}", value.shape, loaded[at])
                ops.append(replace(copy_op(value, copy, op.layers), body=(Step("load", loaded[at], value=0),)))
                operands[at] = replace(operands[at], value=copy)
        ops.append(replace(op, operands=tuple(operands)))
    return replace(graph, ops=tuple(ops))


def separable(graph: Graph) -> dict[Value, tuple[int, ...]]:
    """The ops that go on after a long reduction, with its factors. Only a last step can be summed in parts."""
    found = {}
    for value, profile in profiles_of(graph).items():
        if profile.reduction not in (None, len(profile.op.body) - 1):
            found[value] = tuple(f for f in range(profile.op.rank, len(profile.op.sizes)) if profile.loopable[f])
    return {value: factors for value, factors in found.items() if factors}


def worth_separating(graph: Graph, floor: Floor) -> list[str]:
    """Of the ops whose sum no one kernel can cut: those that sum over the rows that stream, or hold too much.

    Also matmuls that compute for long on a result too small for all PCUs, which can then divide the sum.
    """
    pcu, sram_bytes = floor.machine.pcu, floor.stage_sites * floor.machine.core.sram

    def is_worth(op: Op, factors: tuple[int, ...]) -> bool:
        depth = prod(op.sizes[factor] for factor in factors)
        if (
            any(f in factors for f in axes_of(graph)[op.result].rows[:1])
            and depth * op.result.size > tuning.SHORT_REDUCTION
        ):
            return True
        is_small = op.result.size < floor.stage_sites * pcu.lanes * pcu.stages
        if is_small and depth >= tuning.DEEP_SUM and op.flops > pcu.lanes * sum(o.value.bytes for o in op.operands):
            return True
        summed = [o.value.bytes for o, own in zip(op.operands, op.operand_factors) if own.intersection(factors)]
        whole = min(summed, default=0) if op.has_dot else 0
        # While one operand is small, it can stay whole as the others stream past it.
        return max(whole, depth * len(summed) * op.result.dtype.wide.bytes) > 2 * tuning.OP_SHARE * sram_bytes

    profiles = profiles_of(graph)
    stuck = {v: own for v, own in separable(graph).items() if not cuttable(profiles[v])[own[0]]}
    return [value.name for value, factors in stuck.items() if is_worth(graph.producers[value], factors)]


def separated(graph: Graph, names: Collection[str]) -> tuple[Graph, dict[Value, Value]]:
    """Each named op becomes its reduction and the rest. With the graph comes each reduction's total, by the op."""
    namer, ops, totals = Namer(graph), [], {}
    for op in graph.ops:
        if op.result.name in names and (at := Profile(op).reduction) is not None:
            reduction, rest = extract_reduction(op, at, namer, keep_rest=True)
            assert rest is not None
            ops += [reduction, rest]
            totals[op.result] = reduction.result
        else:
            ops.append(op)
    return replace(graph, ops=tuple(ops)) if totals else graph, totals
