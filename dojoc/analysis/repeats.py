"""Finds the stretches of a sequence that repeat a block, such as a model's layers or the steps of a recurrence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dojort.dtypes import Array

_Key = TypeVar("_Key", bound=Hashable)

_GAPS_TRIED = 12  # The commonest distances between equal items
_MULTIPLES_TRIED = 8  # Of each. Layers that look alike may alternate between masks or weights.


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


def unique_and_inverse(keys: Iterable[_Key]) -> tuple[list[_Key], Array]:
    """The distinct keys in the order of their first appearance, and each key's place among them."""
    numbers: dict[_Key, int] = {}
    places = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    return list(numbers), places


def numbered(keys: Iterable[Hashable]) -> Array:
    """Equal keys get equal numbers."""
    return unique_and_inverse(keys)[1]


def periodic_runs(items: Array, fewest_turns: int = 2) -> list[Periodic]:
    """Runs that do not overlap, in order. Those that leave the fewest items to be written out are taken first."""
    items, found = np.array(items, np.int64), []
    periods = likely_periods(items, fewest_turns)
    while runs := [run for period in periods for run in _runs(items, period, fewest_turns)]:
        runs.sort(key=lambda run: (-run.period * (run.turns - fewest_turns + 1), run))
        for run in runs:
            if items[run.start : run.stop].min() < 0:
                break  # What is left of it may yet beat those that follow.
            found.append(run)
            items[run.start : run.stop] = -1 - np.arange(run.start, run.stop)
    return sorted(found)


def likely_periods(items: Array, fewest_turns: int) -> list[int]:
    """An item that comes once in a block recurs at the block's length, and stands for all the items in between."""
    order = np.argsort(items, kind="stable")
    gaps = Counter(np.diff(order)[np.diff(items[order]) == 0].tolist())
    common = sorted((gap for gap in gaps if gaps[gap] >= fewest_turns - 1), key=lambda gap: -gap * gaps[gap])
    return sorted({gap * times for gap in common[:_GAPS_TRIED] for times in range(1, _MULTIPLES_TRIED + 1)})


def stretches(matches: Array, period: int, fewest_turns: int) -> list[tuple[int, int]]:
    """Where each repeating stretch starts and stops, given whether each item `matches` the one a period later."""
    edges = np.flatnonzero(np.diff(matches, prepend=False, append=False)).reshape(-1, 2)
    is_long = edges[:, 1] - edges[:, 0] >= (fewest_turns - 1) * period
    return [(start, stop + period) for start, stop in edges[is_long].tolist()]


def _runs(items: Array, period: int, fewest_turns: int) -> Iterator[Periodic]:
    for start, stop in stretches(items[period:] == items[:-period], period, fewest_turns):
        yield Periodic(start, period, (stop - start) // period)
