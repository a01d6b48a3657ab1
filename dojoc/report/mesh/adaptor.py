"""Describes a mesh program from its instructions and from the clock's own walk through them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dojoc.report.description import (
    Cells,
    Curve,
    Description,
    Detail,
    Lane,
    Layer,
    Place,
    Region,
    Roofline,
    Run,
    Scene,
    Slice,
)
from dojoc.report.kinds import flops_of, kind_of, work_in_a_word
from dojoc.report.layer_table import run_of_section
from dojoc.report.mesh.floor import Heat, grid_of, patches
from dojoc.report.mesh.occupancy import Occupancy
from dojoc.report.mesh.topics import mesh_topics
from dojoc.report.mesh.words import split_in_words
from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.machine.region import Rectangle
from dojort.mesh.code import Code, Stage
from dojort.mesh.instructions import Compute, walk
from dojort.mesh.program import MeshProgram
from dojort.mesh.split import Split
from dojort.mesh.summary import working_cores
from dojort.mesh.timing.clock import Clock
from dojort.mesh.timing.record import Recording, record
from dojort.mesh.timing.timeline import LINKS, SECTION, Event

# A memory curve resolves this share of the step.
_RESOLUTION = 1 / 20_000


@dataclass(frozen=True)
class _Replicas:
    """The replicas of a stage whose regions are alike."""

    fabric: Fabric
    areas: list[Rectangle]
    recordings: list[Recording]  # By section


def describe_mesh(program: MeshProgram) -> Description:
    code, seconds = program.code, program.timing.seconds
    grid = grid_of(code.machine)
    heat = Heat(grid, seconds, is_divided=len(code.stages) * code.replicas > 1)
    events: dict[int, list[Event]] = defaultdict(list)
    for event in program.timer.events(code):
        events[event.run[0]].append(event)
    layers: list[Layer] = []
    regions: list[Region] = []
    lanes: list[Lane] = []
    details: list[Detail] = []
    for number, groups in enumerate(_recorded(program)):
        view = _StageView(code, number, groups)
        view.add_heat(heat)
        regions += view.regions()
        own = view.layers(len(details))
        lanes.append(view.lane(events[number], own, len(layers), details, seconds))
        layers += own
    topics, remedies = mesh_topics(program)
    scene = Scene("", regions, heat.maps())
    parts = grid, [scene], layers, lanes, details, _roofline(code)
    return Description(program.summary(), topics, *parts, slowest_lane=program.timing.stage, remedies=remedies)


def _recorded(program: MeshProgram) -> Iterator[list[_Replicas]]:
    """For each stage. As in the timer, stages with the same instructions on regions that are alike are walked once."""
    known: dict[Hashable, dict[Clock, list[Recording]]] = {}
    for stage in program.code.stages:
        areas: dict[Clock, list[Rectangle]] = defaultdict(list)
        for region, clock in zip(stage.regions, program.timer.clocks(program.code.floorplan, stage)):
            areas[clock].append(region)
        walks = known.setdefault(stage.sections, {})
        walks |= {clock: [record(s, clock.costs) for s in stage.sections] for clock in areas if clock not in walks}
        yield [_Replicas(clock.costs.fabric, own, walks[clock]) for clock, own in areas.items()]


class _StageView:
    def __init__(self, code: Code, number: int, groups: list[_Replicas]) -> None:
        self._code, self._number, self._stage, self._groups = code, number, code.stages[number], groups
        self._name = f"stage {number}" if len(code.stages) > 1 else "the machine"
        self._slowest = max(groups, key=lambda group: _busy_seconds(self._stage, group.recordings))
        self._sram = Occupancy(self._stage, "sram")
        self._computes: dict[int, list[Compute]] = defaultdict(list)
        for instruction in walk(self._stage.instructions):
            if isinstance(instruction, Compute):
                self._computes[instruction.origin].append(instruction)
        splits = {compute.split for computes in self._computes.values() for compute in computes}
        self._working = {split: working_cores(split) for split in splits}
        self._cells: dict[Hashable, Cells] = {}

    def add_heat(self, heat: Heat) -> None:
        for group in self._groups:
            fabric = group.fabric
            by_split: dict[Split, float] = defaultdict(float)
            busy: dict[str, Array] = {}
            for section, recording in enumerate(group.recordings):
                runs = self._stage.runs[section]
                busy |= {kind: busy.get(kind, 0) + runs * each for kind, each in recording.busy_seconds.items()}
                for origin in recording.ops.keys() & self._computes.keys():
                    by_split[self._computes[origin][0].split] += runs * recording.ops[origin].compute_seconds
            computing = np.zeros((fabric.rows, fabric.columns))
            for split, seconds in by_split.items():
                computing[: split.extent("y"), : split.extent("x")] += seconds * self._working[split]
            heat.add(fabric, group.areas, computing, self._sram.peaks(fabric.rows, fabric.columns), busy)

    def regions(self) -> list[Region]:
        """The cores that compute, for each replica."""
        placed: dict[tuple[int, int], Cells] = {}
        for group in self._groups:
            used = np.zeros((group.fabric.rows, group.fabric.columns), bool)
            for working in self._working.values():
                used[: len(working), : working.shape[1]] |= working
            placed |= {(patch.x, patch.y): [patch] for patch in patches(group.fabric, group.areas, used)}
        title = self._name if len(self._code.stages) > 1 else "in use"
        return [
            Region(title + f", replica {replica}" * (len(placed) > 1), placed[region.x, region.y], title)
            for replica, region in enumerate(self._stage.regions)
        ]

    def layers(self, first_detail: int) -> list[Layer]:
        """By origin. The stage's details start with one for each section."""
        stage, facts, found = self._stage, self._code.facts, {}
        for section, recording in enumerate(self._slowest.recordings):
            runs = stage.runs[section]
            times = runs * self._code.replicas
            where = [self._name] * (len(self._code.stages) > 1) + [f"section {section}"] * (len(stage.sections) > 1)
            places = _places(recording, first_detail + section)
            for origin, op in recording.ops.items():
                computes, spent = self._computes[origin], op.seconds_by_limit
                main, phase = max(computes, key=lambda each: len(each.body)), facts.phase_of(self._number, origin)
                accesses = [operand.access for operand in main.operands]
                found[origin] = Layer(
                    names=stage.layers[origin],
                    where=", ".join(where),
                    work=work_in_a_word([step for compute in computes for step in compute.body]),
                    layout=split_in_words(main, self._code.replicas),
                    seconds=runs * sum(spent.values()),
                    limit=max(spent, key=spent.__getitem__),
                    flops=times
                    * sum(flops_of(c.body, [v.access for v in c.operands], c.split.sizes) for c in computes),
                    dram_bytes=times * op.dram_bytes,
                    noc_bytes=times * op.noc_bytes,
                    energy_joules=times * op.joules,
                    cells=self._cells_of(main.split),
                    lane=self._number,
                    kind=kind_of(stage.layers[origin], phase, main.body, accesses, facts.layer_kinds),
                    phase=phase,
                    place=places.get(origin, Place(first_detail + section)),
                )
        return [found[origin] for origin in range(len(stage.layers))]

    def lane(
        self,
        events: Sequence[Event],
        layers: Sequence[Layer],
        first_layer: int,
        details: list[Detail],
        step_seconds: float,
    ) -> Lane:
        """Appends to `details` those of its runs."""
        stage, recordings = self._stage, self._slowest.recordings
        kinds_of_run = {
            (section, SECTION): run_of_section(0, 0, section, (layers[at] for at in each.ops), len(details) + section)
            for section, each in enumerate(recordings)
        }
        beside, events = _exchange_tracks(events), [event for event in events if not event.is_beside]
        details += [{**_detail(each, first_layer), **beside[section]} for section, each in enumerate(recordings)]
        launch = self._code.machine.launch_seconds
        runs = [Run(0, launch, "launch")] if launch else []
        for (_, section, microbatch), activity, start, seconds, _ in events:
            kind = kinds_of_run.get((section, activity)) or Run(0, 0, activity)
            number = microbatch if stage.runs[section] > 1 else None
            runs.append(replace(kind, start=start, seconds=seconds, microbatch=number))
        region = self._slowest.fabric.machine
        spaces = [
            ("SRAM of the fullest core", region.core.sram, self._sram),
            (
                "DRAM of the fullest core" if region.dram.is_local else "DRAM",
                region.dram_addresses,
                Occupancy(stage, "dram"),
            ),
        ]
        moments = [recording.moments for recording in recordings]
        starts = [event.start for event in events if event.activity == SECTION]
        width = step_seconds * _RESOLUTION
        curves = [Curve(name, size, *o.curve(moments, starts, width), o.lasting_bytes) for name, size, o in spaces]
        return Lane(self._name, runs, curves)

    def _cells_of(self, split: Split) -> Cells:
        used = self._working[split]
        key = (used.shape, used.tobytes())
        if key not in self._cells:
            self._cells[key] = [each for group in self._groups for each in patches(group.fabric, group.areas, used)]
        return self._cells[key]


def _busy_seconds(stage: Stage, recordings: Sequence[Recording]) -> float:
    return sum(recording.moments[-1] * stage.runs[section] for section, recording in enumerate(recordings))


def _places(recording: Recording, detail: int) -> dict[int, Place]:
    """By origin: from the first to the last of the stage's time that goes to it."""
    starts = {span.origin: span.start for span in reversed(recording.spans["ops"])}
    ends = {span.origin: span.start + span.seconds for span in recording.spans["ops"]}
    return {origin: Place(detail, start, ends[origin] - start) for origin, start in starts.items()}


def _detail(recording: Recording, first_layer: int) -> Detail:
    return {
        track: [Slice(span.start, span.seconds, first_layer + span.origin, span.limit, span.load) for span in spans]
        for track, spans in recording.spans.items()
    }


def _exchange_tracks(events: Sequence[Event]) -> dict[int, dict[str, list[Slice]]]:
    """By section: the exchanges that are under way beside the last of its runs that has any."""
    queues: dict[str, list[Event]] = defaultdict(list)
    for event in (event for event in events if event.is_beside):
        queues["sends" if event.activity == LINKS else "collectives"].append(event)
    tracks: dict[int, dict[str, list[Slice]]] = defaultdict(dict)
    for name, queue in queues.items():
        starts, ends = [each.start for each in queue], [each.start + each.seconds for each in queue]
        for (_, section, _), _, start, seconds, _ in (event for event in events if event.activity == SECTION):
            during = range(bisect_right(ends, start), bisect_left(starts, start + seconds))
            spans = [(max(starts[at] - start, 0), min(ends[at] - start, seconds), queue[at].activity) for at in during]
            if spans:
                tracks[section][name] = [Slice(first, last - first, None, kind) for first, last, kind in spans]
    return tracks


def _roofline(code: Code) -> Roofline:
    regions = [code.machine_of(region) for region in code.stages[0].regions]
    scope = (
        "one stage's regions"
        if len(code.stages) > 1
        else "the regions in use"
        if len(regions) > 1
        else "the region in use"
    )
    return Roofline(
        peak_flops=sum(region.peak_flops(code.facts.precision) for region in regions),
        dram_rate=sum(region.dram_rate for region in regions),
        noc_rate=sum(region.cores * region.noc.port_rate for region in regions),
        caption=f"The roofs are those of {scope}: the {code.facts.precision} peak, DRAM, and all network ports. "
        "An op can lie above a slope if its data was fetched while others ran.",
    )
