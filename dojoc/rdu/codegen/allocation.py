"""Shares a section's sites among its kernels, so that the pipeline is balanced and fills quickly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from dojoc.search import tuning
from dojoc.search.solvers import LinearProgram
from dojort.dtypes import Array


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
    capacity: int  # Of each stage
    stages: tuple[int, ...]  # Per kernel, in order

    def by_stage(self) -> Iterator[tuple[int, range]]:
        for stage, group in groupby(range(len(self.stages)), self.stages.__getitem__):
            yield stage, range((kernels := list(group))[0], kernels[-1] + 1)

    def fits(self, picks: Sequence[int]) -> bool:
        return bool(
            np.bincount(self.stages, [each[pick] for each, pick in zip(self.sites, picks)]).max() <= self.capacity
        )

    @property
    def work(self) -> Array:
        """Per kernel, in sites x seconds at best."""
        return np.array([(sites * seconds).min() for sites, seconds in zip(self.sites, self.seconds)])

    @property
    def bound(self) -> float:
        """Every kernel at its fastest, or every site busy."""
        return max(
            self.makespan([-1] * len(self.sites)), float(np.bincount(self.stages, self.work).max()) / self.capacity
        )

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


def staged(problem: Allocation, stages: int, flows: Array, link_rate: float) -> Allocation | None:
    """Cut into at most so many stages that fit, for the least work or traffic in the slowest. None if none fit."""
    if stages > 1:
        count, (sources, readers, sizes) = len(problem.sites), flows.T
        crossing = (np.bincount(sources + 1, sizes, count + 1) - np.bincount(readers + 1, sizes, count + 1)).cumsum()
        work, least = (np.append(0, np.cumsum(each)) for each in (problem.work, [each[0] for each in problem.sites]))
        costs = np.maximum((work - work[:, None]) / problem.capacity, crossing / link_rate)  # (first, stop)
        costs[(least - least[:, None] > problem.capacity) | (least < least[:, None])] = np.inf
        slowest, firsts, cuts = costs[0], [], [count]
        for _ in range(stages - 1):
            through = np.maximum(slowest[:, None], costs)
            slowest = through.min(axis=0)
            firsts.append(count - through[::-1].argmin(axis=0))
        for each in reversed(firsts):
            cuts.append(each[cuts[-1]])
        problem = replace(problem, stages=tuple(np.searchsorted(cuts[:0:-1], range(count), "right").tolist()))
    return problem if problem.fits([0] * len(problem.sites)) else None


def balanced(problem: Allocation) -> list[int]:
    """A start for each stage on its own. The first options must fit."""
    picks = []
    for _, own in problem.by_stage():
        inside = (edge for edge in problem.edges if edge.source in own and edge.reader in own)
        edges = [
            replace(e, source=e.source - own.start, reader=e.reader - own.start) if own.start else e for e in inside
        ]
        sites, seconds = problem.sites[own.start : own.stop], problem.seconds[own.start : own.stop]
        picks += _balanced(Allocation(sites, seconds, edges, problem.capacity, (0,) * len(own)))
    return picks


def _balanced(problem: Allocation) -> list[int]:
    """For several limits on the slowest kernel, the spare sites go where they shorten the fill most."""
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
    allowed = seconds <= limits[low] * np.array(tuning.SLOWDOWNS)[:, None, None]
    delays = np.where(allowed, weights[:, None] * seconds, np.inf)
    best = allowed.argmax(axis=2)
    cheap, dear = np.full((2, len(allowed), 1, 1), np.log(seconds.max())) + np.array([-30, 1])[:, None, None, None]
    while (dear - cheap).max() > tuning.SLIGHT:  # A bisection on the logarithm of a site's price
        price = (cheap + dear) / 2
        picks = (delays + np.exp(price) * sites).argmin(axis=2)
        fits = sites[kernels, picks].sum(axis=1) <= problem.capacity
        best[fits] = picks[fits]
        cheap, dear = np.where(fits[:, None, None], cheap, price), np.where(fits[:, None, None], price, dear)
    return best[problem.makespans(seconds[kernels, best].T).argmin()].tolist()


def solved(problem: Allocation, start: Sequence[int], nodes: int) -> tuple[list[int], float]:
    """Picks that are no worse than `start`, and a bound on any. The ILP has the options near the relaxation's."""
    unit, everything = problem.makespan(start) / 1000, [np.arange(len(each)) for each in problem.sites]
    lp, chosen = _program(problem, everything, unit)
    if (relaxed := lp.relax(nodes * tuning.PIVOTS_PER_EFFORT)).values is None:
        return list(start), problem.bound
    bound = max(relaxed.bound * unit, problem.bound)
    if problem.makespan(start) <= (1 + tuning.SLIGHT / 2) * bound:
        return list(start), bound
    middles = [each @ relaxed.values[own] for each, own in zip(everything, chosen)]
    options = [each[(abs(each - middle) <= 2) | (each == at)] for each, middle, at in zip(everything, middles, start)]
    lp, chosen = _program(problem, options, unit)
    lp.hint(np.concatenate(chosen), np.concatenate([each == at for each, at in zip(options, start)]))
    if (values := lp.solve(nodes, tuning.SLIGHT / 2).values) is None:
        return list(start), bound
    picks = [int(each[values[own].argmax()]) for each, own in zip(options, chosen)]
    return min(filter(problem.fits, [list(start), picks]), key=problem.makespan), bound


def _program(problem: Allocation, options: Sequence[Array], unit: float) -> tuple[LinearProgram, list[Array]]:
    lp, count = LinearProgram(), len(options)
    chosen, rows = (
        [lp.one_of(len(each)) for each in options],
        lp.constraints(max(problem.stages) + 1, high=problem.capacity),
    )
    (starts, ends, seconds), makespan = lp.variables(3, count, high=np.inf), lp.variables(high=np.inf)
    for kernel, (own, taking) in enumerate(zip(chosen, lp.constraints(count, low=0, high=0))):
        lp.add(rows[problem.stages[kernel]], own, problem.sites[kernel][options[kernel]])
        lp.add(taking, [*own, seconds[kernel]], [*problem.seconds[kernel][options[kernel]] / unit, -1])
    lp.add(lp.constraints(count, low=0), [ends, starts, seconds], [[1], [-1], [-1]])
    lp.add(lp.constraints(count, low=0), [np.full(count, makespan), ends], [[1], [-1]])
    for edge in problem.edges:
        source, reader, lead = edge.source, edge.reader, 0 if edge.is_barrier else edge.lead
        ready = (ends if edge.is_barrier else starts)[source]
        lp.add(lp.constraints(low=0), [starts[reader], ready, seconds[source]], [1, -1, -lead])
        lp.add(lp.constraints(low=0), [ends[reader], ends[source], seconds[reader]], [1, -1, -edge.tail])
    lp.cost(makespan, 1)
    return lp, chosen
