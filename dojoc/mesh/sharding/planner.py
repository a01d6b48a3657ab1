"""Plans a graph for a machine, by any of the strategies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dojoc.analysis.op_classes import Kind, kinds_of
from dojoc.analysis.roofline import leads_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.sharding.candidates import allowed_factors, candidate_tilings, choose_mesh, looped, tilings_around
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.global_shardings import themed_splits
from dojoc.mesh.sharding.offload import visits_of
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.refine import better_tilings
from dojoc.mesh.sharding.sharding import Sharding
from dojoc.mesh.sharding.shortlist import shortlist
from dojoc.mesh.sharding.tilings import all_splits, distinct, unlooped
from dojoc.plan.mesh import OpPlan, Plan, Solved
from dojoc.search import ilp
from dojoc.search.problem import greedy
from dojort.dtypes import Array
from dojort.machine.model import Machine

_THEMES_KEPT, _REFINEMENTS = 2, 3
_QUICK_EFFORT, _QUICK_GAP = 0.25, 0.02  # Of the solves that improve a plan
_WORTH_ANOTHER = 0.03  # The share of the time that a refinement must save


@dataclass(frozen=True, eq=False)
class _Answer:
    sharding: Sharding
    capacity: float
    solution: ilp.Solution

    def plan(self) -> Plan:
        return self.sharding.plan(self.solution.picks)

    def own_tilings(self) -> dict[Kind, Array]:
        return self.sharding.same_splits(self.solution.picks, self.capacity)


def _solved(answer: _Answer, proven: ilp.Solution, ran_out: bool) -> Solved:
    notes = ("The solver reached --time-limit, so a heuristic chose the sharding.",) if ran_out else ()
    needed = answer.sharding.problem(answer.capacity).usage(answer.solution.picks).max()
    return Solved(answer.plan(), proven.status, proven.gap, answer.solution.seconds, notes, needed)


class Planner:
    """All strategies share the mesh, the costs and the loops. `auto` and `greedy` share their first candidates too."""

    def __init__(
        self,
        graph: Graph,
        runs: Mapping[int, int],
        machine: Machine,
        effort: float,
        pinned: Mapping[Value, OpPlan] | None = None,
        mesh: tuple[int, int] | None = None,
    ) -> None:
        """The `pinned` ops keep exactly their decisions, which are for `mesh`. The others are solved around them."""
        self._graph, self._machine, self._effort, self._mesh = graph, machine, effort, mesh
        self._kind_of = kinds_of(graph, runs, pinned)
        self._pinned = {self._kind_of[value]: decided for value, decided in (pinned or {}).items()}
        self._kinds = list(dict.fromkeys(self._kind_of.values()))
        self._visits = visits_of(graph, machine)
        leads = leads_of(graph, machine)
        self._leads = {kind: leads[kind.members[len(kind.members) // 2].result] for kind in self._kinds}
        self._shardings: dict[str, Sharding] = {}
        self._first: _Answer | None = None
        self._latest: _Answer | None = None

    @cached_property
    def _rates(self) -> Rates:
        return Rates(self._machine, self._mesh) if self._mesh else choose_mesh(self._machine, self._kinds)

    def plan(self, strategy: str, sram_bytes: float) -> Solved:
        """One solve, among each op's first candidates."""
        if not self._kinds:
            return Solved(Plan(self._rates.shape, {}), "optimal", 0.0, 0.0)
        sharding = self._sharding("auto" if strategy == "greedy" else strategy)
        answer = self._solve(sharding, strategy, max(sram_bytes, sharding.frugal()[1]))
        if strategy == "auto":
            self._first = self._latest = answer
        return _solved(answer, answer.solution, ran_out=strategy != "greedy" and not answer.solution.relaxed)

    def improved(self, sram_bytes: float) -> Solved:
        """Goes on from `auto`'s plan, with further candidates. Asked again for less SRAM, it goes on from there."""
        assert self._first and self._latest
        answer, capacity = self._latest, max(sram_bytes, self._first.sharding.frugal()[1])
        if capacity < answer.capacity:
            sharding = answer.sharding if answer.sharding.frugal()[1] <= capacity else self._first.sharding
            answer = self._solve(sharding, "auto", capacity, is_quick=True)
        if self._latest is self._first:
            answer = self._refined(self._better(answer, self._shortlisted(answer)))
        self._latest = replace(answer)  # A copy, even of the first
        # The first bound knows nothing of the further candidates, so they are not let narrow the gap.
        proven = replace(self._first.solution, seconds=max(self._first.solution.seconds, answer.solution.seconds))
        return _solved(answer, proven, ran_out=False)

    def _solve(self, sharding: Sharding, strategy: str, capacity: float, is_quick: bool = False) -> _Answer:
        problem = sharding.problem(capacity)
        picks = greedy(problem, sharding.frugal()[0])
        if strategy == "greedy":
            solution = ilp.Solution(picks, ilp.separable_bound(problem), problem.seconds(picks), relaxed=False)
        elif is_quick:
            solution = ilp.solve(problem, picks, self._effort * _QUICK_EFFORT, _QUICK_GAP)
        else:
            solution = ilp.solve(problem, picks, self._effort)
        return _Answer(sharding, capacity, solution)

    def _better(self, answer: _Answer, counts: Mapping[Kind, Array]) -> _Answer:
        found = self._solve(self._among(counts), "auto", answer.capacity, is_quick=True)
        return min(answer, found, key=lambda each: each.solution.seconds)

    def _shortlisted(self, answer: _Answer) -> dict[Kind, Array]:
        """The plan's own tilings, and the best of a much wider field."""
        themed = themed_splits(self._kinds, self._leads, self._rates)
        field = {k: unlooped(np.concatenate([counts, *themed[k]])) for k, counts in answer.sharding.counts.items()}
        counts = answer.own_tilings()
        for kind, splits in shortlist(field, answer.plan(), self._leads, self._rates).items():
            # The shortlist is apt to follow one theme throughout, and may misjudge what the others gain in memory.
            splits = distinct(np.concatenate([splits, *(each[:1] for each in themed[kind][:_THEMES_KEPT])]))
            counts[kind] = distinct(np.concatenate([counts[kind], looped(kind, self._rates, splits)]))
        return counts

    def _refined(self, answer: _Answer) -> _Answer:
        """Solves again among the plan's own tilings and others that suit it better, for as long as that pays."""
        allowed = allowed_factors(self._graph, self._kind_of, "auto")
        for _ in range(_REFINEMENTS):
            before, losses = answer.solution.seconds, answer.sharding.losses(answer.solution.picks)
            if not (better := better_tilings(answer.plan(), losses, before, self._rates, allowed)):
                break
            seeds = answer.own_tilings()
            seeds |= {kind: distinct(np.concatenate([seeds[kind], counts])) for kind, counts in better.items()}
            answer = self._better(answer, tilings_around(seeds, self._rates, allowed))
            if answer.solution.seconds > before * (1 - _WORTH_ANOTHER):
                break
        return answer

    def compute_floor(self, strategy: str) -> float:
        """The time that a strategy's plan spends computing at the least, which is far cheaper to find than the plan."""
        allowed = allowed_factors(self._graph, self._kind_of, strategy)
        total = 0.0
        for kind in self._kinds:
            splits = all_splits(kind.profile.op.sizes, allowed[kind], self._rates.rows, self._rates.columns)
            total += kind.runs * len(kind.members) * Estimates(kind.profile, self._rates, splits).compute.min()
        return total

    def _sharding(self, strategy: str) -> Sharding:
        if strategy not in self._shardings:
            allowed = allowed_factors(self._graph, self._kind_of, strategy)
            # No op alone favours the split that keeps every activation in the DRAM of the cores that made it.
            is_local = self._machine.dram.is_local and strategy != "tensor"
            batch = allowed_factors(self._graph, self._kind_of, "data") if is_local else None
            counts = candidate_tilings(self._kinds, self._rates, allowed, batch)
            if self._pinned:
                counts = tilings_around(self._with_pins(counts), self._rates, allowed)
            self._shardings[strategy] = self._among(counts)
        return self._shardings[strategy]

    def _among(self, counts: Mapping[Kind, Array]) -> Sharding:
        counts = self._with_pins(counts)
        return Sharding(self._graph, self._kind_of, self._visits, self._leads, self._rates, counts, self._pinned)

    def _with_pins(self, counts: Mapping[Kind, Array]) -> dict[Kind, Array]:
        return {**counts, **{kind: decided.tiling.counts[None] for kind, decided in self._pinned.items()}}
