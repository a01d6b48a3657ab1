"""The recomputation problem as plain arrays: keep, offload or recompute each kind of value, for the least time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dojoc.search import tuning
from dojoc.search.solvers import LinearProgram
from dojort.dtypes import Array

# What is offloaded lies in DRAM too, but gets there and back while the cores compute.
CHOICES = DROP, SRAM, DRAM, RECOMPUTE, OFFLOAD = range(5)

_RESOLUTION = 10**7


@dataclass(frozen=True)
class Saving:
    """A value can be dropped unless the backward pass reads it, or a value that is recomputed does."""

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
        orphaned = (picks[readers] == RECOMPUTE) & (picks[read] == DROP)
        return bool(np.isfinite(self.cost(picks)) and not orphaned.any() and self.excess(picks) == 0)


def greedy(problem: Saving) -> Array | None:
    """From everything in DRAM, takes the single changes that lessen the excess, and then the time."""
    picks = np.where(np.isfinite(problem.seconds[:, DROP]), DROP, DRAM)
    readers, read = problem.reads.T
    rank = (problem.excess(picks), problem.cost(picks))
    for choice in (SRAM, RECOMPUTE, SRAM, OFFLOAD):
        for kind in np.argsort(problem.seconds[:, choice] - problem.seconds[:, DRAM], kind="stable"):
            if picks[kind] == DRAM and np.isfinite(problem.seconds[kind, choice]):
                trial = picks.copy()
                trial[kind] = choice
                trial[read[(trial[readers] == RECOMPUTE) & (trial[read] == DROP)]] = DRAM
                if (trial_rank := (problem.excess(trial), problem.cost(trial))) < rank:
                    picks, rank = trial, trial_rank
    return picks if problem.allows(picks) else None


def solve(problem: Saving) -> tuple[Array | None, bool]:
    """The picks, or None if none were found, and whether that is proven the best answer."""
    start = greedy(problem)
    if start is not None and problem.cost(start) <= problem.seconds.min(axis=1).sum():
        return start, True
    lp, is_open = LinearProgram(), np.isfinite(problem.seconds)
    chosen = lp.variables(*is_open.shape, high=is_open, integral=True)
    lp.add(lp.constraints(len(chosen), 1, low=1, high=1), chosen)
    readers, read = problem.reads.T
    lp.add(lp.constraints(len(read), high=1), [chosen[readers, RECOMPUTE], chosen[read, DROP]])
    for held, capacity in zip(problem.held, problem.capacity):
        unit = max(held.max(initial=0) / _RESOLUTION, 1)
        lp.add(lp.constraints(high=np.floor(capacity / unit)), chosen, np.ceil(held / unit))
    seconds = np.where(is_open, problem.seconds, 0)
    lp.cost(chosen, np.rint(seconds / (seconds.max(initial=0) or 1) * _RESOLUTION))
    found = []
    if start is not None:
        found.append(start)
        lp.hint(chosen, start[:, None] == CHOICES)
    if (answer := lp.search(tuning.SAVING_WORK, tuning.SAVING_GAP)).values is not None:
        found.append(answer.values[chosen].argmax(axis=1))
    return min(filter(problem.allows, found), key=problem.cost, default=None), answer.is_proven
