"""Moves a scale from a dot's argument to its result."""

from __future__ import annotations

from dojoc.ir.graph import Op
from dojoc.passes.draft import Draft
from dojoc.passes.inline import collective_steps
from dojort.kernel.body import Step


def hoist_scales(op: Op) -> Op:
    """Scales a dot's result instead of its argument, where that is less work and leaves the op as splittable.

    That holds for a number that scales queries or keys, and for the row sum in an op that holds whole rows.
    """
    if len(collective_steps(op)) < 2:
        return op
    draft = Draft(op.sizes)
    numbers: list[int] = []
    row_factors: list[frozenset[int]] = []  # Per step, the factors that were reduced on the way to it
    for position, step in enumerate(op.body):
        row_factors.append(frozenset(step.factors if step.combine else ()).union(*(row_factors[a] for a in step.args)))
        args, scales = list(step.args), []
        for side in range(2 if step.fn == "dot" and step.dtype.is_float else 0):
            while (arg := op.body[args[side]]).fn in ("mul", "div"):
                scale = arg.args[1]
                number = op.body[scale].fn == "const" and op.body[arg.args[0]].fn == "load"
                row_sum = not row_factors[scale].isdisjoint(step.factors)
                inner = any(later.combine for later in op.body[position + 1 :])
                if not ((number and inner) or (row_sum and op.step_factors[scale].isdisjoint(step.factors))):
                    break
                args[side] = arg.args[0]
                scales.append((arg.fn, scale))
        if step.fn == "load":
            made = draft.load(op.operands[step.number])
        else:
            made = draft.add(Step(step.fn, step.dtype, tuple(numbers[a] for a in args), step.value, step.factors))
        for fn, scale in scales:
            made = draft.apply(fn, step.dtype, made, numbers[scale])
        numbers.append(made)
    return draft.finish(numbers[-1], op.result, op.layers, op.useful)
