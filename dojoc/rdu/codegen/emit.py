"""Puts timed sections and their tensors' homes together as a program, with the plan that gives it again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

from dojoc.analysis.liveness import Liveness
from dojoc.analysis.repeats import numbered, periodic_runs
from dojoc.analysis.roles import phases_by_part
from dojoc.rdu.codegen.homes import MemoryMap, out_of_memory
from dojoc.rdu.codegen.prefetch import Launch
from dojoc.rdu.plan_file import plan_file
from dojoc.rdu.prepare import Prepared
from dojort.program.facts import Facts, Port
from dojort.rdu.code import Configuration, Loop, RduCode, Section

Ports = tuple[dict[str, Port], dict[str, Port]]


def emit(
    prepared: Prepared,
    launches: Sequence[Launch],
    liveness: Liveness,
    memory: MemoryMap,
    ports: Ports,
    facts: Facts,
) -> RduCode:
    graph, floor, factors = prepared.graph, prepared.floor, prepared.sharding.factors
    homes, store_bytes = {liveness.values[number]: home for number, home in memory.homes.items()}, memory.store_bytes
    numbers: dict[Configuration, int] = {}
    distinct = dict.fromkeys(launch.timed for launch in launches)
    number_of = {timed: numbers.setdefault(timed.configuration, len(numbers)) for timed in distinct}
    configurations, ops, sections = tuple(numbers), iter(graph.ops), []
    for launch in launches:
        layers = tuple(op.layers or (op.result.name,) for _, op in zip(launch.timed.configuration.kernels, ops))
        sections.append(Section(number_of[launch.timed], launch.addresses, layers, launch.origins))
    ends = (home.address + home.tensor.bytes(floor.ranks) for home in homes.values() if home.tensor.space == "ddr")
    if (size := max(ends, default=0) + sum(each.bytes(floor.machine) for each in configurations)) > floor.capacity(
        "ddr", 0
    ):
        raise out_of_memory("the tensors and the configurations", size, "ddr", floor.capacity("ddr", 0))
    by_batch = [op for op in graph.ops if factors.get(op.result, -1) == prepared.axes[op.result].batch]
    is_replicated = sum(prod(op.sizes) for op in by_batch) > sum(prod(op.sizes) for op in graph.ops) / 2
    stored = (*graph.constants, *(state.initial for state in graph.state))
    cuts = list(accumulate((len(section.layers) for section in sections), initial=0))
    phases = phases_by_part(graph, (graph.ops[start:end] for start, end in pairwise(cuts)))
    return RduCode(
        floor.machine,
        floor.sockets,
        floor.copies,
        store_bytes,
        configurations,
        tuple(_schedule(sections)),
        *ports,
        input_homes={value.name: homes[value] for value in graph.inputs},
        output_homes={
            name: memory.homes[liveness.place[liveness.number[value]]] for name, value in graph.outputs.items()
        },
        images={each.value.name: homes[each.value] for each in stored},
        state=tuple(state.value.name for state in graph.state if state.update != state.value),
        state_dict={key: value.name for key, value in graph.state_dict.items()},
        replicas=floor.ranks if is_replicated else 1,
        facts=replace(facts, recomputed_flops=max(graph.flops - facts.flops, 0), phases=phases),
        plan=plan_file(prepared, [configurations[each.configuration] for each in sections], homes, store_bytes),
        stages=floor.stages,
    )


def _schedule(sections: Sequence[Section]) -> Iterator[Section | Loop]:
    done = 0
    for run in periodic_runs(numbered(section.configuration for section in sections)):
        yield from sections[done : run.start]
        turns, done = sections[run.start : run.stop], run.stop
        table = tuple((each.addresses, each.layers, each.origins) for each in turns)
        yield Loop(tuple(each.configuration for each in turns[: run.period]), table)
    yield from sections[done:]
