"""The recomputation problem as plain arrays: keep, offload or redo each kind of value, for the least time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dojoc.search.cpsat import deterministic_solver
from dojort.dtypes import Array

# What is parked lies in DRAM too, but gets there and back while the cores compute.
CHOICES = DROP, SRAM, DRAM, REDO, PARK = range(5)

# Counts of work, never seconds, so that the same input gives the same answer
_DETERMINISTIC_TIME = 2.0
_RESOLUTION = 10**7


@dataclass(frozen=True)
class Saving:
    """A value can be dropped unless the backward pass reads it, or a value that is redone does."""

    seconds: Array  # (kind, choice); infinite where the choice is not open
    reads: Array  # Pairs (reader, source)
    held: Array  # (row, kind, choice): bytes
    capacity: Array  # Per row

    def cost(self, picks: Array) -> float:
        return float(self.seconds[np.arange(len(picks)), picks].sum())

    def excess(self, picks: Array) -> float:
        return float((self.held[:, np.arange(len(picks)), picks].sum(axis=1) - self.capacity).clip(0).sum())

    def allows(self, picks: Array) -> bool:
        readers, read = self.reads.T
        orphaned = (picks[readers] == REDO) & (picks[read] == DROP)
        return bool(np.isfinite(self.cost(picks)) and not orphaned.any() and self.excess(picks) == 0)


def greedy(problem: Saving) -> Array | None:
    """From everything in DRAM, takes the single changes that lessen the excess, and then the time."""
    picks = np.where(np.isfinite(problem.seconds[:, DROP]), DROP, DRAM)
    readers, read = problem.reads.T
    rank = (problem.excess(picks), problem.cost(picks))
    for choice in (SRAM, REDO, SRAM, PARK):
        for kind in np.argsort(problem.seconds[:, choice] - problem.seconds[:, DRAM], kind="stable"):
            if picks[kind] == DRAM and np.isfinite(problem.seconds[kind, choice]):
                trial = picks.copy()
                trial[kind] = choice
                trial[read[(trial[readers] == REDO) & (trial[read] == DROP)]] = DRAM
                if (trial_rank := (problem.excess(trial), problem.cost(trial))) < rank:
                    picks, rank = trial, trial_rank
    return picks if problem.allows(picks) else None


def solve(problem: Saving) -> tuple[Array | None, bool]:
    """The picks, or None if none were found, and whether that is proven the best answer."""
    start = greedy(problem)
    if start is not None and problem.cost(start) <= problem.seconds.min(axis=1).sum():
        return start, True
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    is_open = np.isfinite(problem.seconds)
    flat = [model.new_int_var(0, int(allowed), "") for allowed in is_open.ravel()]
    chosen = np.array(flat, object).reshape(is_open.shape)
    for row in chosen:
        model.add(sum(row) == 1)
    for reader, source in problem.reads:
        model.add(chosen[reader, REDO] + chosen[source, DROP] <= 1)
    for held, capacity in zip(problem.held, problem.capacity):
        unit = max(held.max(initial=0) / _RESOLUTION, 1)
        sizes = np.ceil(held / unit).astype(int).ravel().tolist()
        model.add(cp_model.LinearExpr.weighted_sum(flat, sizes) <= int(min(capacity // unit, sum(sizes))))
    seconds = np.where(is_open, problem.seconds, 0).ravel()
    costs = np.rint(seconds / (seconds.max(initial=0) or 1) * _RESOLUTION).astype(int).tolist()
    model.minimize(cp_model.LinearExpr.weighted_sum(flat, costs))
    if start is not None:
        for kind, choice in np.ndindex(is_open.shape):
            model.add_hint(chosen[kind, choice], int(start[kind] == choice))

    solver = deterministic_solver(_DETERMINISTIC_TIME)
    solver.parameters.linearization_level = 2
    solver.parameters.relative_gap_limit = 1e-4
    status = solver.solve(model)
    found = [] if start is None else [start]
    if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        found.append(np.array([solver.value(each) for each in flat]).reshape(is_open.shape).argmax(axis=1))
    best = min(filter(problem.allows, found), key=problem.cost, default=None)
    return best, status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)
