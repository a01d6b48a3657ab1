"""Puts timed sections and their tensors' homes together as a program, with the plan that gives it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from dojoc.ir.graph import Graph, Value
from dojoc.plan.file import Fusion
from dojoc.rdu.axes import Axes
from dojoc.rdu.plan_file import KernelEntry, RduPlan, SectionEntry
from dojoc.rdu.ranks import Sharding
from dojort.program.facts import Facts, Port
from dojort.rdu.code import Configuration, Home, RduCode, Section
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


def emit(
    prepared: Prepared,
    sections: Sequence[tuple[Configuration, Sequence[Value]]],
    homes: Mapping[Value, Home],
    store_bytes: int,
    ports: tuple[dict[str, Port], dict[str, Port]],
    facts: Facts,
) -> RduCode:
    """Each section comes with the values of its tensors."""
    graph, floor, factors = prepared.graph, prepared.floor, prepared.sharding.factors
    distinct = {id(configuration): configuration for configuration, _ in sections}
    numbers = {key: number for number, key in enumerate(distinct)}
    ops, launches, entries = iter(graph.ops), [], []
    for configuration, values in sections:
        kernels = list(zip(configuration.kernels.values(), ops))
        layers = tuple(op.layers or (op.result.name,) for _, op in kernels)
        launches.append(Section(numbers[id(configuration)], tuple(homes[value].address for value in values), layers))
        seats = {
            op.result.name: KernelEntry(
                layer=op.label,
                **vars(kernel.nest),
                parts=kernel.parts,
                first_site=kernel.first_site,
                sites=kernel.sites,
            )
            for kernel, op in kernels
        }
        entries.append(SectionEntry(ops=seats))
    plan = RduPlan(
        fusion=prepared.fusion,
        sockets=floor.sockets,
        copies=floor.copies,
        store_bytes=store_bytes,
        separated=tuple(value.name for value in prepared.totals),
        sharded={value.name: dim for value, dim in prepared.sharding.dims.items()},
        homes={value.name: home.tensor.space for value, home in homes.items() if home.tensor.space != "ddr"},
        sections=tuple(entries),
    )
    by_batch = [op for op in graph.ops if factors.get(op.result, -1) == prepared.axes[op.result].batch]
    is_replicated = sum(prod(op.sizes) for op in by_batch) > sum(prod(op.sizes) for op in graph.ops) / 2
    stored = (*graph.constants, *(state.initial for state in graph.state))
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
        facts=replace(facts, recomputed_flops=max(graph.flops - facts.flops, 0)),
        plan=plan.model_dump(mode="json"),
    )
