"""Plans and emits the stages of one partition."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from dojoc.analysis.op_classes import shape_of, weights_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.codegen.emit import emit
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.sharding.planner import Planner
from dojoc.mesh.trials import Effort, Trials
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
        self._twins, self._graphs = _with_shared_rings(parts)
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
            mesh = pins.mesh if pins else None
            planner = Planner(graph, runs, self.band, self._effort.options.time_limit, pinned, mesh)
            where = f" stage {first + 1} of {stages}" * (stages > 1)
            title = f"{where}: {len(graph.ops):,} ops on {self.band.cores:,} cores"
            self._trials[first] = Trials(planner, partial(self.emit, first), self._machine, self._effort, title)
        return self._trials[first]

    def solve(self, number: int, strategy: str, thorough: bool = True) -> tuple[Solved, Stage]:
        if (pins := self._pinned.get(number)) and len(pins.ops) == len(self._graphs[number].ops):
            return Solved(pins, "pinned", None, None), self.emit(number, pins)
        trials = self.trials(number)
        solved, stage, _ = trials.fastest() if thorough and strategy == "auto" else trials.first(strategy)
        if self._twins[number] == number:
            return replace(solved, plan=self._with_inputs(number, solved.plan)), stage
        names = (op.result.name for op in self._graphs[number].ops)
        plan = Plan(solved.plan.mesh, dict(zip(names, solved.plan.ops.values())))
        return replace(solved, plan=plan), self.emit(number, plan)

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


def _with_shared_rings(parts: Partition) -> tuple[list[int], list[Graph]]:
    """For each stage, the first that differs from it only in names, and its graph with the largest rings among those.

    Later stages of a pipeline have fewer micro-batches in flight, but a few spare slots let all share one program.
    """
    structures, values = zip(*map(_structure, parts.stages))
    firsts: dict[Hashable, int] = {}
    twins = [firsts.setdefault((shape, frozenset(parts.schedule[at])), at) for at, shape in enumerate(structures)]
    rings: dict[int, Counter[int]] = defaultdict(Counter)
    for twin, graph, own in zip(twins, parts.stages, values):
        rings[twin] |= Counter({at: graph.copies[value] for at, value in enumerate(own) if value in graph.copies})
    shared = [{own[at]: copies for at, copies in rings[twin].items()} for twin, own in zip(twins, values)]
    return twins, [replace(graph, copies={**graph.copies, **copies}) for graph, copies in zip(parts.stages, shared)]


def _structure(graph: Graph) -> tuple[Hashable, list[Value]]:
    """The graph with its values numbered instead of named, and the values in that order."""
    weights, outputs = weights_of(graph), set(graph.outputs.values())
    updates = {state.value: state.update for state in graph.state}
    numbers = {value: number for number, value in enumerate(graph.producers)}

    def described(value: Value) -> Hashable:
        return numbers.setdefault(value, len(numbers)), value in outputs, numbers.get(updates.get(value, value))

    ops = tuple(
        (shape_of(op, weights), described(op.result), *(described(operand.value) for operand in op.operands))
        for op in graph.ops
    )
    return (ops, graph.sections), list(numbers)
