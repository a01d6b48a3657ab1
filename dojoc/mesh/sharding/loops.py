"""Gives splits their loops, which overlap transfers with compute and make tiles fit.

A greedy path to ever smaller tiles finds loops for each share of SRAM. Where much time is at stake, a local search then
trades trips between factors, since one early step of the path can leave a tile too thin or padded.
"""

from __future__ import annotations

from functools import cache
from itertools import permutations

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.surroundings import Surroundings
from dojoc.mesh.sharding.tilings import distinct, fewest
from dojoc.plan.mesh import TRIPS
from dojoc.search import tuning
from dojort.dtypes import Array


def with_loops(splits: Tilings, around: Surroundings) -> dict[OpClass, Array]:
    """Each split with the loops that make it fastest within each of a few shares of SRAM."""
    core, first = around.rates.machine.core, Estimates.of(around.table, around.rates, splits)
    shares = tuning.KERNEL_SRAM_SHARES if core.runs_kernels else tuning.SRAM_SHARES
    stops, times, sizes = _paths(first, around, shares[-1] * core.sram)
    limits = np.maximum(np.array(shares)[:, None] * core.sram, sizes[-1])
    fitting = np.where(sizes <= limits[:, None], times, np.inf)
    picks = (fitting <= (1 + tuning.SLIGHT) * fitting.min(axis=1, keepdims=True)).argmax(axis=1)
    split = np.arange(len(first.owners))
    found, seconds = stops[picks, split], times[picks, split]  # Each (share, split)

    is_searched = _are_worth_improving(first, seconds) & np.isfinite(limits)
    improved = found.copy()
    owners = np.broadcast_to(first.owners, picks.shape)
    improved[is_searched] = _improved(around, *(each[is_searched] for each in (owners, found, seconds, limits)))
    # Operands read in place need no loop, however large.
    in_place = [] if core.runs_kernels else [stops[np.where(sizes[0] <= 2 * core.sram, 0, -1), split]]
    offered = np.array([*in_place, *found, *improved])
    return {c: distinct(np.concatenate(offered[:, at, :, : splits[c].shape[2]])) for c, at in first.ranges.items()}


def _paths(first: Estimates, around: Surroundings, smallest_bytes: float) -> tuple[Array, Array, Array]:
    """Each split takes ever smaller tiles, by the steps that cost the least time for the memory that they free.

    Gives (stop, split): the tiling, its seconds and its bytes.
    """
    table, machine, owners, path = around.table, around.rates.machine, first.owners, [first.counts]
    sram, is_local, steps = machine.core.sram, machine.dram.is_local, np.array(tuning.LOOP_STEPS)[:, None, None]
    seconds, memory = ([figure] for figure in _figures(first, around))
    # A toll on each step favours long ones. A systolic array loses too much to the padding that they bring.
    toll = tuning.SLIGHT * (0.5 if machine.matrix.weight_load_cycles else 2)
    active = np.arange(len(owners))
    while active.size:
        counts = path[-1][active]
        block = _blocks(around, owners[active], counts)
        # Tiles that are far too large take long steps.
        length = np.maximum(np.sqrt(memory[-1][active] / sram / 2), 1).astype(np.int64)[:, None]
        length = 2 ** np.log2(length).astype(np.int64) if is_local else length
        trips = fewest(block, counts[:, TRIPS] * length * steps)
        way, row, factor = np.nonzero((trips > counts[:, TRIPS]) & table.is_loopable[:, owners[active]].T)
        trials, split = counts[row], active[row]
        trials[np.arange(len(row)), TRIPS, factor] = trips[way, row, factor]
        trial_seconds, trial_memory = _figures(Estimates(table, around.rates, owners[split], trials), around)
        freed = np.log(memory[-1][split] / trial_memory)
        price = (np.log(trial_seconds / seconds[-1][split]) + toll) / (freed + 1e-9)
        # Far from fitting, a cut that costs nothing yet may leave a tile too thin to reuse what it later streams.
        cut, pads = trips[way, row, factor], block[row, factor] % trips[way, row, factor] > 0
        balancing = (pads / 4 - 1) * freed / np.log(cut / counts[row, TRIPS, factor])
        price = np.where(is_local & (memory[-1][split] > tuning.FAR_TOO_LARGE * sram), balancing, price)
        best = _least_of_each(split, np.where(freed > 0, price, np.inf))
        for history, new in ((path, trials), (seconds, trial_seconds), (memory, trial_memory)):
            history.append(history[-1].copy())
            history[-1][split[best]] = new[best]
        active = split[best]
        active = active[(memory[-1][active] > smallest_bytes) | (seconds[-1] < seconds[-2])[active]]
    return np.array(path), np.array(seconds), np.array(memory)


def _are_worth_improving(first: Estimates, seconds: Array) -> Array:
    """(share, split): whether it would gain much on its class's best, if its loops hid every transfer."""
    ranges = first.ranges
    runs = np.concatenate([np.full(at.stop - at.start, c.runs * len(c.members)) for c, at in ranges.items()])
    starts, lengths = [at.start for at in ranges.values()], [at.stop - at.start for at in ranges.values()]
    best = np.minimum.reduceat(runs * seconds, starts, axis=1)
    gains = np.repeat(best, lengths, axis=1) - runs * first.compute
    return np.asarray(gains > tuning.WORTH_REFINING * best[0].sum())


def _improved(around: Surroundings, owners: Array, counts: Array, seconds: Array, limits: Array) -> Array:
    """Each tiling makes the best of the moves that keep it within its limit of bytes, until none gains."""
    table, moves, active = around.table, _moves(counts.shape[2]), np.arange(len(owners))
    block, is_loopable = _blocks(around, owners, counts), table.is_loopable[:, owners].T
    for _ in range(tuning.LOOP_MOVES):
        before = counts[active, TRIPS]
        trips = fewest(block[active], np.maximum(before * moves, 1).round().astype(np.int64))
        is_moved = (trips != before) & is_loopable[active]
        move, row = np.nonzero((is_moved == (moves != 1)).all(axis=2))
        if not row.size:
            break
        trials, tiling = counts[active[row]], active[row]
        trials[:, TRIPS] = trips[move, row]
        trial_seconds, memory = _figures(Estimates(table, around.rates, owners[tiling], trials), around)
        gains = (memory <= limits[tiling]) & (trial_seconds < (1 - tuning.WORTH_REFINING) * seconds[tiling])
        best = _least_of_each(tiling, np.where(gains, trial_seconds, np.inf))
        active = tiling[best]
        counts[active], seconds[active] = trials[best], trial_seconds[best]
    return counts


@cache
def _moves(factors: int) -> Array:
    """(move, 1, factor): ratios of trips. One factor gets more or fewer, or one gets what another gives up."""
    units = np.eye(factors)
    ways = [*units, *-units, *(more - fewer for more, fewer in permutations(units, 2))]
    return np.array([ratio**way for ratio in tuning.LOOP_RATIOS for way in ways]).reshape(-1, 1, factors)


def _blocks(around: Surroundings, owners: Array, counts: Array) -> Array:
    """(tiling, factor): what one core covers."""
    return np.asarray(-(-around.table.sizes[:, owners].T.astype(np.int64) // (counts[:, 0] * counts[:, 1])))


def _least_of_each(groups: Array, scores: Array) -> Array:
    """The position of each group's lowest score, where that is finite."""
    order = np.lexsort((scores, groups))
    return np.asarray(order[(np.diff(groups[order], prepend=-1) > 0) & np.isfinite(scores[order])])


def _figures(estimates: Estimates, around: Surroundings) -> tuple[Array, Array]:
    # A loop that pads a core's block shifts the layout away from its neighbours'.
    block = np.ceil(estimates.table.sizes[:, estimates.owners] / estimates.spread)
    padding = estimates.tile * estimates.trips - block
    penalty = tuning.SLIGHT * padding.any(axis=0)
    if around.rates.machine.core.runs_kernels:  # It could not share a gathered copy with its neighbours.
        penalty *= tuning.PADDED_KERNEL
    if around.rates.machine.dram.is_local:  # What is shifted off a core comes over the network, not from its own DRAM.
        penalty += np.minimum((padding * (estimates.spread - 1) / block).sum(axis=0), 1)
    return around.seconds(estimates) * (1 + penalty), estimates.least_bytes
