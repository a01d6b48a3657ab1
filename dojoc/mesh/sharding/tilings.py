"""The splits of one op across the mesh, as arrays of (split, row, factor)."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import combinations
from typing import TypeVar

import numpy as np

from dojoc.analysis.profile import Profile
from dojoc.mesh.sharding.op_table import masks
from dojoc.mesh.sharding.rates import Rates
from dojoc.plan.mesh import FIRST, ORDER, ROWS, TRIPS
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.mesh.split import Split

Counts = TypeVar("Counts", int, Array)


def promising_splits(
    profile: Profile, rates: Rates, allowed: tuple[bool, ...], most: int, free: Collection[int] = ()
) -> Array:
    """The `most` splits that look fastest when the operands in `free` need no transfer."""
    cuts = _all_cuts(profile.op.sizes, allowed, rates.rows, rates.columns)
    if len(cuts) > most:
        scores = rough_seconds(profile, rates, cuts, free)
        cuts = cuts[np.union1d(np.argpartition(scores, most)[:most], best_of_each_pattern(cuts, scores, most // 4))]
    return np.concatenate([cuts, np.ones((len(cuts), ROWS - 2, cuts.shape[2]), np.int64)], axis=1)


def cheapest(profile: Profile, rates: Rates, splits: Array, free: Collection[int], most: int) -> Array:
    if len(splits) <= most:
        return splits
    return splits[np.argsort(rough_seconds(profile, rates, splits, free), kind="stable")[:most]]


def rough_seconds(profile: Profile, rates: Rates, splits: Array, free: Collection[int] = ()) -> Array:
    """A tile's work at peak, half of its bytes on one link, and a latency. Far cheaper than an estimate."""
    op, core, work = profile.op, rates.machine.core, profile.work
    cuts = np.ascontiguousarray(splits[:, :2].transpose(1, 2, 0), float)
    spread = cuts[0] * cuts[1]
    points = np.exp(_term_masks(profile) @ np.log(np.ceil(np.array(op.sizes)[:, None] / spread)))
    per_byte = 0.5 / min(rates.port, rates.y, rates.x)
    weights = [
        *(issues / core.vector_lanes / core.vector_slots / core.clock for issues in work.vector.values()),
        *(2 * rates.machine.cores / rates.machine.peak_flops(dot.dtype) for dot in work.matmuls),
        *(per_byte * operand.value.dtype.bytes * (at not in free) for at, operand in enumerate(op.operands)),
    ]
    sums = (spread[op.rank :] > 1).any(axis=0) * per_byte * profile.partial_dtype.bytes
    latency = rates.latency(*cuts.prod(axis=1))
    return np.asarray(np.array(weights) @ points[:-1] + sums * points[-1] + latency * (sums > 0) + latency / 2)


@lru_cache(maxsize=4096)
def _term_masks(profile: Profile) -> Array:
    op, work = profile.op, profile.work
    dots = [(*dot.batch, *dot.rows, *dot.columns, *dot.depth) for dot in work.matmuls]
    return masks([*work.vector, *dots, *op.operand_factors, range(op.rank)], len(op.sizes)).T.astype(float)


def best_of_each_pattern(counts: Array, scores: Array, most: int) -> Array:
    """The positions of the lowest scores, of which no two cut the same factors along the same sides."""
    weighed = min(4 * tuning.SPLITS_WEIGHED, len(scores))
    low = np.flatnonzero(scores <= np.partition(scores, weighed - 1)[weighed - 1])
    order = low[scores[low].argsort(kind="stable")[:weighed]]
    pattern = (counts[order, :2] > 1).reshape(len(order), -1) @ 2.0 ** np.arange(2 * counts.shape[2])
    _, firsts = np.unique(pattern, return_index=True)
    return order[np.sort(firsts)[:most]]


@lru_cache(maxsize=512)
def _all_cuts(sizes: tuple[int, ...], allowed: tuple[bool, ...], rows: int, columns: int) -> Array:
    """(split, side, factor)"""
    y, x = (_side_cuts(sizes, allowed, length) for length in (rows, columns))
    left = np.ceil(np.array(sizes) / y)[:, None]
    cuts = np.empty((len(y), len(x), 2, len(sizes)), np.int32)
    cuts[:, :, 0], cuts[:, :, 1] = y[:, None], np.ceil(left / np.ceil(left / x))
    return cuts.reshape(len(y) * len(x), 2, len(sizes))


@lru_cache(maxsize=1024)
def _side_cuts(sizes: tuple[int, ...], allowed: tuple[bool, ...], length: int) -> Array:
    """Ways to share one side of the mesh: among no, one or two factors."""
    factors = sorted((f for f in range(len(sizes)) if allowed[f]), key=lambda f: -sizes[f])[: tuning.FACTORS_TRIED + 1]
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


def joined(*tilings: Array) -> Array:
    return distinct(np.concatenate(tilings))


def across_mesh(profile: Profile, rates: Rates, allowed: Sequence[bool]) -> Array:
    """The split that cuts the largest allowed factor over as much of the mesh as it can fill, if there is one."""
    sizes = np.array(profile.op.sizes, np.int64)
    counts = np.ones((int(any(allowed)), ROWS, len(sizes)), np.int64)
    if any(allowed):
        factor = np.argmax(sizes * allowed)
        counts[:, 1, factor] = columns = fewest(sizes[factor], np.array(rates.columns))
        counts[:, 0, factor] = fewest(-(-sizes[factor] // columns), np.array(rates.rows))
    return counts


def along_each_factor(profile: Profile, rates: Rates, allowed: Sequence[bool]) -> Array:
    """No cut at all, and the splits that give the mesh to one factor. What that cannot fill goes to the next."""
    factors = [factor for factor, size in enumerate(profile.op.sizes) if allowed[factor] and size > 1]
    counts = np.ones((len(factors) + 1, ROWS, len(profile.op.sizes)), np.int64)
    for at, split in enumerate(counts[1:]):
        for side, length in enumerate(rates.sides):
            for factor in factors[at : at + 2]:
                split[side, factor] = fewest(-(-profile.op.sizes[factor] // split[:2, factor].prod()), length)
                length //= split[side, factor]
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


def filling(profile: Profile, rates: Rates, allowed: Sequence[bool], splits: Array) -> Array:
    """The splits that give all the room which one of `splits` leaves to a further factor."""
    found = [splits]
    for split in splits:
        room = np.array(rates.sides) // split[:2].prod(axis=1)
        is_free = np.array(allowed, bool) & (split[0] * split[1] == 1) & (room.prod() <= np.array(profile.op.sizes))
        for factor in np.flatnonzero(is_free):
            found.append(split[None].copy())
            found[-1][0, :2, factor] = room
    return joined(*found)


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
