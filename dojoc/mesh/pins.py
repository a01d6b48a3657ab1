"""Turns a plan file into pins for the mesh mapper, and a mapping into a plan file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op, Value
from dojoc.mesh.handover import HANDED_OVER
from dojoc.mesh.pipeline.batch import split_batch
from dojoc.mesh.pipeline.partition import partition
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.options import Options
from dojoc.plan.file import VERSION, Fusion, MeshEntry, MeshPlanFile, StageEntry
from dojoc.plan.matching import described, in_other_layers, matches, mismatch_notes, named_ops
from dojoc.plan.mesh import OpPlan, Plan, Tiling
from dojoc.plan.names import Names
from dojort.errors import OptionError
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle, faults_of, floorplan_of
from dojort.messages import abridged

_WHOLE = "a plan of one stage, one replica and one micro-batch"
_IN_SRAM = ("sram", "parked", "resident", "sharded")


@dataclass(frozen=True)
class Pins:
    """What a plan file decides for one graph on one machine."""

    parts: Partition
    areas: tuple[tuple[Rectangle, ...], ...]  # Per stage and replica
    plans: tuple[Plan | None, ...]  # Per stage, with only the ops that are pinned; None if even its mesh is free
    notes: tuple[str, ...]

    @property
    def in_sram(self) -> set[str]:
        """The names of the inputs, weights and results that it keeps there."""
        names = set[str]()
        for graph, plan in zip(self.parts.stages, self.plans):
            names.update(plan.sram_inputs if plan else ())
            for op in graph.ops:
                if decided := plan and plan.ops.get(op.result.name):
                    places = zip((op.result, *(each.value for each in op.operands)), (decided.home, *decided.weights))
                    names.update(value.name for value, place in places if place in _IN_SRAM)
        return names


def pins_of(file: MeshPlanFile, graph: Graph, machine: Machine, options: Options) -> Pins:
    """Or a refusal that says what is wrong with the plan."""
    replicas = len(file.stages[0].first_rows)
    shape = {"replicas": replicas, "stages": len(file.stages), "microbatches": file.microbatches}
    for name, decided in (shape | file.partition.model_dump(include={"interleave", "schedule", "shard_state"})).items():
        if (asked := getattr(options, name)) not in (None, "auto", decided):
            has = f"{decided} {name}" if name in shape else f"{decided!r} for {name!r}"
            raise OptionError(f"it has {has}, but --{name.replace('_', '-')} asks for {asked}")
    areas = tuple(_areas(stage, machine, replicas) for stage in file.stages)
    if fault := next(faults_of(machine, chain(*areas)), None):
        raise OptionError(f"{fault}; see its 'first_columns', 'first_rows', 'columns' and 'rows'")
    names, weakest = Names(graph), list(map(floorplan_of(machine, frozenset(chain(*areas))).weakest, areas))
    parts, notes = _partition(file, graph, machine, min(weakest, key=lambda own: own.cores), options, names)
    plans, entries, stale, unpinned = [], list[str](), list[str](), list[str]()
    for number, (stage, part, region) in enumerate(zip(file.stages, parts.stages, weakest)):
        handed = {
            each.whole for each in parts.crossings.get(number, ()) if each.action in HANDED_OVER and not each.is_brief
        }
        traits = {name: entry.traits(name) for name, entry in (stage.ops or {}).items()}
        found = matches(traits, part.ops, names, weights_of(part), set(part.outputs.values()))
        is_whole, given = set(shape.values()) == {1}, {value.name for value in part.inputs}
        # What one stage hands to another has no name that lasts when the model changes.
        if not is_whole and (lost := [name for name in stage.sram_inputs if name not in given]):
            notes.append(f"No input of stage {number} matches the plan's 'sram_inputs' {abridged(lost, 4)}.")
            stage = stage.model_copy(update={"sram_inputs": tuple(filter(given.__contains__, stage.sram_inputs))})
        plans.append(plan := _stage_plan(stage, found, part, region, handed, is_whole))
        entries += traits
        stale += [name for name in traits if name not in found]
        unpinned += [names.of(op.result) for op in part.ops if plan and op.result.name not in plan.ops]
    return Pins(parts, areas, tuple(plans), (*notes, *mismatch_notes(entries, stale, unpinned)))


def _areas(stage: StageEntry, machine: Machine, replicas: int) -> tuple[Rectangle, ...]:
    columns = (0,) * replicas if stage.first_columns is None else stage.first_columns
    if {len(columns), len(stage.first_rows)} != {replicas}:
        raise OptionError(f"every stage needs {replicas} 'first_rows', and as many 'first_columns' if it has any")
    return tuple(Rectangle(x, y, stage.columns or machine.width, stage.rows) for x, y in zip(columns, stage.first_rows))


def _partition(
    file: MeshPlanFile, graph: Graph, machine: Machine, region: Machine, options: Options, names: Names
) -> tuple[Partition, list[str]]:
    shape = len(file.stages[0].first_rows), len(file.stages), file.microbatches
    decisions, notes = file.partition.model_dump(exclude_unset=True), []
    cuts, recomputed, undecided = file.partition.cuts or [], file.partition.redone or [], set[Value]()
    if cuts or recomputed or (file.partition.redone is not None and options.train):
        split = split_batch(graph, shape[0], shape[2]).graph
        entries = {name: entry.traits(name) for stage in file.stages for name, entry in (stage.ops or {}).items()}
        ops = named_ops([*cuts, *recomputed], entries, split.ops, names, weights_of(split))
        found = {name: names.of(op.result) for name, op in ops.items()}
        if cuts and (lost := [name for name in cuts if name not in found]):
            notes.append(f"No op matches the plan's cut at {abridged(lost, 4)}, so the search chose the cuts.")
            del decisions["cuts"]
        elif cuts:
            decisions["cuts"] = [found[name] for name in cuts]
        if lost := [name for name in recomputed if name not in found]:
            notes.append(f"No op matches {len(lost):,} of the plan's 'redone' values: {abridged(lost, 4)}.")
        if recomputed:
            decisions["redone"] = [found[name] for name in recomputed if name in found]
        if all(stage.ops for stage in file.stages):
            undecided = in_other_layers(split.ops, entries.values())
        if options.recompute != "auto" and (lost or undecided):  # For another model, the flag means other values.
            decisions.pop("redone", None)
    parts = partition(
        graph, machine, *shape, options.recompute, decisions, region=region, name_of=names.of, undecided=undecided
    )
    return parts, notes


def _stage_plan(
    stage: StageEntry, found: Mapping[str, Op], graph: Graph, region: Machine, handed: Set[Value], is_whole: bool
) -> Plan | None:
    """If the stage `is_whole`, it runs once, with no other stage or replica. Else only what is `handed` over to or from
    other regions may start or end in SRAM.
    """
    from_host = set(stage.sram_inputs) - {value.name for value in handed}
    if from_host and (stage.ops is None or not is_whole):
        raise OptionError(f"'sram_inputs' needs the stage's 'ops', and {_WHOLE}")
    if stage.ops is None:
        return None
    if stage.mesh is None:
        raise OptionError("a stage that lists its 'ops' needs a 'mesh'")
    if prod(stage.mesh) > region.die.live:
        raise OptionError(
            f"the mesh {list(stage.mesh)} takes more than the {region.die.live} live cores that the region has of a die"
        )
    sides = (stage.mesh[0] * region.die_rows, stage.mesh[1] * region.die_columns)
    weights, outputs = weights_of(graph), set(graph.outputs.values())
    fed = [value.name for value in graph.inputs if value not in weights]
    if unknown := [name for name in stage.sram_inputs if name not in fed]:
        raise OptionError(f"'sram_inputs' names {unknown[0]!r}, but the inputs that are not weights are {fed}")
    pinned = {}
    for name, op in found.items():
        entry, is_weight = stage.ops[name], [operand.value in weights for operand in op.operands]
        if fault := _fault(entry, op, sides, is_weight, op.result in outputs - handed and not is_whole):
            raise OptionError(f"the op {name!r} ({op.label}) {fault}")
        if "replicated" in entry.weights and not region.dram.is_local:
            raise OptionError(f"the op {name!r} ({op.label}) has a 'replicated' weight, which needs DRAM on each die")
        pinned[op.result] = OpPlan(Tiling(entry.y, entry.x, entry.trips, entry.outer), entry.home, entry.weights)
    ops = {op.result.name: pinned[op.result] for op in graph.ops if op.result in pinned}
    return Plan(stage.mesh, ops, stage.sram_inputs)


def _fault(entry: MeshEntry, op: Op, sides: tuple[int, int], is_weight: list[bool], is_output: bool) -> str | None:
    profile = Profile(op)
    for key, allowed in [("y", profile.splittable), ("x", profile.splittable), ("trips", profile.loopable)]:
        counts = getattr(entry, key)
        if len(counts) != len(op.sizes):
            return f"needs {len(op.sizes)} numbers in {key!r}, one for each of its factors {list(op.sizes)}"
        for factor, (count, size) in enumerate(zip(counts, op.sizes)):
            if count > 1 and not allowed[factor] and factor not in profile.idle_factors:
                return f"cannot cut its factor {factor} (of size {size}) in {key!r}: the op needs all of it together"
            if key == "trips" and count > size:
                return f"has {count} trips over its factor {factor}, which has only {size} positions"
    if max(entry.outer, default=-1) >= len(op.sizes):
        return f"names the factor {max(entry.outer)} in 'outer', but has only {len(op.sizes)}, numbered from 0"
    for key, length, word in zip("yx", sides, ("rows", "columns")):
        if (needed := prod(getattr(entry, key))) > length:
            return f"takes {needed} {word} in {key!r}, but the mesh has {length}"
    if is_output and entry.home != "dram":
        return f"gives an output, so its home must be 'dram': an output in SRAM needs {_WHOLE}"
    if [residence is not None for residence in entry.weights] != is_weight:
        return f"needs 'weights' like {json.dumps(['streamed' if each else None for each in is_weight])}"
    if any(
        residence in ("resident", "replicated") and o.access.lookups for residence, o in zip(entry.weights, op.operands)
    ):
        return "looks rows up in a table, which can be 'streamed' or 'sharded' but not 'resident' or 'replicated'"
    return None


def plan_file(
    names: Names,
    fusion: Fusion,
    parts: Partition,
    machine: Machine,
    areas: Sequence[Sequence[Rectangle]],
    plans: Sequence[Plan],
) -> dict[str, Any]:
    """As plain JSON, since every compile writes it. Ops with equal decisions share their lists."""
    shared: dict[OpPlan, dict[str, Any]] = {}

    def entry(op: Op, decided: OpPlan, is_output: bool) -> dict[str, Any]:
        if (fields := shared.get(decided)) is None:
            cuts = {key: list(counts) for key, counts in vars(decided.tiling).items()}
            fields = shared[decided] = {**cuts, "home": decided.home, "weights": list(decided.weights)}
        return described(op, decided.weights) | ({"output": True} if is_output else {}) | fields

    def stage(graph: Graph, own: Sequence[Rectangle], plan: Plan) -> dict[str, Any]:
        outputs = set(graph.outputs.values())
        ops = {names.of(op.result): entry(op, plan.ops[op.result.name], op.result in outputs) for op in graph.ops}
        place = {"rows": own[0].rows, "first_rows": [area.y for area in own]}
        if own[0].columns < machine.width:
            place = {"columns": own[0].columns, "first_columns": [area.x for area in own], **place}
        return {**place, "mesh": list(plan.mesh), "sram_inputs": list(plan.sram_inputs), "ops": ops}

    return {
        "format": VERSION,
        "kind": "mesh",
        "fusion": fusion.model_dump(),
        "microbatches": parts.microbatches,
        "partition": dict(parts.decisions),
        "stages": list(map(stage, parts.stages, areas, plans)),
    }
