"""Tests a ReLU's result instead of its argument, so that neither the argument nor a mask is stored for its gradient.

m = x <= 0;  y = where(m, 0, x);  g = where(m, 0, h)   becomes   y = where(x <= 0, 0, x);  g = where(y <= 0, 0, h)
"""

from __future__ import annotations

from dataclasses import replace

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.accesses import identity_access
from dojoc.passes.inline import inline, is_elementwise
from dojoc.passes.rewrite import with_live_ops


def masks_from_results(graph: Graph) -> Graph:
    """Takes a simplified graph."""
    tests: dict[Value, Op] = {}  # By mask, from its ReLU on
    ops = []
    for op in graph.ops:
        masks = {operand.value: tests[operand.value] for operand in op.operands if operand.value in tests}
        ops.append(inline(op, masks) if masks and is_elementwise(op) else op)
        if test := _own_test(op, graph):
            tests[test.result] = replace(test, operands=(Operand(op.result, test.operands[0].access),))
    return with_live_ops(graph, ops)


def _own_test(op: Op, graph: Graph) -> Op | None:
    """The op `x <= 0`, if `op` is `where(x <= 0, 0, x)`. The result passes that test just where x does, NaN too."""
    if [step.fn for step in op.body] != ["load", "const", "load", "where"] or op.body[-1].args != (0, 1, 2):
        return None
    mask, x = (op.operands[op.body[at].number] for at in (0, 2))
    test = graph.producers.get(mask.value)
    is_own = (
        test is not None
        and [(step.fn, step.args) for step in test.body] == [("load", ()), ("const", ()), ("le", (0, 1))]
        and (test.operands, test.sizes, test.body[1]) == ((x,), op.sizes, op.body[1])
        and mask.access == identity_access(op.sizes)
        and op.body[1].scalar == 0  # Any other bound may be rounded when the result is stored.
    )
    return replace(test, operands=(mask,)) if test and is_own else None
