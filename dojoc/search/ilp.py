"""Solves a choice problem: relax it, keep the options that the relaxation favours, and solve those as integers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dojoc.search import tuning
from dojoc.search.problem import Picks, Problem, greedy
from dojoc.search.solvers import LinearProgram
from dojort.dtypes import Array
from dojort.machine.topology import expand_ranges

_TOLERANCE = 1e-6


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
        return "optimal" if self.gap <= _TOLERANCE else "feasible" if self.relaxed else "heuristic"


def solve(problem: Problem, start: Picks, effort: float, good_gap: float = tuning.SLIGHT) -> Solution:
    """`start` must fit, and take nothing that is forbidden. `effort` is roughly in seconds."""
    return [*solutions(problem, start, effort, good_gap)][-1]


def solutions(problem: Problem, start: Picks, effort: float, good_gap: float = tuning.SLIGHT) -> Iterator[Solution]:
    """The best so far before each widening, which is dearer than all before it, and then that of `solve`."""
    flat, best = problem.flat, greedy(problem, start, foresight=True)
    unit, firsts = problem.seconds(best) / 1000 or 1.0, flat.first_option[:-1]
    node = np.repeat(np.arange(len(firsts)), problem.options)
    relaxation = _model(problem, node >= 0, unit, integral=False).relax(int(effort * tuning.PIVOTS_PER_EFFORT))
    if relaxation.values is None or relaxation.reduced_costs is None:
        yield Solution(best, separable_bound(problem), problem.seconds(best), relaxed=False)
        return

    def ranks(shares: Array) -> Array:
        """The rank of each option within its node."""
        assert relaxation.reduced_costs is not None
        return np.asarray(np.lexsort((relaxation.reduced_costs[: len(node)], -shares, node)).argsort() - firsts[node])

    def better(shares: Array) -> Picks:
        picks = (np.flatnonzero(ranks(shares) == 0) - firsts).tolist()
        is_allowed = problem.fits(picks) and np.isfinite(problem.seconds(picks))
        return min(best, greedy(problem, picks, foresight=True), key=problem.seconds) if is_allowed else best

    bound, shares = relaxation.bound * unit, relaxation.values[: len(node)]
    best, support = better(shares), np.bincount(node, shares > _TOLERANCE)[node]
    for extra in tuning.WIDENINGS:
        if (before := problem.seconds(best)) <= bound * (1 + (good_gap if extra else good_gap / 10)):
            break
        if extra:
            yield Solution(best, bound, before, relaxed=True)
        kept = ranks(shares) < support + extra
        kept[firsts + best] = True
        answer = _model(problem, kept, unit, integral=True).solve(1 + int(effort), good_gap / 4)
        if answer.values is not None:
            best = better(np.bincount(np.flatnonzero(kept), answer.values[: kept.sum()], len(kept)))
        if extra and problem.seconds(best) > before * (1 - good_gap / 2):
            break
    yield Solution(best, bound, problem.seconds(best), relaxed=True)


def separable_bound(problem: Problem) -> float:
    """Every table at its own best."""
    return float(sum(table.seconds.min() for table in problem.tables))


def _model(problem: Problem, kept: Array, unit: float, integral: bool) -> LinearProgram:
    """Alpa's form: a variable per option, and per pair of keys on an edge, tied to the options by its marginals.

    The first variables are the options that are `kept`.
    """
    lp, flat = LinearProgram(), problem.flat
    chosen = np.full(len(kept), -1)
    chosen[kept] = lp.variables(int(kept.sum()), integral=integral)
    one_of = np.repeat(lp.constraints(len(problem.options), low=1, high=1), problem.options)
    lp.add(one_of[kept], chosen[kept])

    is_kept, is_paired = kept[flat.option], flat.degree[flat.end] == 2
    alone, paired = np.flatnonzero(is_kept & ~is_paired), np.flatnonzero(is_kept & is_paired)
    first_key = flat.keys.cumsum() - flat.keys
    used, example, key = np.unique(
        first_key[flat.end[paired]] + flat.key[paired], return_index=True, return_inverse=True
    )
    marginals, end = lp.constraints(len(used), low=0, high=0), flat.end[paired[example]]
    lp.add(marginals[key], chosen[flat.option[paired]], -1.0)
    # The used keys of a table's first end, each with all those of its second
    left = np.flatnonzero((np.diff(flat.table, append=-1) == 0)[end])
    right, which = expand_ranges(
        end.searchsorted(end[left] + 1), np.bincount(end)[end[left] + 1] if left.size else left
    )
    left, pairs = left[which], lp.variables(len(right))
    lp.add(marginals[[left, right]], pairs)

    step = (used - first_key[end]) * flat.stride[end]
    tables = flat.table[np.concatenate([flat.end[alone], end[left]])]
    entries = flat.first_entry[tables] + np.concatenate([flat.key[alone], step[left] + step[right]])
    variables = np.concatenate([chosen[flat.option[alone]], pairs])
    is_forbidden = np.isinf(flat.seconds[entries])
    lp.add(lp.constraints(high=0), variables[is_forbidden])
    lp.cost(variables, np.where(is_forbidden, 0, flat.seconds[entries]) / unit)
    # Each table's passing bytes, and all the lasting ones, are named once so that the rows stay sparse.
    totals, sums = lp.variables(len(problem.tables) + 1), lp.constraints(len(problem.tables) + 1, low=0, high=0)
    lp.add(sums, totals, -1.0)
    lp.add(sums[tables], variables, flat.passing[entries] / problem.capacity)
    lp.add(sums[-1], variables, flat.lasting[entries] / problem.capacity)
    # Within the solver's tolerance of full is still not over.
    rows, alive = lp.constraints(problem.rows.shape[0], high=1 - 1e-5 * integral), problem.rows.tocoo()
    lp.add(rows[alive.row], totals[alive.col], alive.data)
    lp.add(rows, totals[-1])
    return lp
