"""Turns runs of ops into timed configurations. Runs that are alike are built, timed and solved once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.codegen.allocation import Allocation, balanced, solved
from dojoc.rdu.codegen.kernels import Catalog, Tiled
from dojoc.rdu.codegen.netlist import Draft, Member, Seat, members_of
from dojoc.rdu.codegen.placement import Placement, placed, routed
from dojort.rdu.clock import time_section
from dojort.rdu.code import Configuration, Load, Tensor

# The solvers run where what they decide takes at least this share of a section's time, on at most so many kernels.
_MATTERS = 0.25
_MOST_ALLOCATED, _MOST_PLACED = 100, 32
_NODES_PER_EFFORT, _WORK_PER_EFFORT = 1, 0.001


@dataclass(frozen=True, eq=False)
class Fitted:
    """A draft whose buffers fit, with a first allocation."""

    draft: Draft
    problem: Allocation
    skipped: list[int]
    picks: list[int]


@dataclass(frozen=True, eq=False)
class Timed:
    configuration: Configuration
    seconds: float
    busiest_link: float  # In seconds
    gap: float = 0.0


@dataclass(frozen=True)
class Run:
    """A run of ops that fits the chip."""

    start: int
    fitted: Fitted
    values: list[Value]  # Of its tensors

    @property
    def stop(self) -> int:
        return self.start + len(self.fitted.draft.members)


class Sections:
    def __init__(self, catalog: Catalog, effort: float) -> None:
        self._catalog, self._floor, self._effort = catalog, catalog.floor, effort
        self._drafts: dict[tuple[Member, ...], Draft] = {}
        self._fitted: dict[tuple[Draft, int], Fitted | None] = {}
        self._timed: dict[Hashable, Timed] = {}
        self.kernels_timed = 0

    def draft(self, start: int, tilings: Sequence[Tiled]) -> tuple[Draft, list[Value]]:
        members, values = members_of(self._catalog, start, tilings)
        draft = self._drafts.get(members) or self._drafts.setdefault(members, Draft(members, self._catalog.ample_bytes))
        return draft, values

    def run(self, start: int, tilings: Sequence[Tiled], store_bytes: int) -> Run | None:
        draft, values = self.draft(start, tilings)
        if (key := (draft, store_bytes)) not in self._fitted:
            machine = self._floor.machine
            found = draft.allocation(self._floor.sites, machine.core.sram - store_bytes, machine.pmu.row_bytes)
            self._fitted[key] = found and Fitted(draft, *found, balanced(found[0]))
        return None if (fitted := self._fitted[key]) is None else Run(start, fitted, values)

    def timed(self, run: Run, tensors: tuple[Tensor, ...], with_solvers: bool = False) -> Timed:
        fitted, kept = run.fitted, self.kept(run.fitted.draft, run.values)
        if (key := (fitted, tensors, kept, with_solvers)) not in self._timed:
            if with_solvers:
                self._timed[key] = self._solved(fitted, self.timed(run, tensors), kept)
            else:
                self._timed[key] = self._time(
                    configured(fitted.draft, self._seats(fitted, fitted.picks), tensors, kept)
                )
        return self._timed[key]

    def kept(self, draft: Draft, values: Sequence[Value]) -> frozenset[int]:
        """The tensors that may stay in their buffers from step to step: the weights of a program's only section."""
        is_all = len(draft.members) == len(self._catalog.graph.ops)
        return frozenset(at for at, value in enumerate(values) if is_all and value in self._catalog.weights)

    def with_routes(self, configuration: Configuration) -> Timed:
        timed = self._time(configuration)
        if timed.busiest_link < _MATTERS * timed.seconds:
            return timed
        return min(timed, self._time(routed(configuration, self._floor)), key=lambda each: each.seconds)

    def _solved(self, fitted: Fitted, first: Timed, kept: frozenset[int]) -> Timed:
        """The ILPs start from the first allocation and the order of the ops. The clock judges their answers."""
        draft, problem, tensors = fitted.draft, fitted.problem, first.configuration.tensors
        count, picks, gap = len(draft.members), fitted.picks, 0.0
        if 1 < count <= _MOST_ALLOCATED and problem.makespan(picks) >= _MATTERS * first.seconds:
            picks, gap = solved(problem, picks, int(self._effort * _NODES_PER_EFFORT))
        tried = [self._seats(fitted, each) for each in (fitted.picks, *[picks] * (picks != fitted.picks))]
        if 2 < count <= _MOST_PLACED and first.busiest_link >= _MATTERS * first.seconds:
            placement = Placement([seat.sites for seat in tried[-1]], draft.flows)
            firsts = placed(placement, self._effort * _WORK_PER_EFFORT)
            tried.append([replace(seat, first_site=site) for seat, site in zip(tried[-1], firsts)])
        timed = (
            self.with_routes(configured(draft, seats, tensors, kept)) for seats in dict.fromkeys(map(tuple, tried))
        )
        return replace(min(timed, key=lambda each: each.seconds), gap=gap if np.isfinite(gap) else 0.0)

    def _seats(self, fitted: Fitted, picks: Sequence[int]) -> list[Seat]:
        """Sites that are left over widen the kernels that hold most, which gives their loads more links."""
        sites = np.array([options[pick] for options, pick in zip(fitted.problem.sites, picks)])
        held = np.array([sum(each) for each in fitted.draft.held], float)
        spare = (self._floor.sites - sites.sum()) * held / max(held.sum(), 1)
        sites += np.minimum(spare, held // self._floor.machine.pmu.row_bytes // 64).astype(int)
        firsts = sites.cumsum() - sites
        return [
            Seat(tuple(member.tiled.menu.parts[skipped + pick].tolist()), int(first), int(count))
            for member, skipped, pick, first, count in zip(fitted.draft.members, fitted.skipped, picks, firsts, sites)
        ]

    def _time(self, configuration: Configuration) -> Timed:
        time = time_section(configuration, self._floor)
        self.kernels_timed += len(configuration.kernels)
        return Timed(configuration, time.seconds, float((time.link_bytes / self._floor.link_rates).max()))


def configured(draft: Draft, seats: Sequence[Seat], tensors: tuple[Tensor, ...], kept: frozenset[int]) -> Configuration:
    nodes = (
        replace(node, once=True) if isinstance(node, Load) and node.tensor in kept and not node.nest.loops else node
        for node in draft.nodes(seats)
    )
    return Configuration(tensors, tuple(nodes))
