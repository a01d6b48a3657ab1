"""Finds the matmuls of experts, by their form."""

from __future__ import annotations

from collections.abc import Container

from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import profiles_of
from dojoc.ir.graph import Graph, Value


def derived_weights(graph: Graph) -> set[Value]:
    """Weights and state, with what is made of them alone, such as their rounded copies."""
    weights = weights_of(graph) | graph.gathered | {state.value for state in graph.state}
    for op in graph.ops:
        if op.operands and all(operand.value in weights for operand in op.operands):
            weights.add(op.result)
    return weights


def expert_matmuls(graph: Graph, weights: Container[Value]) -> dict[Value, frozenset[int]]:
    """By result, the factors of their weights. Each block of rows has its own matrix, and the data decides which."""
    looked_up = (o for op in graph.ops if op.rank > 2 for o in op.operands if o.access.lookups)
    is_routed, found = any(o.value.dtype.is_float and o.value not in weights for o in looked_up), {}
    for op, profile in zip(graph.ops, profiles_of(graph).values()):
        for operand, factors in zip(op.operands, op.operand_factors) if op.has_dot else ():
            if operand.value in weights and (is_routed or operand.access.lookups):
                dots = profile.work.matmuls
                if any(factors.intersection(dot.batch) and factors.intersection(dot.depth) for dot in dots):
                    found[op.result] = factors
    return found
