"""An update of some rows of a tensor, whose result takes the place of its base in memory.

It is an ordinary op, which means `where(scatter(positions, True), scatter(positions, rows), base)`. So only mappers
need to know of it. A position outside the result writes nothing, and rows with the same position must be equal.
"""

from __future__ import annotations

from dataclasses import replace

from dojoc.ir.graph import Op, Operand, Value
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step

POSITIONS, ROWS, BASE = range(3)  # Its operands
_STEPS = ["load", "const", "scatter_max", "load", "scatter_max", "load", "where"]


def update_op(old: Op, dim: int, count: int, positions: Operand, rows: Operand, base: Operand) -> Op:
    """The update that replaces `old`. `positions` and `rows` are read as if its `dim` ran over `count` rows."""
    row = old.rank
    body = (
        Step("load", positions.value.dtype, value=POSITIONS),
        Step("const", DType.BOOL, value=True),
        Step("scatter_max", DType.BOOL, (0, 1), dim, (row,)),
        Step("load", rows.value.dtype, value=ROWS),
        Step("scatter_max", rows.value.dtype, (0, 3), dim, (row,)),
        Step("load", base.value.dtype, value=BASE),
        Step("where", old.result.dtype, (2, 4, 5)),
    )
    operands = (_renumbered(positions, dim, row), _renumbered(rows, dim, row), base)
    return Op(old.result, (*old.result.shape, count), operands, body, old.layers)


def updated_dim(op: Op) -> int | None:
    """The dimension along which it replaces rows, if it is an update."""
    body = op.body
    is_update = len(body) == len(_STEPS) and [step.fn for step in body] == _STEPS and body[2].factors == body[4].factors
    return body[2].number if is_update else None


def base_of(op: Op) -> Value | None:
    return None if updated_dim(op) is None else op.operands[BASE].value


def work_done(op: Op) -> Op:
    """All that a machine does for it: of an update, a copy of the rows, which reads nothing of the base.

    Factors and operands keep their numbers.
    """
    if (dim := updated_dim(op)) is None:
        return op
    shape = (*op.sizes[:dim], op.sizes[-1], *op.sizes[dim + 1 : -1])
    positions, rows = (_renumbered(operand, op.rank, dim) for operand in op.operands[:BASE])
    untouched = Operand(op.operands[BASE].value, Access(tuple(Index((each,), (), -1) for each in range(op.rank))))
    return Op(replace(op.result, shape=shape), (*shape, 1), (positions, rows, untouched), op.body[3:4], op.layers)


def _renumbered(operand: Operand, old: int, new: int) -> Operand:
    def moved(index: Index) -> Index:
        return replace(index, terms=tuple(sorted((new if f == old else f, c) for f, c in index.terms)))

    return Operand(operand.value, Access(tuple(map(moved, operand.access.indexes)), operand.access.fill))
