"""Plans a graph for a machine, by any of the strategies."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from dojoc.ir.graph import Graph
from dojoc.plan import ilp
from dojoc.plan.candidates import allowed_factors, candidate_tilings, choose_mesh
from dojoc.plan.cost import Estimates, Rates
from dojoc.plan.kinds import kinds_of
from dojoc.plan.plan import Plan, Solved
from dojoc.plan.problem import greedy
from dojoc.plan.sharding import Sharding
from dojoc.plan.tilings import all_splits
from dojort.machine.model import Machine


class Planner:
    """All strategies share the mesh, the costs and the loops. `auto` and `greedy` share their options too."""

    def __init__(self, graph: Graph, runs: Mapping[int, int], machine: Machine, effort: float) -> None:
        self._graph, self._machine, self._effort = graph, machine, effort
        self._kind_of = kinds_of(graph, runs)
        self._kinds = list(dict.fromkeys(self._kind_of.values()))
        self._shardings: dict[str, Sharding] = {}

    @cached_property
    def _rates(self) -> Rates:
        return choose_mesh(self._machine, self._kinds)

    def plan(self, strategy: str, sram_bytes: float) -> Solved:
        if not self._kinds:
            return Solved(Plan(self._rates.shape, {}), "optimal", 0.0, 0.0)
        sharding = self._sharding("auto" if strategy == "greedy" else strategy)
        start, least_bytes = sharding.frugal()
        problem = sharding.problem(max(sram_bytes, least_bytes))
        picks = greedy(problem, start)
        if strategy == "greedy":
            solution = ilp.Solution(picks, ilp.separable_bound(problem), problem.seconds(picks), relaxed=False)
        else:
            solution = ilp.solve(problem, picks, self._effort)
        ran_out = strategy != "greedy" and not solution.relaxed
        notes = ("The solver reached --time-limit, so a heuristic chose the sharding.",) if ran_out else ()
        return Solved(sharding.plan(solution.picks), solution.status, solution.gap, solution.seconds, notes)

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
            self._shardings[strategy] = Sharding(self._graph, self._kind_of, self._rates, counts)
        return self._shardings[strategy]
