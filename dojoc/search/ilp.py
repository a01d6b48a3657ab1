"""Solves a sharding problem: relax it, keep the options that the relaxation favours, and solve those as integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dojoc.search.problem import Picks, Problem, greedy
from dojoc.search.solvers import LinearProgram
from dojort.dtypes import Array

GOOD_GAP = 0.01
_PROVEN_GAP = 1e-6
# Beyond the relaxation's support, each round admits this many more options per node.
_WIDENINGS = (0, 2, 6)
_NODES_PER_EFFORT = 2
_PIVOTS_PER_EFFORT = 20_000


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
    """`start` must fit, and take nothing that is forbidden. `effort` is roughly in seconds."""
    best = greedy(problem, start, foresight=True)
    unit = problem.seconds(best) / 1000 or 1.0
    everything = [np.arange(count) for count in problem.options]
    relaxation = _model(problem, everything, unit, integral=False).relax(int(effort * _PIVOTS_PER_EFFORT))
    if relaxation.values is None or relaxation.reduced_costs is None:
        return Solution(best, separable_bound(problem), problem.seconds(best), relaxed=False)
    bound = relaxation.bound * unit
    shares, prices = (_by_node(each, everything) for each in (relaxation.values, relaxation.reduced_costs))
    for extra in _WIDENINGS:
        if problem.seconds(best) <= bound * (1 + good_gap * (extra > 0) + _PROVEN_GAP):
            break
        kept = [
            np.unique([pick, *np.lexsort((price, -share))[: (share > 1e-6).sum() + extra]])
            for pick, share, price in zip(best, shares, prices)
        ]
        answer = _model(problem, kept, unit, integral=True).solve(1 + int(effort * _NODES_PER_EFFORT), good_gap / 4)
        before = problem.seconds(best)
        if answer.values is not None:
            picks = [int(o[share.argmax()]) for o, share in zip(kept, _by_node(answer.values, kept))]
            if problem.fits(picks):
                best = min(best, greedy(problem, picks, foresight=True), key=problem.seconds)
        if extra and problem.seconds(best) > before * (1 - good_gap / 2):
            break
    return Solution(best, bound, problem.seconds(best), relaxed=True)


def separable_bound(problem: Problem) -> float:
    """Every table at its own best."""
    return float(sum(table.seconds.min() for table in problem.tables))


def _by_node(values: Array, kept: Sequence[Array]) -> list[Array]:
    return np.split(values, np.cumsum([len(options) for options in kept]))[:-1]


def _model(problem: Problem, kept: Sequence[Array], unit: float, integral: bool) -> LinearProgram:
    """Alpa's form: a variable per option, and per pair of keys on an edge, tied to the options by its marginals."""
    lp = LinearProgram()
    chosen = [lp.one_of(len(options), integral) for options in kept]
    # Each table's passing bytes, and all the lasting ones, are named once so that the rows stay sparse.
    totals, sums = lp.variables(len(problem.tables) + 1), lp.constraints(len(problem.tables) + 1, low=0, high=0)
    lp.add(sums, totals, -1.0)
    for table, passing in zip(problem.tables, sums):
        keys = [keys[kept[node]] for node, keys in zip(table.nodes, table.keys)]
        if len(keys) == 1:
            variables, entries = chosen[table.nodes[0]], tuple(keys)
        else:
            used, positions = zip(*(np.unique(each, return_inverse=True) for each in keys))
            variables, entries = lp.variables(used[0].size * used[1].size).reshape(-1, used[1].size), np.ix_(*used)
            for side, (node, position) in enumerate(zip(table.nodes, positions)):
                marginals = lp.constraints(used[side].size, low=0, high=0)
                lp.add(np.expand_dims(marginals, 1 - side), variables, 1.0)
                lp.add(marginals[position], chosen[node], -1.0)
        seconds = table.seconds[entries]
        if (is_forbidden := np.isinf(seconds)).any():
            lp.add(lp.constraints(high=0), variables[is_forbidden])
        lp.cost(variables, np.where(is_forbidden, 0, seconds) / unit)
        lp.add(passing, variables, table.passing[entries] / problem.capacity)
        lp.add(sums[-1], variables, table.lasting[entries] / problem.capacity)
    # Within the solver's tolerance of full is still not over.
    rows, alive = lp.constraints(problem.rows.shape[0], high=1 - 1e-5 * integral), problem.rows.tocoo()
    lp.add(rows[alive.row], totals[alive.col], alive.data)
    lp.add(rows, totals[-1])
    return lp
