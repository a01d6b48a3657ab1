"""Gives splits their loops, which overlap transfers with compute and make tiles fit."""

from __future__ import annotations

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.surroundings import Surroundings
from dojoc.mesh.sharding.tilings import distinct, fewest, joined, unlooped
from dojoc.plan.mesh import TRIPS
from dojoc.search import tuning
from dojort.dtypes import Array


def with_loops(splits: Tilings, around: Surroundings) -> dict[OpClass, Array]:
    """Each split with the loops that make it fastest within each of a few shares of SRAM."""
    machine = around.rates.machine
    # Halving a tile first frees nothing, since it then has two buffers, and a third pads.
    thirds, quarters = np.array([2, 3]), np.array([2, 3, 4])
    looped = _down_paths(splits, around, quarters if machine.core.runs_kernels else thirds)
    if machine.dram.is_local and not machine.core.runs_kernels:
        # Padding shifts a block off the DRAM that holds it. Neither path is always the better, so both are offered.
        shifted = {each: unlooped(rows) for each in looped if len(rows := _shifted(each, looped[each]))}
        others = _down_paths(shifted, around, quarters) if shifted else {}
        looped |= {each: joined(looped[each], others[each]) for each in others}
    return looped


def _shifted(of: OpClass, tilings: Array) -> Array:
    """Those whose loops pad a factor that is cut among cores."""
    spread = tilings[:, 0] * tilings[:, 1]
    block = -(-np.array(of.profile.op.sizes, np.int64) // spread)
    return np.asarray(tilings[((block % tilings[:, TRIPS] > 0) & (spread > 1)).any(axis=1)])


def _down_paths(splits: Tilings, around: Surroundings, steps: Array) -> dict[OpClass, Array]:
    """Each split takes ever smaller tiles, by the `steps` that cost the least time for the memory that they free."""
    table, sram = around.table, around.rates.machine.core.sram
    runs_kernels, is_local = around.rates.machine.core.runs_kernels, around.rates.machine.dram.is_local
    shares = tuning.SRAM_SHARES[1:3] if runs_kernels else tuning.SRAM_SHARES  # A kernel has the SRAM to itself.
    first = Estimates.of(table, around.rates, splits)
    owners, path = first.owners, [first.counts]
    seconds, memory = ([figure] for figure in _figures(first, around))
    # A toll on each step favours long ones. A systolic array loses too much to the padding that they bring.
    toll = tuning.SLIGHT * (0.5 if around.rates.machine.matrix.weight_load_cycles else 2)
    active = np.arange(len(owners))
    while active.size:
        counts = path[-1][active]
        block = -(-table.sizes[:, owners[active]].T.astype(np.int64) // (counts[:, 0] * counts[:, 1]))
        # Tiles that are far too large take long steps.
        length = np.maximum(np.sqrt(memory[-1][active] / sram / 2), 1).astype(np.int64)[:, None]
        length = 2 ** np.log2(length).astype(np.int64) if is_local else length
        trips = fewest(block, counts[:, TRIPS] * length * steps[:, None, None])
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
        price = np.where(freed > 0, price, np.inf)
        order = np.lexsort((price, split))
        best = order[(np.diff(split[order], prepend=-1) > 0) & np.isfinite(price[order])]
        for history, new in ((path, trials), (seconds, trial_seconds), (memory, trial_memory)):
            history.append(history[-1].copy())
            history[-1][split[best]] = new[best]
        active = split[best]
        active = active[(memory[-1][active] > shares[-1] * sram) | (seconds[-1] < seconds[-2])[active]]

    stops, times, sizes = np.array(path), np.array(seconds), np.array(memory)
    # Operands read in place need no loop, however large.
    picks = [] if runs_kernels else [np.where(sizes[0] <= 2 * sram, 0, len(path) - 1)]
    for share in shares:
        fitting = np.where(sizes <= np.maximum(share * sram, sizes[-1]), times, np.inf)
        picks.append((fitting <= (1 + tuning.SLIGHT) * fitting.min(axis=0)).argmax(axis=0))
    chosen = stops[np.array(picks), np.arange(len(owners))]
    return {
        each: distinct(np.concatenate(chosen[:, at, :, : splits[each].shape[2]])) for each, at in first.ranges.items()
    }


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
