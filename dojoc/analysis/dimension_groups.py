"""Finds the factors that move together from op to op, such as the tokens of a sequence."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

from dojoc.analysis.op_classes import OpClass, data_inputs, profiles_of
from dojoc.analysis.repeats import numbered
from dojoc.ir.graph import Graph, Value

K = TypeVar("K", bound=Hashable)


def class_dimension_groups(classes: Sequence[OpClass]) -> dict[OpClass, tuple[int, ...]]:
    """A number for each factor, shared with the dimensions that it reads. Those that appear first have the lowest."""
    links = (
        (op_class, factor, source, dim)
        for op_class in classes
        for at, source in op_class.sources
        for dim, factor in enumerate(op_class.profile.probes[at].major)
        if factor >= 0 and source.profile.op.sizes[dim] > 1
    )
    return _grouped({op_class: len(op_class.profile.op.sizes) for op_class in classes}, links)


def dimension_groups(graph: Graph) -> dict[Value, tuple[int, ...]]:
    """The group of each op's factors, by its result, and of each input's dimensions. The data's are the lowest."""
    profiles = profiles_of(graph)
    majors = {profile: [each.major.tolist() for each in profile.probes] for profile in set(profiles.values())}
    links = (
        (op.result, factor, operand.value, dim)
        for op in graph.ops
        for operand, major in zip(op.operands, majors[profiles[op.result]])
        for dim, factor in enumerate(major)
        if factor >= 0 and operand.value.shape[dim] > 1
    )
    counts = {value: len(value.shape) for value in data_inputs(graph)} | {op.result: len(op.sizes) for op in graph.ops}
    return _grouped(counts | {value: len(value.shape) for value in (*graph.inputs, *graph.stored)}, links)


def _grouped(counts: Mapping[K, int], links: Iterable[tuple[K, int, K, int]]) -> dict[K, tuple[int, ...]]:
    *firsts, count = accumulate(counts.values(), initial=0)
    first = dict(zip(counts, firsts))
    lower = list(range(count))  # Union-find, as importing SciPy's would take a twentieth of a small compile

    def lowest(node: int) -> int:
        while lower[node] != node:
            lower[node] = node = lower[lower[node]]
        return node

    for a, factor, b, dim in links:
        ends = lowest(first[a] + factor), lowest(first[b] + dim)
        lower[max(ends)] = min(ends)
    groups = numbered(map(lowest, range(count))).tolist()
    return {key: tuple(groups[at : at + counts[key]]) for key, at in first.items()}
