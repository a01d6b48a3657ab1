"""Describes a program for PCUs and PMUs from its configurations and from the clock's schedules of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from heapq import nlargest

import numpy as np

from dojoc.report import description as shown
from dojoc.report.kinds import flops_of, kind_of, work_in_a_word
from dojoc.report.layer_table import run_of_section
from dojoc.report.rdu.topics import rdu_topics
from dojoc.report.rdu.words import layout, seconds_by_kernel
from dojort.dtypes import Array
from dojort.rdu.clock import SectionTime
from dojort.rdu.code import Configuration, Home, Kernel, RduCode, Section
from dojort.rdu.floor import Floor
from dojort.rdu.program import RduProgram
from dojort.rdu.summary import owners

_MOST_SCENES = 48
_BINS = 48  # Of a section, in the timeline
_KINDS = np.array([shown.Kind.DEAD, shown.Kind.PCU, shown.Kind.PMU])
_CAPTIONS = shown.Captions(
    units="PCUs",
    slowest="By their time on the critical path: in a full pipeline, nearly all of it goes to the slowest kernel. "
    "Select one, here or anywhere below, to see its units and the streams into it.",
    timeline="The top row is the sections, each after the reconfiguration that loads it. Below it, "
    "height is the load on all PCUs, links or memories together, so "
    "a pipeline's fill and drain are slopes. Colour is the limit of the kernel or transfer that adds most.",
    memory="The solid part is held throughout: weights, state and inputs. The PMUs hold buffers and the store.",
)


def describe_rdu(program: RduProgram) -> shown.Description:
    """The grid is that of one rank, since all run the same program."""
    code, timing, floor = program.code, program.timing, Floor.of(program.code)
    spent: dict[int, float] = defaultdict(float)
    for section, time in zip(code.sections, timing.times):
        spent[section.configuration] += time.seconds
    drawn = set(nlargest(_MOST_SCENES, spent, key=spent.__getitem__))
    layers: list[shown.Layer] = []
    scenes = [_whole_step(program, floor)]
    details: list[shown.Detail] = []
    runs, starts, now = [], [], 0.0
    views: dict[int, tuple[_View, int]] = {}
    for number, (section, time) in enumerate(zip(code.sections, timing.times)):
        if section.configuration not in views:
            view = _View(code, floor, section, time)
            views[section.configuration] = (view, len(scenes) if section.configuration in drawn else 0)
            if section.configuration in drawn:
                others = sum(each.configuration == section.configuration for each in code.sections) - 1
                scenes.append(view.scene(f"section {number}" + f" and {others} like it" * bool(others), len(layers)))
        view, scene = views[section.configuration]
        starts.append(now)
        if timing.start_seconds:
            runs.append(shown.Run(now, timing.start_seconds, timing.start_limit))
        own = view.layers(section, number, scene)
        runs.append(run_of_section(now + timing.start_seconds, time.seconds, number, own, len(details)))
        details.append(view.detail(len(layers)))
        layers += own
        now += timing.start_seconds + time.seconds
    topics, remedies = rdu_topics(program)
    memories = " and ".join(space.upper() for space in code.machine.memories)
    grid = shown.Grid(
        _KINDS[floor.kinds],
        [shown.Block("tile", code.machine.die.columns, code.machine.die.rows)],
        [shown.Device(memories, is_east, 0, floor.height) for is_east in (False, True)],
        "dark lines: kernels, coloured by their limit"
        + f"; one of {code.ranks} ranks, which all run this program" * (code.ranks > 1),
    )
    lane = shown.Lane("each rank" if code.ranks > 1 else "the machine", runs, _memory(code, floor, np.array(starts)))
    roofline = _roofline(code, floor)
    parts = grid, scenes, layers, [lane], details, roofline, _CAPTIONS
    return shown.Description(program.summary(), topics, *parts, remedies=remedies)


class _View:
    """Of one configuration."""

    def __init__(self, code: RduCode, floor: Floor, section: Section, time: SectionTime) -> None:
        self._code, self._floor, self._time, self._names = code, floor, time, section.layers
        self._configuration = configuration = code.configurations[section.configuration]
        self._owners, self._spent = owners(configuration), seconds_by_kernel(configuration, time)
        self._places = {number: at for at, number in enumerate(configuration.kernels)}
        self._cells = {number: _patch(floor, kernel) for number, kernel in configuration.kernels.items()}
        self._tracks = self._binned()

    def scene(self, name: str, first_layer: int) -> shown.Scene:
        kernels = self._configuration.kernels
        regions = [
            shown.Region(names[0], self._cells[number], self._limit(number))
            for number, names in zip(kernels, self._names)
        ]
        streams = [(reader, buffer) for held in self._configuration.held.values() for reader, _, buffer in held]
        routes = []
        for reader, buffer in [each for each in streams if {each[0], each[1].source} <= kernels.keys()]:
            (x0, y0), (x1, y1) = (_middle(self._floor, kernels[node]) for node in (buffer.source, reader))
            corner = (x0, y1) if buffer.y_first else (x1, y0)
            routes.append(shown.Route([(x0, y0), corner, (x1, y1)], first_layer + self._places[reader]))
        heat = _heat(self._code, self._floor, self._configuration, self._time)
        return shown.Scene(name, regions, _heat_maps(*heat, self._time.seconds, "section"), routes)

    def layers(self, section: Section, launch: int, scene: int) -> list[shown.Layer]:
        """`launch` numbers the section, and so its detail too."""
        time, ranks, facts, found = self._time, self._code.ranks, self._code.facts, []
        starts, ends = (each.tolist() for each in time.schedule.spans())
        dram, noc, joules = (np.bincount(self._owners, each) * ranks for each in time.by_node)
        for (number, kernel), names in zip(self._configuration.kernels.items(), section.layers):
            spent, firings = self._spent.get(number, {}), len(time.schedule.durations[number])
            phase, accesses = facts.phase_of(launch, self._places[number]), [e.access for e in kernel.inputs]
            layer = shown.Layer(
                names=names,
                where=f"section {launch}",
                work=work_in_a_word(kernel.body),
                layout=layout(kernel, firings, ranks),
                seconds=sum(spent.values()),
                limit=self._limit(number),
                flops=flops_of(kernel.body, accesses, kernel.nest.sizes),
                dram_bytes=dram[number],
                noc_bytes=noc[number],
                energy_joules=joules[number],
                cells=self._cells[number],
                scene=scene,
                span_seconds=time.seconds,
                kind=kind_of(names, phase, kernel.body, accesses, facts.layer_kinds),
                phase=phase,
                place=shown.Place(launch, starts[number], ends[number] - starts[number]),
            )
            found.append(layer)
        return found

    def _limit(self, kernel: int) -> str:
        spent = self._spent.get(kernel, {})
        return max(spent, key=spent.__getitem__, default=self._time.limits[kernel])

    def detail(self, first_layer: int) -> shown.Detail:
        return {
            track: [replace(each, layer=first_layer + (each.layer or 0)) for each in slices]
            for track, slices in self._tracks.items()
        }

    def _binned(self) -> dict[str, list[shown.Slice]]:
        """Kernels run side by side, so a slice is named for the one that works most in it, by its place."""
        time, nodes, schedule = self._time, self._configuration.nodes, self._time.schedule
        edges = np.linspace(0, time.seconds, (_BINS if len(self._code.sections) < 200 else 4) + 1)
        done = np.zeros((len(nodes), len(edges)))
        for number, durations in enumerate(schedule.durations):
            sums = durations.cumsum()
            moments = np.stack([schedule.starts(number), schedule.ends(number)], axis=1).ravel()
            done[number] = np.interp(edges, moments, np.stack([sums - durations, sums], axis=1).ravel()) / sums[-1]
        floor = self._floor
        busy = np.array(
            [each.sum() * (n.pcus if isinstance(n, Kernel) else 0) for each, n in zip(schedule.durations, nodes)]
        )
        busiest = max(time.memory_bytes[space] / floor.memory_rate(space) for space in floor.machine.memories)
        capacities = {
            "compute": busy / floor.sites,
            "network": time.by_node[1] / (floor.sites * floor.machine.noc.bandwidth),
            "DRAM": time.by_node[0] * (busiest / max(time.by_node[0].sum(), 1)),
        }
        tracks: dict[str, list[shown.Slice]] = {}
        for track, seconds in capacities.items():
            loads = np.diff(done) * seconds[:, None] / edges[1]
            tracks[track] = [
                shown.Slice(start, edges[1], self._places[self._owners[node]], time.limits[node], min(load, 1.0))
                for start, node, load in zip(edges.tolist(), loads.argmax(axis=0).tolist(), loads.sum(axis=0).tolist())
                if load > 0
            ]
        return tracks


def _patch(floor: Floor, kernel: Kernel) -> shown.Cells:
    mask = floor.patch(kernel.first_site, kernel.sites) > 0
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return [shown.Patch(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], int(columns[0]), int(rows[0]))]


def _middle(floor: Floor, kernel: Kernel) -> tuple[int, int]:
    y, x = divmod(int(floor.pcus[kernel.first_site + kernel.sites // 2]), floor.width)
    return x, y


def _heat(code: RduCode, floor: Floor, configuration: Configuration, time: SectionTime) -> tuple[Array, Array, Array]:
    """Per unit: a PCU's busy seconds, the share of a PMU that buffers take, and the seconds of its four links."""
    computing, full = (np.where(floor.kinds.ravel() == kind, 0.0, np.nan) for kind in (1, 2))
    for number, kernel in configuration.kernels.items():
        computing[floor.pcus[kernel.computing_sites]] = time.schedule.durations[number].sum()
        stripes = sum(configuration.stripes(number, code.machine.pmu.row_bytes))
        full[floor.pmus[kernel.first_site :][: kernel.sites]] = stripes / code.machine.core.sram
    return computing.reshape(floor.kinds.shape), full.reshape(floor.kinds.shape), time.link_bytes / floor.link_rates


def _heat_maps(computing: Array, full: Array, links: Array, seconds: float, span: str) -> list[shown.HeatMap]:
    return [
        shown.HeatMap("Compute", f"The share of the {span} in which each PCU works.", computing / seconds),
        shown.HeatMap("SRAM", "The share of each PMU that buffers take at most. The store comes on top.", full),
        shown.HeatMap(
            "Links",
            f"The share of the {span} in which each switch's busiest link is in use.",
            links.max(axis=0) / seconds,
        ),
    ]


def _whole_step(program: RduProgram, floor: Floor) -> shown.Scene:
    code, timing = program.code, program.timing
    counts, times = (
        Counter(s.configuration for s in code.sections),
        {s.configuration: t for s, t in zip(code.sections, timing.times)},
    )
    computing, full = (np.where(floor.kinds == kind, 0.0, np.nan) for kind in (1, 2))
    links = np.zeros(floor.link_rates.shape)
    for number, time in times.items():
        own = _heat(code, floor, code.configurations[number], time)
        computing, full, links = (
            computing + counts[number] * own[0],
            np.maximum(full, own[1]),
            links + counts[number] * own[2],
        )
    used = shown.Region("in use", [shown.Patch(np.fmax(computing, full) > 0)], "in use")
    return shown.Scene("the whole step", [used], _heat_maps(computing, full, links, timing.seconds or 1, "step"))


def _memory(code: RduCode, floor: Floor, starts: Array) -> list[shown.Curve]:
    """A tensor counts from the section that stores it to the last that reads it."""
    lasting = {*code.images.values(), *code.input_homes.values()}
    changes = {space: np.zeros(len(starts) + 1) for space in floor.spaces}
    last_read = dict.fromkeys(code.output_homes.values(), len(starts) - 1)
    for number, section in reversed(list(enumerate(code.sections))):
        configuration = code.configurations[section.configuration]
        homes = list(map(Home, configuration.tensors, section.addresses))
        for home in homes:
            last_read.setdefault(home, number)
        for home in {homes[tensor] for tensor in configuration.written} - lasting:
            changes[home.tensor.space][[number, last_read.pop(home) + 1]] += np.array([1, -1]) * home.tensor.bytes(
                code.ranks
            )
    row = code.machine.pmu.row_bytes
    buffers = [
        sum(sum(each.stripes(n, row)) * k.sites for n, k in each.kernels.items()) for each in code.configurations
    ]
    curves = []
    for space, change in changes.items():
        held = sum(home.tensor.bytes(code.ranks) for home in lasting if home.tensor.space == space)
        used, size = held + change.cumsum()[:-1], floor.stages * floor.capacity(space, code.machine.core.sram)
        if space == "pmu":
            used = used + np.take(buffers, [section.configuration for section in code.sections])
        if space == "pmu" or used.any():
            curves.append(shown.Curve("All PMUs" if space == "pmu" else space.upper(), size, starts, used, held))
    return curves


def _roofline(code: RduCode, floor: Floor) -> shown.Roofline:
    machine, share = code.machine, code.sockets / code.machine.sockets
    return shown.Roofline(
        peak_flops=machine.peak_flops(code.facts.precision) * share,
        dram_rate=machine.dram_rate * share,
        noc_rate=floor.sites * code.ranks * machine.noc.bandwidth,
        caption=f"The roofs are the {code.facts.precision} peak, DRAM, and one link into every PMU. A kernel's height "
        "is its FLOPs over its section's time, so the kernels of a section add up to what the machine reaches.",
    )
