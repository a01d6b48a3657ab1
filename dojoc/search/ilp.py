"""Solves a sharding problem: relax it, keep the options that the relaxation favours, and solve those as integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ortools.linear_solver.python import model_builder_helper as ortools
from scipy import sparse

from dojoc.search.problem import Picks, Problem, greedy
from dojort.dtypes import Array

GOOD_GAP = 0.01
_PROVEN_GAP = 1e-6
# Beyond the relaxation's support, each round admits this many more options per node.
_WIDENINGS = (0, 2, 6)
# Solver limits are counts of work, never seconds, so that the same input gives the same plan.
_NODES_PER_EFFORT = 2
_PIVOTS_PER_EFFORT = 20_000
_GLOP_SETTINGS = "use_dual_simplex: true use_preprocessing: false"
# Cuts, probing and strong branching cost these models ten times what they save.
_SCIP_SETTINGS = """
separating/maxrounds = 0
separating/maxroundsroot = 0
presolving/maxrestarts = 0
presolving/maxrounds = 2
propagating/probing/maxprerounds = 0
branching/pscost/priority = 100000
misc/usesymmetry = 0
misc/catchctrlc = FALSE
"""


@dataclass(frozen=True)
class Solution:
    picks: Picks
    bound: float  # No choice among all the options is faster
    seconds: float
    relaxed: bool  # False if the relaxation ran out of effort, and the picks are a heuristic's

    @property
    def gap(self) -> float:
        return max(self.seconds / self.bound - 1, 0.0) if self.bound > 0 else 0.0

    @property
    def status(self) -> str:
        return "optimal" if self.gap <= _PROVEN_GAP else "feasible" if self.relaxed else "heuristic"


def solve(problem: Problem, start: Picks, effort: float, good_gap: float = GOOD_GAP) -> Solution:
    """`start` must fit. `effort` is roughly in seconds."""
    best = greedy(problem, start, foresight=True)
    unit = problem.seconds(best) / 1000 or 1.0
    everything = [np.arange(count) for count in problem.options]
    limit = f"max_number_of_iterations: {int(effort * _PIVOTS_PER_EFFORT)}"
    relaxation = _run(_model(problem, everything, unit, integral=False), "glop", f"{_GLOP_SETTINGS} {limit}")
    if relaxation.status() != ortools.SolveStatus.OPTIMAL:
        return Solution(best, separable_bound(problem), problem.seconds(best), relaxed=False)
    bound = relaxation.objective_value() * unit
    shares, prices = (_by_node(each, everything) for each in (relaxation.variable_values(), relaxation.reduced_costs()))
    for extra in _WIDENINGS:
        if problem.seconds(best) <= bound * (1 + good_gap * (extra > 0) + _PROVEN_GAP):
            break
        kept = [
            np.unique([pick, *np.lexsort((price, -share))[: (share > 1e-6).sum() + extra]])
            for pick, share, price in zip(best, shares, prices)
        ]
        limits = f"limits/totalnodes = {1 + int(effort * _NODES_PER_EFFORT)}\nlimits/gap = {good_gap / 4}"
        solver = _run(_model(problem, kept, unit, integral=True), "scip", f"{limits}\n{_SCIP_SETTINGS}")
        before = problem.seconds(best)
        if solver.has_solution():
            picks = [int(o[share.argmax()]) for o, share in zip(kept, _by_node(solver.variable_values(), kept))]
            if problem.fits(picks):
                best = min(best, greedy(problem, picks, foresight=True), key=problem.seconds)
        if extra and problem.seconds(best) > before * (1 - good_gap / 2):
            break
    return Solution(best, bound, problem.seconds(best), relaxed=True)


def separable_bound(problem: Problem) -> float:
    """Every table at its own best."""
    return float(sum(table.seconds.min() for table in problem.tables))


def _run(model: ortools.ModelBuilderHelper, name: str, parameters: str) -> ortools.ModelSolverHelper:
    solver = ortools.ModelSolverHelper(name)
    solver.set_solver_specific_parameters(parameters)
    solver.solve(model)
    return solver


def _by_node(values: Array, kept: Sequence[Array]) -> list[Array]:
    return np.split(values, np.cumsum([len(options) for options in kept]))[:-1]


class _Matrix:
    """A linear program under construction, with all variables at least 0."""

    def __init__(self) -> None:
        self.variables = self.constraints = 0
        self.entries: list[tuple[Array, ...]] = []
        self.costs: list[tuple[Array, ...]] = []

    def new_variables(self, count: int) -> Array:
        self.variables += count
        return np.arange(self.variables - count, self.variables)

    def new_constraints(self, count: int) -> Array:
        self.constraints += count
        return np.arange(self.constraints - count, self.constraints)

    def add(self, constraints: Array, variables: Array, coefficients: Array | float) -> None:
        zeros = np.zeros(np.broadcast(constraints, variables).shape, np.int32)  # Far faster than broadcast_arrays
        self.entries.append(tuple((each + zeros).ravel() for each in (constraints, variables, coefficients)))


def _model(problem: Problem, kept: Sequence[Array], unit: float, integral: bool) -> ortools.ModelBuilderHelper:
    """Alpa's form: a variable per option, and per pair of keys on an edge, tied to the options by its marginals."""
    lp = _Matrix()
    chosen = [lp.new_variables(len(options)) for options in kept]
    choices = lp.variables
    for one_of, variables in zip(lp.new_constraints(len(kept)), chosen):
        lp.add(one_of, variables, 1.0)
    # Each table's passing bytes, and all the lasting ones, are named once so that the rows stay sparse.
    totals, sums = lp.new_variables(len(problem.tables) + 1), lp.new_constraints(len(problem.tables) + 1)
    lp.add(sums, totals, -1.0)
    for table, passing in zip(problem.tables, sums):
        keys = [keys[kept[node]] for node, keys in zip(table.nodes, table.keys)]
        if len(keys) == 1:
            variables, entries = chosen[table.nodes[0]], tuple(keys)
        else:
            used, positions = zip(*(np.unique(each, return_inverse=True) for each in keys))
            variables, entries = lp.new_variables(used[0].size * used[1].size).reshape(-1, used[1].size), np.ix_(*used)
            for side, (node, position) in enumerate(zip(table.nodes, positions)):
                marginals = lp.new_constraints(used[side].size)
                lp.add(np.expand_dims(marginals, 1 - side), variables, 1.0)
                lp.add(marginals[position], chosen[node], -1.0)
        lp.costs.append((variables.ravel(), table.seconds[entries].ravel() / unit))
        lp.add(passing, variables, table.passing[entries] / problem.capacity)
        lp.add(sums[-1], variables, table.lasting[entries] / problem.capacity)
    rows, alive = lp.new_constraints(problem.rows.shape[0]), problem.rows.tocoo()
    lp.add(rows[alive.row], totals[alive.col], alive.data)
    lp.add(rows, totals[-1], 1.0)

    constraints, variables, coefficients = map(np.concatenate, zip(*lp.entries))
    matrix = sparse.csr_matrix((coefficients, (constraints, variables)), shape=(lp.constraints, lp.variables))
    matrix.eliminate_zeros()
    low, high = np.zeros(lp.constraints), np.zeros(lp.constraints)
    low[: len(kept)] = high[: len(kept)] = 1
    low[rows], high[rows] = -np.inf, 1 - 1e-5 * integral  # Within the solver's tolerance of full is still not over.
    costed, costs = map(np.concatenate, zip(*lp.costs))
    objective = np.bincount(costed, costs, lp.variables)
    model = ortools.ModelBuilderHelper()
    model.fill_model_from_sparse_data(np.zeros(lp.variables), np.ones(lp.variables), objective, low, high, matrix)
    for variable in range(choices * integral):
        model.set_var_integrality(variable, True)
    return model
