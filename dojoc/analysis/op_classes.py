"""Sorts a graph's ops into classes that share one decision, so that the search does not grow with the model's depth."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from dojoc.analysis.caching import per_graph
from dojoc.analysis.profile import Profile, profiles_of
from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.update import base_of


@dataclass(eq=False)
class OpClass:
    """Ops that are equal, as are their producers and their readers."""

    profile: Profile
    weights: tuple[int, ...]  # The operands that may stay in SRAM from step to step
    is_output: bool
    copies: int  # Of a result that outlives its section and so always takes its memory; 0 for any other
    runs: int  # Of each member in a step
    members: list[Op] = field(default_factory=list)
    sources: Counter[tuple[int, OpClass]] = field(default_factory=Counter)  # Members by (operand, its producer's class)
    readers: list[tuple[int, OpClass]] = field(default_factory=list)


@per_graph
def weights_of(graph: Graph) -> set[Value]:
    """What no step changes."""
    unchanged = [state.value for state in graph.state if state.update == state.value]
    return {*(constant.value for constant in graph.constants), *graph.weight_inputs, *unchanged}


def data_inputs(graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value not in graph.weight_inputs and value.name not in graph.defaults]


@per_graph
def makers_of(graph: Graph) -> dict[Value, Op]:
    """The op that decides where each value lies. State, or any other base, lies where its update is put."""
    changed = (state for state in graph.state if state.update != state.value)
    bases = {base: op for op in graph.ops if (base := base_of(op))}
    return graph.producers | bases | {state.value: graph.producers[state.update] for state in changed}


@per_graph
def lasting_results(graph: Graph) -> set[Value]:
    """The state's updates, and the results that another section reads."""
    section = graph.section_of
    crossing = {
        o.value
        for op in graph.ops
        for o in op.operands
        if section.get(o.value, section[op.result]) != section[op.result]
    }
    return crossing | {state.update for state in graph.state} & graph.producers.keys()


def classes_of(
    graph: Graph, runs: Mapping[int, int], apart: Mapping[Value, Hashable] | None = None
) -> dict[Value, OpClass]:
    """Each op's class, by its result. `runs` is by section. Ops that differ in `apart` share no class."""
    weights, makers, outputs = weights_of(graph), makers_of(graph), set(graph.outputs.values())
    lasting, profile, apart = lasting_results(graph), profiles_of(graph), apart or {}
    readers: dict[Value, set[Profile]] = defaultdict(set)
    for op in graph.ops:
        for operand in op.operands:
            if operand.value in makers:
                readers[makers[operand.value].result].add(profile[op.result])

    by_key: dict[Hashable, OpClass] = {}
    classes: dict[Value, OpClass] = {}
    for op in graph.ops:
        made_by = tuple(profile[makers[o.value].result] if o.value in makers else None for o in op.operands)
        roles = (
            op.result in outputs,
            graph.copies.get(op.result, 1) * (op.result in lasting),
            runs[graph.section_of[op.result]],
        )
        held = tuple(at for at, operand in enumerate(op.operands) if operand.value in weights)
        key = (profile[op.result], held, made_by, frozenset(readers[op.result]), roles, apart.get(op.result))
        classes[op.result] = by_key.get(key) or by_key.setdefault(key, OpClass(profile[op.result], held, *roles))
        classes[op.result].members.append(op)
    for op in graph.ops:
        for at, operand in enumerate(op.operands):
            if operand.value in makers:
                classes[op.result].sources[at, classes[makers[operand.value].result]] += 1
    for op_class in by_key.values():
        for at, source in op_class.sources:
            source.readers.append((at, op_class))
    return classes
