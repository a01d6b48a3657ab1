"""Maps a graph onto the whole machine: chooses replicas, stages and micro-batches, maps each stage, and places them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from dojoc.analysis.roles import phases_by_part
from dojoc.ir.graph import Graph
from dojoc.mesh.pins import Pins, plan_file
from dojoc.mesh.pipeline.partition import partition
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.pipeline.placement import Placement, band_starts, place
from dojoc.mesh.pipeline.search import Candidate, ranked, rivals_of
from dojoc.mesh.stage import StageMapper
from dojoc.mesh.trials import Effort
from dojoc.plan.file import Fusion, blaming
from dojoc.plan.mesh import Solved
from dojoc.plan.names import Names
from dojoc.progress import progress
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.model import Machine
from dojort.mesh.code import Code, Link, Stage
from dojort.mesh.timing.between import Spine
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
    shapes = ranked(job.graph, job.machine, options.stages, options.microbatches, options.replicas, options.recompute)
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
    return best.code()


def _noted(code: Code, notes: Sequence[str]) -> Code:
    return replace(code, facts=replace(code.facts, notes=(*code.facts.notes, *notes)))


class _Shaped:
    """The job in one shape."""

    def __init__(self, job: Job, shape: Candidate) -> None:
        progress.info(f"trying {shape.replicas} replicas x {shape.stages} stages x {shape.microbatches} micro-batches")
        options, self._job, self._rows = job.effort.options, job, shape.rows
        self._starts = band_starts(job.machine, shape.rows, shape.replicas * shape.stages)
        self._parts = partition(
            job.graph, job.machine, *shape[:3], options.recompute, rows=shape.rows, name_of=job.names.of
        )
        self._mapper = StageMapper(self._parts, job.machine, self._starts, shape.rows, job.effort)

    @cached_property
    def first_seconds(self) -> float:
        return self._job.effort.timer.step(self.code(thorough=False)).seconds

    def code(self, thorough: bool = True) -> Code:
        job, parts, mapper = self._job, self._parts, self._mapper
        solved, stages = zip(*(mapper.solve(number, thorough) for number in range(len(parts.stages))))
        progress.info("placing and timing the stages")
        placements = _placements(job, parts, stages, self._starts, self._rows)
        codes = [_code(job, parts, mapper, solved, stages, rows) for rows in placements]
        return min(codes, key=lambda code: job.effort.timer.step(code).seconds) if codes[1:] else codes[0]


def map_pinned(job: Job, pins: Pins) -> Code:
    starts = [row for rows in pins.first_rows for row in rows]
    with blaming(job.effort.options.plan):
        mapper = StageMapper(pins.parts, job.machine, starts, pins.band_rows, job.effort, pins.plans)
        solved, stages = zip(*(mapper.solve(number) for number in range(len(pins.plans))))
        return _noted(_code(job, pins.parts, mapper, solved, stages, pins.first_rows), pins.notes)


def _placements(
    job: Job, parts: Partition, stages: Sequence[Stage], starts: Sequence[int], rows: int
) -> list[list[Sequence[int]]]:
    """The solver's placement and the row-major one, each as the first rows of every stage's replicas."""
    replicas, items = parts.replicas, parts.replicas * len(stages)
    row_major = list(range(items))
    orders = [row_major]
    if items > 1:
        flows: dict[tuple[int, ...], float] = {}
        sends = [(link, stages[link.source]) for link in _links(parts)]
        for link, source in sends:
            size = source.outputs[link.name].buffer.slot_bytes * source.runs[link.after]
            for replica in range(replicas):
                ends = (link.source * replicas + replica, link.target * replicas + replica)
                flows[ends] = flows.get(ends, 0) + size
        for number, stage in enumerate(stages):
            if size := sum(2 * prod(t.home.layout.sizes) * t.home.buffer.dtype.bytes for t in stage.totals):
                flows[tuple(range(number * replicas, (number + 1) * replicas))] = size
        hops = Spine(job.machine).arrivals * job.machine.core.clock
        positions = [round(hops[start + rows // 2]) + start for start in starts]
        by_replica = [item % replicas * len(stages) + item // replicas for item in row_major]
        solved = place(
            Placement(positions, items, list(flows.items())), [row_major, by_replica], job.effort.options.time_limit
        )
        orders += [solved] * (solved != row_major)
    return [
        [[starts[slot] for slot in order[at : at + replicas]] for at in range(0, items, replicas)] for order in orders
    ]


def _links(parts: Partition) -> tuple[Link, ...]:
    links = []
    for link in parts.links:
        source, target = parts.stages[link.source], parts.stages[link.target]
        received = next(value for value in target.inputs if value.name == link.name)
        after = source.section_of[source.outputs[link.name]]
        before = target.section_of[target.consumers[received][0].result]
        links.append(Link(link.name, link.source, after, link.target, before))
    return tuple(links)


def _code(
    job: Job,
    parts: Partition,
    mapper: StageMapper,
    solved: Sequence[Solved],
    stages: Sequence[Stage],
    first_rows: Sequence[Sequence[int]],
) -> Code:
    placed = tuple(
        replace(stage, bands=mapper.bands(each.plan, rows)) for stage, each, rows in zip(stages, solved, first_rows)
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
        _links(parts),
        inputs={name: replace(port, batch_dim=parts.input_batch_dims.get(name)) for name, port in job.inputs.items()},
        outputs={
            name: replace(port, batch_dim=parts.output_batch_dims.get(name)) for name, port in job.outputs.items()
        },
        state_dict={key: value.name for key, value in job.graph.state_dict.items()},
        facts=facts,
        plan=plan_file(job.names, job.fusion, parts, placed[0].bands[0].rows, first_rows, plans),
    )


def _predicted_seconds(solved: Sequence[Solved], microbatches: int, machine: Machine) -> float | None:
    """The stages' own estimates, with the time to fill the pipeline. Transfers between bands are left out."""
    stages = [each.predicted_seconds for each in solved if each.predicted_seconds is not None]
    if len(stages) < len(solved):
        return None
    return machine.launch_seconds + (sum(stages) + (microbatches - 1) * max(stages)) / microbatches
