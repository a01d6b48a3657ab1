"""Plans and emits the stages of one partition."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dojoc.backend.emit import SramOverflowError, emit
from dojoc.ir.graph import Graph, Value
from dojoc.options import Options
from dojoc.partition.pipeline import Partition
from dojoc.plan.kinds import shape_of, weights_of
from dojoc.plan.plan import Plan, Solved
from dojoc.plan.planner import Planner
from dojoc.progress import progress
from dojort.errors import DoesNotFitError
from dojort.machine.mesh import Mesh
from dojort.machine.model import Machine
from dojort.program.code import Band, Stage
from dojort.timing.step import Timer

_BASELINES = ("greedy", "tensor", "data")
_FIRST_BUDGET = 0.96
_REPLANS = 6


@dataclass
class Effort:
    """What is shared by everything that one compilation tries."""

    options: Options
    timer: Timer
    solver_seconds: float = 0.0


class StageMapper:
    """Every stage is planned for the weakest band, so that any may be placed on any band."""

    def __init__(self, parts: Partition, machine: Machine, starts: Sequence[int], rows: int, effort: Effort) -> None:
        self._parts, self._machine, self._rows, self._effort = parts, machine, rows, effort
        self._start = min(starts, key=lambda start: _strength(machine.band(start, rows)))
        self.band = machine.band(self._start, rows)
        self._twins, self._graphs = _with_shared_rings(parts)
        self._solved: dict[int, Solved] = {}

    def solve(self, number: int) -> tuple[Solved, Stage]:
        """Stages that differ only in their names share one search."""
        graph, key = self._graphs[number], self._twins[number]
        if key not in self._solved:
            self._solved[key], stage = self._fastest(number)
            return self._solved[key], stage
        twin = self._solved[key]
        plan = Plan(twin.plan.mesh, dict(zip((op.result.name for op in graph.ops), twin.plan.ops.values())))
        return replace(twin, plan=plan), self.emit(number, plan)

    def emit(self, number: int, plan: Plan) -> Stage:
        parts = self._parts
        totals = [(total.section, total.value, total.combine) for total in parts.totals if total.stage == number]
        stage = emit(self._graphs[number], plan, self.band, parts.schedule[number], totals, self._machine.dram.size)
        return replace(stage, bands=self.bands(plan, [self._start]))

    def bands(self, plan: Plan, starts: Sequence[int]) -> tuple[Band, ...]:
        return tuple(Band(at, self._rows, Mesh.fit(self._machine.band(at, self._rows), *plan.mesh)) for at in starts)

    def _runs(self, number: int) -> Counter[int]:
        return Counter(section for section, _ in self._parts.schedule[number])

    def _fastest(self, number: int) -> tuple[Solved, Stage]:
        """The planner only estimates, so `auto` also emits and times each baseline that might be faster."""
        options, timer = self._effort.options, self._effort.timer
        planner = Planner(self._graphs[number], self._runs(number), self.band, options.time_limit)
        solved, stage = self._fitting(number, planner, options.strategy)
        if options.strategy != "auto":
            return solved, stage
        fastest, seconds = "auto", timer.busy_seconds(self._machine, stage)
        for baseline in _BASELINES:
            if planner.compute_floor(baseline) < seconds:
                with suppress(DoesNotFitError):
                    rival, emitted = self._fitting(number, planner, baseline)
                    if (rival_seconds := timer.busy_seconds(self._machine, emitted)) < seconds:
                        fastest, stage, seconds = baseline, emitted, rival_seconds
                        solved = replace(solved, plan=rival.plan, predicted_seconds=rival.predicted_seconds)
        if fastest != "auto":
            note = f"The {fastest} baseline's program beat the solver's and is the one used; the gap is the solver's."
            solved = replace(solved, notes=(*solved.notes, note))
        return solved, stage

    def _fitting(self, number: int, planner: Planner, strategy: str) -> tuple[Solved, Stage]:
        """Gaps between buffers can make a plan overflow SRAM. It is then made again, for less."""
        budget, attempt = self.band.core.sram * _FIRST_BUDGET, 0
        where = f" stage {number + 1} of {len(self._parts.stages)}" * (len(self._parts.stages) > 1)
        while True:
            ops = len(self._parts.stages[number].ops)
            progress.info(f"planning{where} ({strategy}): {ops:,} ops on {self.band.cores:,} cores")
            started = time.perf_counter()
            solved = planner.plan(strategy, budget)
            self._effort.solver_seconds += time.perf_counter() - started
            progress.info(f"emitting and timing{where} ({strategy})")
            try:
                return solved, self.emit(number, solved.plan)
            except SramOverflowError as overflow:
                attempt += 1
                if attempt > _REPLANS:
                    raise
                budget -= max(2 * overflow.excess, budget * 0.015 * 2**attempt)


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
