"""Maps a graph as a plan file says. Runs of ops that the plan does not pin get sections of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from dojoc.ir.graph import Graph, Op, Value
from dojoc.options import Options
from dojoc.plan.file import KernelEntry, RduPlanFile
from dojoc.rdu.codegen.configure import Sections, configured
from dojoc.rdu.codegen.emit import Ports, emit
from dojoc.rdu.codegen.homes import Homes, lifetimes
from dojoc.rdu.codegen.kernels import Catalog
from dojoc.rdu.codegen.netlist import Seat
from dojoc.rdu.pins import Pins, pins_of
from dojoc.rdu.plan_file import kernel_fields
from dojoc.rdu.prepare import Prepared
from dojoc.rdu.sections.search import Search
from dojort.errors import DoesNotFitError, OptionError, ProgramError
from dojort.machine.rdu import Rdu
from dojort.messages import abridged
from dojort.program.facts import Facts
from dojort.rdu.code import Home, Nest, RduCode
from dojort.rdu.floor import Floor
from dojort.rdu.rules import check_code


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
    cuts = [0, *accumulate(map(len, entries))]
    homes, notes = _homes(pins, cuts)
    catalog = Catalog(graph, prepared.axes, prepared.sharding, floor, prepared.fusion.sram_bytes)
    builder, sections = Sections(catalog, 0), []
    for start, section in zip(cuts, entries):
        nests = [Nest(op.sizes, e.tile, e.loops, e.shard) for e, op in zip(section, graph.ops[start:])]
        tilings = [catalog.tiled(catalog.forms[form], nest) for nest, form in zip(nests, catalog.form_of[start:])]
        draft, values = builder.draft(start, tilings)
        seats = [Seat(entry.parts, entry.first_site, entry.sites) for entry in section]
        tensors = tuple(homes[value].tensor for value in values)
        sections.append((configured(draft, seats, tensors, builder.kept(draft, values)), values))
    shared = {configuration: configuration for configuration, _ in sections}
    status = "pinned" if len(pins.kernels) == len(graph.ops) else "feasible"
    facts = replace(facts, solver_status=status, notes=(*pins.notes, *notes))
    code = emit(prepared, [(shared[each], values) for each, values in sections], homes, pins.store_bytes, ports, facts)
    try:
        check_code(code, floor)
    except ProgramError as error:
        raise OptionError(str(error)) from None
    return replace(code, configurations=tuple(builder.with_routes(each).configuration for each in code.configurations))


def _searched(pins: Pins, ops: tuple[Op, ...], options: Options) -> list[list[KernelEntry]]:
    """Sections for a run of ops, in what the plan's store leaves of each PMU."""
    prepared, machine = pins.prepared, pins.prepared.floor.machine
    core = machine.core.model_copy(update={"sram": machine.core.sram - pins.store_bytes})
    floor = Floor(machine.model_copy(update={"core": core}), prepared.floor.sockets, prepared.floor.copies)
    catalog = Catalog(_part(prepared, ops), prepared.axes, prepared.sharding, floor, prepared.fusion.sram_bytes)
    joined = {at for at, op in enumerate(ops) if at and op.result in prepared.totals}
    mapped = Search(catalog, joined, options.time_limit).mapped(options.mapping, options.strategy != "greedy")
    kernels = (timed.configuration.kernels.values() for timed in mapped.timed)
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


def _homes(pins: Pins, cuts: Sequence[int]) -> tuple[dict[Value, Home], list[str]]:
    """With notes for the user. New tensors take room too, so in a changed model a pinned one may have to move."""
    prepared, spans = pins.prepared, lifetimes(pins.prepared.graph, cuts)
    graph, homes = prepared.graph, Homes(prepared.graph, prepared.sharding.dims, prepared.floor)
    asked = {
        value: pins.homes.get(value, "ddr") for value in spans if value in pins.homes or value not in pins.unsettled
    }
    if not pins.unsettled:
        return homes.pinned(spans, asked, pins.store_bytes), []
    ports = {*graph.inputs, *graph.outputs.values()}
    possible = {value: space for value, space in asked.items() if space != "pmu" or value not in ports}
    placed = homes.placed(spans, homes.spaces(spans, pins.store_bytes) | possible, pins.store_bytes)
    moved = [prepared.names.of(value) for value, space in asked.items() if placed[value].tensor.space != space]
    return placed, [f"The plan's homes no longer hold {abridged(moved, 4)}, so they lie further out."] * bool(moved)
