"""Turns selections that clamp into `max` and `min`. They begin as selections for the sake of their gradients."""

from __future__ import annotations

from dataclasses import replace

from dojoc.ir.graph import Op
from dojort.kernel.body import Body, Step, prune


def use_extrema(op: Op) -> Op:
    body = tuple(_extremum(step, op.body) or step for step in op.body)
    return op if body == op.body else replace(op, body=prune(body, len(body) - 1))


def _extremum(step: Step, body: Body) -> Step | None:
    """For `where(x < limit, limit, x)` and its mirror. Both keep a NaN in x, but only `max` would one in the limit."""
    if step.fn != "where":
        return None
    condition, limit, x = step.args
    test, bound = body[condition], body[limit]
    if test.fn not in ("lt", "le") or bound.fn != "const" or bound.value != bound.value:
        return None
    fn = {(x, limit): "max", (limit, x): "min"}.get((test.args[0], test.args[1]))
    return None if fn is None else Step(fn, step.dtype, (x, limit))
