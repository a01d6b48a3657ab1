"""Reads a diagonal by one strided index. The planner cannot cut a factor that two indexes of an operand share."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import combinations

from dojoc.ir.graph import Op, Operand
from dojort.kernel.access import Index


def stride_diagonals(op: Op) -> Op:
    operands = tuple(_strided(operand, op.sizes) for operand in op.operands)
    return op if operands == op.operands else replace(op, operands=operands)


def _strided(operand: Operand, sizes: tuple[int, ...]) -> Operand:
    shape, indexes = operand.value.shape, operand.access.indexes
    for outer, inner in combinations(indexes, 2):
        if dict(outer.terms).keys().isdisjoint(dict(inner.terms)) or inner.overhangs(shape, sizes):
            continue
        length = inner.length(shape)
        terms = Counter({factor: coefficient * length for factor, coefficient in outer.terms})
        terms.update(dict(inner.terms))
        moving = tuple(sorted(term for term in terms.items() if term[1]))
        merged = Index(outer.dims + inner.dims, moving, outer.offset * length + inner.offset)
        rest = tuple(merged if index is outer else index for index in indexes if index is not inner)
        return _strided(Operand(operand.value, replace(operand.access, indexes=rest)), sizes)
    return operand
