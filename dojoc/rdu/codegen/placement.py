"""Puts a section's kernels in order along the sites, by ILP, and picks each stream's route."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dojoc.search.cpsat import deterministic_solver
from dojort.rdu.code import Buffer, Configuration, Kernel, Node, Store
from dojort.rdu.floor import Floor
from dojort.rdu.traffic import stream_ends
from dojort.rdu.wiring import Wiring

_WEIGHT_STEPS = 100
_ROUTED_SHARE = 0.01  # Lighter streams than this share of the heaviest keep the default route.


@dataclass(frozen=True)
class Placement:
    """Give each kernel a run of sites, for the least sum of bytes x the distance between the runs' middles."""

    sites: Sequence[int]
    flows: Sequence[tuple[int, int, int]]

    def in_order(self, order: Sequence[int]) -> list[int]:
        """Each kernel's first site."""
        firsts = dict(zip(order, np.cumsum([0, *(self.sites[kernel] for kernel in order)]).tolist()))
        return [firsts[kernel] for kernel in range(len(self.sites))]

    def cost(self, firsts: Sequence[int]) -> float:
        middles = [first + sites / 2 for first, sites in zip(firsts, self.sites)]
        return sum(size * abs(middles[source] - middles[reader]) for source, reader, size in self.flows)


def placed(problem: Placement, work: float) -> list[int]:
    """Each kernel's first site. It is no worse than the order of the ops."""
    from ortools.sat.python import cp_model

    start, total = problem.in_order(range(len(problem.sites))), sum(problem.sites)
    model = cp_model.CpModel()
    firsts = [model.new_int_var(0, total - sites, "") for sites in problem.sites]
    model.add_no_overlap([model.new_fixed_size_interval_var(at, n, "") for at, n in zip(firsts, problem.sites)])
    for variable, first in zip(firsts, start):
        model.add_hint(variable, first)
    heaviest, terms = max((size for _, _, size in problem.flows), default=0) or 1, []
    for source, reader, size in problem.flows:  # Distances are doubled, so that middles are whole numbers.
        apart = problem.sites[source] + problem.sites[reader]
        distance = model.new_int_var(apart, 2 * total, "")
        difference = 2 * (firsts[source] - firsts[reader]) + problem.sites[source] - problem.sites[reader]
        model.add(distance >= difference)
        model.add(distance >= -difference)
        terms.append(round(_WEIGHT_STEPS * size / heaviest) * distance)
    model.minimize(sum(terms))
    solver = deterministic_solver(work)
    solver.parameters.linearization_level = 0
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return start
    return min(start, [solver.value(first) for first in firsts], key=problem.cost)


def routed(configuration: Configuration, floor: Floor) -> Configuration:
    """Heaviest first, each stream goes along x or along y first, whichever leaves the links more evenly loaded."""
    wiring, nodes = Wiring(configuration, floor.ranks), list(configuration.nodes)
    streams = sorted(wiring.streams, key=lambda stream: -stream.bytes)
    busy = np.zeros(floor.link_rates.shape)
    for stream in streams:
        if stream.bytes <= _ROUTED_SHARE * streams[0].bytes:
            break
        ends = stream_ends(wiring, stream, floor)
        ways = [
            busy + floor.link_shares(*ends, y_first) * (stream.bytes / floor.link_rates) for y_first in (False, True)
        ]
        y_first = bool((ways[1] ** 4).sum() < (ways[0] ** 4).sum())
        busy = ways[y_first]
        nodes[stream.reader] = _with_buffer(nodes[stream.reader], stream.input, replace(stream.buffer, y_first=y_first))
    return replace(configuration, nodes=tuple(nodes))


def _with_buffer(node: Node, at: int, buffer: Buffer) -> Node:
    if isinstance(node, Store):
        return replace(node, buffer=buffer)
    assert isinstance(node, Kernel)
    return replace(node, inputs=(*node.inputs[:at], replace(node.inputs[at], feed=buffer), *node.inputs[at + 1 :]))
