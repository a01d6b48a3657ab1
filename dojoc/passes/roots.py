"""Multiplies by the reciprocal of a square root that many elements are divided by, as in norms, attention and GELU.

Other quotients stay, since a floor or a comparison may count on their being exact. Most roots are rounded already, but
that of a square is not, so a quotient that is then truncated stays too: floor(41 * (1 / sqrt(1681))) is 0.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.sweeps import with_links_as_ops
from dojoc.passes.draft import Draft
from dojoc.passes.inline import is_collective
from dojort.dtypes import DType
from dojort.kernel.body import Step, prune

# Among larger numbers, the roots of integers lie so close together that any may be one.
_LARGEST_SQUARE = 1 << 14
_TRUNCATING = ("floor", "ceil", "trunc", "mod", "fmod")


def invert_roots(graph: Graph) -> Graph:
    truncated: set[Value] = set()
    exact: dict[Value, set[int]] = {}
    for op in reversed(with_links_as_ops(graph).ops):
        steps = exact[op.result] = _truncated_steps(op, op.result in truncated)
        truncated.update(op.operands[op.body[at].number].value for at in steps if op.body[at].fn == "load")
    return replace(graph, ops=tuple(_inverted(op, exact[op.result]) for op in graph.ops))


def _truncated_steps(op: Op, is_result_truncated: bool) -> set[int]:
    """The floats that reach a truncation, here or in a later op, through elementwise steps other than a rounding."""
    found = {len(op.body) - 1} if is_result_truncated else set()
    for at, step in reversed(list(enumerate(op.body))):
        truncates = step.fn in _TRUNCATING or (step.fn == "cast" and not step.dtype.is_float)
        if truncates or (at in found and step.fn != "round" and not is_collective(step)):
            found.update(arg for arg in step.args if op.body[arg].dtype.is_float)
    return found


def _inverted(op: Op, exact: set[int]) -> Op:
    inverted = {
        at
        for at, step in enumerate(op.body)
        if step.fn == "div" and _is_root(op.body[step.args[1]]) and op.step_factors[step.args[1]] < op.step_factors[at]
    } - exact
    if not inverted:
        return op
    draft = Draft(op.sizes)
    numbers: list[int] = []
    for at, step in enumerate(op.body):
        args = tuple(numbers[arg] for arg in step.args)
        if at in inverted:
            reciprocal = draft.apply("div", step.dtype, draft.const(1, step.dtype), args[1])
            numbers.append(draft.apply("mul", step.dtype, args[0], reciprocal))
        else:
            numbers.append(draft.add(replace(step, args=args)))
    return replace(op, body=prune(draft.steps, numbers[-1]))


def _is_root(step: Step) -> bool:
    if step.dtype is not DType.F32:
        return False
    if step.fn != "const":
        return step.fn == "sqrt"
    value = float(step.scalar)
    is_fraction = 1 < value < _LARGEST_SQUARE**0.5 and not value.is_integer()
    return is_fraction and np.float32(value) == np.float32(round(value * value) ** 0.5)
