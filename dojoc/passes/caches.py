"""Finds state that is only stored and multiplied, such as a key-value cache. Matmuls round it anyway."""

from __future__ import annotations

from dojoc.ir.graph import Graph, Op, State, Value


def cached_values(graph: Graph) -> set[Value]:
    """Each such state, its update, and the values that hold its elements on their way to a matmul."""
    return {value for item in graph.state if item.update != item.value for value in _holders(graph, item)}


def _holders(graph: Graph, item: State) -> set[Value]:
    """The values that hold its elements. Empty if anything but a matmul computes with them, or no matmul does."""
    found, is_multiplied = {item.value, item.update}, False
    pending = list(found)
    while pending:
        value = pending.pop()
        for op in graph.consumers[value]:
            steps = _selections(op, value)
            users = [step for at, step in enumerate(op.body) if at not in steps and steps.intersection(step.args)]
            if any(step.fn != "dot" or not step.factors for step in users):
                return set()
            is_multiplied |= bool(users)
            if len(op.body) - 1 in steps and op.result not in found:
                found.add(op.result)
                pending.append(op.result)
    # A state and its update have one type, so neither may be narrowed for another's sake.
    is_shared = any(other is not item and found & {other.value, other.update} for other in graph.state)
    return found if is_multiplied and not is_shared else set()


def _selections(op: Op, value: Value) -> set[int]:
    """The steps that load `value`, or pick between it and something else."""
    steps: set[int] = set()
    for at, step in enumerate(op.body):
        loads = step.fn == "load" and op.operands[step.number].value == value
        if loads or (step.fn == "where" and steps.intersection(step.args[1:])):
            steps.add(at)
    return steps
