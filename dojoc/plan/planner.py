"""Plans a graph for a machine, by any of the strategies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from dojoc.ir.graph import Graph
from dojoc.plan import ilp
from dojoc.plan.candidates import allowed_factors, candidate_tilings, choose_mesh, tilings_around
from dojoc.plan.cost import Estimates, Rates
from dojoc.plan.kinds import Kind, kinds_of
from dojoc.plan.pace import leads_of
from dojoc.plan.parking import visits_of
from dojoc.plan.plan import Plan, Solved
from dojoc.plan.problem import greedy
from dojoc.plan.refine import better_tilings
from dojoc.plan.sharding import Sharding
from dojoc.plan.tilings import all_splits, distinct
from dojort.dtypes import Array
from dojort.machine.model import Machine

_REFINEMENTS = 4
_REFINING_EFFORT = 0.25
_WORTH_ANOTHER = 0.03  # The share of the time that a refinement must save


class Planner:
    """All strategies share the mesh, the costs and the loops. `auto` and `greedy` share their options too."""

    def __init__(self, graph: Graph, runs: Mapping[int, int], machine: Machine, effort: float) -> None:
        self._graph, self._machine, self._effort = graph, machine, effort
        self._kind_of = kinds_of(graph, runs)
        self._kinds = list(dict.fromkeys(self._kind_of.values()))
        self._visits = visits_of(graph, machine)
        leads = leads_of(graph, machine)
        self._leads = {kind: leads[kind.members[len(kind.members) // 2].result] for kind in self._kinds}
        self._shardings: dict[str, Sharding] = {}
        self._latest: tuple[Sharding, ilp.Solution] | None = None  # With the solution among all the first options

    @cached_property
    def _rates(self) -> Rates:
        return choose_mesh(self._machine, self._kinds)

    def plan(self, strategy: str, sram_bytes: float) -> Solved:
        """Asked again for less SRAM, `auto` goes on from the options that it had come to."""
        if not self._kinds:
            return Solved(Plan(self._rates.shape, {}), "optimal", 0.0, 0.0)
        widest = self._sharding("auto" if strategy == "greedy" else strategy)
        capacity = max(sram_bytes, widest.frugal()[1])
        if strategy == "auto" and self._latest and self._latest[0].frugal()[1] <= capacity:
            sharding, first = self._latest
            solution = self._solve(sharding, strategy, capacity)
        else:
            sharding = widest
            solution = first = self._solve(sharding, strategy, capacity)
        if strategy == "auto" and solution.relaxed:
            sharding, solution = self._refined(sharding, solution, capacity)
            self._latest = sharding, first
        # Refining finds options that the first bound knows nothing of, so it is not let narrow the gap.
        proven = replace(first, seconds=max(first.seconds, solution.seconds))
        ran_out = strategy != "greedy" and not first.relaxed
        notes = ("The solver reached --time-limit, so a heuristic chose the sharding.",) if ran_out else ()
        return Solved(sharding.plan(solution.picks), proven.status, proven.gap, solution.seconds, notes)

    def _solve(self, sharding: Sharding, strategy: str, capacity: float, share: float = 1.0) -> ilp.Solution:
        problem = sharding.problem(capacity)
        picks = greedy(problem, sharding.frugal()[0])
        if strategy == "greedy":
            return ilp.Solution(picks, ilp.separable_bound(problem), problem.seconds(picks), relaxed=False)
        return ilp.solve(problem, picks, self._effort * share)

    def _refined(self, sharding: Sharding, solution: ilp.Solution, capacity: float) -> tuple[Sharding, ilp.Solution]:
        """Solves again among the plan's own tilings and others that suit it better, for as long as that pays."""
        allowed = allowed_factors(self._graph, self._kind_of, "auto")
        for _ in range(_REFINEMENTS):
            picks, before = solution.picks, solution.seconds
            better = better_tilings(sharding.plan(picks), sharding.losses(picks), before, self._rates, allowed)
            if not better:
                break
            seeds = sharding.same_splits(picks, capacity)
            seeds |= {kind: distinct(np.concatenate([seeds[kind], counts])) for kind, counts in better.items()}
            narrow = self._among(tilings_around(seeds, self._rates, allowed))
            if (found := self._solve(narrow, "auto", capacity, _REFINING_EFFORT)).seconds < before:
                sharding, solution = narrow, found
            if found.seconds > before * (1 - _WORTH_ANOTHER):
                break
        return sharding, solution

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
            self._shardings[strategy] = self._among(counts)
        return self._shardings[strategy]

    def _among(self, counts: Mapping[Kind, Array]) -> Sharding:
        return Sharding(self._graph, self._kind_of, self._visits, self._leads, self._rates, counts)
