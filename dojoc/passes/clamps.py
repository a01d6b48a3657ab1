"""Turns selections that clamp into `max` and `min`. They begin as selections for the sake of their gradients."""

from __future__ import annotations

from dataclasses import replace

from dojoc.ir.graph import Op
from dojort.kernel.body import Body, Step, prune


def use_extrema(op: Op) -> Op:
    if all(step.fn != "where" for step in op.body):
        return op
    body: Body = ()
    for step in op.body:
        body += (_extremum(step, body) or step,)
    return op if body == op.body else replace(op, body=prune(body, len(body) - 1))


def _extremum(step: Step, body: Body) -> Step | None:
    """`where(x < limit, limit, x)` as a `max`, or its mirror as a `min`. They differ only if the limit is NaN."""
    if step.fn != "where":
        return None
    condition, limit, x = step.args
    test, bound = body[condition], body[limit]
    if test.fn not in ("lt", "le") or bound.fn != "const" or bound.value != bound.value:
        return None
    inner, ways = body[x], {(x, limit): "max", (limit, x): "min"}
    # A clamp on both sides tests the unclamped value twice. The inner limit changes nothing if it lies beyond this one.
    if inner.fn in ("min", "max") and (other := body[inner.args[1]]).fn == "const":
        tested = inner.args[0]
        if inner.fn == "min" and float(bound.scalar) < float(other.scalar):
            ways[tested, limit] = "max"
        elif inner.fn == "max" and float(bound.scalar) > float(other.scalar):
            ways[limit, tested] = "min"
    fn = ways.get((test.args[0], test.args[1]))
    return None if fn is None else Step(fn, step.dtype, (x, limit))
