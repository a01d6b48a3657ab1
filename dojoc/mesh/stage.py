"""Plans and emits the stages of one partition."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain

from dojoc.mesh.codegen.emit import Planned, SramOverflowError, emit, planned_tasks
from dojoc.mesh.estimate.exchanges import ExchangeCosts
from dojoc.mesh.estimate.sections import milestones_of
from dojoc.mesh.estimate.step import Outline, Step
from dojoc.mesh.handover import as_emitted, handed_over
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.mesh.trials import Effort, Trials
from dojoc.mesh.twins import names_in, renamed, twins_of
from dojoc.plan.mesh import Plan, Solved
from dojort.machine.mesh import Mesh
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, Rectangle, floorplan_of
from dojort.mesh.code import Region, Stage


class StageMapper:
    """Every stage is planned for the weakest region of its size, so that it may be placed on any of them."""

    def __init__(
        self,
        parts: Partition,
        machine: Machine,
        areas: Sequence[Sequence[Rectangle]],
        effort: Effort,
        pinned: Sequence[Plan | None] = (),
    ) -> None:
        """`areas` are by stage and replica. `pinned` has, per stage, a plan of some or all of its ops."""
        self._parts, self._effort = parts, effort
        self._floorplan = floorplan = floorplan_of(machine, frozenset(chain(*areas)))
        sizes = [(own[0].columns, own[0].rows) for own in areas]
        alike = {size: [a for own, its in zip(areas, sizes) if its == size for a in own] for size in set(sizes)}
        weakest = {size: _weakest(floorplan, own) for size, own in alike.items()}
        self._areas, self.machines = zip(*(weakest[size] for size in sizes))
        self._twins, self._graphs = twins_of(parts)
        self._pinned = {number: plan for number, plan in enumerate(pinned) if plan}
        keys = [(at,) if at in self._pinned else (twin, sizes[at]) for at, twin in enumerate(self._twins)]
        self._twins = list(map(keys.index, keys))
        self._trials: dict[int, Trials] = {}
        self._planned: dict[int, list[tuple[Plan, Planned]]] = defaultdict(list)  # By stage
        self._outlines: dict[int, Outline] = {}  # By the identity of one of those

    def trials(self, number: int) -> Trials:
        """Stages that differ only in their names share one search."""
        first, stages = self._twins[number], len(self._parts.stages)
        if first not in self._trials:
            graph, runs = self._graphs[first], Counter(section for section, _ in self._parts.schedule[first])
            pins = self._pinned.get(first)
            pinned = {value: pins.ops[value.name] for value in graph.producers if pins and value.name in pins.ops}
            is_training = self._effort.options.train is not None
            facts = StageFacts(graph, runs, self.machines[first], pinned, pins.mesh if pins else None, is_training)
            where = f" stage {first + 1} of {stages}" * (stages > 1)
            title = f"{where}: {len(graph.ops):,} ops on {facts.machine.cores:,} cores"
            strategy, emit_plan = self._effort.options.strategy, partial(self.emit, first)
            self._trials[first] = Trials(facts, strategy, emit_plan, self._floorplan, self._effort, title)
        return self._trials[first]

    def first_seconds(self) -> list[float]:
        """How long each stage is busy in a step, by the estimate of its first plan."""
        return [self.trials(number).first.seconds if graph.ops else 0.0 for number, graph in enumerate(self._graphs)]

    def estimate(self, areas: Sequence[Sequence[Rectangle]], plans: Sequence[Plan] = ()) -> float:
        """Of a step on those regions, with the stages' `plans` or else their first ones."""
        machine, outlines = self._floorplan.machine, list[Outline]()
        for number, (first, graph) in enumerate(zip(self._twins, self._graphs)):
            if not graph.ops:
                outlines.append(Outline([], {}))
            elif first == number:
                plan = plans[number] if plans else self._handed_over(number, self.trials(number).first.plan)
                outlines.append(self._outline(number, plan))
            else:
                old, (sections, linked) = names_in(self._graphs[first], graph), outlines[first]
                outlines.append(Outline(sections, {name: linked[was] for name, was in old.items() if was in linked}))
        costs = ExchangeCosts(machine, areas, self.machines)
        return machine.launch_seconds + Step(self._parts, outlines, costs).seconds()

    def _outline(self, number: int, plan: Plan) -> Outline:
        if id(planned := self._tasks(number, plan)) not in self._outlines:
            linked = {c.value.name: planned.storage.homes[c.value] for c in self._parts.crossings.get(number, ())}
            self._outlines[id(planned)] = Outline(milestones_of(self.trials(number).facts, planned.tasks), linked)
        return self._outlines[id(planned)]

    def _tasks(self, number: int, plan: Plan) -> Planned:
        """A plan's estimate and its program start from the same."""
        for other, planned in self._planned[number]:
            if other.ops == plan.ops and {*other.sram_inputs} == {*plan.sram_inputs}:
                return planned
        runs, crossings = self._parts.schedule[number], self._parts.crossings.get(number, ())
        planned = planned_tasks(self._graphs[number], plan, self.machines[number], runs, crossings)
        self._planned[number].append((plan, planned))
        return planned

    @property
    def work(self) -> float:
        """What the partition and the first plans took, in op classes."""
        planned = (len(trials.facts.classes) + 8 + self.machines[at].cores / 500 for at, trials in self._trials.items())
        return sum(planned) + sum(len(graph.ops) for graph in self._graphs) / 8 + 1

    def solve(self, number: int) -> tuple[Solved, Stage]:
        if (pins := self._pinned.get(number)) and len(pins.ops) == len(self._graphs[number].ops):
            return Solved(pins, "pinned", None), self.emit(number, pins)
        if not self._graphs[number].ops:
            plan = Plan((1, 1), {})
            return Solved(plan, "optimal", 0.0), self.emit(number, plan)
        trials = self.trials(number)
        trial = trials.fastest
        solved, stage = trial.solved(self._effort.options.strategy), trial.stage
        if self._twins[number] == number:
            return replace(solved, plan=as_emitted(self._graphs[number], solved.plan, stage)), stage
        first, graph = self._graphs[self._twins[number]], self._graphs[number]
        plan = Plan(solved.plan.mesh, dict(zip((op.result.name for op in graph.ops), solved.plan.ops.values())))
        stage = renamed(stage, first, graph, self._parts.schedule[number]) or self.emit(number, plan)
        return replace(solved, plan=as_emitted(graph, plan, stage)), stage

    def emit(self, number: int, plan: Plan) -> Stage:
        if (near := self._handed_over(number, plan)) is not plan and number not in self._pinned:
            with suppress(SramOverflowError):
                return self._emit(number, near)
            near = plan
        return self._emit(number, near)

    def _handed_over(self, number: int, plan: Plan) -> Plan:
        """The planner knows nothing of inputs that start in SRAM."""
        if pins := self._pinned.get(number):
            return replace(plan, sram_inputs=pins.sram_inputs)
        crossings, core = self._parts.crossings.get(number, ()), self.machines[number].core
        return handed_over(self._graphs[number], plan, crossings, 0 if core.runs_kernels else core.sram)

    def _emit(self, number: int, plan: Plan) -> Stage:
        parts, own, dram_size = self._parts, self.machines[number], self._floorplan.machine.dram.size
        runs, crossings = parts.schedule[number], parts.crossings.get(number, ())
        stage = emit(self._graphs[number], self._tasks(number, plan), own, runs, crossings, dram_size)
        return replace(stage, regions=regions_of(self._floorplan, plan, [self._areas[number]]))


def regions_of(floorplan: Floorplan, plan: Plan, areas: Sequence[Rectangle]) -> tuple[Region, ...]:
    fitted = cache(lambda own: Mesh.fit(own, *plan.mesh))
    return tuple(Region(a.x, a.y, a.columns, a.rows, fitted(floorplan.machine_of(a))) for a in areas)


def _weakest(floorplan: Floorplan, areas: Sequence[Rectangle]) -> tuple[Rectangle, Machine]:
    """The weakest region, with no more DRAM than any of the others has."""
    own, least = floorplan.weakest(areas), min(floorplan.machine_of(area).dram_addresses for area in areas)
    area = next(area for area in areas if floorplan.machine_of(area) is own)
    if least < own.dram_addresses:
        dram = own.dram.model_copy(update={"size": own.dram.size * least // own.dram_addresses})
        own = own.model_copy(update={"dram": dram})
    return area, own
