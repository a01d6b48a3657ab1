"""What a step must move to or from DRAM, whatever its plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from math import prod

from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import profiles_of
from dojoc.analysis.roles import is_training_step, roles_of
from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.ir.update import base_of


class Traffic:
    """`in_sram` names the tensors that a pinned plan keeps out of DRAM."""

    def __init__(self, graph: Graph, in_sram: Collection[str]) -> None:
        self._profiles, self.held = profiles_of(graph), weights_of(graph) | {state.value for state in graph.state}
        self._in_sram = in_sram
        self._shares_read = cache(lambda of: [_share_read(of.executed.op, at) for at in range(len(of.op.operands))])
        self._shares: dict[Value, float] = defaultdict(float)
        for op in graph.ops:
            for operand, share in zip(op.operands, self._shares_read(self._profiles[op.result])):
                self._shares[operand.value] = max(self._shares[operand.value], share)
        read = {value for value, share in self._shares.items() if share == 1}
        for op in graph.ops:  # What is read of a cache, but for its new rows, was there before the step.
            if (base := base_of(op)) and base in self.held:
                new = self._profiles[op.result].executed.op.result.size / max(op.result.size, 1)
                self._shares[base] = max(self._shares[base], self._shares[op.result] - new)
        read |= {base for op in graph.ops if op.result in read and (base := base_of(op))}
        written = {op.result for op in graph.ops if base_of(op) is None}
        self.inputs, self.outputs = (
            {value for value in ports if value.name not in in_sram}
            for ports in ((read - self.held).intersection(graph.inputs), written.intersection(graph.outputs.values()))
        )
        self._read_twice = sum(value.bytes for value in self._read_before_and_after_the_loss(graph, written))
        self._rewritten = sum(
            s.value.bytes for s in graph.state if s.update in written and s.update not in self.outputs
        )

    def least_bytes(self, sram_bytes: int) -> float:
        """A byte of SRAM spares the first reading of a weight, that for its update, and one writing of state."""
        read = sum(value.bytes * self._shares[value] for value in self.held)
        stored = sum(max(size - sram_bytes, 0) for size in (read, self._read_twice, self._rewritten))
        return stored + sum(value.bytes for value in self.inputs | self.outputs)

    def _read_before_and_after_the_loss(self, graph: Graph, written: Collection[Value]) -> list[Value]:
        """The weights that any element of the last forward matmul needs whole, and whose updates then read them whole.

        When its first element is done, all were read once. What SRAM does not hold at that moment is read again.
        """
        roles = roles_of(graph) if is_training_step(graph) else {}
        if not (matmuls := [op for op in graph.ops if op.has_dot and roles.get(op.result) == "forward"]):
            return []
        whole, needs = {matmuls[-1].result: frozenset[int]()}, cache(lambda of, dims: _needed_whole(of.op, dims))
        for op in (op for op in reversed(graph.ops) if op.result in whole and base_of(op) is None):
            for at, dims in needs(self._profiles[op.result], whole[op.result]).items():
                whole[op.operands[at].value] = max(dims, whole.get(op.operands[at].value, dims), key=len)
        later = {matmuls[-1].result}
        for op in graph.ops:
            if any(operand.value in later for operand in op.operands):
                later.add(op.result)
        updates = {s.value: graph.producers[s.update] for s in graph.state if s.update in later and s.update in written}
        return [
            value
            for value, op in updates.items()
            if value in whole
            and len(whole[value]) == len(value.shape)
            and self.bytes_read(op).get(value) == value.bytes
        ]

    def kernel_bytes(self, op: Op) -> tuple[float, float]:
        """What it reads from DRAM and what it writes there, if nothing stays in SRAM but what is pinned."""
        read = sum(size for value, size in self.bytes_read(op).items() if value.name not in self._in_sram)
        return read, self._profiles[op.result].executed.op.result.bytes * (op.result.name not in self._in_sram)

    def bytes_read(self, op: Op) -> dict[Value, float]:
        """Of each operand that it surely waits for: a result of any op, or what it surely reads some of."""
        shares = zip(op.operands, self._shares_read(self._profiles[op.result]))
        return {each.value: each.value.bytes * share for each, share in shares if share or each.value in self._profiles}


def _needed_whole(op: Op, result_dims: frozenset[int]) -> dict[int, frozenset[int]]:
    """For each operand that every point reads: the dimensions that it takes whole to make those of the result whole."""
    whole, found = result_dims.union(range(op.rank, len(op.sizes))), {}
    for at, operand in enumerate(op.operands):
        indexes, shape = operand.access.indexes, operand.value.shape
        is_exact = all(index.bounds(op.sizes) == (0, index.length(shape) - 1) for index in indexes)
        if is_exact and not operand.access.lookups and _covers(op, operand):
            varying = (index for index in indexes if any(factor not in whole for factor, _ in index.terms))
            found[at] = frozenset(range(len(shape))).difference(*(index.dims for index in varying))
    return found


def _share_read(op: Op, at: int) -> float:
    """The share of that operand that it reads. A matmul's lookups choose experts, and are taken to spread evenly."""
    operand = op.operands[at]
    if not _covers(op, operand) or (operand.access.lookups and not op.has_dot):
        return 0.0
    return min(prod(op.sizes[factor] for factor in op.operand_factors[at]) / max(operand.value.size, 1), 1.0)


def _covers(op: Op, operand: Operand) -> bool:
    """Whether it reads every position along the dimensions that it does not look up."""
    for index in (index for index in operand.access.indexes if index.lookup is None):
        covered = 1
        for factor, coefficient in sorted(index.terms, key=lambda term: abs(term[1])):
            if abs(coefficient) > covered:
                return False
            covered += abs(coefficient) * (op.sizes[factor] - 1)
        first, last = index.bounds(op.sizes)
        if first > 0 or last < index.length(operand.value.shape) - 1:
            return False
    return True
