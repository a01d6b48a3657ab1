"""Puts timed sections and their tensors' homes together as a program, with the plan that gives it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

from dojoc.analysis.roles import phases_by_part
from dojoc.ir.graph import Value
from dojoc.rdu.plan_file import plan_file
from dojoc.rdu.prepare import Prepared
from dojort.program.facts import Facts, Port
from dojort.rdu.code import Configuration, Home, RduCode, Section

Ports = tuple[dict[str, Port], dict[str, Port]]


def emit(
    prepared: Prepared,
    sections: Sequence[tuple[Configuration, Sequence[Value]]],
    homes: Mapping[Value, Home],
    store_bytes: int,
    ports: Ports,
    facts: Facts,
) -> RduCode:
    """Each section comes with the values of its tensors."""
    graph, floor, factors = prepared.graph, prepared.floor, prepared.sharding.factors
    distinct = {id(configuration): configuration for configuration, _ in sections}
    numbers = {key: number for number, key in enumerate(distinct)}
    ops, launches = iter(graph.ops), []
    for configuration, values in sections:
        layers = tuple(op.layers or (op.result.name,) for _, op in zip(configuration.kernels, ops))
        launches.append(Section(numbers[id(configuration)], tuple(homes[value].address for value in values), layers))
    by_batch = [op for op in graph.ops if factors.get(op.result, -1) == prepared.axes[op.result].batch]
    is_replicated = sum(prod(op.sizes) for op in by_batch) > sum(prod(op.sizes) for op in graph.ops) / 2
    stored = (*graph.constants, *(state.initial for state in graph.state))
    ends = list(accumulate((len(launch.layers) for launch in launches), initial=0))
    phases = phases_by_part(graph, (graph.ops[start:end] for start, end in pairwise(ends)))
    return RduCode(
        floor.machine,
        floor.sockets,
        floor.copies,
        store_bytes,
        tuple(distinct.values()),
        tuple(launches),
        *ports,
        input_homes={value.name: homes[value] for value in graph.inputs},
        output_homes={name: homes[value] for name, value in graph.outputs.items()},
        images={each.value.name: homes[each.value] for each in stored},
        state=tuple(state.value.name for state in graph.state if state.update != state.value),
        state_dict={key: value.name for key, value in graph.state_dict.items()},
        replicas=floor.ranks if is_replicated else 1,
        facts=replace(facts, recomputed_flops=max(graph.flops - facts.flops, 0), phases=phases),
        plan=plan_file(prepared, [configuration for configuration, _ in sections], homes, store_bytes),
    )
