"""Maps a graph onto the whole machine: chooses replicas, stages and micro-batches, maps each stage, and places them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from math import inf, prod
from typing import NamedTuple

import numpy as np

from dojoc.analysis.roles import phases_by_part
from dojoc.ir.graph import Graph
from dojoc.mesh.pins import Pins, plan_file
from dojoc.mesh.pipeline.batch import batch_size
from dojoc.mesh.pipeline.estimates import too_many
from dojoc.mesh.pipeline.flow import signature
from dojoc.mesh.pipeline.partition import partition
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.pipeline.placement import Placement, packed
from dojoc.mesh.pipeline.search import Shape, ranked
from dojoc.mesh.pipeline.tactics import Tactics
from dojoc.mesh.pipeline.unequal import proportioned
from dojoc.mesh.shapes import ShapeSearch
from dojoc.mesh.stage import StageMapper, regions_of
from dojoc.mesh.trials import Effort
from dojoc.plan.file import Fusion, blaming
from dojoc.plan.mesh import Solved
from dojoc.plan.names import Names
from dojoc.progress import progress
from dojoc.search import tuning
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle, chained, floorplan_of
from dojort.mesh.code import Code, Stage
from dojort.mesh.instructions import Compute, walk
from dojort.program.facts import Facts, Port


@dataclass(frozen=True)
class Job:
    graph: Graph
    machine: Machine
    fusion: Fusion
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    facts: Facts  # Those that no plan changes
    effort: Effort

    @cached_property
    def names(self) -> Names:
        return Names(self.graph)


def map_graph(job: Job) -> Code:
    """Tactics are chosen by estimates. Plainer ones may prove faster, and sharding more may be needed to fit."""
    options, graph, asked = job.effort.options, job.graph, Tactics.of(job.effort.options)
    pins = options.stages, options.microbatches, options.replicas, options.recompute
    shapes = ranked(graph, job.machine, *pins, asked, fills=options.strategy != "auto")
    budget = options.time_limit * tuning.SHAPE_WORK + len(graph.ops) * tuning.SHAPE_WORK_PER_OP
    budget *= options.strategy == "auto"  # A baseline is a recipe, for which the closed forms decide.
    margin = tuning.SLIGHT
    if job.machine.cores == job.machine.die.live:
        # Within a die no edge is slow. It is divided only if that promises much, and then a real plan must agree.
        whole, margin = [shape for shape in shapes if shape.replicas == shape.stages == 1], inf
        is_divided = bool(whole) and shapes[0].seconds < (1 - tuning.WORTH_UNEQUAL) * whole[0].seconds
        shapes = [shapes[0]] * is_divided + whole or shapes
        budget *= shapes[0].handicap > 1  # The plainest shape needs no rival, and any other does.
    limit = options.time_limit * tuning.MOST_SHAPE_WORK
    doubt = tuning.NETWORK_DOUBT if job.machine.is_network else 1
    search = ShapeSearch(shapes, partial(_Shaped, job, asked), budget, limit, margin, doubt)
    try:
        best = search.fastest()
    except DoesNotFitError as error:
        # Saved activations are given all the DRAM that seems free, which may leave the running ops too little.
        if options.train and options.recompute == "auto" and shapes[0].seconds < inf:
            effort = replace(job.effort, options=options.model_copy(update={"recompute": "all"}))
            with suppress(DoesNotFitError):
                code, job.effort.solver_seconds = map_graph(replace(job, effort=effort)), effort.solver_seconds
                return _noted(code, ["Every layer is recomputed, since no partition that was tried fit with less."])
        frugal = replace(asked.plainest, shard_state=asked.shard_state or ("all" if shapes[0].replicas > 1 else "none"))
        with suppress(OptionError, DoesNotFitError):
            if shapes[0].replicas * shapes[0].stages > 1:
                return _Shaped(job, frugal, shapes[0]).code
        raise error from None
    if best.tactics != asked.plainest and len(graph.ops) <= tuning.OPS_PER_EFFORT * options.time_limit:
        with suppress(OptionError, DoesNotFitError):
            best = min(_Shaped(job, asked.plainest, best.shape), best, key=lambda shaped: shaped.seconds)
    return _noted(best.code, [f"A more promising partition was refused: {error}" for error in search.refusals[:1]])


def corner_cores(job: Job, code: Code) -> int | None:
    """Those among which its ops are cut, if they are few of the machine's and the graph is cheap to map again."""
    ops = (each for stage in code.stages for each in walk(stage.instructions) if isinstance(each, Compute))
    options, machine = job.effort.options, job.machine
    if options.strategy != "auto" or machine.cores == machine.die.live or len(job.graph.ops) > 4 * options.time_limit:
        return None
    busy = code.replicas * max((prod(axis.count for axis in op.split.axes) for op in ops), default=1)
    cores = -(-busy // machine.die.live) * machine.die.live
    return cores if 2 * cores <= machine.cores else None


def faster_in_shape(job: Job, first: Job, code: Code) -> Code | None:
    """The job in the shape of the `code` of the `first`, if their graphs differ and it is faster."""
    if list(map(signature, job.graph.ops)) == list(map(signature, first.graph.ops)):
        return None
    region, timer = code.stages[0].regions[0], job.effort.timer
    shape = Shape(code.replicas, len(code.stages), code.microbatches, (region.columns, region.rows), 0, (0,), 1)
    with suppress(OptionError, DoesNotFitError):
        if (shaped := _Shaped(job, Tactics.of(job.effort.options), shape)).seconds < timer.step(code).seconds:
            return shaped.code
    return None


def _noted(code: Code, notes: Sequence[str]) -> Code:
    return replace(code, facts=replace(code.facts, notes=(*code.facts.notes, *notes)))


class _Mapped(NamedTuple):
    code: Code
    mapper: StageMapper
    solved: Sequence[Solved]

    def estimated(self) -> Code:
        """With the estimate of its plans, made just as those of first plans are."""
        areas = [[Rectangle(r.x, r.y, r.columns, r.rows) for r in stage.regions] for stage in self.code.stages]
        seconds = self.mapper.estimate(areas, [each.plan for each in self.solved])
        return replace(self.code, facts=replace(self.code.facts, predicted_seconds=seconds))


class _Shaped:
    """The job in one shape, with a first plan for each stage."""

    def __init__(self, job: Job, tactics: Tactics, shape: Shape) -> None:
        progress.info(
            f"trying {shape.replicas} replicas x {shape.stages} stages x {shape.microbatches} micro-batches, "
            f"on {shape.size[0]} x {shape.size[1]} cores each"
        )
        self._job, self.shape, machine = job, shape, job.machine
        if (areas := packed(machine, [shape.size] * shape.replicas * shape.stages)) is None:
            raise too_many(machine, shape.replicas * shape.stages)
        region, recompute = floorplan_of(machine, frozenset(areas)).weakest(areas), job.effort.options.recompute
        parts = partition(
            job.graph, machine, *shape[:3], recompute, tactics=tactics, region=region, name_of=job.names.of
        )
        self.tactics = Tactics(*(parts.decisions[key] for key in ("interleave", "schedule", "shard_state")))
        self._parts, self._areas = parts, areas
        self._mapper = StageMapper(parts, machine, _by_stage(areas, shape.replicas), job.effort)
        self._stage_seconds, self.work = self._mapper.first_seconds(), self._mapper.work

    @cached_property
    def estimate(self) -> float:
        return self._mapper.estimate(_by_stage(_chained(self._areas), self.shape.replicas))

    @cached_property
    def seconds(self) -> float:
        return self._job.effort.timer.step(self._mapped.code).seconds

    @property
    def code(self) -> Code:
        return self._mapped.estimated()

    @cached_property
    def _mapped(self) -> _Mapped:
        """On unequal regions, if the stages are so unequal that their first plans on those gain."""
        job, parts = self._job, self._parts
        if areas := proportioned(job.machine, self.shape.size, self._stage_seconds, parts.replicas):
            with suppress(DoesNotFitError):
                mapper = StageMapper(parts, job.machine, by_stage := _by_stage(areas, parts.replicas), job.effort)
                if mapper.estimate(by_stage) < (1 - tuning.SURPRISE) * self.estimate:
                    return self._placed(mapper, areas)
        return self._placed(self._mapper, self._areas)

    def _placed(self, mapper: StageMapper, areas: list[Rectangle]) -> _Mapped:
        job, parts = self._job, self._parts
        solved, stages = zip(*map(mapper.solve, range(len(parts.stages))))
        progress.info("placing and timing the stages")
        placements = _placements(job, parts, mapper, stages, areas)
        codes = [_code(job, parts, solved, stages, _by_stage(each, parts.replicas)) for each in placements]
        code = min(codes, key=lambda code: job.effort.timer.step(code).seconds) if codes[1:] else codes[0]
        return _Mapped(code, mapper, solved)


def map_pinned(job: Job, pins: Pins) -> Code:
    with blaming(job.effort.options.plan):
        mapper = StageMapper(pins.parts, job.machine, pins.areas, job.effort, pins.plans)
        solved, stages = zip(*(mapper.solve(number) for number in range(len(pins.plans))))
        code = _noted(_code(job, pins.parts, solved, stages, pins.areas), pins.notes)
        return code if any(each.status == "pinned" for each in solved) else _Mapped(code, mapper, solved).estimated()


def _chained(areas: Sequence[Rectangle]) -> list[Rectangle]:
    return [areas[at] for at in chained(areas)]


def _by_stage(areas: Sequence[Rectangle], replicas: int) -> list[Sequence[Rectangle]]:
    return [areas[at : at + replicas] for at in range(0, len(areas), replicas)]


def _placements(
    job: Job, parts: Partition, mapper: StageMapper, stages: Sequence[Stage], areas: list[Rectangle]
) -> list[list[Rectangle]]:
    """Each lists the regions of every stage's replicas. Along a chain by stage or by replica, and then the ILP's."""
    if len(stages) == 1:
        return [areas]
    machine, replicas, timer = job.machine, parts.replicas, job.effort.timer
    flows: dict[tuple[int, ...], float] = defaultdict(float)
    for link in parts.links:
        source, graph = stages[link.source], parts.stages[link.source]
        size = graph.outputs[link.name].bytes * source.runs[graph.section_of[graph.outputs[link.name]]]
        for replica in range(replicas):
            flows[link.source * replicas + replica, link.target * replicas + replica] += size
    for number, crossings in parts.crossings.items():
        for each in (each for each in crossings if each.action not in ("send", "receive")):
            times = 2 if each.action == "allreduce" else parts.microbatches if each.when == "every" else 1
            flows[tuple(range(number * replicas, (number + 1) * replicas))] += times * each.whole.bytes
    floorplan = floorplan_of(machine, frozenset(areas))
    dram_bytes = [
        sum(time.dram_bytes * stage.runs[section] for section, time in enumerate(timer.sections(floorplan, stage)))
        for stage in stages
    ]
    problem = Placement.around(machine, areas, list(flows.items()), np.repeat(dram_bytes, replicas).tolist())
    found = [areas]
    if len({(area.columns, area.rows) for area in areas}) == 1:
        found = [along := _chained(areas)]
        found += [[area for number in range(len(stages)) for area in along[number :: len(stages)]]] * (replicas > 1)
    start = min(found, key=problem.cost)
    if len(areas) <= tuning.REGIONS_PLACED:
        solved = problem.solved(start, job.effort.options.time_limit)
        own = map(floorplan_of(machine, frozenset(solved)).machine_of, solved)
        planned = (each for each in mapper.machines for _ in range(replicas))
        if all(a.cores >= b.cores and a.dram_addresses >= b.dram_addresses for a, b in zip(own, planned)):
            found += [solved] * (solved not in found)
    return found


def _code(
    job: Job,
    parts: Partition,
    solved: Sequence[Solved],
    stages: Sequence[Stage],
    areas: Sequence[Sequence[Rectangle]],
) -> Code:
    floorplan = floorplan_of(job.machine, frozenset(chain(*areas)))
    placed = tuple(
        replace(stage, regions=regions_of(floorplan, each.plan, own)) for stage, each, own in zip(stages, solved, areas)
    )
    plans = [each.plan for each in solved]
    executed = parts.replicas * sum(
        op.flops * stage.runs[graph.section_of[op.result]]
        for graph, stage in zip(parts.stages, stages)
        for op in graph.ops
    )
    batch = max(batch_size(job.graph), 1)
    padded = batch + -batch % (parts.replicas * parts.microbatches)
    worst = max(solved, key=lambda each: (each.gap or 0, each.status != "pinned"))
    facts = replace(
        job.facts,
        recomputed_flops=max(executed * batch // padded - job.facts.flops, 0),
        solver_status=worst.status,
        solver_gap=worst.gap,
        solver_options=worst.options,
        phases=phases_by_part(job.graph, (graph.ops for graph in parts.stages)),
        notes=tuple(dict.fromkeys([*job.facts.notes, *parts.notes, *(note for each in solved for note in each.notes)])),
    )
    return Code(
        job.machine,
        parts.microbatches,
        placed,
        parts.links,
        inputs={name: replace(port, batch_dim=parts.input_batch_dims.get(name)) for name, port in job.inputs.items()},
        outputs={
            name: replace(port, batch_dim=parts.output_batch_dims.get(name)) for name, port in job.outputs.items()
        },
        state_dict={key: value.name for key, value in job.graph.state_dict.items()},
        facts=facts,
        plan=plan_file(job.names, job.fusion, parts, job.machine, areas, plans),
        sharded=dict(parts.sharded),
    )
