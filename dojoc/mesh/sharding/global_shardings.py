"""Tilings on which the whole graph agrees, and which no op would choose alone.

A global sharding gives each side of the mesh, or only the dies along it, to dimensions that run through many ops, such
as the tokens or an image's rows. Nothing then moves along them, and each op cuts its other factors as it likes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from dojoc.analysis.dimension_groups import class_dimension_groups
from dojoc.analysis.op_classes import OpClass
from dojoc.analysis.profile import Profile
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.mesh.sharding.tilings import fewest, rough_seconds
from dojoc.plan.mesh import FIRST
from dojoc.search import tuning
from dojort.dtypes import Array

_ESTIMATED_AT_ONCE = 4000  # Splits. The arrays of more outgrow the processor's cache.

# Splits with their sharding's number, their seconds and their compute, by that number and then best first
_Ranked = dict[OpClass, tuple[Array, Array, Array, Array]]


class _Prefix(NamedTuple):
    """The slowest cuts along a side, as (group, count)."""

    cuts: tuple[tuple[int, int], ...] = ()
    die: int = 0  # Its length, if every part is to have one die


def globally_sharded(facts: StageFacts) -> dict[OpClass, list[Array]]:
    """Each class's best few splits under each of the most promising global shardings, best first."""
    rates, groups = facts.rates, class_dimension_groups(facts.classes)
    prefixes = [_prefixes(_widespread(groups), length, die) for length, die in zip(rates.sides, rates.shape)]
    named = {group for side in prefixes for prefix in side for group, _ in prefix.cuts}
    weights, first = Counter[OpClass](), dict[object, OpClass]()
    like = {}
    for each in facts.classes:
        groups[each] = tuple(group if group in named else -1 for group in groups[each])
        like[each] = first.setdefault((each.profile, each.weights, groups[each]), each)
        weights[like[each]] += each.runs * len(each.members)
    sides = cache(lambda each: [_side(each.profile, groups[each], *side) for side in zip(prefixes, rates.sides)])

    def ranked(classes: Sequence[OpClass], wanted: Array, most: int) -> _Ranked:
        splits, numbers, found = {}, {}, _Ranked()
        for each in classes:
            along_y, along_x = sides(each)
            counts, number = _splits(each.profile, along_y, along_x, wanted.reshape(len(prefixes[0]), -1))
            kept = _best(number, rough_seconds(each.profile, rates, counts, each.weights), most)
            splits[each], numbers[each] = counts[kept], number[kept]
            if each is classes[-1] or sum(map(len, splits.values())) > _ESTIMATED_AT_ONCE:
                found |= best_of(splits, numbers)
                splits = {}
        return found

    def best_of(splits: Tilings, numbers: Mapping[OpClass, Array]) -> _Ranked:
        estimates = Estimates.of(facts.table, rates, splits, will_loop=True, with_leads=True)
        waits = facts.spared(estimates, estimates.typical_seconds)
        seconds, found = estimates.compute + estimates.total(waits), {}
        for each, at in estimates.ranges.items():
            order = _best(numbers[each], seconds[at], tuning.SPLITS_PROPOSED)
            found[each] = splits[each][order], numbers[each][order], seconds[at][order], estimates.compute[at][order]
        return found

    # The first sharding is none at all. An op may leave any other, and then pays for the way there and back.
    totals = np.zeros(prod(map(len, prefixes)))
    heaviest = sorted(weights, key=lambda each: -weights[each] * facts.rough_seconds(each))
    judges = ranked(heaviest[: 4 * tuning.CLASSES_WEIGHED], totals == 0, 2 * tuning.SPLITS_PROPOSED)
    for each, (_, numbers, seconds, compute) in judges.items():
        own = np.full(len(totals), 2 * seconds[0] - compute[0])
        np.minimum.at(own, numbers, seconds)
        totals += weights[each] * own
    chosen = np.unique(totals[1:], return_index=True)[1][: tuning.GLOBAL_SHARDINGS] + 1
    wanted = np.isin(np.arange(len(totals)), [0, *chosen])
    found = ranked(heaviest, wanted, 6 * tuning.SPLITS_PROPOSED)
    by_sharding = {each: [splits[numbers == n] for n in chosen] for each, (splits, numbers, _, _) in found.items()}
    return {each: by_sharding[like[each]] for each in facts.classes}


def _best(numbers: Array, scores: Array, most: int) -> Array:
    """The positions of the lowest scores for each number, in order."""
    order = np.lexsort((scores, numbers))
    return np.asarray(order[np.arange(len(order)) - np.searchsorted(numbers[order], numbers[order]) < most])


def _widespread(groups: Mapping[OpClass, tuple[int, ...]]) -> dict[int, int]:
    """The groups that the most work can be cut along, with their sizes in the heaviest ops, oldest first."""
    work = {each: each.runs * len(each.members) * prod(each.profile.op.sizes) for each in groups}
    coverage: Counter[int] = Counter()
    sizes: dict[int, int] = {}
    for each in sorted(groups, key=work.__getitem__):
        own = {c: size for c, size, can in zip(groups[each], each.profile.op.sizes, each.profile.splittable) if can}
        coverage.update(dict.fromkeys(own, work[each]))
        sizes |= own
    least = sum(work.values()) / 3
    return {
        group: sizes[group] for group, covered in sorted(coverage.most_common(tuning.FACTORS_TRIED)) if covered >= least
    }


def _prefixes(sizes: Mapping[int, int], length: int, die: int) -> list[_Prefix]:
    found = [_Prefix(), *(_Prefix(((group, length),)) for group in sizes if length > 1)]
    if 1 < die < length:
        dies = length // die
        # Half of them are half as far apart.
        found += [_Prefix(((group, count),), die) for group in sizes for count in {dies, max(-(-dies // 2), 2)}]
    for (first, size), (second, other) in combinations(sizes.items(), 2):
        counts = [count for count in range(2, min(length // 2, size) + 1) if length // count <= other]
        if counts:
            count = min(reversed(counts), key=lambda n: -(-size // n) * -(-other // (length // n)))
            found.append(_Prefix(((first, count), (second, length // count))))
    return found


def _splits(profile: Profile, along_y: Sequence[Array], along_x: Sequence[Array], wanted: Array) -> tuple[Array, Array]:
    """Every way to follow each pair of prefixes that is `wanted`, and the number of each one's pair."""
    (y, y_outer, y_prefix), (x, x_outer, x_prefix) = along_y, along_x
    down, across = np.nonzero(wanted[y_prefix][:, x_prefix])
    y, y_outer, x, x_outer = (a.take(at, 1) for a, at in ((y, down), (y_outer, down), (x, across), (x_outer, across)))
    outer, parts, sizes = y_outer * x_outer, y * x, np.array(profile.op.sizes, float)[:, None]
    # An outer factor may be cut further, where that leaves its parts in their places.
    is_shifted = np.ceil(sizes / parts) * parts > (1 + tuning.SURPRISE) * np.ceil(sizes / outer) * outer
    is_interleaved = (y > y_outer) & (x > 1) | (x > 1) & (x_outer == 1) | (y > 1) & (y_outer == 1)
    kept = np.flatnonzero(~((outer > 1) & (is_shifted | is_interleaved)).any(axis=0))
    counts = np.stack([y, x, np.ones_like(y), np.where(outer > 1, FIRST, 1)]).take(kept, -1).transpose(2, 0, 1)
    return counts, (y_prefix[down] * wanted.shape[1] + x_prefix[across])[kept]


def _side(profile: Profile, groups: Sequence[int], prefixes: Sequence[_Prefix], length: int) -> tuple[Array, ...]:
    """The cuts along one side and the outer ones among them, as (factor, cut), and the number of each one's prefix."""
    sizes, rows = profile.op.sizes, []
    free = sorted((f for f, can in enumerate(profile.splittable) if can), key=lambda f: -sizes[f])
    factor_of = {groups[f]: f for f in sorted(free, reverse=True)}
    for number, prefix in enumerate(prefixes):
        outer = {factor_of[group]: count for group, count in prefix.cuts if group in factor_of}
        if not prefix.die:
            outer = {f: fewest(sizes[f], count) for f, count in outer.items()}
        room = prefix.die if prefix.die and outer else length // prod(outer.values())
        inner = [f for f in free if f not in outer][: tuning.FACTORS_TRIED]
        cuts: list[dict[int, int]] = []
        if room > 1:
            # The parts of the outer factors lie where the neighbours' do only if the inner cuts fill the room.
            divisors = [count for count in range(2, room) if room % count == 0]
            cuts += [{f: room if outer else fewest(sizes[f], room)} for f in inner]
            cuts += [{f: room} for f in profile.idle_factors[:1] if outer]
            few = next((count for count in (4, 3, 2, 5) if count in divisors), 0 if outer else 4)
            cuts += [{f: few, g: room // few} for f, g in permutations(inner[:3], 2) if 0 < few < room]
            for f in outer if prefix.die else ():
                cuts += [{f: outer[f] * room}]
                cuts += [{f: outer[f] * count, g: room // count} for count in divisors for g in inner[:2]]
        cuts += [{}] * (not outer or not cuts)
        rows += [
            (*([each.get(f, 1) for f in range(len(sizes))] for each in (outer | cut, outer)), number) for cut in cuts
        ]
    return tuple(np.array(column, np.int64).T for column in zip(*rows))
