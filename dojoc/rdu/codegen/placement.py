"""Gives a section's kernels their places on the floor, and picks each stream's route."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from math import factorial

import numpy as np

from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.rdu.code import Configuration, Kernel, Store
from dojort.rdu.floor import Floor, legs, link_shares
from dojort.rdu.traffic import stream_ends
from dojort.rdu.wiring import Wiring


@dataclass(frozen=True)
class Placement:
    """Give each kernel a patch, for the least sum of bytes x the distance between the patches' centres in x and y.

    Patches are runs of a curve that winds over the floor, so they waste no site, and their order decides their places.
    """

    points: Array  # (site, x or y)
    sites: Array  # Per kernel
    flows: Array  # Rows of (kernel, kernel, bytes)

    def firsts(self, orders: Array) -> Array:
        """Each kernel's first site, for each order."""
        sizes, firsts = self.sites[orders], np.empty_like(orders)
        np.put_along_axis(firsts, orders, sizes.cumsum(axis=-1) - sizes, axis=-1)
        return firsts

    def costs(self, orders: Array) -> Array:
        firsts, (sources, readers, sizes) = self.firsts(orders), self.flows.T
        sums, firsts = np.pad(self.points.cumsum(axis=0), [(1, 0), (0, 0)]).T, firsts.T.copy()
        centres = ((each[firsts + self.sites[:, None]] - each[firsts]) / self.sites.clip(1)[:, None] for each in sums)
        return sizes.astype(float) @ sum(abs(each[sources] - each[readers]) for each in centres)


def site_points(floor: Floor) -> Array:
    """Of one stage. The edge between two tiles counts as far as its slower links make it."""
    rows, columns = np.divmod(floor.pcus[: floor.stage_sites], floor.width)
    east, south = (np.append(0, (1 / rates).cumsum()) for rates in (floor.link_rates[0, 0], floor.link_rates[2, :, 0]))
    return np.c_[east[columns], south[rows]]


def placed(problem: Placement, rounds: int) -> Array:
    """Each kernel's first site. From the order of the ops, each round makes the move that gains most."""
    order = np.arange(len(problem.sites))
    for _ in range(rounds):
        orders = order[_moves(len(order))]
        order = orders[(costs := problem.costs(orders)).argmin()]
        if costs.min() >= (1 - tuning.SLIGHT) * costs[0]:
            break
    return problem.firsts(order)


@cache
def _moves(count: int) -> Array:
    """First none. A stretch of the order is reversed or rotated by one, or one of a few kernels is permuted."""
    same = list(range(count))
    window = max(size for size in range(1, count + 1) if factorial(size) * (count - size + 1) <= tuning.MOST_CHOICES)
    changes: list[tuple[int, Sequence[int]]] = []
    for first in range(count - window + 1):
        changes += [(first, each) for each in permutations(same[first : first + window])]
        for stretch in (same[first:stop] for stop in range(first + window + 1, count + 1)):
            changes += [
                (first, each) for each in (stretch[::-1], stretch[1:] + stretch[:1], stretch[-1:] + stretch[:-1])
            ]
    return np.array([[*same[:first], *each, *same[first + len(each) :]] for first, each in changes])


def routed(configuration: Configuration, floor: Floor) -> Configuration:
    """Heaviest first, each stream goes along x or along y first, whichever leaves the links more evenly loaded."""
    wiring, nodes = Wiring(configuration, floor.ranks), list(configuration.nodes)
    streams, busy = sorted(wiring.streams, key=lambda stream: -stream.bytes), np.zeros(floor.link_rates.shape)
    for stream in (stream for stream in streams if stream.bytes > tuning.SLIGHT * streams[0].bytes):
        own, seconds = legs(*stream_ends(wiring, stream, floor)), stream.bytes / floor.link_rates
        ways = [busy + sum(link_shares(*leg, y_first) for leg in own) * seconds for y_first in (False, True)]
        y_first = bool((ways[1] ** 4).sum() < (ways[0] ** 4).sum())
        busy, buffer, node = ways[y_first], replace(stream.buffer, y_first=y_first), nodes[stream.reader]
        if isinstance(node, Store):
            nodes[stream.reader] = replace(node, buffer=buffer)
        elif isinstance(node, Kernel):
            inputs = (replace(each, feed=buffer) if at == stream.input else each for at, each in enumerate(node.inputs))
            nodes[stream.reader] = replace(node, inputs=tuple(inputs))
    return replace(configuration, nodes=tuple(nodes))
