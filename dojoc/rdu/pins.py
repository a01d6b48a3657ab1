"""Matches a plan file to a graph for a PCU/PMU machine, and checks what matches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod

from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op, Value
from dojoc.options import Options
from dojoc.plan.file import KernelEntry, RduPlanFile
from dojoc.plan.matching import Traits, in_other_layers, matches, mismatch_notes, named_ops
from dojoc.plan.names import Names
from dojoc.rdu.axes import cuttable
from dojoc.rdu.prepare import (
    Prepared,
    gathering_weights,
    prepare,
    reading_masters,
    separable,
    separated,
    worth_separating,
)
from dojoc.rdu.ranks import Sharding, aligned_dim, shard
from dojort.errors import OptionError
from dojort.machine.rdu import Rdu
from dojort.messages import abridged, suggestion
from dojort.rdu.code import Space, block_of
from dojort.rdu.floor import Floor


@dataclass(frozen=True)
class Pins:
    """What a plan file decides for one graph on one machine."""

    prepared: Prepared
    store_bytes: int
    kernels: Mapping[Value, tuple[int, KernelEntry]]  # By each pinned op's result, with the number of its section
    cut_up: Mapping[Value, None]  # Those of them whose section has lost or gained ops, in order
    homes: Mapping[Value, Space]
    unsettled: Collection[Value]  # What those ops, and the unpinned ones, make or read
    notes: tuple[str, ...]

    def section_of(self, result: Value) -> int | None:
        return self.kernels[result][0] if result in self.kernels else None


def pins_of(file: RduPlanFile, graph: Graph, machine: Rdu, options: Options) -> Pins:
    """Or a refusal that says what is wrong with the plan."""
    if file.sockets > machine.sockets:
        raise OptionError(f"it uses {file.sockets} sockets, but {machine.name} has {machine.sockets}")
    if unknown := set(file.homes.values()) - {"pmu", *machine.memories}:
        raise OptionError(f"it keeps tensors in {unknown.pop()}, which {machine.name} lacks")
    if file.store_bytes >= machine.core.sram:
        raise OptionError(f"its 'store_bytes' leave nothing of a PMU's {machine.core.sram:,} bytes")
    if options.stages not in (None, file.pipeline_stages):
        raise OptionError(f"its 'pipeline_stages' are {file.pipeline_stages}, but --stages is {options.stages}")
    if file.pipeline_stages > 1 and (file.sockets % file.pipeline_stages or file.copies > 1):
        raise OptionError(f"its {file.pipeline_stages} 'pipeline_stages' need equal numbers of whole 'sockets'")
    floor, names, graph = (
        Floor(machine, file.sockets, file.copies, file.pipeline_stages),
        Names(graph),
        reading_masters(graph),
    )
    graph = gathering_weights(graph) if file.gathers_weights else graph
    entries = {name: (at, entry) for at, section in enumerate(file.sections) for name, entry in section.ops.items()}
    if len(entries) < sum(len(section.ops) for section in file.sections):
        twice = (name for at, section in enumerate(file.sections) for name in section.ops if entries[name][0] != at)
        raise OptionError(f"the op {next(twice)!r} is in two sections")
    traits = {name: entry.traits(name) for name, (_, entry) in entries.items()}
    apart, lost = _separated(file, traits, graph, floor, names)
    prepared = replace(prepare(graph, floor, file.fusion, names, apart), gathers_weights=file.gathers_weights)
    graph = prepared.graph
    found = matches(traits, graph.ops, names, weights_of(graph))
    for name, op in found.items():
        if fault := _fault(entries[name][1], op, floor):
            raise OptionError(f"the op {name!r} ({op.label}) {fault}")
    kernels = {op.result: entries[name] for name, op in found.items()}
    unpinned = [names.of(op.result) for op in graph.ops if op.result not in kernels]
    notes = mismatch_notes(entries, [name for name in entries if name not in found], unpinned)

    cut_up: dict[Value, None] = {}
    for at, group in groupby(graph.producers, lambda value: kernels[value][0] if value in kernels else None):
        if at is not None and len(run := dict.fromkeys(group)) < len(file.sections[at].ops):
            cut_up |= run
    changed = [op for op in graph.ops if op.result in cut_up or op.result not in kernels]
    unsettled = {value for op in changed for value in (op.result, *(operand.value for operand in op.operands))}
    tensors = _tensors(graph, names, found)
    if lost := [*lost, *(n for n in file.sharded | file.homes if n not in tensors and n not in entries)]:
        hint = suggestion(lost[0], tensors) if len(lost) == 1 else ""
        notes.append(f"No tensor matches the plan's {abridged(lost, 4)}{hint}.")
    dims = {tensors[name]: dim for name, dim in file.sharded.items() if name in tensors}
    sharding = _sharding(prepared, {value: entry.shard for value, (_, entry) in kernels.items()}, dims, options)
    if wrong := _misplaced(graph, sharding, floor.ranks):
        raise OptionError(f"'sharded' cuts {names.of(wrong[0])!r} in another way than an op makes or reads it")
    if gathered := [names.of(value) for value in dims if value not in sharding.dims]:
        notes.append(
            f"Every rank holds all of {abridged(gathered, 4)}: the model no longer suits the plan's 'sharded'."
        )
    homes = {tensors[name]: space for name, space in file.homes.items() if name in tensors}
    return Pins(replace(prepared, sharding=sharding), file.store_bytes, kernels, cut_up, homes, unsettled, tuple(notes))


def _separated(
    file: RduPlanFile, entries: Mapping[str, Traits], graph: Graph, floor: Floor, names: Names
) -> tuple[frozenset[str], list[str]]:
    """The results of the ops whose reductions are kernels of their own, and the plan's names that match none."""
    everything, totals = separated(graph, {value.name for value in separable(graph)})
    whole = {total: value for value, total in totals.items()}
    wanted = {f"{name}.total": name for name in file.separated}
    known = {name: entries[name] for name in wanted if name in entries}
    found = named_ops(wanted, known, [everything.producers[total] for total in whole], names, weights_of(graph))
    apart = {whole[op.result].name for op in found.values()}
    if new := {value.name for value in in_other_layers(graph.ops, entries.values())}:
        apart |= new.intersection(worth_separating(graph, floor))
    return frozenset(apart), [name for total, name in wanted.items() if total not in found]


def _tensors(graph: Graph, names: Names, found: Mapping[str, Op]) -> dict[str, Value]:
    """By the plan's names. Format 1 gives a folded constant a serial number, which holds only if the ops' do."""
    given = [*graph.inputs, *graph.stored]
    is_numbered_alike = all(name == op.result.name for name, op in found.items())
    tensors = {value.name: value for value in given if is_numbered_alike} | {names.of(value): value for value in given}
    return tensors | {name: op.result for name, op in found.items()}


def _sharding(
    prepared: Prepared, factors: Mapping[Value, int | None], dims: Mapping[Value, int], options: Options
) -> Sharding:
    """Ops without a pin are divided as the ILP would have it. A tensor between two that disagree is gathered."""
    graph, floor = prepared.graph, prepared.floor
    pinned = {value: factor for value, factor in factors.items() if factor is not None}
    if len(factors) == len(graph.ops):
        return Sharding(pinned, dims)
    free = shard(graph, floor, options.strategy, options.time_limit)
    new = {
        value for op in graph.ops if op.result not in factors for value in (op.result, *(o.value for o in op.operands))
    }
    sharding = Sharding(
        {value: factor for value, factor in free.factors.items() if value not in factors} | pinned,
        {value: dim for value, dim in free.dims.items() if value in new and value not in factors} | dict(dims),
    )
    while wrong := set(_misplaced(graph, sharding, floor.ranks)):
        wrong.update(state.update for state in graph.state if state.value in wrong)
        sharding = replace(sharding, dims={value: dim for value, dim in sharding.dims.items() if value not in wrong})
    return sharding


def _fault(entry: KernelEntry, op: Op, floor: Floor) -> str | None:
    if not len(entry.tile) == len(entry.parts) == len(op.sizes):
        return f"needs {len(op.sizes)} numbers in 'tile' and in 'parts', one for each of its factors"
    profile, cut = Profile(op), [*entry.loops, *(f for f, parts in enumerate(entry.parts) if parts > 1)]
    asked = [*((factor, cuttable(profile)) for factor in cut), (entry.shard, profile.splittable)]
    if whole := [f for f, allowed in asked if f is not None and not (f < len(allowed) and allowed[f])]:
        return f"cannot cut its factor {whole[0]}: the op needs all of it together, or has no such factor"
    is_reduced = [factor >= op.rank for factor in entry.loops]
    if len(set(entry.loops)) < len(entry.loops) or is_reduced != sorted(is_reduced):
        return "must list each factor in 'loops' once, with the reduced ones last"
    block = block_of(op.sizes, entry.shard, floor.ranks)
    if missing := [f for f, tile in enumerate(entry.tile) if tile < block[f] and f not in entry.loops]:
        return f"has a tile that is shorter than its factor {missing[0]}, which 'loops' does not list"
    if entry.first_site + entry.sites > floor.sites:
        return f"lies outside the {floor.sites} sites"
    return f"has {prod(entry.parts)} 'parts' on {entry.sites} 'sites'" if prod(entry.parts) > entry.sites else None


def _misplaced(graph: Graph, sharding: Sharding, ranks: int) -> list[Value]:
    dims = sharding.dims
    wrong = [value for value, dim in dims.items() if dim >= len(value.shape)]
    wrong += [state.value for state in graph.state if dims.get(state.value) != dims.get(state.update)]
    for op in graph.ops:
        factor = sharding.factors.get(op.result)
        wrong += [op.result] * (dims.get(op.result) not in (None, factor))
        wrong += [
            operand.value
            for operand in op.operands
            if operand.value in dims
            and (factor is None or aligned_dim(op, operand, factor, ranks) != dims[operand.value])
        ]
    return wrong
