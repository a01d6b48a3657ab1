"""Finds the factors along which a whole pipeline can stream, so that neighbours make and take tiles in one order."""

from __future__ import annotations

from dataclasses import dataclass

import networkx as nx

from dojoc.analysis.op_classes import data_inputs
from dojoc.ir.graph import Graph, Op, Value

Dimension = tuple[Value, int]  # Past the value's rank, a factor that its op reduces


@dataclass(frozen=True)
class Axes:
    """An op's factors, each list in an order on which all ops agree."""

    rows: tuple[int, ...]  # Samples, tokens and pixels
    columns: tuple[int, ...]  # Those along which weights vary
    batch: int | None


def axes_of(graph: Graph) -> dict[Value, Axes]:
    """By each op's result. Dimensions that move together through the ops have one colour."""
    colour = nx.utils.UnionFind()
    for op in graph.ops:
        for operand in op.operands:
            shape = operand.value.shape
            for index in operand.access.indexes:
                if index.terms and (dims := [dim for dim in index.dims if shape[dim] > 1]):
                    major, _ = max(index.terms, key=lambda term: abs(term[1]) * (op.sizes[term[0]] - 1))
                    colour.union((op.result, major), (operand.value, dims[0]))
    data = data_inputs(graph)
    varying = set(data)
    weighted = set()
    for op in graph.ops:
        if any(operand.value in varying for operand in op.operands):
            varying.add(op.result)
        for number in _multiplied_operands(op):
            if op.operands[number].value not in varying:
                weighted |= {colour[op.result, factor] for factor in op.operand_factors[number]}
    batches = {colour[value, 0] for value in data if value.shape}
    order: dict[Dimension, int] = {}
    for value, count in [*((v, len(v.shape)) for v in data), *((op.result, len(op.sizes)) for op in graph.ops)]:
        for dim in range(count):
            order.setdefault(colour[value, dim], len(order))

    def axes(op: Op) -> Axes:
        own = {factor: colour[op.result, factor] for factor, size in enumerate(op.sizes) if size > 1}
        ranked = sorted(own, key=lambda factor: (order[own[factor]], factor))
        rows = [factor for factor in ranked if own[factor] not in weighted]
        columns = sorted((factor for factor in ranked if own[factor] in weighted), key=lambda f: f >= op.rank)
        # Attention has two factors over tokens. Its queries stream, and its keys wait for every other factor.
        repeated = {f for at, f in enumerate(rows) if own[f] in map(own.get, rows[:at])}
        rows.sort(key=lambda factor: factor in repeated)
        return Axes(tuple(rows), tuple(columns), next((f for f in rows if own[f] in batches), None))

    return {op.result: axes(op) for op in graph.ops}


def _multiplied_operands(op: Op) -> list[int]:
    if op.call:
        return list(range(len(op.operands))) if op.call.products else []
    numbers, pending = [], [arg for step in op.body if step.fn == "dot" for arg in step.args]
    while pending:
        step = op.body[pending.pop()]
        if step.fn == "load":
            numbers.append(step.number)
        elif step.fn == "cast" or step.fn.startswith("decode"):
            pending.append(step.args[0])
    return numbers
