"""Takes a reduction out of an op, so that its parts can be computed apart and combined."""

from __future__ import annotations

from dataclasses import replace

from dojoc.ir.graph import Op, Operand
from dojoc.passes.accesses import at_factor
from dojoc.passes.draft import Draft
from dojoc.passes.rewrite import Namer
from dojort.kernel.access import Access
from dojort.kernel.body import Step


def extract_reduction(op: Op, at: int, namer: Namer, keep_rest: bool) -> tuple[Op, Op | None]:
    """An op that ends in step `at` and stores it unrounded, and one that does the rest, if anything remains."""
    step = op.body[at]
    kept = [f for f, size in enumerate(op.sizes) if f in op.step_factors[at] or (f < op.rank and size == 1)]
    dtype = step.dtype.wide if step.dtype.is_float else step.dtype
    if at == len(op.body) - 1 and len(kept) == op.rank and dtype == op.result.dtype and not keep_rest:
        return op, None
    total = namer.value(f"{op.result.name}.total", tuple(op.sizes[f] for f in kept), dtype)
    order = kept + [f for f in range(len(op.sizes)) if f not in kept]
    first = Draft([op.sizes[f] for f in order])
    last = first.copy(replace(op, body=op.body[: at + 1]), {old: at_factor(new) for new, old in enumerate(order)})
    reduction = first.finish(last, total, op.layers, op.useful)

    rest = Draft(op.sizes)
    is_multiplied = any(later.fn == "dot" and at in later.args for later in op.body)

    def load(operand: Operand) -> int:
        loaded = rest.load(operand)
        return rest.apply("cast", step.dtype, loaded) if is_multiplied and operand.value == total else loaded

    operands = (*op.operands, Operand(total, Access.plain([f if op.sizes[f] > 1 else None for f in kept])))
    body = (*op.body[:at], Step("load", dtype, value=len(op.operands)), *op.body[at + 1 :])
    last = rest.copy(replace(op, operands=operands, body=body), load=load)
    return reduction, rest.finish(last, op.result, op.layers, op.useful)
