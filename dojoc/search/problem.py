"""The sharding problem as plain arrays: pick one option per node, for the least time within the memory rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dojort.dtypes import Array

Picks = list[int]


@dataclass(frozen=True)
class Table:
    """Costs that depend on one node's option, or on two nodes'. Options with the same key share an entry."""

    nodes: tuple[int, ...]  # The reader comes last
    keys: tuple[Array, ...]  # Per node, each option's position in the arrays
    seconds: Array  # Infinite for what is forbidden
    passing: Array  # Bytes of SRAM, which count in the rows that name this table
    lasting: Array  # Bytes of SRAM, which count in every row

    def entry(self, picks: Sequence[int], varied: int | None = None) -> tuple[Array, ...]:
        """Indexes the arrays at `picks`, or at every option of the node `varied`."""
        return tuple(keys if node == varied else keys[picks[node]] for node, keys in zip(self.nodes, self.keys))


@dataclass(frozen=True)
class Problem:
    options: tuple[int, ...]  # How many each node has
    tables: tuple[Table, ...]
    rows: sparse.csc_array  # (moment, table): how many of that table's passing buffers are alive
    capacity: float

    def seconds(self, picks: Picks) -> float:
        return float(sum(table.seconds[table.entry(picks)] for table in self.tables))

    def usage(self, picks: Picks) -> Array:
        """Bytes in each row."""
        passing = np.array([table.passing[table.entry(picks)] for table in self.tables])
        return self.rows @ passing + sum(table.lasting[table.entry(picks)] for table in self.tables)

    def fits(self, picks: Picks) -> bool:
        return bool(self.usage(picks).max(initial=0) <= self.capacity)

    @cached_property
    def tables_of(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for number, table in enumerate(self.tables):
            for node in table.nodes:
                found[node].append(number)
        return found


def greedy(problem: Problem, start: Picks, foresight: bool = False) -> Picks:
    """From a `start` that fits, gives each node in turn its cheapest option that still fits.

    A node counts only what it pays for its own operands; with `foresight`, also what its readers pay, as they stand.
    """
    picks, usage = list(start), problem.usage(start)
    for node, options in enumerate(problem.options):
        numbers = problem.tables_of[node]
        seconds, lasting, passing = np.zeros(options), np.zeros(options), np.zeros((len(numbers), options))
        for at, table in enumerate(problem.tables[number] for number in numbers):
            entries = table.entry(picks, node)
            if foresight or table.nodes[-1] == node or len(numbers) == 1:
                seconds += table.seconds[entries]
            lasting += table.lasting[entries]
            passing[at] = table.passing[entries]
        added = problem.rows[:, numbers] @ passing + lasting
        trials = usage[:, None] + added - added[:, [picks[node]]]
        picks[node] = int(np.where(trials.max(axis=0) <= problem.capacity, seconds, np.inf).argmin())
        usage = trials[:, picks[node]]
    return picks
