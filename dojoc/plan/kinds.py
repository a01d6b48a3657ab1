"""Sorts a graph's ops into kinds that share one decision, so that the search does not grow with the model's depth."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from dojoc.ir.graph import Graph, Op, Value
from dojoc.plan.profile import Profile


@dataclass(eq=False)
class Kind:
    """Ops that are equal, as are their producers and their readers."""

    profile: Profile
    weights: tuple[int, ...]  # The operands that may stay in SRAM from step to step
    is_output: bool
    is_state: bool
    members: list[Op] = field(default_factory=list)
    sources: Counter[tuple[int, Kind]] = field(default_factory=Counter)  # Members by (operand, its producer's kind)
    readers: list[tuple[int, Kind]] = field(default_factory=list)


def weights_of(graph: Graph) -> set[Value]:
    """What no step changes."""
    unchanged = [state.value for state in graph.state if state.update == state.value]
    return {*(constant.value for constant in graph.constants), *graph.weight_inputs, *unchanged}


def makers_of(graph: Graph) -> dict[Value, Op]:
    """The op that decides where each value lies. State lies where its update is put."""
    changed = (state for state in graph.state if state.update != state.value)
    return graph.producers | {state.value: graph.producers[state.update] for state in changed}


def kinds_of(graph: Graph) -> dict[Value, Kind]:
    """By each op's result, in the graph's order."""
    weights, makers, outputs = weights_of(graph), makers_of(graph), set(graph.outputs.values())
    updates = {state.update for state in graph.state}
    profiles: dict[Hashable, Profile] = {}
    profile: dict[Value, Profile] = {}
    for op in graph.ops:
        operands = tuple((o.value.shape, o.value.dtype, o.access, o.value in weights) for o in op.operands)
        # Constants change no cost, and NaN equals nothing.
        steps = tuple(
            (step.fn, step.dtype, step.args, step.factors, step.fn == "const" or step.value) for step in op.body
        )
        profile[op.result] = profiles.setdefault((op.sizes, op.rank, op.result.dtype, operands, steps), Profile(op))
    readers: dict[Value, set[Profile]] = defaultdict(set)
    for op in graph.ops:
        for operand in op.operands:
            if operand.value in makers:
                readers[makers[operand.value].result].add(profile[op.result])

    by_key: dict[Hashable, Kind] = {}
    kinds: dict[Value, Kind] = {}
    for op in graph.ops:
        made_by = tuple(profile[makers[o.value].result] if o.value in makers else None for o in op.operands)
        roles = (op.result in outputs, op.result in updates)
        key = (profile[op.result], made_by, frozenset(readers[op.result]), roles)
        held = tuple(at for at, operand in enumerate(op.operands) if operand.value in weights)
        kinds[op.result] = by_key.setdefault(key, Kind(profile[op.result], held, *roles))
        kinds[op.result].members.append(op)
    for op in graph.ops:
        for at, operand in enumerate(op.operands):
            if operand.value in makers:
                kinds[op.result].sources[at, kinds[makers[operand.value].result]] += 1
    for kind in by_key.values():
        for at, source in kind.sources:
            source.readers.append((at, kind))
    return kinds
