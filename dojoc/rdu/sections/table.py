"""The time of every run of ops as a section, under one proposal. Cutting the ops is then a shortest path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from math import isfinite

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from dojoc.analysis.liveness import Lifetimes
from dojoc.rdu.codegen.configure import Configurer, Fitted
from dojoc.rdu.codegen.homes import STORE, Homes
from dojoc.rdu.codegen.kernels import Catalog
from dojoc.rdu.prepare import Prepared
from dojoc.rdu.sections.costs import Costs, Edges
from dojoc.rdu.sections.estimate import Estimates
from dojoc.search import tuning
from dojort.dtypes import Array

Cuts = tuple[int, ...]  # Where each section starts, and then the end

_NEVER = 1e6  # Seconds: a path takes such a run only if there is no other


class Division:
    """One way to divide the ops among the ranks, with all that its proposals share."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.catalog, floor = prepared, (catalog := Catalog(prepared)), prepared.floor
        self.count, self.configurer = len(catalog.form_of), Configurer(catalog)
        self.homes = Homes(prepared.graph, catalog.liveness, prepared.sharding.dims, floor)
        self.crossing = catalog.liveness.crossing(self.homes.sizes)
        self.spare = floor.stages * sum(floor.capacity(space, 0) for space in floor.spaces) - self.crossing
        self.costs = cache(lambda room, is_fine: Costs(catalog, self.edges, catalog.schemes(room, is_fine)))

    @cached_property
    def edges(self) -> Edges:
        return Edges(self.catalog)

    def total(self, seconds: Sequence[float]) -> float:
        return sum(seconds) + self.prepared.floor.machine.socket.start_seconds(len(seconds)) * len(seconds)


@dataclass(frozen=True)
class Proposal:
    division: Division
    mapping: str
    store_share: float
    is_fine: bool = False  # With more sizes of tile
    cuts: Cuts | None = None  # That the tensors' homes are guessed from. By default each op is a section.
    by_bytes: bool = False  # Whether the homes are chosen without regard to lifetimes

    @property
    def store_bytes(self) -> int:
        machine = self.division.prepared.floor.machine
        return int(machine.core.sram * self.store_share) // machine.pmu.row_bytes * machine.pmu.row_bytes

    @cached_property
    def spaces(self) -> Array:
        division, stages = self.division, self.division.prepared.floor.stages
        lifetimes = division.catalog.liveness.lifetimes(self.cuts)
        evenly = division.homes.stages(np.arange(division.count) * stages // division.count)
        return self.spaces_for(lifetimes, evenly)

    def spaces_for(self, lifetimes: Lifetimes, stages: Array) -> Array:
        return self.division.homes.spaces(
            lifetimes, stages, self.store_bytes, self.mapping == "temporal", self.by_bytes
        )


class RunTable:
    def __init__(self, proposal: Proposal) -> None:
        self.proposal, self._division, floor = proposal, proposal.division, proposal.division.prepared.floor
        self._local_bytes = floor.machine.core.sram - proposal.store_bytes
        self._costs = self._division.costs(self._local_bytes * floor.stage_sites, proposal.is_fine)
        self._prices = self._division.edges.prices(proposal.spaces)
        in_store = self._division.catalog.liveness.crossing(self._division.homes.sizes * (proposal.spaces == STORE))
        self._free_store = (floor.stages * floor.capacity("pmu", proposal.store_bytes) - in_store).clip(0)  # Per cut
        self._spilling = 1 / floor.memory_rate(floor.spaces[1]) / floor.stages  # Seconds a byte
        self._reconfiguration, self._rows = floor.machine.socket.reconfiguration, dict[int, Estimates]()
        self._runs = self._estimated(
            range(self._division.count), 2 if proposal.mapping == "temporal" else tuning.SHORT_SECTION
        )
        self._measured: dict[int, float] = {}  # By class of run
        self._fixed = {"temporal": self._single_ops, "spatial": self._longest_runs}.get(proposal.mapping, tuple)()
        if not self._fixed:
            self._lengthen()
        self.solve(1.0)

    def solve(self, weight: float, is_learning: bool = False) -> None:
        """Finds the cheapest `cuts` and their `seconds`. An untimed run counts as `weight` times its estimate.

        While it `is_learning`, such a run also shares the errors of timed ones.
        """
        if self._fixed:
            self.cuts, self.seconds = self._fixed, weight * self.predicted(self._fixed)
            return
        (seconds, before), cuts = self._shortest_paths(weight, is_learning), [self._division.count]
        while cuts[-1]:
            cuts.append(int(before[cuts[-1]]))
        self.cuts, self.seconds = tuple(cuts[::-1]), float(seconds[-1]) - self._reconfiguration * (len(cuts) == 2)

    def predicted(self, cuts: Cuts) -> float:
        return self._division.total([self.least(*run) for run in pairwise(cuts)])

    def least(self, start: int, stop: int) -> float:
        return float(self._by_scheme(start, stop).min())

    def correct(self, start: int, stop: int, seconds: float, timed_in: RunTable) -> None:
        """One run's time stands for its class, as in the repeats of a layer. Other tables are taken to err alike."""
        # Another division has other ops, and may have more.
        if timed_in._division is not self._division or (number := self._runs.class_of(start, stop - start)) < 0:
            return
        if timed_in is self:
            self._measured[number] = seconds
        elif isfinite(theirs := timed_in.least(start, stop)):
            self._measured.setdefault(number, seconds * self.least(start, stop) / theirs)

    def candidates(self, start: int, stop: int) -> Iterator[tuple[float, Fitted]]:
        """Under each scheme with which these ops fit, from the least estimate on."""
        catalog, estimates, found = self._division.catalog, self._by_scheme(start, stop), set[Fitted]()
        subgraph = catalog.segment(start, stop).subgraph
        for scheme in estimates.argsort(kind="stable").tolist():
            if np.isinf(estimates[scheme]) and stop - start > 2:
                return
            tilings = catalog.tilings(subgraph, self._costs.schemes[scheme])
            fitted = self._division.configurer.fitted(subgraph, tilings, self.proposal.store_bytes)
            if fitted and fitted not in found:
                found.add(fitted)
                yield float(estimates[scheme]), fitted

    def _estimated(self, starts: Sequence[int], longest: int) -> Estimates:
        runs = Estimates(self._costs, self._prices, self._local_bytes, np.array(starts))
        while len(runs.alive) and runs.length < longest:
            runs.grow()
        return runs

    def _by_scheme(self, start: int, stop: int) -> Array:
        if self._runs.class_of(start, stop - start) >= 0:
            return self._runs.of(start, stop - start)
        if start not in self._rows or self._rows[start].length < stop - start:
            self._rows[start] = self._estimated([start], stop - start)
        return self._rows[start].of(0, stop - start)

    def _shortest_paths(self, weight: float, is_learning: bool = False) -> tuple[Array, Array]:
        """To each cut: the seconds, and the cut before."""
        count, (starts, lengths, classes, seconds, (stored, on_chip)) = self._division.count, self._runs.all()
        seconds *= weight
        if is_learning:
            seconds *= self._errors(classes, lengths, seconds)
        seconds[list(self._measured)] = list(self._measured.values())
        seconds = seconds[classes] * np.where(stored[classes] > self._division.spare[starts], _NEVER**0.5, 1)
        # A section holds its inputs and its results at once. What then overflows the store pushes as much out to DRAM.
        seconds += (on_chip[classes] - self._free_store[starts]).clip(0) * self._spilling
        edges = (np.minimum(seconds, _NEVER * lengths**2) + self._reconfiguration + 1e-18, (starts, starts + lengths))
        return dijkstra(sparse.csr_matrix(edges, (count + 1, count + 1)), indices=0, return_predecessors=True)

    def _errors(self, classes: Array, lengths: Array, seconds: Array) -> Array:
        """Per class, what its `seconds` are likely to be out by. Timed runs of about its length say most."""
        if not (timed := [at for at, each in self._measured.items() if isfinite(each + seconds[at])]):
            return np.ones(len(seconds))
        length_of, errors = np.zeros(len(seconds), int), np.log([self._measured[at] / seconds[at] for at in timed])
        length_of[classes] = lengths - 1
        apart = np.log2(np.arange(1, lengths.max() + 1)[:, None] / (length_of[timed] + 1))
        likeness = np.exp(-((apart / tuning.LIKE_LENGTHS) ** 2))
        return np.exp(likeness @ errors / (likeness.sum(axis=1) + 1))[length_of]

    def _lengthen(self) -> None:
        """Runs that start where least crosses the cut go on growing, for as long as they keep up with short ones."""
        runs, reach, crossing = self._runs, tuning.SHORT_SECTION // 2, self._division.crossing
        if len(runs.alive):
            # It is the least before or after, since it grows as activations pile up and shrinks as they are used.
            least = np.lib.stride_tricks.sliding_window_view(np.pad(crossing, reach, "edge"), reach + 1).min(axis=1)
            runs.keep((crossing <= np.maximum(least[:-reach], least[reach:]))[runs.alive])
            seconds = self._shortest_paths(1.0)[0]
        while len(runs.alive) and runs.length < tuning.LONG_SECTION:
            latest = runs.grow()
            runs.keep(latest <= tuning.CONTENDER * (seconds[runs.alive + runs.length] - seconds[runs.alive]))

    def _single_ops(self) -> Cuts:
        """A reduction that was taken out of an op stays with it."""
        joined = set(self._division.catalog.liveness.numbers(self._division.prepared.totals).tolist())
        return tuple(at for at in range(self._division.count + 1) if at == 0 or at not in joined)

    def _longest_runs(self) -> Cuts:
        cuts = [0]
        while (start := cuts[-1]) < self._division.count:
            fitting = (length for length in self._lengths(start) if any(self.candidates(start, start + length)))
            cuts.append(start + next(fitting, 1))
        return tuple(cuts)

    def _lengths(self, start: int) -> Iterator[int]:
        """Of runs that are estimated to fit, from the longest down by a few ops at a time."""
        runs, row = self._runs, start
        if start in runs.alive:
            runs, row = self._rows.setdefault(start, self._estimated([start], self._division.count)), 0
        lengths = [length for length in range(1, runs.length + 1) if np.isfinite(runs.of(row, length)).any()]
        while lengths:
            yield lengths[-1]
            del lengths[len(lengths) * 15 // 16 :]
