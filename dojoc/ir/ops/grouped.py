"""Grouped products, in which each run of rows has a matrix of its own, as each expert has for the tokens that it got.

Shapes are static and the runs' lengths are not. So each run is padded to whole blocks of rows, and there are as many
blocks as the worst lengths need. A block looks its matrix up, and no row is ever dropped (Gale et al., 2022).

    rows      a a a a a b c c
    blocks    [a a] [a a] [a .] [b .] [c c]
"""

from __future__ import annotations

from dataclasses import dataclass

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.contraction import dot
from dojoc.ir.ops.elementwise import apply, cast, iota, where
from dojoc.ir.ops.indexing import gather, scatter
from dojoc.ir.ops.movement import broadcast_to, pad, reshape, slice_axis
from dojoc.ir.ops.reduction import cumsum, reduce
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step

_BALANCED_ROWS = 256  # Multiplying so many takes an accelerator about as long as reading the matrix.
_UNHIDDEN = 0.25  # Of the shorter of those two times


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """(rows, k) by (groups, k, n). `ends` has the end of each group's rows. Any later rows are unspecified."""
    (rows, depth), (_, _, width) = x.shape, matrices.shape
    blocks = _Blocks.of(ends, rows)
    own = Index((0,), lookup=0) if blocks.groups else Index((0,), ((0, 1),))
    operands = [(blocks.groups, Access.plain([0]))] if blocks.groups else []
    operands += [
        (blocks.padded(x), Access.plain([0, 1, 3])),
        (matrices, Access((own, Index((1,), ((3, 1),)), Index((2,), ((2, 1),))))),
    ]
    loads = [Step("load", x.dtype, value=len(operands) - at) for at in (2, 1)]
    body = [*loads, Step("dot", x.dtype, (0, 1), factors=(3,))]
    products = x.builder.emit((*blocks.shape, width), x.dtype, operands, body, [depth], blocks.useful)
    return blocks.unpadded(products)


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """(rows, k) and (rows, n) give (groups, k, n), summed over each group's rows: the matrices' gradient."""
    blocks = _Blocks.of(ends, left.shape[0])
    is_real = reshape(blocks.is_real, (*blocks.shape, 1))
    first, second = (where(is_real, blocks.padded(x), 0) for x in (left, right))
    shape, reduced = (blocks.shape[0], left.shape[1], right.shape[1]), [blocks.shape[1]]
    sums = dot(shape, reduced, (first, Access.plain([0, 3, 1])), (second, Access.plain([0, 3, 2])), blocks.useful)
    return scatter(sums, reshape(blocks.groups, (shape[0], 1, 1)), 0, ends.size, "add") if blocks.groups else sums


def block_shape(rows: int, groups: int) -> tuple[int, int]:
    """How many blocks of how many rows. Longer ones read fewer matrices, and multiply more padding."""

    def count(length: int) -> int:
        return min(rows, groups * -(-rows // length), (rows + groups * (length - 1)) // length)

    def cost(length: int) -> float:
        shorter, longer = sorted((1, length / _BALANCED_ROWS))
        return count(length) * (longer + _UNHIDDEN * shorter)

    length = min((*(1 << power for power in range(rows.bit_length())), rows), key=cost)
    return count(length), length


@dataclass(frozen=True)
class _Blocks:
    shape: tuple[int, int]
    groups: Tensor | None  # Of each block. None if each group has one block, its own.
    sources: Tensor | None  # (block, row): the row that lies there. None if a block is one row, or all of them.
    places: Tensor | None  # Of each row, among those of all blocks
    is_real: Tensor  # (block, row)
    useful: float

    @staticmethod
    def of(ends: Tensor, rows: int) -> _Blocks:
        builder, ends = ends.builder, cast(ends, DType.I64)
        shape = count, length = block_shape(rows, ends.size)
        row, useful = iota(builder, (rows,), 0), rows / (count * length)
        group_of_row = _run_of(row, ends)
        if length == 1:
            is_real = reshape(row < slice_axis(ends, 0, -1, None), shape)
            return _Blocks(shape, group_of_row, None, None, is_real, useful)
        starts = pad(slice_axis(ends, 0, 0, -1), [(1, 0)], 0)
        if length == rows:
            every = iota(builder, shape, 1)
            is_real = (reshape(starts, (count, 1)) <= every) & (every < reshape(ends, (count, 1)))
            return _Blocks(shape, None, None, group_of_row * length + row, is_real, useful)
        taken = apply("div", ends - starts + (length - 1), length)
        block_ends = cumsum(taken, 0)
        shifts, groups = (block_ends - taken) * length - starts, _run_of(iota(builder, (count,), 0), block_ends)
        shift, end = (reshape(gather(each, groups, 0), (count, 1)) for each in (shifts, ends))
        sources = reshape(iota(builder, (count * length,), 0), shape) - shift
        places = apply("min", row + gather(shifts, group_of_row, 0), count * length - 1)
        return _Blocks(shape, groups, apply("min", sources, rows - 1), places, sources < end, useful)

    def padded(self, x: Tensor) -> Tensor:
        """The padding repeats other rows, and nothing reads what comes of it."""
        if self.groups is None:
            return broadcast_to(x, (*self.shape, x.shape[1]))
        return reshape(x, (*self.shape, x.shape[1])) if self.sources is None else gather(x, self.sources, 0)

    def unpadded(self, x: Tensor) -> Tensor:
        flat = reshape(x, (self.shape[0] * self.shape[1], x.shape[2]))
        return flat if self.places is None else gather(flat, self.places, 0)


def _run_of(positions: Tensor, ends: Tensor) -> Tensor:
    """The run that holds each position, or else the last."""
    is_past = reshape(positions, (positions.size, 1)) >= ends
    return apply("min", reduce(cast(is_past, DType.I64), "add", [1]), ends.size - 1)
