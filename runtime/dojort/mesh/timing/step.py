"""Times a whole step: each section once, and then the stages' schedules against each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from dojort.machine.mesh import Fabric, Mesh
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, with_passing
from dojort.mesh.code import Code, Stage
from dojort.mesh.timing.clock import Clock, SectionTime
from dojort.mesh.timing.costs import Costs
from dojort.mesh.timing.passages import Passages
from dojort.mesh.timing.timeline import BUBBLE, Event, Timeline


@dataclass(frozen=True)
class Timing:
    """`spent` and `between` follow the busiest stage, and add up to the step."""

    seconds: float
    dram_bytes: float
    noc_bytes: float
    joules: dict[str, float]  # By unit
    stage: int
    spent: dict[tuple[int, str], float]  # Seconds by (origin, the resource that limited it)
    between: dict[str, float]  # Seconds outside its sections

    def by_limit(self) -> list[tuple[str, float]]:
        """Largest first."""
        totals = defaultdict(float, self.between)
        for (_, limit), seconds in self.spent.items():
            totals[limit] += seconds
        return sorted(((limit, seconds) for limit, seconds in totals.items() if seconds), key=lambda item: -item[1])


class Timer:
    """Remembers what it has timed: stages with the same instructions, on regions that are alike, are timed once."""

    def __init__(self) -> None:
        self._clocks: dict[Hashable, Clock] = {}
        self._times: dict[Hashable, dict[Clock, list[SectionTime]]] = {}
        self._known: dict[int, tuple[Hashable, dict[Clock, list[SectionTime]]]] = {}

    def sections(self, floorplan: Floorplan, stage: Stage) -> list[SectionTime]:
        """On the slowest of its replicas' regions, since the others wait for that one."""
        found = [self._timed(clock, stage) for clock in dict.fromkeys(self.clocks(floorplan, stage))]
        return max(found, key=lambda times: _busy_seconds(stage, times))

    def clocks(self, floorplan: Floorplan, stage: Stage) -> list[Clock]:
        """For each of its regions. Those that DRAM's traffic crosses are taken to need as much of it as this stage."""
        keys = [(id(floorplan.machine_of(each)), id(each.mesh)) for each in stage.regions]
        alike = {key: (floorplan.machine_of(each), each.mesh) for key, each in zip(keys, stage.regions)}
        if crossed := [(own, mesh) for own, mesh in alike.values() if any(own.setting.passing)]:
            own, mesh = crossed[0]
            times = self._timed(self._clock(with_passing(own, 0), mesh), stage)
            in_dram = sum(time.dram_bytes * stage.runs[section] for section, time in enumerate(times)) / own.dram_rate
            duty = min(round(in_dram / (_busy_seconds(stage, times) or 1), 2), 1)
            alike = {key: (with_passing(own, duty), mesh) for key, (own, mesh) in alike.items()}
        clocks = {key: self._clock(*each) for key, each in alike.items()}
        return [clocks[key] for key in keys]

    def _timed(self, clock: Clock, stage: Stage) -> list[SectionTime]:
        if id(stage.sections) not in self._known:  # Hashing instructions is slow, so it is done once.
            self._known[id(stage.sections)] = stage.sections, self._times.setdefault(stage.sections, {})
        times = self._known[id(stage.sections)][1]
        return times.get(clock) or times.setdefault(clock, [clock.time(each) for each in stage.sections])

    def busy_seconds(self, floorplan: Floorplan, stage: Stage) -> float:
        return _busy_seconds(stage, self.sections(floorplan, stage))

    def step(self, code: Code) -> Timing:
        times = [self.sections(code.floorplan, stage) for stage in code.stages]
        passages = Passages(code)
        timeline = Timeline(code, times, passages)
        seconds = timeline.play()
        outside = [{"launch": code.machine.launch_seconds, **stage.held_up} for stage in timeline.stages]
        busy = [
            _busy_seconds(stage, each) + sum(rest.values()) for stage, each, rest in zip(code.stages, times, outside)
        ]
        busiest = busy.index(max(busy))
        spent = {
            key: amount * code.stages[busiest].runs[section]
            for section, time in enumerate(times[busiest])
            for key, amount in time.spent.items()
        }
        bubble = {BUBBLE: seconds - busy[busiest]} if len(code.stages) > 1 else {}
        dram_bytes, noc_bytes, joules = _counts(code, times, passages)
        joules["idle"] = seconds * code.machine.cores * code.machine.energy.core_idle
        return Timing(seconds, dram_bytes, noc_bytes, joules, busiest, spent, {**outside[busiest], **bubble})

    def events(self, code: Code) -> Iterator[Event]:
        return Timeline(code, [self.sections(code.floorplan, stage) for stage in code.stages], Passages(code)).events()

    def _clock(self, own: Machine, mesh: Mesh) -> Clock:
        """The clock of a region, which is the machine `own`."""
        if (own, mesh) not in self._clocks:
            self._clocks[own, mesh] = Clock(Costs(Fabric(own, mesh)))
        return self._clocks[own, mesh]


def _busy_seconds(stage: Stage, times: list[SectionTime]) -> float:
    return sum(time.seconds * stage.runs[section] for section, time in enumerate(times))


def _counts(code: Code, times: list[list[SectionTime]], passages: Passages) -> tuple[float, float, dict[str, float]]:
    """DRAM bytes, network bytes and joules by unit of the whole machine."""
    energy = code.machine.energy
    parts = [
        (stage.runs[section], time.dram_bytes, time.noc_bytes, time.joules)
        for stage, each in zip(code.stages, times)
        for section, time in enumerate(each)
    ]
    for each, runs in passages.all():
        used = {"DRAM": each.dram_bytes * energy.dram_byte, "links": each.noc_bytes * each.hops * energy.link_byte}
        parts.append((runs, each.dram_bytes, each.noc_bytes, used))
    dram_bytes = noc_bytes = 0.0
    joules: dict[str, float] = defaultdict(float)
    for runs, dram, noc, used in parts:
        dram_bytes += code.replicas * runs * dram
        noc_bytes += code.replicas * runs * noc
        for unit, amount in used.items():
            joules[unit] += code.replicas * runs * amount
    return dram_bytes, noc_bytes, dict(joules)
