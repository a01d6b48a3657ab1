"""Shares a section's sites among its kernels, so that the pipeline is balanced and fills quickly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dojoc.rdu.solver import new_model, solved_gap
from dojort.dtypes import Array

_SLOWDOWNS = np.array([1, 1.04, 1.1, 1.2, 1.4, 1.7, 2.2, 3, 5, np.inf])
_BISECTIONS = 12
_NEIGHBOURS = 4  # The options on each side of the start that the ILP may take


@dataclass(frozen=True)
class Edge:
    """The reader starts after `lead` of the source's time, and has `tail` of its own left when the source ends.

    At a barrier, it starts only when the source ends.
    """

    source: int
    reader: int
    lead: float
    tail: float
    is_barrier: bool = False


@dataclass(frozen=True, eq=False)
class Allocation:
    """Pick one option for each kernel. Options are listed from the fewest sites to the most."""

    sites: Sequence[Array]
    seconds: Sequence[Array]
    edges: Sequence[Edge]  # In the order of their readers
    capacity: int

    def fits(self, picks: Sequence[int]) -> bool:
        return sum(int(sites[pick]) for sites, pick in zip(self.sites, picks)) <= self.capacity

    def makespan(self, picks: Sequence[int]) -> float:
        return float(self.makespans(np.array([[each[pick]] for each, pick in zip(self.seconds, picks)]))[0])

    def makespans(self, seconds: Array) -> Array:
        """Of each column of `seconds`, which has a row per kernel."""
        starts, ends = np.zeros_like(seconds), seconds.copy()
        for edge in self.edges:
            source, reader = edge.source, edge.reader
            ready = ends[source] if edge.is_barrier else starts[source] + edge.lead * seconds[source]
            starts[reader] = np.maximum(starts[reader], ready)
            ends[reader] = np.maximum(ends[reader], ends[source] + edge.tail * seconds[reader])
            ends[reader] = np.maximum(ends[reader], starts[reader] + seconds[reader])
        return ends.max(axis=0)


def balanced(problem: Allocation) -> list[int]:
    """For several limits on the slowest kernel, the spare sites go where they shorten the fill most. The first
    options must fit."""
    count, width = len(problem.sites), max(map(len, problem.sites))
    sites, seconds = (
        np.array([np.concatenate([row, np.full(width - len(row), row[-1])]) for row in rows], float)
        for rows in (problem.sites, problem.seconds)
    )
    if count == 1:
        return [int(seconds[0].argmin())]
    limits, kernels = np.unique(seconds), np.arange(count)
    low, high = int(np.searchsorted(limits, seconds[:, -1].max())), len(limits) - 1
    while low < high:
        middle = (low + high) // 2
        fits = sites[kernels, (seconds <= limits[middle]).argmax(axis=1)].sum() <= problem.capacity
        low, high = (low, middle) if fits else (middle + 1, high)

    weights = np.zeros(count)
    for edge in problem.edges:
        weights[edge.source] = max(weights[edge.source], edge.lead)
    for edge in problem.edges:
        weights[edge.reader] = weights[edge.reader] or edge.tail
    weights[weights == 0] = 1e-3
    allowed = seconds <= limits[low] * _SLOWDOWNS[:, None, None]
    delays = np.where(allowed, weights[:, None] * seconds, np.inf)
    best = allowed.argmax(axis=2)
    cheap, dear = np.full((2, len(_SLOWDOWNS), 1, 1), np.log(seconds.max())) + np.array([-30, 1])[:, None, None, None]
    for _ in range(_BISECTIONS):  # On the price of a site
        price = (cheap + dear) / 2
        picks = (delays + np.exp(price) * sites).argmin(axis=2)
        fits = sites[kernels, picks].sum(axis=1) <= problem.capacity
        best[fits] = picks[fits]
        cheap, dear = np.where(fits[:, None, None], cheap, price), np.where(fits[:, None, None], price, dear)
    return best[problem.makespans(seconds[kernels, best].T).argmin()].tolist()


def solved(problem: Allocation, start: Sequence[int], nodes: int, reach: int = _NEIGHBOURS) -> tuple[list[int], float]:
    """Picks that are no worse than `start`, and their gap among the options within `reach` of it."""
    model, unit = new_model(), problem.makespan(start) / 1000
    options = [range(max(at - reach, 0), min(at + reach + 1, len(each))) for at, each in zip(start, problem.sites)]
    chosen = [{option: model.BoolVar("") for option in each} for each in options]
    starts, ends, seconds = ([model.NumVar(0, 1001, "") for _ in chosen] for _ in range(3))
    makespan = model.NumVar(0, 1001, "")
    for kernel, variables in enumerate(chosen):
        model.Add(model.Sum(list(variables.values())) == 1)
        times = [problem.seconds[kernel][option] / unit * variable for option, variable in variables.items()]
        model.Add(seconds[kernel] == model.Sum(times))
        model.Add(ends[kernel] >= starts[kernel] + seconds[kernel])
        model.Add(makespan >= ends[kernel])
    for edge in problem.edges:
        ready = ends[edge.source] if edge.is_barrier else starts[edge.source] + edge.lead * seconds[edge.source]
        model.Add(starts[edge.reader] >= ready)
        model.Add(ends[edge.reader] >= ends[edge.source] + edge.tail * seconds[edge.reader])
    taken = [
        int(sites[option]) * v for sites, variables in zip(problem.sites, chosen) for option, v in variables.items()
    ]
    model.Add(model.Sum(taken) <= problem.capacity)
    model.Minimize(makespan)
    model.SetHint([variables[at] for variables, at in zip(chosen, start)], [1.0] * len(start))
    if solved_gap(model, nodes) is None:
        return list(start), np.inf
    picks = [max(variables, key=lambda option: variables[option].solution_value()) for variables in chosen]
    best = min(filter(problem.fits, [list(start), picks]), key=problem.makespan)
    return best, max(problem.makespan(best) / unit / max(model.Objective().BestBound(), 1e-9) - 1, 0.0)
