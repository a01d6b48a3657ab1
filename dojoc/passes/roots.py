"""Multiplies by the reciprocal of a square root that many elements are divided by, as in norms, attention and GELU.

Other quotients stay, since a floor or a comparison may count on their being exact. A root has been rounded already.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dojoc.ir.graph import Op
from dojoc.passes.draft import Draft
from dojort.dtypes import DType
from dojort.kernel.body import Step, prune

# Among larger numbers, the roots of integers lie so close together that any may be one.
_LARGEST_SQUARE = 1 << 14


def invert_roots(op: Op) -> Op:
    inverted = {
        at
        for at, step in enumerate(op.body)
        if step.fn == "div" and _is_root(op.body[step.args[1]]) and op.step_factors[step.args[1]] < op.step_factors[at]
    }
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
