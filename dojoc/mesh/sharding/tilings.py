"""The tilings of one op that are worth considering."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import combinations
from typing import TypeVar

import numpy as np

from dojoc.analysis.profile import Profile
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.rates import Rates
from dojoc.plan.mesh import FIRST, ORDER, ROWS, TRIPS
from dojort.dtypes import Array
from dojort.mesh.split import Split

# The seconds that an op's transfers add to each of its tilings
Waits = Callable[[Estimates], Array]

Counts = TypeVar("Counts", int, Array)

_FACTORS_TRIED = 5


def best_splits(profile: Profile, rates: Rates, allowed: Sequence[bool], weights: Collection[int], most: int) -> Array:
    """Promising cuts across the mesh, as (split, row, factor): the best for each choice of factors per side."""
    counts = all_splits(profile.op.sizes, tuple(allowed), rates.rows, rates.columns)
    chosen: dict[int, None] = {}
    for scores in standalone_seconds(Estimates(profile, rates, counts), weights):
        chosen |= dict.fromkeys(best_of_each_pattern(counts, scores, most).tolist())
    return counts[list(chosen)]


def best_of_each_pattern(counts: Array, scores: Array, most: int) -> Array:
    """The positions of the lowest scores, of which no two cut the same factors along the same sides."""
    order = np.argsort(scores, kind="stable")[:2000]
    pattern = (counts[order, :2] > 1).reshape(len(order), -1) @ 2.0 ** np.arange(2 * counts.shape[2])
    _, firsts = np.unique(pattern, return_index=True)
    return order[np.sort(firsts)[:most]]


def standalone_seconds(estimates: Estimates, weights: Collection[int]) -> list[Array]:
    """Guesses that ignore the op's neighbours: with its `weights` in place, and (if it has any) gathered."""
    moves = [estimates.typical_seconds(operand) for operand in range(len(estimates.operands))]
    stored = estimates.store_seconds(spilled=False)
    guesses = []
    for free in [weights, ()] if weights else [()]:
        moving = stored + sum(seconds for operand, seconds in enumerate(moves) if operand not in free)
        overlap = np.minimum(estimates.compute, np.maximum(moving - estimates.latency * len(moves), 0))
        guesses.append(estimates.compute + moving - overlap / 2)
    return guesses


def all_splits(sizes: tuple[int, ...], allowed: tuple[bool, ...], rows: int, columns: int) -> Array:
    y, x = (_side_cuts(sizes, allowed, length) for length in (rows, columns))
    counts: Array = np.ones((len(y), len(x), ROWS, len(sizes)), np.int64)
    counts[:, :, 0], counts[:, :, 1] = y[:, None], x[None]
    counts = counts.reshape(len(y) * len(x), ROWS, len(sizes))
    counts[:, 1] = fewest(-(-np.array(sizes, np.int64) // counts[:, 0]), counts[:, 1])
    return counts


@lru_cache(maxsize=1024)
def _side_cuts(sizes: tuple[int, ...], allowed: tuple[bool, ...], length: int) -> Array:
    """Ways to share one side of the mesh: among no, one or two factors."""
    factors = sorted((f for f in range(len(sizes)) if allowed[f]), key=lambda f: -sizes[f])[:_FACTORS_TRIED]
    cuts: list[dict[int, int]] = [{}]
    powers = [2**power for power in range(1, length.bit_length())]
    for f in factors:
        cuts += [{f: count} for count in (length, *powers, 3 * length // 4, length // 2)]
    for f, g in combinations(factors, 2):
        for count in {*powers, 3, 5, sizes[f], length // sizes[g]}:
            if 2 <= count <= min(length // 2, sizes[f]):
                cuts.append({f: count, g: length // count})
    table = np.array([[max(cut.get(f, 1), 1) for f in range(len(sizes))] for cut in cuts], np.int64)
    return distinct(fewest(np.array(sizes, np.int64), table))


def fewest(sizes: Counts, counts: Counts) -> Counts:
    """The fewest parts that are no larger than those of `counts`."""
    return -(-sizes // -(-sizes // counts))


def unlooped(counts: Array) -> Array:
    splits = counts.copy()
    splits[:, TRIPS] = 1
    return distinct(splits)


def distinct(rows: Array) -> Array:
    return rows[list({row.tobytes(): at for at, row in enumerate(rows)}.values())]


def across_mesh(profile: Profile, rates: Rates, allowed: Sequence[bool]) -> Array:
    """The split that cuts the largest allowed factor over as much of the mesh as it can fill, if there is one."""
    sizes = np.array(profile.op.sizes, np.int64)
    counts = np.ones((int(any(allowed)), ROWS, len(sizes)), np.int64)
    if any(allowed):
        factor = np.argmax(sizes * allowed)
        counts[:, 1, factor] = columns = fewest(sizes[factor], np.array(rates.columns))
        counts[:, 0, factor] = fewest(-(-sizes[factor] // columns), np.array(rates.rows))
    return counts


def widened(profile: Profile, rates: Rates, allowed: Sequence[bool], split: Array) -> Array:
    """`split`, and those that cut one of its factors twice as finely along a side that has room."""
    found = [split]
    for side, length in enumerate((rates.rows, rates.columns)):
        for factor in np.flatnonzero(np.array(allowed, bool) & (2 * split[0] * split[1] <= profile.op.sizes)):
            if 2 * split[side].prod() <= length:
                found.append(split.copy())
                found[-1][side, factor] *= 2
    return np.array(found)


def following(profile: Profile, allowed: Sequence[bool], operand: int, layouts: Sequence[Split]) -> Array:
    """The splits under which the op reads `operand` where it lies in each of `layouts`, or as nearly as it can."""
    sizes, access = profile.op.sizes, profile.op.operands[operand].access
    counts = np.ones((len(layouts), ROWS, len(sizes)), np.int64)
    slowest = np.zeros((len(layouts), 2, len(sizes)))
    for index in access.indexes:
        factors = [f for f, _ in sorted(index.terms, key=lambda term: -abs(term[1])) if allowed[f]]
        for row, layout, strides in zip(counts, layouts, slowest):
            for axis in layout.axes if factors else ():
                if axis.factor in index.dims:
                    factor = next((f for f in factors if row[0, f] * row[1, f] < sizes[f]), factors[0])
                    side = int(axis.side == "x")
                    row[side, factor] *= axis.count
                    strides[side, factor] = max(strides[side, factor], axis.stride)
    # A factor is outer if the owners' cut of it is slower than that of one which the op would put before it.
    ordered = slowest[..., list(profile.mesh_order)]
    fastest_so_far = np.minimum.accumulate(np.where(ordered > 0, ordered, np.inf), axis=-1)
    counts[:, ORDER, list(profile.mesh_order)] = np.where((ordered > fastest_so_far).any(axis=1), FIRST, 1)
    return counts


def leading(profile: Profile, allowed: Sequence[bool], reader: Profile, operand: int, splits: Array) -> Array:
    """The splits that leave the op's result where each of a reader's `splits` wants it."""
    sizes = profile.op.sizes
    counts = np.ones((len(splits), ROWS, len(sizes)), np.int64)
    for index in reader.op.operands[operand].access.indexes:
        if dims := [dim for dim in index.dims if allowed[dim]]:
            counts[:, :2, dims[0]] = splits[:, :2, [factor for factor, _ in index.terms]].prod(axis=2)
            counts[:, ORDER, dims[0]] = splits[:, ORDER, [factor for factor, _ in index.terms]].prod(axis=1)
    return counts


def with_loops(profile: Profile, rates: Rates, splits: Array, waits: Waits, shares: Sequence[float]) -> Array:
    """Each split with the loops that make it fastest within each of the descending `shares` of SRAM."""
    sram = rates.machine.core.sram
    factors = np.flatnonzero(profile.loopable)
    moves = np.ones((2 * len(factors), ROWS, splits.shape[2]), np.int64)
    moves[np.arange(len(moves)), TRIPS, np.tile(factors, 2)] = np.repeat([2, 3], len(factors))
    path, which = [splits], np.arange(len(splits))
    seconds, memory = ([figure] for figure in _looped_figures(profile, rates, splits, waits))
    # A toll on each step favours long ones. A systolic array loses too much to the padding that they bring.
    toll = 0.005 if rates.machine.matrix.weight_load_cycles else 0.02
    improving = len(moves) > 0
    while improving:
        trials = _trimmed(profile, (path[-1][:, None] * moves).reshape(-1, *splits.shape[1:]))
        figures = _looped_figures(profile, rates, trials, waits)
        trial_seconds, trial_memory = (figure.reshape(len(splits), -1) for figure in figures)
        # Take the step that costs the least time for the memory that it frees.
        freed = np.log(memory[-1][:, None] / trial_memory)
        price = np.where(freed > 0, (np.log(trial_seconds / seconds[-1][:, None]) + toll) / (freed + 1e-9), np.inf)
        best = price.argmin(axis=1)
        steps = np.isfinite(price[which, best])
        path.append(np.where(steps[:, None, None], trials[which * len(moves) + best], path[-1]))
        seconds.append(np.where(steps, trial_seconds[which, best], seconds[-1]))
        memory.append(np.where(steps, trial_memory[which, best], memory[-1]))
        improving = (steps & ((memory[-1] > shares[-1] * sram) | (seconds[-1] < seconds[-2]))).any()
    counts, times, sizes = np.array(path), np.array(seconds), np.array(memory)
    picks = []
    for share in shares:
        fitting = np.where(sizes <= np.maximum(share * sram, sizes[-1]), times, np.inf)
        picks.append(counts[(fitting <= 1.01 * fitting.min(axis=0)).argmax(axis=0), which])
    # Operands that are read in place need no loop, however large they are.
    return distinct(np.concatenate([splits[sizes[0] <= 2 * sram], *picks]))


def _trimmed(profile: Profile, counts: Array) -> Array:
    counts[:, TRIPS] = fewest(-(-np.array(profile.op.sizes) // (counts[:, 0] * counts[:, 1])), counts[:, TRIPS])
    return counts


def typical_waits(weights: Collection[int], estimates: Estimates) -> Array:
    """When nothing is known of the op's neighbours."""
    machine, seconds = estimates.rates.machine, estimates.store_seconds(spilled=False)
    for at, (operand, stream) in enumerate(zip(estimates.op.operands, estimates.operands)):
        streamed = at in weights or operand.value.bytes > machine.cores * machine.core.sram / 4
        seconds = seconds + (estimates.dram_seconds(stream) if streamed else estimates.typical_seconds(at))
    return seconds


def _looped_figures(profile: Profile, rates: Rates, counts: Array, waits: Waits) -> tuple[Array, Array]:
    estimates = Estimates(profile, rates, counts)
    seconds = estimates.compute + waits(estimates)
    # A loop that pads a core's block shifts the layout away from its neighbours'.
    block = np.ceil(np.array(profile.op.sizes)[:, None] / (estimates.y * estimates.x))
    is_padded = (block % estimates.trips > 0).any(axis=0)
    penalty = 0.01 * is_padded
    if rates.machine.dram.is_local:  # What is shifted off a core comes over the network, instead of from its own DRAM.
        shifted = -block % estimates.trips * (estimates.y * estimates.x - 1) / block
        penalty = penalty + np.minimum(shifted.sum(axis=0), 1)
    return seconds * (1 + penalty), estimates.least_bytes


def cheapest(profile: Profile, rates: Rates, splits: Array, free: Collection[int], most: int) -> Array:
    """The `most` of `splits` that look fastest when the operands in `free` need no transfer."""
    if len(splits) <= most:
        return splits
    scores = standalone_seconds(Estimates(profile, rates, splits), free)[0]
    return splits[np.argsort(scores, kind="stable")[:most]]
