"""Finds the stretches of a sequence that repeat a block, such as a model's layers or the steps of a recurrence."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dojort.dtypes import Array

# A period is the distance between two like items, though not always between neighbours, as when layers alternate.
_LIKES_APART, _PERIODS_TRIED = 4, 24


@dataclass(frozen=True, order=True)
class Periodic:
    """From `start` on, a block of `period` items comes `turns` times."""

    start: int
    period: int
    turns: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns

    def turn(self, number: int) -> range:
        return range(self.start + number * self.period, self.start + (number + 1) * self.period)


def numbered(keys: Iterable[Hashable]) -> Array:
    """Equal keys get equal numbers, in the order of their first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def periodic_runs(items: Array, fewest_turns: int = 2) -> list[Periodic]:
    """Runs that do not overlap, in order. Those that leave the fewest items to be written out are taken first."""
    items, found = np.array(items, np.int64), []
    periods = _likely_periods(items)
    while runs := [run for period in periods for run in _runs(items, period, fewest_turns)]:
        runs.sort(key=lambda run: (-run.period * (run.turns - fewest_turns + 1), run))
        for run in runs:
            if items[run.start : run.stop].min() < 0:
                break  # What is left of it may yet beat those that follow.
            found.append(run)
            items[run.start : run.stop] = -1 - np.arange(run.start, run.stop)
    return sorted(found)


def _likely_periods(items: Array) -> list[int]:
    order = np.argsort(items, kind="stable")
    distances = [
        (order[apart:] - order[:-apart])[items[order[apart:]] == items[order[:-apart]]]
        for apart in range(1, _LIKES_APART + 1)
    ]
    periods, counts = np.unique(np.concatenate(distances), return_counts=True)
    return periods[np.argsort(-counts, kind="stable")[:_PERIODS_TRIED]].tolist()


def _runs(items: Array, period: int, fewest_turns: int) -> Iterator[Periodic]:
    edges = np.flatnonzero(np.diff(items[period:] == items[:-period], prepend=False, append=False))
    starts, turns = edges[::2], (edges[1::2] - edges[::2]) // period + 1
    for start, count in zip(starts[turns >= fewest_turns].tolist(), turns[turns >= fewest_turns].tolist()):
        yield Periodic(start, period, count)
