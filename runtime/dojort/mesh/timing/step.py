"""Times a whole step: each section once, and then the stages' schedules against each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from dojort.machine.mesh import Fabric, Mesh
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, chained
from dojort.mesh.code import Code, Link, Stage, Total
from dojort.mesh.order import Run, run_order
from dojort.mesh.timing.between import Between, Exchange, Way
from dojort.mesh.timing.clock import Clock, SectionTime
from dojort.mesh.timing.costs import Costs

# A run, one of its activities (its SECTION, or a transfer between regions that follows it), and its start and seconds
Event = tuple[Run, str, float, float]
SECTION = "section"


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
        alike = {(id(own := floorplan.machine_of(each)), id(each.mesh)): (own, each.mesh) for each in stage.regions}
        clocks = dict.fromkeys(self.clock(*each) for each in alike.values())
        if id(stage.sections) not in self._known:  # Hashing instructions is slow, so it is done once.
            self._known[id(stage.sections)] = stage.sections, self._times.setdefault(stage.sections, {})
        times = self._known[id(stage.sections)][1]
        found = [times.get(clock) or times.setdefault(clock, list(map(clock.time, stage.sections))) for clock in clocks]
        return max(found, key=lambda times: _busy_seconds(stage, times))

    def busy_seconds(self, floorplan: Floorplan, stage: Stage) -> float:
        return _busy_seconds(stage, self.sections(floorplan, stage))

    def step(self, code: Code) -> Timing:
        times = [self.sections(code.floorplan, stage) for stage in code.stages]
        exchanges = _exchanges(code)
        seconds = 0.0
        outside: list[dict[str, float]] = [defaultdict(float, launch=code.machine.launch_seconds) for _ in code.stages]
        for run, activity, start, length in _events(code, times, exchanges):
            seconds = max(seconds, start + length)
            if activity != SECTION:
                outside[run.stage][activity] += length

        busy = [
            _busy_seconds(stage, each) + sum(rest.values()) for stage, each, rest in zip(code.stages, times, outside)
        ]
        busiest = busy.index(max(busy))
        spent = {
            key: amount * code.stages[busiest].runs[section]
            for section, time in enumerate(times[busiest])
            for key, amount in time.spent.items()
        }
        bubble = {"pipeline bubble": seconds - busy[busiest]} if len(code.stages) > 1 else {}
        dram_bytes, noc_bytes, joules = _counts(code, times, exchanges)
        joules["idle"] = seconds * code.machine.cores * code.machine.energy.core_idle
        return Timing(seconds, dram_bytes, noc_bytes, joules, busiest, spent, {**outside[busiest], **bubble})

    def events(self, code: Code) -> Iterator[Event]:
        return _events(code, [self.sections(code.floorplan, stage) for stage in code.stages], _exchanges(code))

    def clock(self, own: Machine, mesh: Mesh) -> Clock:
        """Of a region, which is the machine `own`."""
        if (own, mesh) not in self._clocks:
            self._clocks[own, mesh] = Clock(Costs(Fabric(own, mesh)))
        return self._clocks[own, mesh]


def _events(
    code: Code, times: list[list[SectionTime]], exchanges: dict[tuple[int, Link | Total], Exchange]
) -> Iterator[Event]:
    clocks = [code.machine.launch_seconds] * len(code.stages)
    arrivals: dict[Link, list[float]] = defaultdict(list)
    for run in run_order(code):
        now = max([clocks[run.stage], *(arrivals[link][send] for link, send in run.awaited)])
        seconds = times[run.stage][run.section].seconds
        yield run, SECTION, now, seconds
        now += seconds
        if run.totals:  # They follow each other down the chain, so only the last one's latency shows.
            reduces = [exchanges[run.stage, total] for total in run.totals]
            seconds = sum(each.busy_seconds for each in reduces) + max(each.latency for each in reduces)
            yield run, "all-reduce", now, seconds
            now += seconds
        if run.sends:
            start = now
            for link in run.sends:
                send = exchanges[run.stage, link]
                now += send.busy_seconds
                arrivals[link].append(now + send.latency)
            now += max(exchanges[run.stage, link].lead for link in run.sends)
            yield run, "links between stages", start, now - start
        clocks[run.stage] = now


def _busy_seconds(stage: Stage, times: list[SectionTime]) -> float:
    return sum(time.seconds * stage.runs[section] for section, time in enumerate(times))


def _exchanges(code: Code) -> dict[tuple[int, Link | Total], Exchange]:
    """By the stage that starts each. Links in one direction, or all-reduces, share whatever they both cross."""
    if not code.links and not any(stage.totals for stage in code.stages):
        return {}
    between, stages = Between(code.floorplan), code.stages
    found: dict[tuple[int, Link | Total], Exchange] = {}
    hops = {(k.source, k.target): list(zip(stages[k.source].regions, stages[k.target].regions)) for k in code.links}
    streams = {(k.source, k.target) for k in code.links if stages[k.source].runs[k.after] == code.microbatches}
    sharers = cache(lambda rivals: between.sharers([hop for ends in rivals for hop in hops[ends]]))

    @cache
    def way(ends: tuple[int, int]) -> Way:
        alike = frozenset(other for other in streams if (other[0] < other[1]) == (ends[0] < ends[1])) | {ends}
        return between.way(hops[ends], sharers(alike), max)

    for link in code.links:
        source, target = stages[link.source], stages[link.target]
        homes = source.outputs[link.name], target.inputs[link.name]
        found[link.source, link] = between.send(*homes, source.regions, target.regions, way((link.source, link.target)))
    chains = {
        number: list(pairwise(stage.regions[at] for at in chained(stage.regions)))
        for number, stage in enumerate(stages)
        if stage.totals
    }
    crowd = between.sharers([hop for chain in chains.values() for hop in chain])
    for number, chain in chains.items():
        along = between.way(chain, crowd, sum)
        found |= {(number, t): between.all_reduce(t.home, stages[number].regions, along) for t in stages[number].totals}
    return found


def _counts(
    code: Code, times: list[list[SectionTime]], exchanges: dict[tuple[int, Link | Total], Exchange]
) -> tuple[float, float, dict[str, float]]:
    """DRAM bytes, network bytes and joules by unit of the whole machine."""
    energy = code.machine.energy
    parts = [
        (stage.runs[section], time.dram_bytes, time.noc_bytes, time.joules)
        for stage, each in zip(code.stages, times)
        for section, time in enumerate(each)
    ]
    for (stage, transfer), each in exchanges.items():
        runs = code.stages[stage].runs[transfer.after] if isinstance(transfer, Link) else 1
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
