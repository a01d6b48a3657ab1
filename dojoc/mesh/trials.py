"""One stage in the search loop: its plans are emitted and timed, since the planner only estimates."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from dojoc.mesh.codegen.emit import SramOverflowError
from dojoc.mesh.sharding.planner import Answer, Planner
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.options import Options
from dojoc.plan.mesh import Plan, Solved
from dojoc.progress import progress
from dojoc.search import tuning
from dojoc.search.loop import search
from dojort.errors import DoesNotFitError
from dojort.machine.region import Floorplan
from dojort.mesh.code import Stage
from dojort.mesh.timing.step import Timer

BASELINES = ("data", "tensor", "greedy")


@dataclass
class Effort:
    """What is shared by everything that one compilation tries."""

    options: Options
    timer: Timer
    solver_seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Trial:
    strategy: str
    answer: Answer
    stage: Stage
    seconds: float  # For which the stage is busy in a step

    def solved(self, asked: str) -> Solved:
        solution, notes = self.answer.solution, []
        if self.strategy != asked:
            notes.append(f"The {self.strategy} baseline's program was the fastest, and is the one used.")
        elif asked != "greedy" and not solution.relaxed:
            notes.append("The solver reached --time-limit, so a heuristic chose the sharding.")
        options = self.answer.formulation.described
        return Solved(self.answer.plan, solution.status, solution.gap, tuple(notes), options)


class Trials:
    def __init__(
        self,
        facts: StageFacts,
        strategy: str,
        emit: Callable[[Plan], Stage],
        floorplan: Floorplan,
        effort: Effort,
        title: str,
    ) -> None:
        self.facts, self._emit, self._floorplan, self._effort, self._title = facts, emit, floorplan, effort, title
        self._planner = Planner(facts, strategy, effort.options.time_limit)
        self._measured: dict[Answer, Trial] = {}

    @cached_property
    def first(self) -> Answer:
        with self._planning():
            return self._planner.first()

    @cached_property
    def fastest(self) -> Trial:
        """The fastest plan. `auto` also times baselines whose estimates come close; a large stage only `data`."""
        first = self.first
        with self._planning():
            start = first.finished
        best = search(self, start)
        is_small = len(self.facts.classes) <= self._effort.options.time_limit / 2
        for strategy in BASELINES[: None if is_small else 1] if self._planner.strategy == "auto" else ():
            rival = Trials(self.facts, strategy, self._emit, self._floorplan, self._effort, self._title)
            with suppress(DoesNotFitError):
                if rival._planner.compute_floor() < best.seconds and (
                    is_small or rival.first.finished.seconds < best.seconds
                ):
                    best = min(best, rival.fastest, key=lambda trial: trial.seconds)
        return best

    def further(self, best: Answer) -> Answer | None:
        with self._planning():
            return self._planner.further(best)

    def measure(self, solved: Answer) -> Trial:
        """Gaps between buffers can make a plan overflow SRAM. Its capacity is then corrected."""
        answer = solved
        for attempt in count(1):
            if solved in self._measured:
                break
            progress.info(f"emitting and timing{self._title}")
            try:
                stage = self._emit(answer.plan)
                seconds = self._effort.timer.busy_seconds(self._floorplan, stage)
                self._measured[solved] = Trial(self._planner.strategy, answer, stage, seconds)
            except SramOverflowError as overflow:
                if answer.capacity <= answer.formulation.frugal[1]:
                    raise
                sram = self.facts.machine.core.sram
                share = sram / (sram + overflow.excess) * (1 - tuning.SLIGHT * 2**attempt)
                answer = self._within(answer, share * min(answer.capacity, answer.sram_bytes))
        return self._measured[solved]

    def corrected(self, measured: Trial) -> Answer | None:
        """A plan that fills SRAM leaves fetches no room to start early, as its estimate assumed that they would."""
        answer = measured.answer
        capacity = answer.capacity - tuning.MORE_ROOM * self.facts.machine.core.sram
        is_expected = measured.seconds < answer.seconds * (1 + tuning.SURPRISE)
        if (
            is_expected
            or self._planner.strategy != "auto"
            or answer.sram_bytes <= max(capacity, answer.formulation.frugal[1])
        ):
            return None
        return self._within(answer, capacity)

    def _within(self, answer: Answer, capacity: float) -> Answer:
        with self._planning():
            return self._planner.solved(answer.formulation, capacity)

    @contextmanager
    def _planning(self) -> Iterator[None]:
        progress.info(f"planning ({self._planner.strategy}){self._title}")
        started = time.perf_counter()
        yield
        self._effort.solver_seconds += time.perf_counter() - started
