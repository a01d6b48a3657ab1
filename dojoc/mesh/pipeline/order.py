"""Delays the updates of state, so that what they wait for travels while matmuls run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from dojoc.ir.graph import Graph, Op, Value
from dojoc.plan.crossing import Crossing
from dojoc.search import tuning


def with_late_updates(graph: Graph, crossings: Sequence[Crossing]) -> Graph:
    """Takes a legal graph and gives one. Each op that only leads to an update runs one matmul after its operands.

    The shards that the stage's `crossings` gather are made on time, and those that they scatter take longer to come.
    """
    gathered = {each.value for each in crossings if each.action == "allgather"}
    scattered = {each.result: each.value for each in crossings if each.result and each.action == "reducescatter"}
    return replace(
        graph, ops=tuple(op for ops in graph.section_ops for op in _delayed(graph, ops, gathered, scattered))
    )


def _delayed(graph: Graph, ops: Sequence[Op], shards: set[Value], scattered: Mapping[Value, Value]) -> list[Op]:
    overwrites = {state.update: state.value for state in graph.state if state.update != state.value}
    late = _leading_to_updates(graph, ops, overwrites, shards)
    turns: dict[Value, int] = {}  # How many matmuls have begun by then
    matmuls = 0
    for op in ops:
        matmuls += op.has_dot
        waits = [turns.get(operand.value, 0) + 1 for operand in op.operands] if op.result in late else []
        totals = (scattered.get(operand.value) for operand in op.operands if op.result in late)
        waits += [turns[total] + 1 + tuning.MATMULS_AHEAD for total in totals if total in turns]
        if op.result in overwrites:
            waits += [turns.get(reader.result, 0) for reader in graph.consumers[overwrites[op.result]]]
        turns[op.result] = max([matmuls, *waits])
    return sorted(ops, key=lambda op: (turns[op.result], not op.has_dot))


def _leading_to_updates(
    graph: Graph, ops: Sequence[Op], overwrites: dict[Value, Value], shards: set[Value]
) -> set[Value]:
    """The elementwise ops that no other kind of op in the section waits for."""
    late: set[Value] = set()
    on_time: set[Value] = set()  # With the old state that they overwrite
    for op in reversed(ops):
        readers = [reader.result for reader in graph.consumers[op.result]]
        is_wanted = op.result in overwrites or not late.isdisjoint(readers)
        holds_up = not on_time.isdisjoint([*readers, *(o.value for o in op.operands)])
        holds_up |= op.result in shards
        if is_wanted and not holds_up and not op.has_dot and prod(op.sizes) == op.result.size:
            late.add(op.result)
        else:
            on_time |= {op.result, overwrites.get(op.result, op.result)}
    return late
