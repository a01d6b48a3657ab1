"""Emits and times plans of one stage. The planner only estimates, so the clock has the last word."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from dojoc.mesh.codegen.emit import SramOverflowError
from dojoc.mesh.sharding.planner import Planner
from dojoc.options import Options
from dojoc.plan.mesh import Plan, Solved
from dojoc.progress import progress
from dojort.errors import DoesNotFitError
from dojort.machine.model import Machine
from dojort.mesh.code import Stage
from dojort.mesh.timing.step import Timer

BASELINES = ("greedy", "tensor", "data")

_FIRST_BUDGET = 0.96
_REPLANS = 6
# A program that is slower than predicted by this share is planned again, with this much more of SRAM left free.
_SURPRISE, _MORE_ROOM = 0.03, 0.12
_ROOMIER_PLANS = 2


@dataclass
class Effort:
    """What is shared by everything that one compilation tries."""

    options: Options
    timer: Timer
    solver_seconds: float = 0.0


class Trial(NamedTuple):
    solved: Solved
    stage: Stage
    budget: float  # The SRAM that it was planned for


def baseline_note(baseline: str) -> str:
    return f"The {baseline} baseline's program beat the solver's and is the one used; the gap is the solver's."


class Trials:
    def __init__(
        self, planner: Planner, emit: Callable[[Plan], Stage], machine: Machine, effort: Effort, title: str
    ) -> None:
        self._planner, self._emit, self._machine, self._effort, self._title = planner, emit, machine, effort, title
        self._first: dict[str, Trial] = {}
        self._fastest: Trial | None = None

    def first(self, strategy: str) -> Trial:
        if strategy not in self._first:
            budget = self._machine.core.sram * _FIRST_BUDGET
            self._first[strategy] = self._fitting(strategy, partial(self._planner.plan, strategy), budget)
        return self._first[strategy]

    def fastest(self) -> Trial:
        """Of `auto`'s first plan, its improvements and the baselines."""
        if self._fastest is None:
            best = own = min([self.first("auto"), *self._improved()][::-1], key=self._seconds)
            for baseline in BASELINES:
                with suppress(DoesNotFitError):
                    if self.may_beat(baseline, self._seconds(best)):
                        rival = self.first(baseline)
                        notes = (*own.solved.notes, baseline_note(baseline))
                        solved = replace(rival.solved, status=own.solved.status, gap=own.solved.gap, notes=notes)
                        best = rival._replace(solved=solved)
            self._fastest = best
        return self._fastest

    def may_beat(self, strategy: str, seconds: float) -> bool:
        """Whether the stage is busy for less than that under the strategy."""
        return self._planner.compute_floor(strategy) < seconds and self._seconds(self.first(strategy)) < seconds

    def _improved(self) -> list[Trial]:
        """A plan that fills SRAM leaves fetches no room to start early. If that shows, plans for less are tried."""
        first, found = self.first("auto"), list[Trial]()
        if first.solved.status == "heuristic" or not first.solved.plan.ops:
            return found
        budget = first.budget
        with suppress(DoesNotFitError):
            for _ in range(1 + _ROOMIER_PLANS):
                found.append(trial := self._fitting("improving", self._planner.improved, budget))
                seconds, budget = self._seconds(trial), trial.budget - _MORE_ROOM * self._machine.core.sram
                is_expected = seconds < (trial.solved.predicted_seconds or 0) * (1 + _SURPRISE)
                if is_expected or trial.solved.sram_bytes <= budget or seconds > min(map(self._seconds, found)):
                    break
        return found

    def _seconds(self, trial: Trial) -> float:
        return self._effort.timer.busy_seconds(self._machine, trial.stage)

    def _fitting(self, name: str, plan: Callable[[float], Solved], budget: float) -> Trial:
        """Gaps between buffers can make a plan overflow SRAM. It is then made again, for less."""
        attempt = 0
        while True:
            progress.info(f"planning ({name}){self._title}")
            started = time.perf_counter()
            solved = plan(budget)
            self._effort.solver_seconds += time.perf_counter() - started
            progress.info(f"emitting and timing ({name}){self._title}")
            try:
                return Trial(solved, self._emit(solved.plan), budget)
            except SramOverflowError as overflow:
                attempt += 1
                if attempt > _REPLANS:
                    raise
                budget -= max(2 * overflow.excess, budget * 0.015 * 2**attempt)
