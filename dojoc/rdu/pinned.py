"""Maps a graph as a plan file says. Runs of ops that the plan does not pin get sections of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np

from dojoc.analysis.liveness import Liveness
from dojoc.ir.graph import Graph, Op
from dojoc.options import Options
from dojoc.plan.file import KernelEntry, RduPlanFile
from dojoc.rdu.codegen.configure import Configurer, Timed
from dojoc.rdu.codegen.emit import Ports, emit
from dojoc.rdu.codegen.homes import STORE, Homes, MemoryMap
from dojoc.rdu.codegen.kernels import Catalog
from dojoc.rdu.codegen.netlist import Patch
from dojoc.rdu.codegen.prefetch import launches_of
from dojoc.rdu.pins import Pins, pins_of
from dojoc.rdu.plan_file import kernel_fields
from dojoc.rdu.prepare import Prepared
from dojoc.rdu.sections.search import search
from dojoc.rdu.sections.table import Division
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.rdu import Rdu
from dojort.messages import abridged
from dojort.program.facts import Facts
from dojort.rdu.code import Configuration, Nest, RduCode
from dojort.rdu.floor import Floor
from dojort.rdu.rules import configuration_fault, node_name


def map_pinned(graph: Graph, machine: Rdu, file: RduPlanFile, ports: Ports, facts: Facts, options: Options) -> RduCode:
    """What is left of a section that lost ops has other loads and stores, and is given up if they do not fit."""
    pins = pins_of(file, graph, machine, options)
    try:
        return _code(pins, ports, facts, options)
    except (OptionError, DoesNotFitError) as error:
        if not pins.cut_up:
            raise
        lost = abridged([pins.prepared.names.of(value) for value in pins.cut_up], 4)
        note = f"What is left of the plan's changed sections does not work ({error}), so the search mapped {lost} too."
        kept = {value: pin for value, pin in pins.kernels.items() if value not in pins.cut_up}
        return _code(replace(pins, kernels=kept, notes=(*pins.notes, note)), ports, facts, options)


def _code(pins: Pins, ports: Ports, facts: Facts, options: Options) -> RduCode:
    prepared, entries = pins.prepared, list[Sequence[KernelEntry]]()
    graph, floor = prepared.graph, prepared.floor
    for number, group in groupby(graph.ops, lambda op: pins.section_of(op.result)):
        ops = tuple(group)
        entries += _searched(pins, ops, options) if number is None else [[pins.kernels[op.result][1] for op in ops]]
    cuts, catalog = [0, *accumulate(map(len, entries))], Catalog(prepared)
    stage_of = np.array([entry.first_site // floor.stage_sites for section in entries for entry in section], int)
    memory, notes = _homes(pins, catalog.liveness, cuts, stage_of)
    configurer, segments, configurations = Configurer(catalog), list(map(catalog.segment, cuts[:-1], cuts[1:])), []
    for segment, section in zip(segments, entries):
        forms = zip(segment.subgraph.forms, section)
        tilings = tuple(catalog.tiled(form, Nest(form.profile.op.sizes, e.tile, e.loops, e.shard)) for form, e in forms)
        patches = [Patch(entry.parts, entry.first_site, entry.sites) for entry in section]
        tensors = tuple(memory.homes[value].tensor for value in segment.values)
        configurations.append(configurer.netlist(segment.subgraph, tilings).configured(patches, tensors))
    clock, timed = configurer.clock, dict[Configuration, Timed]()
    for number, (segment, configuration) in enumerate(zip(segments, configurations)):
        if configuration not in timed:
            if fault := configuration_fault(configuration, floor, pins.store_bytes, len(segments) == 1):
                layers = [(op.label,) for op in graph.ops[segment.start : segment.stop]]
                raise OptionError(f"in section {number}: {node_name(configuration, layers, fault[0])} {fault[1]}")
            timed[configuration] = clock.with_routes(clock.timed(configuration))
    launches = launches_of(segments, [timed[each] for each in configurations], memory, clock)
    status = "pinned" if len(pins.kernels) == len(graph.ops) else "feasible"
    facts = replace(facts, solver_status=status, notes=(*facts.notes, *pins.notes, *notes))
    return emit(prepared, launches, catalog.liveness, memory, ports, facts)


def _searched(pins: Pins, ops: tuple[Op, ...], options: Options) -> list[list[KernelEntry]]:
    """Sections for a run of ops, in what the plan's store leaves of each PMU."""
    prepared, whole = pins.prepared, pins.prepared.floor
    core = whole.machine.core.model_copy(update={"sram": whole.machine.core.sram - pins.store_bytes})
    floor = Floor(whole.machine.model_copy(update={"core": core}), whole.sockets, whole.copies, whole.stages)
    totals = {op.result: prepared.totals[op.result] for op in ops if op.result in prepared.totals}
    division = Division(replace(prepared, graph=_part(prepared, ops), floor=floor, totals=totals))
    mapped = search([division], options.mapping, options.time_limit, options.strategy == "greedy")
    kernels = (launch.timed.configuration.kernels.values() for launch in mapped.launches)
    return [[KernelEntry(**kernel_fields(kernel)) for kernel in section] for section in kernels]


def _part(prepared: Prepared, ops: tuple[Op, ...]) -> Graph:
    """As a graph of its own, whose inputs and outputs are what passes between these ops and the others."""
    graph, made = prepared.graph, {op.result for op in ops}
    read = dict.fromkeys(operand.value for op in ops for operand in op.operands)
    state = tuple(
        each for each in graph.state if each.update in made or (each.update == each.value and each.value in read)
    )
    constants = tuple(each for each in graph.constants if each.value in read)
    inside = made.union(each.value for each in constants).union(each.value for each in state)
    wanted = {operand.value for op in graph.ops if op.result not in made for operand in op.operands}
    wanted = wanted.union(graph.outputs.values()).difference(each.update for each in state)
    outputs = {op.result.name: op.result for op in ops if op.result in wanted}
    return Graph(tuple(value for value in read if value not in inside), constants, ops, outputs, state)


def _homes(pins: Pins, liveness: Liveness, cuts: Sequence[int], stage_of: Array) -> tuple[MemoryMap, list[str]]:
    """With notes for the user. New tensors take room too, so in a changed model a pinned one may have to move."""
    prepared, lifetimes, values = pins.prepared, liveness.lifetimes(cuts), liveness.values
    homes, names = Homes(prepared.graph, liveness, prepared.sharding.dims, prepared.floor), prepared.floor.spaces
    stages, asked = homes.stages(stage_of), np.array([names.index(pins.homes.get(value, "ddr")) for value in values])
    is_asked = lifetimes.is_held & np.array([value in pins.homes or value not in pins.unsettled for value in values])
    is_barred = is_asked & homes.is_port & (asked == STORE)
    if is_barred.any() and not pins.unsettled:
        raise OptionError(f"{values[is_barred.argmax()].name!r} is an input or an output, so its home must be in DRAM")
    spaces = np.where(is_asked & ~is_barred, asked, homes.spaces(lifetimes, stages, pins.store_bytes))
    memory = homes.placed(lifetimes, stages, spaces, pins.store_bytes, may_move=bool(pins.unsettled))
    elsewhere = (at for at in np.flatnonzero(is_asked).tolist() if memory.homes[at].tensor.space != names[asked[at]])
    moved = [prepared.names.of(values[at]) for at in elsewhere]
    return memory, [f"The plan's homes no longer hold {abridged(moved, 4)}, so they lie further out."] * bool(moved)
