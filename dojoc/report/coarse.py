"""Fewer slices and points, for outputs of bounded size. Totals and peaks are kept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dojoc.report.description import Run, Slice
from dojort.dtypes import Array

_Timed = TypeVar("_Timed", Run, Slice)


def neighbours(items: Sequence[_Timed], most: int) -> Iterator[Sequence[_Timed]]:
    """At most so many groups, in order. Only short items are grouped."""
    if len(items) <= most:
        yield from ([item] for item in items)
        return
    # Any two groups in a row span more than this, which bounds their number.
    width = 2 * (items[-1].start + items[-1].seconds - items[0].start) / (most - 1) if most > 1 else np.inf
    first = 0
    for at, item in enumerate(items):
        if at > first and item.start + item.seconds - items[first].start > width:
            yield items[first:at]
            first = at
    yield items[first:]


def fewer_slices(slices: Sequence[Slice], most: int) -> Sequence[Slice]:
    return slices if len(slices) <= most else [_merged(group) for group in neighbours(slices, most)]


def _merged(group: Sequence[Slice]) -> Slice:
    if len(group) == 1:
        return group[0]
    start, work = group[0].start, [each.seconds * each.load for each in group]
    seconds, parts = group[-1].start + group[-1].seconds - start, sum(each.parts for each in group)
    load = sum(work) / seconds if seconds else 0.0
    return replace(group[work.index(max(work))], start=start, seconds=seconds, load=load, parts=parts)


def envelope(times: Array, levels: Array, width: float) -> tuple[Array, Array]:
    """A step function with two points in each interval of that width: its highest level there, and its last."""
    if not len(times) or not width:
        return times, levels
    firsts = np.flatnonzero(np.diff(times // width, prepend=-1))
    lasts = np.append(firsts[1:], len(times)) - 1
    moments = np.stack([times[firsts], times[lasts]], axis=1).ravel()
    kept = np.stack([np.maximum.reduceat(levels, firsts), levels[lasts]], axis=1).ravel()
    changes = np.diff(kept, prepend=-1) != 0
    return moments[changes], kept[changes]
