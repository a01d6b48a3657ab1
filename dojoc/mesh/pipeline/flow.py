"""Lays a graph out along its forward pass: every op gets the position of the forward op that it belongs with."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from dojoc.analysis.op_classes import data_inputs
from dojoc.analysis.repeats import likely_periods, numbered
from dojoc.analysis.roles import is_training_step
from dojoc.ir.graph import Graph, Op, Value
from dojoc.mesh.pipeline.batch import SplitGraph
from dojoc.mesh.pipeline.branches import branch_by_branch, branch_ends
from dojort.dtypes import Array


def sources(op: Op) -> list[Value]:
    return [*{operand.value: None for operand in op.operands}]


def signature(op: Op) -> Hashable:
    """Equal for an op and its like in another layer."""
    operands = tuple((operand.value.shape, operand.value.dtype) for operand in op.operands)
    return op.sizes, op.result.shape, op.result.dtype, operands, tuple(step.fn for step in op.body)


def descendants(graph: Graph, roots: Iterable[Value]) -> set[Value]:
    found = set(roots)
    for op in graph.ops:
        if any(operand.value in found for operand in op.operands):
            found.add(op.result)
    return found


class Flow:
    """The `spine` holds the forward ops that depend on the data. Boundary k lies just before its k-th op.

    It takes independent branches in step with each other or, for stages that run `side_by_side`, one after another.
    """

    def __init__(self, split: SplitGraph, side_by_side: bool = False) -> None:
        self.split, self.graph, self.side_by_side = split, split.graph, side_by_side
        graph = split.graph
        self.forward = graph.ancestors(graph.outputs.values()) if is_training_step(graph) else set(graph.producers)
        self._from_data = descendants(graph, data_inputs(graph))
        # What is computed anew for each microbatch
        self.activations = {op.result for op in graph.ops if self._is_activation(op)}

    def _is_activation(self, op: Op) -> bool:
        if self.split.dims:
            return self.split.per_part(op.result)
        return op.result in self._from_data or any(step.fn == "uniform" for step in op.body)

    @cached_property
    def spine(self) -> list[Op]:
        """Farthest from the results first, so that a side branch (the labels) comes just before it is needed."""
        ops = [op for op in self.graph.ops if op.result in self.forward and op.result in self._from_data]
        heights: dict[Value, int] = defaultdict(int)
        for op in reversed(ops):
            for operand in op.operands:
                heights[operand.value] = max(heights[operand.value], heights[op.result] + 1)
        # An op that only updates state or gives a side output has no height to go by: it follows its operands.
        depths: dict[Value, int] = {}
        for op in ops:
            depths[op.result] = 1 + max(depths.get(operand.value, 0) for operand in op.operands)
        main = self.graph.ancestors(sorted(depths, key=depths.__getitem__)[-1:])
        for op in ops:
            if op.result not in main:
                heights[op.result] = min((heights[v] for v in sources(op) if v in depths), default=len(ops))
        ops.sort(key=lambda op: -heights[op.result])
        return branch_by_branch(ops) if self.side_by_side else ops

    @cached_property
    def branch_ends(self) -> Array:
        """The boundaries between large branches, in the flow that is `side_by_side`."""
        return branch_ends(self.spine if self.side_by_side else branch_by_branch(self.spine))

    @cached_property
    def positions(self) -> dict[Value, int]:
        """They never fall along the forward pass, and never rise along the backward pass."""
        graph = self.graph
        positions = {op.result: at for at, op in enumerate(self.spine)}
        for op in reversed(graph.ops):
            if op.result in self.forward and op.result not in positions:
                readers = (reader.result for reader in graph.consumers[op.result])
                positions[op.result] = min((positions[v] for v in readers if v in self.forward), default=0)

        seen: dict[Value | str, list[int]] = defaultdict(list)  # Where the forward pass has each value and layer
        for value, position in sorted(positions.items(), key=lambda item: item[1]):
            op = graph.producers[value]
            keys: list[Value | str] = [value, *sources(op), *op.layers]
            for key in keys:
                seen[key].append(position)
        homes = {state.update: seen[state.value][0] for state in graph.state if state.value in seen}

        backward = [op for op in graph.ops if op.result not in self.forward]
        for op in backward:
            if op.result in self._from_data:
                gradients = (positions[v] for v in sources(op) if v in positions and v not in self.forward)
                limit = min(gradients, default=max(len(self.spine) - 1, 0))
                hints = [seen[v] for v in sources(op) if v in seen] or [seen[n] for n in op.layers[:1] if n in seen]
                position = min((_last_up_to(hint, limit) for hint in hints), default=limit)
                positions[op.result] = homes.get(op.result, position)
        for op in reversed(backward):
            if op.result not in positions:
                first_needed = max if op.result in self.activations else min
                wanted = first_needed((positions[reader.result] for reader in graph.consumers[op.result]), default=0)
                positions[op.result] = homes.get(op.result, wanted)
        return positions

    def crossing_bytes(self, forward_only: bool = False) -> Array:
        """Per boundary, the activations and gradients of one microbatch that pass over it."""
        changes = np.zeros(len(self.spine) + 2)
        for value in self.activations.difference(self.split.totals):
            users = [value, *(op.result for op in self.graph.consumers[value])]
            if at := [self.positions[user] for user in users if user in self.forward or not forward_only]:
                changes[min(at) + 1] += value.bytes
                changes[max(at) + 1] -= value.bytes
        return changes.cumsum()[:-1]

    @cached_property
    def repeats(self) -> list[Array]:
        """For each place within the model's repeated layer, the boundaries at that place. Empty if nothing repeats."""
        kinds = numbered(map(signature, self.spine))
        periods = [period for period in likely_periods(kinds, 2) if 2 * period <= len(kinds)]
        matches = {period: int((kinds[period:] == kinds[:-period]).sum()) for period in periods}
        period = max(matches, key=matches.__getitem__, default=0)
        if not period or matches[period] < max(len(kinds) / 2 - period, period / 2):
            return []
        same = np.flatnonzero(kinds[period:] == kinds[:-period])
        inside = np.arange(max(same[0], 1), min(same[-1] + period + 2, len(kinds)))
        return [inside[place::period] for place in range(min(period, len(inside)))]


def _last_up_to(ascending: Sequence[int], limit: int) -> int:
    at = bisect_right(ascending, limit)
    return ascending[at - 1] if at else limit
