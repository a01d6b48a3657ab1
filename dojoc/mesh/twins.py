"""Stages that differ only in their names share one search and, mostly, one program."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from dojoc.analysis.caching import per_graph
from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import profiles_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.plan.crossing import Crossing
from dojort.mesh.code import Stage
from dojort.mesh.instructions import Shards


def twins_of(parts: Partition) -> tuple[list[int], list[Graph]]:
    """For each stage, the first that is like it, and its graph with the largest rings among those.

    Later stages of a pipeline have fewer micro-batches in flight, but a few spare slots let all share one program.
    """
    if len(parts.stages) == 1:
        return [0], list(parts.stages)
    structures, values = zip(*map(_structure, parts.stages))
    crossings = [_numbered(parts.crossings.get(at, ()), own) for at, own in enumerate(values)]
    firsts: dict[Hashable, int] = {}
    twins = [
        firsts.setdefault(key, at) for at, key in enumerate(zip(structures, map(frozenset, parts.schedule), crossings))
    ]
    rings: dict[int, Counter[int]] = defaultdict(Counter)
    for twin, graph, own in zip(twins, parts.stages, values):
        rings[twin] |= Counter({at: graph.copies[value] for at, value in enumerate(own) if value in graph.copies})
    shared = [{own[at]: copies for at, copies in rings[twin].items()} for twin, own in zip(twins, values)]
    return twins, [replace(graph, copies={**graph.copies, **copies}) for graph, copies in zip(parts.stages, shared)]


def _numbered(crossings: Sequence[Crossing], values: Sequence[Value]) -> Hashable:
    numbers: dict[Value | None, int] = {value: number for number, value in enumerate(values)}
    return frozenset((c.action, numbers[c.value], c.when, numbers.get(c.result), c.combine, c.dim) for c in crossings)


def names_in(first: Graph, twin: Graph) -> dict[str, str]:
    """By the name of each of the `twin`'s values, that of its like in `first`."""
    return {new.name: value.name for new, value in zip(_values(twin), _values(first))}


def renamed(stage: Stage, first: Graph, twin: Graph, schedule: Sequence[tuple[int, int]]) -> Stage | None:
    """The program of `first` for its `twin`. None if their ops differ in a number, such as a seed or a row."""
    for ours, theirs in zip(first.ops, twin.ops):
        if (ours.body is not theirs.body and repr(ours.body) != repr(theirs.body)) or any(
            one.access != other.access for one, other in zip(ours.operands, theirs.operands)
        ):
            return None
    old = names_in(first, twin)
    outputs = {first.outputs[name].name: home for name, home in stage.outputs.items()}

    def own(homes: Mapping[str, Shards]) -> dict[str, Shards]:
        return {name: homes[was] for name, was in old.items() if was in homes}

    return replace(
        stage,
        schedule=tuple(schedule),
        inputs=own(stage.inputs),
        outputs={name: outputs[old[v.name]] for name, v in twin.outputs.items() if old[v.name] in outputs},
        images=own(stage.images),
        state=own(stage.state),
        layers=tuple(op.layers or (op.label,) for op in twin.ops),
    )


@per_graph
def _values(graph: Graph) -> list[Value]:
    """Its values, in an order that follows from its structure."""
    read = (operand.value for op in graph.ops for operand in op.operands)
    return list(dict.fromkeys([*graph.producers, *read, *graph.inputs, *graph.stored]))


def _structure(graph: Graph) -> tuple[tuple[object, ...], list[Value]]:
    """The graph with its values numbered instead of named, and the values in that order."""
    values, profiles = _values(graph), profiles_of(graph)
    numbers = {value: number for number, value in enumerate(values)}
    roles = (weights_of(graph), graph.outputs.values(), graph.inputs, (s.value for s in graph.state if s.persistent))
    ops = tuple((profiles[op.result], *(numbers[operand.value] for operand in op.operands)) for op in graph.ops)
    types = tuple((value.shape, value.dtype) for value in values[len(ops) :])
    updates = frozenset((numbers[state.value], numbers[state.update]) for state in graph.state)
    return (ops, types, updates, graph.sections, *(frozenset(numbers[v] for v in role) for role in roles)), values
