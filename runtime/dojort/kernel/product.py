"""A sum of products over some axes, as one call of BLAS."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.views import inverse

Axes = tuple[int, ...]

# A copy's cost, in elements of a contiguous one: to start an inner loop, and at most for an element that lies apart
_LOOP_COST = 32
_FAR_COST = 16


def dot(left: Array, right: Array, summed: Axes, dtype: np.dtype[Any]) -> Array:
    """Both have the same lengths along `summed`, and broadcast along the other axes. Sums are taken in `dtype`."""
    exact = _exact_float(left, right, summed) if dtype.kind in "iu" else None
    if exact is not None:
        whole = np.int32 if exact is np.float32 else np.int64  # From there, one that overflows `dtype` wraps.
        return dot(left, right, summed, np.dtype(exact)).astype(whole).astype(dtype, copy=False)
    left, right = np.asarray(left, dtype), np.asarray(right, dtype)
    plan = _plan(left.shape, left.strides, right.shape, right.strides, left.itemsize, summed)
    if plan.swaps:
        left, right = right, left
    return np.matmul(plan.first.of(left), plan.second.of(right)).reshape(plan.shape).transpose(plan.order)


def _exact_float(left: Array, right: Array, summed: Axes) -> type | None:
    """A float type that holds every partial sum of this integer product exactly. BLAS multiplies only floats."""
    largest = prod(max(-int(array.min(initial=0)), int(array.max(initial=0))) for array in (left, right))
    largest *= prod(left.shape[axis] for axis in summed)
    return np.float32 if largest <= 2**24 else np.float64 if largest <= 2**53 else None


class _Matrices(NamedTuple):
    """How an operand becomes a stack of matrices that BLAS can read."""

    order: Axes
    shape: tuple[int, ...]
    is_transposed: bool

    def of(self, array: Array) -> Array:
        stack = array.transpose(self.order).reshape(self.shape)
        if stack.strides[2] != stack.itemsize or stack.strides[1] < stack.shape[2] * stack.itemsize:
            stack = np.ascontiguousarray(stack)
        return stack.swapaxes(1, 2) if self.is_transposed else stack


class _Plan(NamedTuple):
    swaps: bool
    first: _Matrices
    second: _Matrices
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
    return _Plan(
        swaps,
        _matrices(left, [stride // itemsize for stride in left_strides], batch, rows, sorted(summed)),
        _matrices(right, [stride // itemsize for stride in right_strides], batch, sorted(summed), columns),
        tuple(1 if axis in summed else right[axis] if axis in columns else left[axis] for axis in order),
        inverse(order),
    )


def _matrices(shape: Axes, strides: list[int], batch: list[int], rows: list[int], columns: list[int]) -> _Matrices:
    """By rows or by columns, whichever is cheaper to copy. A convolution's taps make very short inner loops."""

    def cost(outer: list[int], inner: list[int]) -> float:
        (stride, run), (_, outer_run) = _inner_loop(shape, strides, inner), _inner_loop(shape, strides, outer)
        if stride == 1 and run * outer_run == prod(shape[axis] for axis in (*outer, *inner)):
            return 0
        return _LOOP_COST / max(run, 1) + min(abs(stride), _FAR_COST)

    is_transposed = cost(columns, rows) < cost(rows, columns)
    groups = (batch, columns, rows) if is_transposed else (batch, rows, columns)
    order = _completed([axis for group in groups for axis in group], len(shape))
    return _Matrices(order, tuple(prod(shape[axis] for axis in group) for group in groups), is_transposed)


def _inner_loop(shape: Axes, strides: list[int], axes: list[int]) -> tuple[int, int]:
    """The stride and the length of the last of `axes`, joined with those before it that continue it evenly."""
    axes = [axis for axis in axes if shape[axis] != 1]
    stride, run = strides[axes[-1]] if axes else _FAR_COST, 1
    while axes and strides[axes[-1]] == stride * run:
        run *= shape[axes.pop()]
    return stride, run


def _completed(axes: list[int], rank: int) -> Axes:
    return (*axes, *(axis for axis in range(rank) if axis not in axes))
