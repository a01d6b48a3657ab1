"""Grouped products, in which each run of rows has a matrix of its own, as each expert has for the tokens that it got.

Shapes are static and the runs' lengths are not. So each run is padded to whole blocks of rows, and there are as many
blocks as the worst lengths need. A block looks its matrix up, and no row is ever dropped (Gale et al., 2022).

    rows      a a a a a b c c
    blocks    [a a] [a a] [a .] [b .] [c c]

A machine would skip the blocks that stay empty, so a graph that is only to be timed has just those of a stated load.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import ceil

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.contraction import dot
from dojoc.ir.ops.elementwise import apply, cast, full, iota, where
from dojoc.ir.ops.indexing import gather, scatter
from dojoc.ir.ops.movement import pad, reshape, slice_axis
from dojoc.ir.ops.reduction import cumsum, reduce
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step

_BALANCED_ROWS = 256  # Multiplying so many takes an accelerator about as long as reading the matrix.
_UNHIDDEN = 0.25  # Of the shorter of those two times
_ASSUMED = ContextVar[tuple[float | None, list[str]]]("load")
_STATED_LOAD = "The expert load is taken to be {:g}: the busiest expert's tokens over the mean. --expert-load sets it."
_ANY_LOAD = (
    "The experts have room for any load, so that no token is dropped, which up to doubles their time. "
    "--no-weights times them at the load that --expert-load gives."
)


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


@contextmanager
def assuming_load(load: float | None) -> Iterator[list[str]]:
    """`load` is the longest run over the mean, or None for any. Gives the notes that say what came of it."""
    token = _ASSUMED.set((load, notes := list[str]()))
    try:
        yield notes
    finally:
        _ASSUMED.reset(token)


def _block_length(rows: int, groups: int) -> tuple[int, bool]:
    """And whether one block holds any run. Longer blocks read fewer matrices, and multiply more padding."""
    load, notes = _ASSUMED.get((None, []))
    notes[:] = [_ANY_LOAD if load is None else _STATED_LOAD.format(load)]
    if load is not None:
        return (min(ceil(load * rows / groups), rows), True) if rows >= groups else (1, False)

    def cost(length: int, is_whole: bool) -> float:
        shorter, longer = sorted((1, length / _BALANCED_ROWS))
        return _block_count(rows, groups, length, is_whole) * (longer + _UNHIDDEN * shorter)

    return min((*((1 << power, False) for power in range(rows.bit_length())), (rows, True)), key=lambda x: cost(*x))


def _block_count(rows: int, groups: int, length: int, is_whole: bool) -> int:
    return groups if is_whole else min(rows, (rows + groups * (length - 1)) // length)


@dataclass(frozen=True)
class _Blocks:
    shape: tuple[int, int]
    groups: Tensor | None  # Of each block. None if each group has one block, its own.
    sources: Tensor | None  # (block, row): the row that lies there. None if each row is a block.
    places: Tensor | None  # Of each row, among those of all blocks
    is_real: Tensor  # (block, row)
    useful: float

    @staticmethod
    def of(ends: Tensor, rows: int) -> _Blocks:
        builder, ends = ends.builder, cast(ends, DType.I64)
        length, is_whole = _block_length(rows, ends.size)
        count = _block_count(rows, ends.size, length, is_whole)
        shape, row, useful = (count, length), iota(builder, (rows,), 0), rows / (count * length)
        group_of_row = _run_of(row, ends)
        if length == 1 and not is_whole:
            return _Blocks(shape, group_of_row, None, None, reshape(row < slice_axis(ends, 0, -1, None), shape), useful)
        starts = pad(slice_axis(ends, 0, 0, -1), [(1, 0)], 0)
        taken = (
            full(builder, (count,), 1, DType.I64) if is_whole else apply("div", ends - starts + (length - 1), length)
        )
        block_ends = cumsum(taken, 0)
        shifts = (block_ends - taken) * length - starts
        groups = None if is_whole else _run_of(iota(builder, (count,), 0), block_ends)
        shift, end = (reshape(gather(x, groups, 0) if groups else x, (count, 1)) for x in (shifts, ends))
        sources = reshape(iota(builder, (count * length,), 0), shape) - shift
        places = apply("min", row + gather(shifts, group_of_row, 0), count * length - 1)
        return _Blocks(shape, groups, apply("min", sources, rows - 1), places, sources < end, useful)

    def padded(self, x: Tensor) -> Tensor:
        """The padding repeats other rows, and nothing reads what comes of it."""
        return reshape(x, (*self.shape, x.shape[1])) if self.sources is None else gather(x, self.sources, 0)

    def unpadded(self, x: Tensor) -> Tensor:
        flat = reshape(x, (self.shape[0] * self.shape[1], x.shape[2]))
        return flat if self.places is None else gather(flat, self.places, 0)


def _run_of(positions: Tensor, ends: Tensor) -> Tensor:
    """The run that holds each position, or else the last."""
    is_past = reshape(positions, (positions.size, 1)) >= ends
    return apply("min", reduce(cast(is_past, DType.I64), "add", [1]), ends.size - 1)
