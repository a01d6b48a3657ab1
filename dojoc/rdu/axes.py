"""Finds the factors along which a whole pipeline can stream, so that neighbours make and take tiles in one order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from dojoc.analysis.caching import per_graph
from dojoc.analysis.dimension_groups import dimension_groups
from dojoc.analysis.op_classes import data_inputs, profiles_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op, Value
from dojort.kernel.body import last_sum


@dataclass(frozen=True)
class Axes:
    """An op's factors, each list in an order on which all ops agree."""

    rows: tuple[int, ...]  # Samples, tokens and pixels
    columns: tuple[int, ...]  # Those along which weights vary
    batch: int | None


@per_graph
def axes_of(graph: Graph) -> dict[Value, Axes]:
    """By each op's result."""
    groups, profiles, data = dimension_groups(graph), profiles_of(graph), data_inputs(graph)
    varying, weighted = set(data), set[int]()
    for op in graph.ops:
        if any(operand.value in varying for operand in op.operands):
            varying.add(op.result)
        like = profiles[op.result].op
        for number in _multiplied_operands(like):
            if op.operands[number].value not in varying:
                weighted.update(groups[op.result][factor] for factor in like.operand_factors[number])
    batches = {groups[value][0] for value in data if value.shape}

    @cache
    def axes(profile: Profile, own: tuple[int, ...]) -> Axes:
        ranked = sorted((factor for factor, size in enumerate(profile.op.sizes) if size > 1), key=own.__getitem__)
        rows = [factor for factor in ranked if own[factor] not in weighted]
        columns = sorted((factor for factor in ranked if own[factor] in weighted), key=lambda f: f >= profile.op.rank)
        # Attention has two factors over tokens. Its queries stream, and its keys wait for every other factor.
        repeated = {f for at, f in enumerate(rows) if any(own[f] == own[earlier] for earlier in rows[:at])}
        rows.sort(key=lambda factor: factor in repeated)
        return Axes(tuple(rows), tuple(columns), next((f for f in rows if own[f] in batches), None))

    return {value: axes(profile, groups[value]) for value, profile in profiles.items()}


def cuttable(profile: Profile) -> tuple[bool, ...]:
    """Per factor: whether a kernel's firings and PCUs can divide it. Unlike ranks, they can finish a sum's epilogue."""
    return profile.loopable if profile.reduction == last_sum(profile.op.body, profile.op.rank) else profile.splittable


def _multiplied_operands(op: Op) -> list[int]:
    if op.call:
        return list(range(len(op.operands))) if op.call.matmuls else []
    numbers, pending = [], [arg for step in op.body if step.fn == "dot" for arg in step.args]
    while pending:
        step = op.body[pending.pop()]
        if step.fn == "load":
            numbers.append(step.number)
        elif step.fn == "cast" or step.fn.startswith("decode"):
            pending.append(step.args[0])
    return numbers
