"""A sum of products over some axes, as a stack of matrix products."""

from __future__ import annotations

from functools import lru_cache, partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.convolution import Axes, convolved
from dojort.kernel.views import inverse, packed

# A copy's cost, in elements of a contiguous one: to start an inner loop, and at most for an element that lies apart
_LOOP_COST = 32
_FAR_COST = 16
# So many elements stay in the host's cache between their copy and their product.
_CACHED = 2**17
# With so few rows, BLAS would spend most of its time repacking the other matrix, unless that has few columns too.
_FEW_ROWS = 32


def dot(left: Array, right: Array, summed: Axes, dtype: np.dtype[Any], largest: int = 0) -> Array:
    """Both have the same lengths along `summed`, and broadcast along the other axes. Sums are taken in `dtype`.

    Integers may come as floats, with a bound on their `largest` term.
    """
    if dtype.kind in "iu":
        largest = largest or _magnitude(left) * _magnitude(right)
        return _integer_dot(left, right, summed, largest).astype(dtype, copy=False)  # One that overflows wraps.
    left, right = np.asarray(left, dtype), np.asarray(right, dtype)
    sums = convolved(left, right, summed) if len(summed) > 1 else None
    return _stacked_dot(left, right, summed) if sums is None else sums


def _magnitude(array: Array) -> int:
    """At least that of any element."""
    if array.itemsize == 1:
        return 128 if array.dtype.kind == "i" else 255
    return max(-int(array.min(initial=0)), int(array.max(initial=0)))


def _integer_dot(left: Array, right: Array, summed: Axes, largest: int) -> Array:
    """BLAS multiplies only floats, so this uses those that hold every partial sum of terms up to `largest` exactly."""
    bound = largest * prod(left.shape[axis] for axis in summed)
    if bound <= 2**24:
        return dot(left, right, summed, np.dtype(np.float32)).astype(np.int32)
    if largest <= 2**16:  # Bytes: a few hundred terms at a time in float32 take half as long as all in float64.
        axis = min(axis for axis in summed if left.shape[axis] > 1)
        step = max(2**24 * left.shape[axis] // bound, 1)
        parts = zip(*(np.split(array, range(step, array.shape[axis], step), axis) for array in (left, right)))
        totals = (_integer_dot(one, other, summed, largest) for one, other in parts)
        return reduce(partial(np.add, dtype=np.int32 if bound < 2**31 else np.int64), totals)
    if bound <= 2**53:
        return dot(left, right, summed, np.dtype(np.float64)).astype(np.int64)
    return _stacked_dot(left.astype(np.int64), right.astype(np.int64), summed)


def _stacked_dot(left: Array, right: Array, summed: Axes) -> Array:
    plan = _plan(left.shape, left.strides, right.shape, right.strides, left.itemsize, summed)
    if plan.swaps:
        left, right = right, left
    first, second = plan.first.by_batch(left), plan.second.by_batch(right)
    if plan.at_once >= len(first):
        stack = _multiplied(plan.first.of(first), plan.second.of(second))
    else:
        stack = np.empty((len(first), plan.first.rows, plan.second.columns), left.dtype)
        for start in range(0, len(stack), plan.at_once):
            part = slice(start, start + plan.at_once)
            np.matmul(plan.first.of(first[part]), plan.second.of(second[part]), out=stack[part])
    return stack.reshape(plan.shape).transpose(plan.order)


def _multiplied(first: Array, second: Array) -> Array:
    """A matrix that is stored along the sum is taken a few columns at a time, if the other has few rows."""
    (count, rows, depth), columns = first.shape, second.shape[2]
    few = 64 if rows <= 16 and depth <= 512 else 16  # OpenBLAS's limits on products that it does not repack
    if not (1 < rows <= _FEW_ROWS < depth and columns > few and second.strides[1] == second.itemsize):
        return np.matmul(first, second)
    stack, most = np.empty((count, rows, columns), first.dtype), columns - columns % few
    blocks = second[..., :most].reshape(count, depth, -1, few).swapaxes(1, 2)
    np.matmul(first[:, None], blocks, out=stack[..., :most].reshape(count, rows, -1, few).swapaxes(1, 2))
    if most < columns:
        np.matmul(first, second[..., most:], out=stack[..., most:])
    return stack


class _Matrices(NamedTuple):
    """How an operand becomes a stack of matrices that BLAS can read."""

    order: Axes
    stacked: tuple[int, ...]  # The length of the stack, and then of each axis within a matrix
    rows: int
    columns: int
    is_transposed: bool
    is_copied: bool

    def by_batch(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(self.stacked)

    def of(self, part: Array) -> Array:
        shape = (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)
        stack = (packed(part) if self.is_copied else part).reshape(len(part), *shape)
        if stack.strides[2] != stack.itemsize or stack.strides[1] < stack.shape[2] * stack.itemsize:
            stack = np.ascontiguousarray(stack)
        return stack.mT if self.is_transposed else stack


class _Plan(NamedTuple):
    swaps: bool
    first: _Matrices
    second: _Matrices
    at_once: int  # How many of the stack to copy and multiply together
    shape: tuple[int, ...]
    order: Axes


@lru_cache(maxsize=4096)
def _plan(left: Axes, left_strides: Axes, right: Axes, right_strides: Axes, itemsize: int, summed: Axes) -> _Plan:
    """Cores that share an operand become rows or columns of it, so the shared copy is read once."""
    kept = [axis for axis in range(len(left)) if axis not in summed]
    batch = [axis for axis in kept if left[axis] != 1 and right[axis] != 1]
    rows = [axis for axis in kept if left[axis] != 1 and axis not in batch]
    columns = [axis for axis in kept if right[axis] != 1 and axis not in batch]
    if swaps := rows[-1:] > columns[-1:]:  # Leave the result's last axis contiguous.
        left, left_strides, rows, right, right_strides, columns = (
            right,
            right_strides,
            columns,
            left,
            left_strides,
            rows,
        )
    order = _completed([*batch, *rows, *columns], len(left))
    depth = sorted(summed)
    first = _matrices(left, [stride // itemsize for stride in left_strides], batch, rows, depth)
    second = _matrices(right, [stride // itemsize for stride in right_strides], batch, depth, columns)
    copied = sum(each.rows * each.columns for each in (first, second) if each.is_copied)
    return _Plan(
        swaps,
        first,
        second,
        max(_CACHED // copied, 1) if copied else first.stacked[0],
        tuple(1 if axis in summed else right[axis] if axis in columns else left[axis] for axis in order),
        inverse(order),
    )


def _matrices(shape: Axes, strides: list[int], batch: list[int], rows: list[int], columns: list[int]) -> _Matrices:
    """By rows or by columns, whichever is cheaper to copy. A convolution's taps make very short inner loops."""

    def count(axes: list[int]) -> int:
        return prod(shape[axis] for axis in axes)

    def cost(outer: list[int], inner: list[int]) -> float:
        (stride, run), (_, outer_run) = _inner_loop(shape, strides, inner), _inner_loop(shape, strides, outer)
        if stride == 1 and run * outer_run == count([*outer, *inner]):
            return 0
        return _LOOP_COST / max(run, 1) + min(abs(stride), _FAR_COST)

    by_rows, by_columns = cost(rows, columns), cost(columns, rows)
    within = [axis for axis in (columns + rows if by_columns < by_rows else rows + columns) if shape[axis] != 1]
    return _Matrices(
        _completed([*batch, *within], len(shape)),
        (count(batch), *(shape[axis] for axis in within)),
        count(rows),
        count(columns),
        by_columns < by_rows,
        min(by_rows, by_columns) > 0,
    )


def _inner_loop(shape: Axes, strides: list[int], axes: list[int]) -> tuple[int, int]:
    """The stride and the length of the last of `axes`, joined with those before it that continue it evenly."""
    axes = [axis for axis in axes if shape[axis] != 1]
    stride, run = strides[axes[-1]] if axes else _FAR_COST, 1
    while axes and strides[axes[-1]] == stride * run:
        run *= shape[axes.pop()]
    return stride, run


def _completed(axes: list[int], rank: int) -> Axes:
    return (*axes, *(axis for axis in range(rank) if axis not in axes))
