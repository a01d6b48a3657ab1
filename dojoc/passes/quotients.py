"""Divides by a softmax's row sums after the matmul that reads it, instead of before.

    (exp(s) / total) @ v   ->   (exp(s) @ v) / total

The gradient of `total` then comes from the small result, so the backward pass needs one sweep fewer over the scores.
"""

from __future__ import annotations

from dataclasses import replace

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.accesses import identity_access, normalize, substitute
from dojoc.passes.inline import has_lookups, overhangs
from dojoc.passes.rewrite import Namer, copy_op
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.kernel.body import Step


def defer_quotients(graph: Graph) -> Graph:
    """Takes a simplified graph that is yet to be differentiated."""
    namer = Namer(graph)
    instead: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if [step.fn for step in op.body] != ["load", "load", "dot"] or op.result.dtype.bytes < DType.F32.bytes:
            continue
        for operand in op.operands[: 2 * (len({o.value for o in op.operands}) == 2)]:
            quotient = _quotient_behind(graph, operand.value)
            if quotient and op.result.size < operand.value.size and (divisor := _divisor(op, operand, quotient)):
                undivided = namer.value(f"{op.result.name}.undivided", op.result.shape, op.result.dtype)
                operands = (Operand(undivided, identity_access(undivided.shape)), divisor)
                division = Op(op.result, op.result.shape, operands, quotient.body, op.layers)
                instead[op.result] = [replace(op, result=undivided), division]
                instead[quotient.result] = [copy_op(quotient.operands[0].value, quotient.result, quotient.layers)]
                break
    return replace(graph, ops=tuple(new for op in graph.ops for new in instead.get(op.result, [op])))


def _quotient_behind(graph: Graph, value: Value) -> Op | None:
    """The division of exponentials to which `value` is proportional, through dropout, if nothing else reads it."""
    op = graph.producers.get(value)
    if op is None or value in graph.results or len(graph.consumers[value]) != 1 or has_lookups(op):
        return None
    *leaves, last = op.body
    if not last.args or any(step.fn not in ("load", "const") for step in leaves):
        return None
    args = [op.body[arg] for arg in last.args]
    is_masked = last.fn == "where" and args[2].fn == "const" and args[2].value == 0
    scaled = args[1 if is_masked else 0]
    if not (is_masked or last.fn in ("mul", "div")) or not _reads_once_in_place(op, scaled, args):
        return None
    source = op.operands[scaled.number].value
    is_exponential = source in graph.producers and graph.producers[source].body[-1].fn == "exp"
    if is_exponential and [step.fn for step in op.body] == ["load", "load", "div"] and scaled.number == 0:
        return op
    return _quotient_behind(graph, source)


def _reads_once_in_place(op: Op, step: Step, args: list[Step]) -> bool:
    if step.fn != "load":
        return False
    operand = op.operands[step.number]
    uses = sum(arg.fn == "load" and op.operands[arg.number].value == operand.value for arg in args)
    is_alike = (operand.value.shape, operand.value.dtype) == (op.result.shape, op.result.dtype)
    return uses == 1 and is_alike and operand.access == identity_access(op.result.shape)


def _divisor(matmul: Op, operand: Operand, quotient: Op) -> Operand | None:
    """The quotient's divisor as the matmul's factors index it, if it is the same for all the terms of a sum."""
    divisor, indexes = quotient.operands[1], operand.access.indexes
    is_plain = all(len(index.dims) == 1 for index in indexes) and operand.value.dtype == matmul.result.dtype
    if not is_plain or has_lookups(matmul) or overhangs(matmul, operand):
        return None
    places = {index.dims[0]: replace(index, dims=()) for index in indexes}
    moved = Access(tuple(substitute(i, places, matmul.sizes) for i in divisor.access.indexes), divisor.access.fill)
    is_shared = all(factor < matmul.rank for factor in moved.factors)
    return normalize(Operand(divisor.value, moved), matmul.sizes) if is_shared else None
