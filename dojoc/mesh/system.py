"""Maps a graph onto the whole machine: chooses replicas, stages and micro-batches, maps each stage, and places them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from dojoc.analysis.roles import phases_by_part
from dojoc.ir.graph import Graph
from dojoc.mesh.pins import Pins, plan_file
from dojoc.mesh.pipeline.estimates import too_many
from dojoc.mesh.pipeline.partition import partition
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.pipeline.placement import Placement, packed
from dojoc.mesh.pipeline.search import Candidate, ranked, rivals_of
from dojoc.mesh.pipeline.tactics import Tactics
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
from dojort.program.facts import Facts, Port

_CANDIDATES_TRIED = 4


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
    """The first of the most promising shapes that fits, or a rival that proves faster."""
    options = job.effort.options
    shapes = ranked(
        job.graph,
        job.machine,
        options.stages,
        options.microbatches,
        options.replicas,
        options.recompute,
        Tactics.of(options),
    )
    refusals = []
    for at, shape in enumerate(shapes[:_CANDIDATES_TRIED]):
        try:
            code = _fastest(job, shape, rivals_of(shape, shapes[at + 1 :], options.time_limit))
        except (OptionError, DoesNotFitError) as error:
            refusals.append(error)
            continue
        return _noted(code, [f"A more promising partition was refused: {error}" for error in refusals[:1]])
    raise refusals[0]


def _fastest(job: Job, shape: Candidate, rivals: Sequence[Candidate]) -> Code:
    """Shapes are compared by their first plans, and only the winner's are improved."""
    best = _Shaped(job, shape)
    for rival in rivals:
        seconds = best.first_seconds
        with suppress(OptionError, DoesNotFitError):
            best = other if (other := _Shaped(job, rival)).first_seconds <= seconds else best
    return _tested_tactics(job, best)


def _tested_tactics(job: Job, guess: _Shaped) -> Code:
    """They were chosen by estimates. Plainer ones may prove faster, and sharding more may be needed to fit."""
    options, best = job.effort.options, guess
    asked = Tactics.of(options)
    try:
        if guess.tactics != asked.plainest and len(job.graph.ops) <= tuning.OPS_PER_EFFORT * options.time_limit:
            seconds = guess.first_seconds
            with suppress(OptionError, DoesNotFitError):
                best = plain if (plain := _Shaped(job, guess.shape, asked.plainest)).first_seconds <= seconds else guess
        return best.code()
    except DoesNotFitError as error:
        frugal = (
            asked.plainest
            if asked.shard_state or guess.shape.replicas == 1
            else replace(asked.plainest, shard_state="all")
        )
        with suppress(OptionError, DoesNotFitError):
            if frugal != best.tactics:
                return _Shaped(job, guess.shape, frugal).code()
        raise error from None


def _noted(code: Code, notes: Sequence[str]) -> Code:
    return replace(code, facts=replace(code.facts, notes=(*code.facts.notes, *notes)))


class _Shaped:
    """The job in one shape."""

    def __init__(self, job: Job, shape: Candidate, tactics: Tactics | None = None) -> None:
        progress.info(f"trying {shape.replicas} replicas x {shape.stages} stages x {shape.microbatches} micro-batches")
        options, self._job, self.shape = job.effort.options, job, shape
        if (areas := packed(job.machine, [shape.size] * shape.replicas * shape.stages)) is None:
            raise too_many(job.machine, shape.replicas * shape.stages)
        self._areas, region = areas, floorplan_of(job.machine, frozenset(areas)).weakest(areas)
        self._parts = partition(
            job.graph,
            job.machine,
            *shape[:3],
            options.recompute,
            tactics=tactics or Tactics.of(options),
            region=region,
            name_of=job.names.of,
        )
        self.tactics = Tactics(*(self._parts.decisions[key] for key in ("interleave", "schedule", "shard_state")))
        self._mapper = StageMapper(self._parts, job.machine, _by_stage(areas, shape.replicas), job.effort)

    @cached_property
    def first_seconds(self) -> float:
        return self._job.effort.timer.step(self.code(thorough=False)).seconds

    def code(self, thorough: bool = True) -> Code:
        job, parts, mapper = self._job, self._parts, self._mapper
        solved, stages = zip(*(mapper.solve(number, thorough) for number in range(len(parts.stages))))
        progress.info("placing and timing the stages")
        placements = _placements(job, parts, mapper, stages, self._areas, thorough)
        codes = [_code(job, parts, solved, stages, _by_stage(areas, parts.replicas)) for areas in placements]
        return min(codes, key=lambda code: job.effort.timer.step(code).seconds) if codes[1:] else codes[0]


def map_pinned(job: Job, pins: Pins) -> Code:
    with blaming(job.effort.options.plan):
        mapper = StageMapper(pins.parts, job.machine, pins.areas, job.effort, pins.plans)
        solved, stages = zip(*(mapper.solve(number) for number in range(len(pins.plans))))
        return _noted(_code(job, pins.parts, solved, stages, pins.areas), pins.notes)


def _by_stage(areas: Sequence[Rectangle], replicas: int) -> list[Sequence[Rectangle]]:
    return [areas[at : at + replicas] for at in range(0, len(areas), replicas)]


def _placements(
    job: Job, parts: Partition, mapper: StageMapper, stages: Sequence[Stage], areas: list[Rectangle], thorough: bool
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
        found = [along := [areas[at] for at in chained(areas)]]
        found += [[area for number in range(len(stages)) for area in along[number :: len(stages)]]] * (replicas > 1)
    start = min(found, key=problem.cost)
    if not thorough:
        return [start]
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
    worst = max(solved, key=lambda each: (each.gap or 0, each.status != "pinned"))
    facts = replace(
        job.facts,
        recomputed_flops=max(executed - job.facts.flops, 0),
        solver_status=worst.status,
        solver_gap=worst.gap,
        solver_options=worst.options,
        phases=phases_by_part(job.graph, (graph.ops for graph in parts.stages)),
        predicted_seconds=_predicted_seconds(solved, parts.microbatches, job.machine),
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


def _predicted_seconds(solved: Sequence[Solved], microbatches: int, machine: Machine) -> float | None:
    """The stages' own estimates, with the time to fill the pipeline. Transfers between regions are left out."""
    stages = [each.predicted_seconds for each in solved if each.predicted_seconds is not None]
    if len(stages) < len(solved):
        return None
    return machine.launch_seconds + (sum(stages) + (microbatches - 1) * max(stages)) / microbatches
