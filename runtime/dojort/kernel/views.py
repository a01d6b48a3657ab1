"""Strided views of arrays, which is how accesses are read without copying."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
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
        # Where the terms only cut each dimension evenly, a reshape does it, at a tenth of as_strided's cost.
        cuts = [sorted((t for t in i.terms if lengths[t[0]] > 1), key=lambda term: -abs(term[1])) for i in indexes]
        is_even = all(outer == inner * lengths[axis] for cut in cuts for (_, outer), (axis, inner) in pairwise(cut))
        self._steps: Any = None
        if is_even and len(set(moving)) == len(moving) and all(self.shape) and all(c for _, _, c in self._terms):
            axes = [axis for cut in cuts for axis, _ in cut]
            axes += [axis for axis in range(len(lengths)) if axis not in axes]
            self._steps = (*(slice(None, None, cut[-1][1] if cut else 1) for cut in cuts), ...)
            self._cut_shape, self._axes = tuple(self.shape[axis] for axis in axes), inverse(tuple(axes))

    def view(self, array: Array, fill: Scalar, dtype: DTypeLike | None = None) -> Array:
        """With a `dtype`, just the part that is read is converted to it."""
        held = (array if self._is_as_stored else array.transpose(self._order).reshape(self._merged))[self._inside]
        if held.shape != self._hull:
            held = _embed(held, self._hull, self._corner, fill, dtype)
        elif dtype is not None:
            held = held.astype(dtype, copy=False)
        if self._steps is not None:
            view = held[self._steps].reshape(self._cut_shape).transpose(self._axes)
            view.setflags(write=False)
            return view
        strides, steps = [0] * len(self.shape), held.strides
        for dim, axis, coefficient in self._terms:
            strides[axis] += coefficient * steps[dim]
        return as_strided(held[self._origin], self.shape, strides, writeable=False)


reading = lru_cache(maxsize=8192)(Reading)


@lru_cache(maxsize=4096)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    """The transposition that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    """NumPy's is slow even when there is nothing to do."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _embed(array: Array, shape: tuple[int, ...], corner: Sequence[int], fill: Scalar, dtype: DTypeLike | None) -> Array:
    # Keeping the memory order spares a transposing copy.
    padded = np.empty_like(array, dtype, shape=shape)
    inner = [slice(start, start + length) for start, length in zip(corner, array.shape)]
    for axis, part in enumerate(inner):
        if part.start:
            padded[(*inner[:axis], slice(0, part.start))] = fill
        if part.stop < shape[axis]:
            padded[(*inner[:axis], slice(part.stop, None))] = fill
    padded[tuple(inner)] = array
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
    values = np.asarray(merged[tuple(chosen)], dtype)
    return np.where(outside, np.asarray(fill, values.dtype), values) if outside.any() else values
