"""A choice problem as plain arrays: pick one option per node, for the least time within the memory rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from dojort.dtypes import Array
from dojort.machine.topology import expand_ranges

Picks = list[int]


@dataclass(frozen=True)
class Table:
    """Costs that depend on one node's option, or on two nodes'. Options with the same key share an entry."""

    nodes: tuple[int, ...]  # The reader comes last
    keys: tuple[Array, ...]  # Per node, each option's position in the arrays
    seconds: Array  # Infinite for what is forbidden
    passing: Array  # Bytes of SRAM, which count in the rows that name this table
    lasting: Array  # Bytes of SRAM, which count in every row


@dataclass(frozen=True)
class Problem:
    options: tuple[int, ...]  # How many each node has
    tables: tuple[Table, ...]
    rows: sparse.csc_array  # (moment, table): how many of that table's passing buffers are alive
    capacity: float

    @cached_property
    def flat(self) -> Flat:
        return Flat(self.options, self.tables)

    def seconds(self, picks: Picks) -> float:
        return float(self.flat.seconds[self.flat.entries(picks)].sum())

    def usage(self, picks: Picks) -> Array:
        """Bytes in each row."""
        entries = self.flat.entries(picks)
        return np.asarray(self.rows @ self.flat.passing[entries] + self.flat.lasting[entries].sum())

    def fits(self, picks: Picks) -> bool:
        return bool(self.usage(picks).max(initial=0) <= self.capacity)

    def within(self, capacity: float) -> Problem:
        twin = replace(self, capacity=capacity)
        vars(twin)["flat"] = self.flat
        return twin


class Flat:
    """All the tables end to end. An *end* joins a table to one of its nodes, and a *link* an end to one option."""

    def __init__(self, options: Sequence[int], tables: Sequence[Table]) -> None:
        self.first_option = np.cumsum([0, *options])
        self.first_entry = np.cumsum([0, *(table.seconds.size for table in tables)])
        self.seconds, self.passing, self.lasting = (
            np.concatenate([np.zeros(0), *(getattr(table, figure).ravel() for table in tables)])
            for figure in ("seconds", "passing", "lasting")
        )
        ends = [
            (number, node, length, prod(table.seconds.shape[side + 1 :]), len(table.nodes))
            for number, table in enumerate(tables)
            for side, (node, length) in enumerate(zip(table.nodes, table.seconds.shape))
        ]
        self.table, self.node, self.keys, self.stride, self.degree = np.array(ends, np.int64).reshape(-1, 5).T
        self.key = np.concatenate([np.zeros(0, np.int64), *(keys for table in tables for keys in table.keys)])
        self.option, self.end = expand_ranges(self.first_option[self.node], np.array(options, np.int64)[self.node])
        self.first_link = np.searchsorted(self.end, np.arange(len(ends)))

    def steps(self, picks: Sequence[int]) -> Array:
        """Per end, how far its node's pick moves within the table."""
        return np.asarray(self.key[self.first_link + np.array(picks, np.int64)[self.node]] * self.stride)

    def entries(self, picks: Sequence[int]) -> Array:
        """The entry that the picks choose in each table."""
        moved = np.bincount(self.table, self.steps(picks), len(self.first_entry) - 1)
        return np.asarray(self.first_entry[:-1] + moved.astype(np.int64))


def greedy(problem: Problem, start: Picks, foresight: bool = False) -> Picks:
    """From a `start` that fits, gives each node in turn its cheapest option that still fits.

    A node counts only what it pays for its own operands; with `foresight`, also what its readers pay, as they stand.
    """
    flat, rows = problem.flat, problem.rows.toarray()
    picks, usage, entries, steps = list(start), problem.usage(start), flat.entries(start), flat.steps(start)
    is_own = np.diff(flat.table, append=-1) != 0
    order = flat.node.argsort(kind="stable")
    for node, ends in enumerate(np.split(order, flat.node[order].searchsorted(np.arange(1, len(picks))))[: len(picks)]):
        if (options := problem.options[node]) > 1:
            tables = flat.table[ends]
            moves = flat.key[flat.first_link[ends, None] + np.arange(options)] * flat.stride[ends, None]
            choices = (entries[tables] - steps[ends])[:, None] + moves
            seconds = flat.seconds[choices if foresight or len(ends) == 1 else choices[is_own[ends]]].sum(axis=0)
            added = rows[:, tables] @ flat.passing[choices] + flat.lasting[choices].sum(axis=0)
            trials = added + (usage - added[:, picks[node]])[:, None]
            fits = trials.max(axis=0, initial=0) <= problem.capacity
            fits[picks[node]] = True
            picks[node] = pick = int(np.where(fits, seconds, np.inf).argmin())
            usage, entries[tables], steps[ends] = trials[:, pick], choices[:, pick], moves[:, pick]
    return picks
