"""Cuts a chain into pipeline stages, for the least `sum(t) + (microbatches - 1) * max(t)`.

Of stages that run side by side, only the critical path counts in the sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf

import numpy as np

from dojoc.mesh.pipeline.branches import Reads
from dojoc.search import tuning
from dojort.dtypes import Array


@dataclass(frozen=True)
class Chain:
    work: Array  # Seconds per link of the chain
    transfer: Array  # Seconds per boundary, the two ends included, paid by the stages on both sides
    microbatches: int
    held: Array  # Bytes per link that its stage must keep
    room: float  # For a stage. Where no cuts keep within it, those that come closest are taken.
    reads: Reads = ()  # If left out, each link reads the one before it.

    def critical_share(self, cuts: Sequence[int]) -> float:
        """Of the work, on the longest path. A link waits for those that it reads, and for its own stage."""
        ends: list[float] = []
        for at, own in enumerate(self.reads):
            awaited = own if at == 0 or at in cuts else [*own, at - 1]
            ends.append(self.work[at] + max((ends[source] for source in awaited), default=0))
        return float(max(ends) / self.work.sum()) if ends else 1.0

    def excess(self, cuts: Sequence[int]) -> float:
        return max(float(np.add.reduceat(self.held, [0, *cuts]).max()) - self.room, 0.0)

    def seconds(self, cuts: Sequence[int]) -> float:
        bounds = np.array([0, *cuts, len(self.work)])
        times = np.add.reduceat(self.work, bounds[:-1]) + self.transfer[bounds[:-1]] + self.transfer[bounds[1:]]
        return float(self.critical_share(cuts) * times.sum() + (self.microbatches - 1) * times.max())


def choose_cuts(chain: Chain, stages: int, repeats: Sequence[Array]) -> list[int]:
    """Prefers cuts that all come from one of `repeats`."""
    inner = np.arange(1, len(chain.work))
    groups = np.array_split(inner, min(len(inner), max(tuning.MOST_BOUNDARIES, 4 * stages)))
    free = best_cuts(chain, stages, np.array([group[chain.transfer[group].argmin()] for group in groups]))
    alike = [best_cuts(chain, stages, allowed) for allowed in repeats if stages > 3 and len(allowed) >= stages - 1]
    best = min(alike, key=lambda cuts: (chain.excess(cuts), chain.seconds(cuts)), default=free)
    return best if chain.seconds(best) <= tuning.ALIKE_ALLOWANCE * chain.seconds(free) else free


def cuts_at_branches(chain: Chain, stages: int, ends: Array) -> list[int]:
    """At the `ends` of branches. With more stages than those give, the longest are cut further."""
    if len(ends) >= stages - 1:
        return best_cuts(chain, stages, ends)
    bounds = np.array([0, *ends, len(chain.work)])
    work, counts = np.add.reduceat(chain.work, bounds[:-1]), np.ones(len(ends) + 1, int)
    for _ in range(stages - len(counts)):
        counts[(work / counts * (counts < np.diff(bounds))).argmax()] += 1
    cuts = ends.tolist()
    for (start, end), count in zip(pairwise(bounds.tolist()), counts.tolist()):
        transfer = chain.transfer[start : end + 1]
        own = Chain(chain.work[start:end], transfer, chain.microbatches, chain.held[start:end], chain.room)
        cuts += [start + cut for cut in (choose_cuts(own, count, ()) if count > 1 else ())]
    return sorted(cuts)


def best_cuts(chain: Chain, stages: int, allowed: Array) -> list[int]:
    """Exact: the least sum under a limit on the slowest stage, by branch and bound over that limit."""
    bounds = np.array([0, *allowed, len(chain.work)])
    before, transfer = np.concatenate([[0], chain.work.cumsum()])[bounds], chain.transfer[bounds]
    times = (before + transfer)[None, :] - (before - transfer)[:, None]
    times[np.tril_indices(len(bounds))] = inf

    held = np.concatenate([[0], chain.held.cumsum()])[bounds]
    sizes = np.where(times < inf, held[None, :] - held[:, None], inf)
    times[sizes > max(chain.room, _least_maximum(sizes, stages))] = inf
    limits = np.unique(times[(times >= _least_maximum(times, stages)) & (times < inf)])

    best, best_path = inf, []
    ranges = [(0, len(limits) - 1, 0.0), (0, 0, 0.0)]  # With a floor under the sums that these limits allow
    while ranges:
        low, high, floor = ranges.pop()
        if low > high or floor + (chain.microbatches - 1) * limits[low] >= best * (1 - 1e-9):
            continue
        path = _shortest_path(np.where(times <= limits[high], times, inf), stages)
        taken = times[path[:-1], path[1:]]
        if (seconds := taken.sum() + (chain.microbatches - 1) * taken.max()) < best:
            best, best_path = seconds, path
        high = int(np.searchsorted(limits, taken.max())) - 1
        if high >= low:
            middle = (low + high) // 2
            ranges += [(middle + 1, high, taken.sum()), (low, middle, taken.sum())]
    return [int(bounds[at]) for at in best_path[1:-1]]


def slowest_shares(work: Array, most: int, repeats: Sequence[Array]) -> Array:
    """About what `choose_cuts` leaves the slowest of 1, 2, ... `most` stages, as a share of all the `work`."""
    before = np.cumsum([0, *work]) / work.sum()

    def least(allowed: Array) -> Array:
        at = before[[0, *allowed, len(work)]]
        slowest, found = at, [at[-1]]  # Of so many stages, up to each boundary
        for _ in range(min(most, len(at)) - 1):
            # The last stage is best cut where it is about as slow as the slowest before it.
            cuts = (slowest + at).searchsorted(at) - [[0], [1]]
            slowest = np.maximum(slowest[cuts.clip(0)], at - at[cuts.clip(0)]).min(axis=0)
            found.append(slowest[-1])
        return np.pad(found, (0, most - len(found)), "edge")

    free = least(np.arange(1, len(work), len(work) // tuning.MOST_BOUNDARIES + 1))
    alike = np.min([np.full(most, inf), *map(least, repeats[:: len(repeats) // 4 + 1])], axis=0)
    return np.where((np.arange(most) >= 3) & (alike <= tuning.ALIKE_ALLOWANCE * free), alike, free)


def _least_maximum(costs: Array, steps: int) -> float:
    """Over all paths of so many steps, the least that the dearest step can cost."""
    dearest = costs[0]
    for _ in range(steps - 1):
        dearest = np.maximum(dearest[:, None], costs).min(axis=0)
    return float(dearest[-1])


def _shortest_path(times: Array, steps: int) -> list[int]:
    """From the first boundary to the last, in exactly so many steps."""
    sums, origins = times[0], []
    for _ in range(steps - 1):
        through = sums[:, None] + times
        origins.append(through.argmin(axis=0))
        sums = through.min(axis=0)
    path = [len(times) - 1]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    return [0, *reversed(path)]
