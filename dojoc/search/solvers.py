"""The one door to OR-Tools: linear and integer programs, stated as arrays.

Limits are counts of work, never seconds, so that the same input gives the same answer.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dojort.dtypes import Array

_SIMPLEX = "use_dual_simplex: true use_preprocessing: false"
# Cuts, probing and strong branching cost these models ten times what they save. Ctrl-C is left to Python.
_BRANCHING = """
separating/maxrounds = 0
separating/maxroundsroot = 0
presolving/maxrestarts = 0
presolving/maxrounds = 2
propagating/probing/maxprerounds = 0
branching/pscost/priority = 100000
misc/usesymmetry = 0
misc/catchctrlc = FALSE
"""
_CLAUSE_LEARNING = "num_workers: 1 catch_sigint_signal: false"


@dataclass(frozen=True)
class Answer:
    values: Array | None  # Per variable. None if no solution was found.
    bound: float  # No solution costs less
    is_proven: bool  # That the values are the best, within the gap that was asked for, or that there are none
    reduced_costs: Array | None = None  # Of a relaxation


class LinearProgram:
    """Minimises a cost over variables that are at least 0. Variables and constraints are arrays of their numbers."""

    def __init__(self) -> None:
        self._highs: list[float] = []
        self._integers: list[int] = []
        self._ranges: list[tuple[float, float]] = []
        self._entries: list[tuple[Array, ...]] = []
        self._costs: list[tuple[Array, ...]] = []
        self._hints: list[tuple[Array, ...]] = []

    def variables(self, *shape: int, high: ArrayLike = 1.0, integral: bool = False) -> Array:
        numbers = _following(len(self._highs), shape)
        self._highs += _flat(numbers, high)[1].tolist()
        self._integers += numbers.ravel().tolist() if integral else []
        return numbers

    def constraints(self, *shape: int, low: ArrayLike = -inf, high: ArrayLike = inf) -> Array:
        """Each keeps the sum of the terms that `add` gives it within those limits."""
        numbers = _following(len(self._ranges), shape)
        self._ranges += zip(*(limits.tolist() for limits in _flat(numbers, low, high)[1:]))
        return numbers

    def one_of(self, count: int, integral: bool = True) -> Array:
        """So many variables, which add up to 1."""
        chosen = self.variables(count, integral=integral)
        self.add(self.constraints(low=1, high=1), chosen)
        return chosen

    def add(self, constraints: ArrayLike, variables: ArrayLike, coefficients: ArrayLike = 1.0) -> None:
        """The three broadcast together, as do the arguments of `cost` and `hint`."""
        self._entries.append(_flat(constraints, variables, coefficients))

    def cost(self, variables: ArrayLike, costs: ArrayLike) -> None:
        self._costs.append(_flat(variables, costs))

    def hint(self, variables: ArrayLike, values: ArrayLike) -> None:
        """Part of a solution to start from."""
        self._hints.append(_flat(variables, values))

    def relax(self, pivots: int) -> Answer:
        """Solves by the simplex method, as if no variable were integral."""
        return self._run("glop", f"{_SIMPLEX} max_number_of_iterations: {pivots}")

    def solve(self, nodes: int, gap: float) -> Answer:
        """Solves by branch and bound, which suits programs whose relaxation is tight."""
        return self._run("scip", f"limits/totalnodes = {max(nodes, 1)}\nlimits/gap = {gap}{_BRANCHING}")

    def search(self, work: float, gap: float = 0.0) -> Answer:
        """Solves by CP-SAT, which suits orders and packings. All variables are integral. `work` is about seconds."""
        return self._run("sat", f"{_CLAUSE_LEARNING} max_deterministic_time: {work} relative_gap_limit: {gap}")

    def _run(self, name: str, parameters: str) -> Answer:
        # Its lowest interface: the others are slow to build with, and import pandas.
        from ortools.linear_solver.python import model_builder_helper as ortools

        count, is_relaxed = len(self._highs), name == "glop"
        constraints, variables, coefficients = _joined(self._entries, 3)
        matrix = sparse.csr_matrix((coefficients, (constraints, variables)), (len(self._ranges), count), float)
        matrix.eliminate_zeros()
        costed, costs = _joined(self._costs, 2)
        objective = np.bincount(costed, costs, count).astype(float)
        lows, highs = np.array(self._ranges, float).reshape(-1, 2).T
        model, solver = ortools.ModelBuilderHelper(), ortools.ModelSolverHelper(name)
        model.fill_model_from_sparse_data(np.zeros(count), np.array(self._highs, float), objective, lows, highs, matrix)
        if not is_relaxed:
            for variable in self._integers:
                model.set_var_integrality(variable, True)
            for variable, value in zip(*(each.tolist() for each in _joined(self._hints, 2))):
                model.add_hint(variable, value)
        solver.set_solver_specific_parameters(parameters)
        solver.solve(model)
        is_proven = solver.status() in (ortools.SolveStatus.OPTIMAL, ortools.SolveStatus.INFEASIBLE)
        if not solver.has_solution() or (is_relaxed and not is_proven):
            return Answer(None, inf if is_proven else -inf, is_proven)
        if is_relaxed:
            return Answer(solver.variable_values(), solver.objective_value(), True, solver.reduced_costs())
        return Answer(solver.variable_values(), solver.best_objective_bound(), is_proven)


def _following(first: int, shape: tuple[int, ...]) -> Array:
    return np.arange(first, first + np.prod(shape, dtype=int)).reshape(shape)


def _flat(*arrays: ArrayLike) -> tuple[Array, ...]:
    zeros = np.zeros(np.broadcast(*arrays).shape, np.int32)  # Far faster than broadcast_arrays
    return tuple(np.add(each, zeros).ravel() for each in arrays)


def _joined(parts: list[tuple[Array, ...]], width: int) -> list[Array]:
    return [np.concatenate(column) for column in zip(*parts)] or [np.zeros(0, int)] * width
