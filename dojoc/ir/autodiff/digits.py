"""Changes of variables after which an index counts like the digits of a number, and so names no position twice."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from math import gcd

from dojoc.ir.autodiff.summand import Substitution, substitute_index
from dojoc.ir.graph import Shape
from dojort.kernel.access import Index


@dataclass(frozen=True)
class Change:
    """Reaches every old point exactly once, and perhaps points beyond the old factors' ranges."""

    substitution: Substitution
    sizes: Shape

    def apply(self, index: Index) -> Index:
        index = substitute_index(index, self.substitution)
        return replace(index, terms=tuple(term for term in index.terms if self.sizes[term[0]] > 1))


def to_digits(index: Index, sizes: Shape, length: int) -> list[Change] | None:
    """Changes that leave each coefficient positive and a multiple of the next, with room for all lower terms.

    Factors that drop out of the index are the ones to sum over. None if no such changes are found.
    """
    mirrored = {f: Index((), ((f, -1),), sizes[f] - 1) for f, coefficient in index.terms if coefficient < 0}
    changes = [Change(mirrored, sizes)]
    index = changes[0].apply(index)
    for _ in range(len(index.terms) + 1):
        ascending = sorted(index.terms, key=lambda term: term[1])
        clashes = [(a, b) for a, b in pairwise(ascending) if b[1] % a[1] or b[1] < a[1] * sizes[a[0]]]
        if not clashes:
            return changes
        wanted = range(-index.offset, length - index.offset) if len(index.terms) == 2 else None
        one, other = sorted(clashes[0])
        options = [_window(one, other, sizes, wanted), _window(other, one, sizes, wanted)]
        changes.append(min(options, key=lambda change: change.sizes[-1]))
        index, sizes = changes[-1].apply(index), changes[-1].sizes
    return None


def _window(output: tuple[int, int], tap: tuple[int, int], sizes: Shape, wanted: range | None) -> Change:
    """Rewrites `s*o + d*t` as `s*q + r` with r < s, where new factors q, r and u replace o and t.

    With `a*d = 1 + s*b`, the solutions are `t = a*r + s*u` and `o = q - b*r - d*u`. So each position sums only
    the taps that can reach it, and no zeros lie between the outputs. Only positions in `wanted` need be covered.
    """
    (o, stride), (t, dilation) = output, tap
    unit = gcd(stride, dilation)
    s, d = stride // unit, dilation // unit
    a = pow(d, -1, s)
    b = (a * d - 1) // s
    first, last = 0, s * (sizes[o] - 1) + d * (sizes[t] - 1)
    if wanted is not None:
        first, last = max(first, -(-wanted.start // unit)), min(last, (wanted.stop - 1) // unit)

    def tap_range(shift: int) -> range:
        return range(-(a * (shift + s - 1) // s), (sizes[t] - 1 - a * shift) // s + 1)

    # Counting r from the first position spares a crop afterwards, but may take one more tap.
    shift = min(first % s, 0, key=lambda shift: len(tap_range(shift)))
    taps, first_q = tap_range(shift), (first - shift) // s
    q, r, u = range(len(sizes), len(sizes) + 3)
    substitution = {
        t: Index((), ((r, a), (u, s)), a * shift + s * taps.start),
        o: Index((), ((q, 1), (r, -b), (u, -d)), first_q - b * shift - d * taps.start),
    }
    remaining = (1 if factor in (o, t) else size for factor, size in enumerate(sizes))
    return Change(substitution, (*remaining, max((last - shift) // s + 1 - first_q, 1), s, len(taps)))
