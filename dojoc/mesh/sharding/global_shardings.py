"""Tilings on which the whole graph agrees, and which no op would choose alone.

A theme gives each side of the mesh to dimensions that run through many ops, such as the tokens or an image's rows, or
only the dies along that side. Nothing then moves along them, and each op cuts its other factors as it likes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from dojoc.analysis.dimension_groups import colours_of
from dojoc.analysis.op_classes import Kind
from dojoc.analysis.profile import Profile
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.tilings import fewest
from dojoc.plan.mesh import FIRST
from dojort.dtypes import Array

_COLOURS, _INNER_FACTORS = 4, 4
_THEMES, _SPLITS = 10, 4  # Those that are tried, and the splits of an op for each
_LEAST_COVERAGE = 0.3  # Of the graph's work
_SRAM_FOR_WEIGHTS = 0.9
_SLIGHT_SHIFT = 0.03  # Of a factor's length


class _Prefix(NamedTuple):
    """The slowest cuts along a side, as (colour, count)."""

    cuts: tuple[tuple[int, int], ...] = ()
    die: int = 0  # Its length, if every part is to have one die


def themed_splits(
    kinds: Sequence[Kind], leads: Mapping[Kind, Sequence[float]], rates: Rates
) -> dict[Kind, list[Array]]:
    """Each kind's best few splits under each of the most promising themes, best first."""
    colours = colours_of(kinds)
    prefixes = [_prefixes(_widespread(colours), length, die) for length, die in zip(rates.sides, rates.shape)]
    named = {colour for side in prefixes for prefix in side for colour, _ in prefix.cuts}
    resident = resident_share(kinds, rates)

    known: dict[Hashable, _Ranking] = {}
    rankings = {}
    for kind in kinds:
        own = tuple(colour if colour in named else -1 for colour in colours[kind])
        if (key := (kind.profile, own)) not in known:
            splits, themes = _splits(kind.profile, own, prefixes, rates)
            estimates = Estimates(kind.profile, rates, splits, leads[kind], will_loop=True)
            seconds = _seconds(estimates, kind.weights, resident)
            known[key] = _Ranking(splits, themes, seconds, estimates.compute, prod(map(len, prefixes)))
        rankings[kind] = known[key]
    totals = np.sum([kind.runs * len(kind.members) * each.seconds for kind, each in rankings.items()], axis=0)
    chosen = np.unique(totals[1:], return_index=True)[1][:_THEMES] + 1
    return {kind: list(map(ranking.best, chosen)) for kind, ranking in rankings.items()}


class _Ranking:
    """An op's splits by theme. The first theme is none at all."""

    def __init__(self, splits: Array, themes: Array, seconds: Array, compute: Array, count: int) -> None:
        order = np.lexsort((seconds, themes))
        self._splits, self._starts = splits[order], np.searchsorted(themes[order], np.arange(count + 1))
        # An op may leave a theme, and then pays for the way there and back.
        self.seconds = np.full(count, 2 * seconds[order[0]] - compute[order[0]])
        np.minimum.at(self.seconds, themes, seconds)

    def best(self, theme: int) -> Array:
        return self._splits[self._starts[theme] : self._starts[theme + 1]][:_SPLITS]


def _widespread(colours: Mapping[Kind, tuple[int, ...]]) -> dict[int, int]:
    """The colours that the most work can be cut along, with their sizes in the heaviest ops, oldest first."""
    work = {kind: kind.runs * len(kind.members) * prod(kind.profile.op.sizes) for kind in colours}
    coverage: Counter[int] = Counter()
    sizes: dict[int, int] = {}
    for kind in sorted(colours, key=work.__getitem__):
        own = {c: size for c, size, can in zip(colours[kind], kind.profile.op.sizes, kind.profile.splittable) if can}
        coverage.update(dict.fromkeys(own, work[kind]))
        sizes |= own
    least = _LEAST_COVERAGE * sum(work.values())
    return {colour: sizes[colour] for colour, covered in sorted(coverage.most_common(_COLOURS)) if covered >= least}


def _prefixes(sizes: Mapping[int, int], length: int, die: int) -> list[_Prefix]:
    found = [_Prefix(), *(_Prefix(((colour, length),)) for colour in sizes if length > 1)]
    if 1 < die < length:
        dies = length // die
        # Half of them are half as far apart.
        found += [_Prefix(((colour, count),), die) for colour in sizes for count in {dies, max(-(-dies // 2), 2)}]
    for (first, size), (second, other) in combinations(sizes.items(), 2):
        counts = [count for count in range(2, min(length // 2, size) + 1) if length // count <= other]
        if counts:
            count = min(reversed(counts), key=lambda n: -(-size // n) * -(-other // (length // n)))
            found.append(_Prefix(((first, count), (second, length // count))))
    return found


def _splits(
    profile: Profile, colours: Sequence[int], prefixes: Sequence[Sequence[_Prefix]], rates: Rates
) -> tuple[Array, Array]:
    """Every way to follow every theme, and the number of each one's theme."""
    (y, y_outer, y_prefix), (x, x_outer, x_prefix) = (
        _side(profile, colours, *each) for each in zip(prefixes, rates.sides)
    )
    down, across = np.indices((len(y), len(x))).reshape(2, -1)
    y, y_outer, x, x_outer = y[down], y_outer[down], x[across], x_outer[across]
    outer, sizes = y_outer * x_outer, np.array(profile.op.sizes, np.int64)
    # An outer factor may be cut further, where that leaves its parts in their places.
    is_shifted = -(-sizes // (y * x)) * y * x > (1 + _SLIGHT_SHIFT) * -(-sizes // outer) * outer
    is_interleaved = (y > y_outer) & (x > 1) | (x > 1) & (x_outer == 1) | (y > 1) & (y_outer == 1)
    kept = ~((outer > 1) & (is_shifted | is_interleaved)).any(axis=1)
    counts = np.stack([y, x, np.ones_like(y), np.where(outer > 1, FIRST, 1)], axis=1)
    return counts[kept], (y_prefix[down] * len(prefixes[1]) + x_prefix[across])[kept]


def _side(profile: Profile, colours: Sequence[int], prefixes: Sequence[_Prefix], length: int) -> tuple[Array, ...]:
    """The cuts along one side, the outer ones among them, and the number of the prefix that each follows."""
    sizes, rows = profile.op.sizes, []
    free = sorted((f for f, can in enumerate(profile.splittable) if can), key=lambda f: -sizes[f])
    factor_of = {colours[f]: f for f in sorted(free, reverse=True)}
    for number, prefix in enumerate(prefixes):
        outer = {factor_of[colour]: count for colour, count in prefix.cuts if colour in factor_of}
        if not prefix.die:
            outer = {f: fewest(sizes[f], count) for f, count in outer.items()}
        room = prefix.die if prefix.die and outer else length // prod(outer.values())
        inner = [f for f in free if f not in outer][:_INNER_FACTORS]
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
    return tuple(np.array(column, np.int64) for column in zip(*rows))


def _seconds(estimates: Estimates, weights: Sequence[int], resident: float) -> Array:
    seconds = estimates.compute + estimates.store_seconds(spilled=False)
    for at in range(len(estimates.operands)):
        share = share_gathered(estimates, at, resident) if at in weights else 1
        seconds = seconds + share * estimates.typical_seconds(at)
    return seconds


def resident_share(kinds: Sequence[Kind], rates: Rates) -> float:
    """The share of every weight that each core has room for."""
    held = [(kind, kind.profile.op.operands[at]) for kind in kinds for at in kind.weights]
    total = sum(len(kind.members) * operand.value.bytes for kind, operand in held if not operand.access.lookups)
    return _SRAM_FOR_WEIGHTS * rates.machine.core.sram / max(total, 1)


def share_gathered(estimates: Estimates, weight: int, resident: float) -> Array:
    """How much of what a core reads of a weight is beyond its room for that weight."""
    operand = estimates.op.operands[weight]
    room = resident * operand.value.bytes * (not operand.access.lookups)
    return np.maximum(1 - room / estimates.operands[weight].tile_bytes, 0)
