"""Which op makes each value of a graph and which read it, as arrays, and so when it takes memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dojoc.ir.graph import Graph, Value
from dojoc.ir.update import base_of
from dojort.dtypes import Array


class Lifetimes(NamedTuple):
    """The first and last part of the graph in which each value is live. One that outlasts steps starts at -1."""

    first: Array
    last: Array
    is_held: Array  # False if it stays within its part, or lies in the place of what it updates
    part_of: Array  # Per op


class Liveness:
    """Values are numbered: each op's result as the op is, and then what is given."""

    def __init__(self, graph: Graph) -> None:
        self.values, self.ops = [*graph.producers, *graph.inputs, *graph.stored], len(graph.ops)
        self.number = {value: at for at, value in enumerate(self.values)}
        # Per operand, op after op
        self.read = self.numbers(operand.value for op in graph.ops for operand in op.operands)
        self.reader = np.repeat(np.arange(self.ops), np.array([len(op.operands) for op in graph.ops], int))
        # Per value, as are the rest: the one in whose place it lies
        self.place = np.arange(len(self.values))
        self.place[self.numbers(each.update for each in graph.state)] = self.numbers(each.value for each in graph.state)
        bases = {op.result: base for op in graph.ops if (base := base_of(op))}
        self.place[self.numbers(bases)] = self.numbers(bases.values())
        self.is_lasting = self.among([*graph.stored, *graph.weight_inputs])
        self.is_output, self.is_result = self.among(graph.outputs.values()), self.among(graph.results)
        self.is_output[self.place[self.is_output]] = True
        self.last_reader = np.full(len(self.values), -1)
        np.maximum.at(self.last_reader, self.read, self.reader)

    def numbers(self, values: Iterable[Value]) -> Array:
        return np.array([self.number[value] for value in values], int)

    def among(self, values: Iterable[Value]) -> Array:
        return np.bincount(self.numbers(values), minlength=len(self.values)) > 0

    def lifetimes(self, cuts: Sequence[int] | None = None) -> Lifetimes:
        """The lifetimes in parts that start at `cuts`, the last of which is the end. By default each op is a part."""
        part_of = np.arange(self.ops) if cuts is None else np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
        first = np.append(part_of, -self.is_lasting[self.ops :].astype(int))
        last = np.maximum(first, np.append(part_of, 0)[self.last_reader])
        last[self.is_lasting | self.is_output] = part_of.max(initial=0)
        numbers = np.arange(len(first))
        is_held = ((last > first) | self.is_output | (numbers >= self.ops)) & (self.place == numbers)
        return Lifetimes(first, last, is_held, part_of)

    def crossing(self, sizes: Array) -> Array:
        """The sum of the sizes of the values that are live at the cut before each op."""
        first, last, is_held, _ = self.lifetimes()
        starts, held = np.where(np.arange(len(first)) < self.ops, first + 1, 0), sizes * is_held
        return (np.bincount(starts, held, self.ops + 2) - np.bincount(last + 1, held, self.ops + 2)).cumsum()[:-2]
