"""Turns runs of ops into timed configurations. Runs that are alike are built, timed and solved once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from dojoc.rdu.codegen.allocation import Allocation, balanced, solved, staged
from dojoc.rdu.codegen.kernels import Catalog, Subgraph, Tiled
from dojoc.rdu.codegen.netlist import Netlist, Patch
from dojoc.rdu.codegen.placement import Placement, placed, routed, site_points
from dojoc.search import tuning
from dojort.rdu.clock import time_section
from dojort.rdu.code import Configuration, Space, Tensor
from dojort.rdu.floor import Floor


@dataclass(frozen=True, eq=False)
class Fitted:
    """A netlist whose buffers fit, with a first allocation."""

    netlist: Netlist
    problem: Allocation
    picks: list[int]


@dataclass(frozen=True, eq=False)
class Timed:
    configuration: Configuration
    seconds: float
    link_seconds: float  # Of the busiest
    memory_seconds: dict[Space, float]  # For which each DRAM works
    heaviest: int  # The node that moves most to or from DRAM
    seconds_after_heaviest: float


class Clock:
    def __init__(self, floor: Floor) -> None:
        self.floor, self.kernels_timed = floor, 0

    def timed(self, configuration: Configuration) -> Timed:
        floor, time = self.floor, time_section(configuration, self.floor)
        self.kernels_timed += len(configuration.kernels)
        busy: dict[Space, float] = {
            s: time.memory_bytes[s] / floor.memory_rate(s) / floor.stages for s in floor.spaces[1:]
        }
        link_seconds, heaviest = float((time.link_bytes / floor.link_rates).max()), int(time.by_node[0].argmax())
        left = time.seconds - float(time.schedule.ends(heaviest)[-1])
        return Timed(configuration, time.seconds, link_seconds, busy, heaviest, left)

    def with_routes(self, timed: Timed) -> Timed:
        if timed.link_seconds < tuning.MATTERS * timed.seconds:
            return timed
        return min(timed, self.timed(routed(timed.configuration, self.floor)), key=lambda each: each.seconds)


class Configurer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._floor, self.clock = catalog, catalog.floor, Clock(catalog.floor)
        self.netlist, self.fitted, self.timed = cache(self._netlist), cache(self._fitted), cache(self._timed)

    def _netlist(self, subgraph: Subgraph, tilings: tuple[Tiled, ...]) -> Netlist:
        return Netlist(subgraph, tilings, self._catalog.ample_bytes)

    def _fitted(self, subgraph: Subgraph, tilings: tuple[Tiled, ...], store_bytes: int) -> Fitted | None:
        if any(at >= 0 and subgraph.forms[at].updated_dim is not None for each in subgraph.sources for at in each):
            return None  # An update streams only its rows, so its readers must wait for a later section.
        floor, netlist = self._floor, self.netlist(subgraph, tilings)
        problem = netlist.allocation(floor, floor.machine.core.sram - store_bytes)
        socket = floor.machine.socket
        problem = problem and staged(problem, floor.stages, netlist.flows_between(socket), socket.bandwidth)
        return Fitted(netlist, problem, balanced(problem)) if problem else None

    def _timed(self, fitted: Fitted, tensors: tuple[Tensor, ...]) -> Timed:
        return self.clock.timed(fitted.netlist.configured(self._patches(fitted, fitted.picks), tensors))

    def solved(self, fitted: Fitted, best: Timed, effort: float) -> tuple[Timed, float]:
        """The solvers start from the first allocation and the order of the ops. The clock judges their answers.

        With the section come the seconds that another allocation could save at most, by the allocation's own model.
        """
        problem, picks, tensors = fitted.problem, fitted.picks, best.configuration.tensors
        is_solved, bound = effort > 0 and 1 < len(picks) <= tuning.MOST_SOLVED, problem.bound

        def gains(patches: Sequence[Patch]) -> bool:
            nonlocal best
            before, configuration = best, fitted.netlist.configured(patches, tensors)
            if configuration != best.configuration:
                best = min(best, self.clock.timed(configuration), key=lambda each: each.seconds)
            return best is not before

        if is_solved and problem.makespan(picks) >= tuning.MATTERS * best.seconds:
            least = fitted.netlist.memory_seconds(tensors, self._floor)
            problem = replace(problem, seconds=list(map(np.maximum, problem.seconds, least)))
            better, bound = solved(problem, picks, int(effort))
            picks = better if gains(self._patches(fitted, better)) else picks
        if is_solved and best.link_seconds >= tuning.MATTERS * best.seconds:
            gains(list(self._placed(fitted, self._patches(fitted, picks), int(effort))))
        return best, max(problem.makespan(picks) - max(bound, *best.memory_seconds.values()), 0.0)

    def _patches(self, fitted: Fitted, picks: Sequence[int]) -> list[Patch]:
        """Sites that are left over widen the kernels that hold most, which gives their loads more links."""
        floor, netlist, patches = self._floor, fitted.netlist, list[Patch]()
        for stage, own in fitted.problem.by_stage():
            sites = np.array([fitted.problem.sites[kernel][picks[kernel]] for kernel in own])
            parts = [netlist.tilings[kernel].scaling.parts_on(count) for kernel, count in zip(own, sites)]
            held = np.array([sum(netlist.held[kernel]) for kernel in own], float)
            spare = (floor.stage_sites - sites.sum()) * held / max(held.sum(), 1)
            sites += np.minimum(spare, held // floor.machine.pmu.row_bytes // 64).astype(int)
            patches += map(Patch, parts, (stage * floor.stage_sites + sites.cumsum() - sites).tolist(), sites.tolist())
        return patches

    def _placed(self, fitted: Fitted, patches: Sequence[Patch], rounds: int) -> Iterator[Patch]:
        """Within each stage. The sites that no kernel has are one more patch."""
        floor, flows = self._floor, fitted.netlist.flows
        for stage, own in fitted.problem.by_stage():
            sites = [patches[kernel].sites for kernel in own]
            inside = flows[(flows[:, 0] >= own.start) & (flows[:, 1] < own.stop)] - [own.start, own.start, 0]
            problem = Placement(site_points(floor), np.array([*sites, floor.stage_sites - sum(sites)]), inside)
            firsts = (placed(problem, rounds) + stage * floor.stage_sites).tolist()
            yield from (replace(patches[kernel], first_site=first) for kernel, first in zip(own, firsts))
