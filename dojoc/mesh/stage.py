"""Plans and emits the stages of one partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dojoc.mesh.codegen.emit import emit
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.mesh.trials import Effort, Trials
from dojoc.mesh.twins import renamed, twins_of
from dojoc.plan.mesh import Plan, Solved
from dojort.machine.mesh import Mesh
from dojort.machine.model import Machine
from dojort.mesh.code import Band, Stage


class StageMapper:
    """Every stage is planned for the weakest band, so that any may be placed on any band."""

    def __init__(
        self,
        parts: Partition,
        machine: Machine,
        starts: Sequence[int],
        rows: int,
        effort: Effort,
        pinned: Sequence[Plan | None] = (),
    ) -> None:
        """`pinned` has, per stage, a plan of some or all of its ops."""
        self._parts, self._machine, self._rows, self._effort = parts, machine, rows, effort
        self._start = min(starts, key=lambda start: _strength(machine.band(start, rows)))
        self.band = machine.band(self._start, rows)
        self._twins, self._graphs = twins_of(parts)
        self._pinned = {number: plan for number, plan in enumerate(pinned) if plan}
        self._twins = [at if {at, twin} & self._pinned.keys() else twin for at, twin in enumerate(self._twins)]
        self._trials: dict[int, Trials] = {}

    def trials(self, number: int) -> Trials:
        """Stages that differ only in their names share one search."""
        first, stages = self._twins[number], len(self._parts.stages)
        if first not in self._trials:
            graph, runs = self._graphs[first], Counter(section for section, _ in self._parts.schedule[first])
            pins = self._pinned.get(first)
            pinned = {value: pins.ops[value.name] for value in graph.producers if pins and value.name in pins.ops}
            facts = StageFacts(graph, runs, self.band, pinned, pins.mesh if pins else None)
            where = f" stage {first + 1} of {stages}" * (stages > 1)
            title = f"{where}: {len(graph.ops):,} ops on {self.band.cores:,} cores"
            strategy, emit_plan = self._effort.options.strategy, partial(self.emit, first)
            self._trials[first] = Trials(facts, strategy, emit_plan, self._machine, self._effort, title)
        return self._trials[first]

    def solve(self, number: int, thorough: bool = True) -> tuple[Solved, Stage]:
        if (pins := self._pinned.get(number)) and len(pins.ops) == len(self._graphs[number].ops):
            return Solved(pins, "pinned", None, None), self.emit(number, pins)
        if not self._graphs[number].ops:
            plan = Plan((1, 1), {})
            return Solved(plan, "optimal", 0.0, 0.0), self.emit(number, plan)
        trials = self.trials(number)
        trial = trials.fastest if thorough else trials.measure(trials.first)
        solved, stage = trial.solved(self._effort.options.strategy), trial.stage
        if self._twins[number] == number:
            return replace(solved, plan=self._with_inputs(number, solved.plan)), stage
        first, graph = self._graphs[self._twins[number]], self._graphs[number]
        plan = Plan(solved.plan.mesh, dict(zip((op.result.name for op in graph.ops), solved.plan.ops.values())))
        copy = renamed(stage, first, graph, self._parts.schedule[number])
        return replace(solved, plan=plan), copy or self.emit(number, plan)

    def emit(self, number: int, plan: Plan) -> Stage:
        parts, plan = self._parts, self._with_inputs(number, plan)
        totals = [(total.section, total.value, total.combine) for total in parts.totals if total.stage == number]
        stage = emit(self._graphs[number], plan, self.band, parts.schedule[number], totals, self._machine.dram.size)
        return replace(stage, bands=self.bands(plan, [self._start]))

    def _with_inputs(self, number: int, plan: Plan) -> Plan:
        """The planner knows nothing of inputs that start in SRAM."""
        return replace(plan, sram_inputs=self._pinned[number].sram_inputs) if number in self._pinned else plan

    def bands(self, plan: Plan, starts: Sequence[int]) -> tuple[Band, ...]:
        return tuple(Band(at, self._rows, Mesh.fit(self._machine.band(at, self._rows), *plan.mesh)) for at in starts)


def _strength(band: Machine) -> tuple[int, int]:
    return band.cores, -sum(band.tile_edges)
