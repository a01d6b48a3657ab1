"""Strided views of arrays, which is how accesses are read without copying."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from dojort.dtypes import Array, Scalar
from dojort.errors import InputError
from dojort.kernel.access import Index

# A program refuses its inputs by looking up one of these indices.
OUTSIDE = -(2**62)  # One of several coordinates is out of range.
ZERO_DIVISOR = OUTSIDE + 1


def index_error(index: int, length: int) -> InputError:
    causes = {OUTSIDE: "an index is out of range for its dimension", ZERO_DIVISOR: "an integer is divided by zero"}
    return InputError(causes.get(int(index), f"index {index} is out of range for a dimension of size {length}"))


def affine_view(array: Array, indexes: Sequence[Index], lengths: Sequence[int], fill: Scalar) -> Array:
    """`array` read through `indexes`, with an axis per entry of `lengths`. Axes in no term have length 1."""
    array = np.asarray(array)
    return reading(tuple(indexes), tuple(lengths), array.shape).view(array, fill)


class Reading:
    """All of an affine view that follows from shapes, so that it is worked out once."""

    def __init__(self, indexes: Sequence[Index], lengths: Sequence[int], shape: tuple[int, ...]) -> None:
        self._order = tuple(dim for index in indexes for dim in index.dims)
        self._merged = tuple(index.length(shape) for index in indexes)
        self._is_as_stored = self._order == tuple(range(len(shape))) and self._merged == shape
        self._terms = [(dim, *term) for dim, index in enumerate(indexes) for term in index.terms]
        moving = [axis for _, axis, _ in self._terms]
        self.shape = tuple(length if axis in moving else 1 for axis, length in enumerate(lengths))
        # The hull is the box around all the positions read. `_inside` is its part of the array, at `_corner`.
        bounds = [index.bounds(lengths) for index in indexes]
        self._hull = tuple(last + 1 - first for first, last in bounds)
        spans = zip(bounds, self._merged)
        self._inside: Any = (*(slice(max(first, 0), max(min(last + 1, n), 0)) for (first, last), n in spans), ...)
        self._corner = tuple(max(-first, 0) for first, _ in bounds)
        self._origin: Any = (*(slice(index.offset - at, None) for index, (at, _) in zip(indexes, bounds)), ...)
        self._places: dict[tuple[int, ...], tuple[int, list[int]]] = {}  # By an array's strides: the view's, in bytes
        self._offsets = [index.offset for index in indexes]
        self._is_inside = all(self.shape) and not any(index.overhangs(shape, lengths) for index in indexes)

    def view(self, array: Array, fill: Scalar, dtype: DTypeLike | None = None) -> Array:
        """With a `dtype`, just the part that is read is converted to it."""
        held = array if self._is_as_stored else array.transpose(self._order).reshape(self._merged)
        if self._is_inside and held.flags.forc and (dtype is None or dtype == held.dtype):
            # A tenth of as_strided's cost
            view = np.ndarray(
                self.shape, held.dtype, held, *(self._places.get(steps := held.strides) or self._place(steps))
            )
            view.setflags(write=False)
            return view
        held = held[self._inside]
        if held.shape != self._hull:
            held = _embed(held, self._hull, self._corner, fill, dtype)
        elif dtype is not None:
            held = held.astype(dtype, copy=False)
        return as_strided(held[self._origin], self.shape, self._place(held.strides)[1], writeable=False)

    def _place(self, steps: tuple[int, ...]) -> tuple[int, list[int]]:
        strides = [0] * len(self.shape)
        for dim, axis, coefficient in self._terms:
            strides[axis] += coefficient * steps[dim]
        place = self._places[steps] = sum(map(mul, self._offsets, steps)), strides
        return place


reading = lru_cache(maxsize=8192)(Reading)


@lru_cache(maxsize=4096)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    """The transposition that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    """NumPy's is slow even when there is nothing to do."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def grouped(array: Array, groups: Sequence[Sequence[int]]) -> Array:
    """`array` with each group of axes flattened into one. Axes in no group must have length 1."""
    order = [axis for group in groups for axis in group]
    rest = [axis for axis in range(array.ndim) if axis not in order]
    return array.transpose(order + rest).reshape([prod(array.shape[axis] for axis in group) for group in groups])


def ungrouped(array: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    """The inverse of `grouped`: `array` holds the axes `order` of `shape`, and the others have length 1."""
    rest = [axis for axis in range(len(shape)) if axis not in order]
    return array.reshape([shape[axis] for axis in order] + [1] * len(rest)).transpose(inverse((*order, *rest)))


def is_finite(array: Array) -> bool:
    """Of a contiguous array of floats, in half of `isfinite`'s time. Values whose squares overflow count as not."""
    return bool(np.isfinite(np.vdot(array, array)))


def packed(array: Array) -> Array:
    """A contiguous copy."""
    return _rows(array).copy().view(array.dtype) if _has_rows(array) else array.copy()


def _has_rows(array: Array) -> bool:
    return array.strides[-1] == array.itemsize and array.size > 0


def _rows(array: Array) -> Array:
    """With each short row as one element, NumPy copies twice as fast."""
    return array.view(f"V{array.shape[-1] * array.itemsize}")


def _embed(array: Array, shape: tuple[int, ...], corner: Sequence[int], fill: Scalar, dtype: DTypeLike | None) -> Array:
    # Keeping the memory order spares a transposing copy.
    padded = np.empty_like(array, dtype, shape=shape)
    padded.fill(fill)  # All of it at once is quicker than its edges.
    inner = padded[tuple(slice(start, start + length) for start, length in zip(corner, array.shape))]
    if inner.dtype == array.dtype and _has_rows(inner) and _has_rows(array):
        inner, array = _rows(inner), _rows(array)
    inner[...] = array
    return padded


def put_at(array: Array, places: Sequence[Array], values: Array) -> Array:
    """`array[places] = values`, except that those which lie outside it are dropped. All broadcast together."""
    values, *coordinates = np.broadcast_arrays(values, *places)
    is_inside = np.ones(values.shape, bool)
    for at, length in zip(places, array.shape):
        is_inside &= (at >= 0) & (at < length)
    array[tuple(at[is_inside] for at in coordinates)] = values[is_inside]
    return array


def look_up(
    array: Array,
    indexes: Sequence[Index],
    positions: Sequence[Array],
    found: dict[int, Array],
    fill: Scalar,
    dtype: DTypeLike | None = None,
) -> Array:
    """`array` read through indexes of which some are lookups.

    `positions` holds each factor's positions and `found` each looked-up operand's values; all broadcast together.
    """
    order = [dim for index in indexes for dim in index.dims]
    merged = array.transpose(order).reshape([index.length(array.shape) for index in indexes])
    chosen, outside = [], np.zeros((), bool)
    for index, length in zip(indexes, merged.shape):
        if index.lookup is None:
            at = np.asarray(sum((coefficient * positions[f] for f, coefficient in index.terms), index.offset))
            outside = outside | (at < 0) | (at >= length)
            chosen.append(at.clip(0, length - 1))
            continue
        at = found[index.lookup]
        if (wrong := at[(at < 0) | (at >= length)]).size:
            raise index_error(wrong[0], length)
        chosen.append(at)
    *others, last = chosen
    is_rows = others and last.shape[-1:] == (last.size,) and np.array_equal(last.ravel(), np.arange(merged.shape[-1]))
    if is_rows and all(at.shape[-1:] in ((), (1,)) for at in others):  # Whole rows are copied far faster than elements.
        chosen = [np.broadcast_arrays(at, last[..., :1])[0][..., 0] for at in others]
    values = np.asarray(merged[tuple(chosen)], dtype)
    return np.where(outside, np.asarray(fill, values.dtype), values) if outside.any() else values
