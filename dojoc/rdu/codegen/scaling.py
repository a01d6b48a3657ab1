"""What a kernel's tile takes on each number of sites, so that allocation is a linear choice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import Task, summed_bytes, tile_cost


@dataclass(frozen=True, eq=False)
class Scaling:
    """From the fewest sites to the most, and each faster than the one before."""

    sites: Array
    seconds: Array  # For all of the kernel's tiles
    parts: Array

    def option_on(self, sites: int) -> int:
        """The fastest that needs no more."""
        return int(np.searchsorted(self.sites, sites, "right")) - 1

    def parts_on(self, sites: int) -> tuple[int, ...]:
        return tuple(self.parts[self.option_on(sites)].tolist())


def patch_links(sites: Array, floor: Floor) -> Array:
    """About how many links run side by side through a patch."""
    return np.maximum(np.clip(sites / 4, min(2, floor.height), min(8, floor.height)), 2 * sites / floor.stage_width)


def _middle_rate(sites: Array, floor: Floor) -> Array:
    """Across a patch. The longer it is, the likelier an edge between two tiles lies near its middle."""
    machine, links = floor.machine, patch_links(sites, floor)
    rate, slowest = machine.noc.link_rate, floor.link_rates[:2, :, : floor.stage_width - 1].min(initial=np.inf)
    chance = np.minimum(2 * sites / links / machine.die.columns, 1) * (sites > 1)
    return links / (1 / rate + chance * max(1 / slowest - 1 / rate, 0))


def scaling_of(
    task: Task, splittable: Sequence[bool], firings: int, moved: float, least: float, floor: Floor
) -> Scaling:
    """`moved` bytes enter or leave its patch as it runs, and it takes at `least` so many seconds."""
    machine, array = floor.machine, floor.machine.pcu.lanes * floor.machine.pcu.stages
    parts = np.ones((1, len(task.tile)), int)
    results, cuttable = prod(task.tile[: task.rank]), [f for f, allowed in enumerate(splittable) if allowed]
    longest = sorted(cuttable, key=lambda f: -task.tile[f])
    # A sum is cut along one factor, and only if the result alone cannot keep every array busy.
    summed = [f for f in longest if f >= task.rank][: results < tuning.FULL_ARRAYS * floor.stage_sites * array]
    for factor, ways in zip([f for f in longest if f < task.rank or f in summed], tuning.PCU_CUTS):
        length = task.tile[factor]
        if factor in summed and results >= array:  # Each PCU's part then costs a pass over its sums.
            ways, length = min(ways, tuning.PCU_CUTS[2]), min(length, max(prod(task.tile[task.rank :]) // array, 2))
        counts = _counts(length, ways, floor.stage_sites, machine.pcu.lanes, machine.pcu.stages)
        old, new = np.nonzero(np.outer(parts.prod(axis=1), counts) <= floor.stage_sites)
        parts = parts[old]
        parts[:, factor] = counts[new]
    pcus = parts.prod(axis=1)
    cost = tile_cost(task, parts, machine)
    steps = prod(-(-size // tile) for size, tile in zip(task.sizes[task.rank :], task.tile[task.rank :]))
    if task.defers_epilogue:
        cost = cost.blended(tile_cost(task, parts, machine, is_last=False), 1 / steps)
    crossing = (cost.patch_bytes + summed_bytes(task, parts, results) / steps) / 4  # Its middle, each way
    # Other streams share those links, so a patch slows down before they are full.
    routing = tuning.LINK_HEADROOM * crossing * machine.core.clock / _middle_rate(pcus, floor)
    cycles = np.sqrt(np.hypot((cost.cycles + machine.pcu.issue_cycles) ** 2, routing**2))
    order = np.lexsort((cycles, pcus))
    best = order[np.append(True, np.diff(np.minimum.accumulate(cycles[order])) < 0)]
    sites = np.union1d(pcus[best], _counts(floor.stage_sites, 24, floor.stage_sites, 1, 1))
    best = best[np.searchsorted(pcus[best], sites, "right") - 1]
    sending = moved / (2 * patch_links(sites, floor) * machine.noc.bandwidth)
    seconds = np.maximum(np.maximum(cycles[best] * firings / machine.core.clock, sending), least)
    kept = [0]
    for at, each in enumerate(seconds.tolist()):
        if each < (1 - 2 * tuning.SLIGHT) * seconds[kept[-1]]:
            kept.append(at)
    return Scaling(sites[kept], seconds[kept], parts[best[kept]])


@lru_cache(maxsize=4096)
def _counts(length: int, ways: int, most: int, lanes: int, stages: int) -> Array:
    """Within each of `ways` equal ratios, the count of parts that wastes least of the array's sides."""
    counts = np.arange(1, min(length, most) + 1)
    share = -(-length // counts)
    padded = counts * np.minimum(-(-share // lanes) * lanes, -(-share // stages) * stages)
    padded = np.where(share < min(lanes, stages), counts * share + length // 8, padded)
    bins = np.round(np.log(counts) / np.log(max(counts[-1], 2)) * (ways - 1))
    order = np.lexsort((-counts, padded, bins))
    return np.union1d(counts[order[np.append(True, np.diff(bins[order]) > 0)]], [1, counts[-1]])
