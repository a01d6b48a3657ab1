"""Strided views of arrays, which is how accesses are read without copying."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dojort.dtypes import Array, Scalar
from dojort.errors import InputError
from dojort.kernel.access import Index


def merge_dims(array: Array, indexes: Sequence[Index]) -> Array:
    """`array` with one axis per index."""
    order = [dim for index in indexes for dim in index.dims]
    if len(order) == len(indexes):
        return array.transpose(order)
    return array.transpose(order).reshape([index.length(array.shape) for index in indexes])


def affine_view(array: Array, indexes: Sequence[Index], lengths: Sequence[int], fill: Scalar) -> Array:
    """`array` read through `indexes`, with an axis per entry of `lengths`. Axes in no term have length 1."""
    merged = merge_dims(array, indexes)
    bounds = [index.bounds(lengths) for index in indexes]
    inside = [slice(max(first, 0), max(min(last + 1, n), 0)) for (first, last), n in zip(bounds, merged.shape)]
    hull = np.asarray(merged[tuple(inside)])
    hull_shape = tuple(last + 1 - first for first, last in bounds)
    if hull.shape != hull_shape:
        hull = _embed(hull, hull_shape, [max(-first, 0) for first, _ in bounds], fill)
    shape, strides = [1] * len(lengths), [0] * len(lengths)
    for index, stride in zip(indexes, hull.strides):
        for axis, coefficient in index.terms:
            shape[axis] = lengths[axis]
            strides[axis] += coefficient * stride
    origin = [slice(index.offset - first, None) for index, (first, _) in zip(indexes, bounds)]
    return as_strided(hull[tuple(origin)], shape, strides, writeable=False)


def _embed(array: Array, shape: tuple[int, ...], corner: Sequence[int], fill: Scalar) -> Array:
    # Keeping the memory order spares a transposing copy.
    padded = np.empty_like(array, shape=shape)
    inner = [slice(start, start + length) for start, length in zip(corner, array.shape)]
    for axis, part in enumerate(inner):
        padded[(*inner[:axis], slice(0, part.start))] = fill
        padded[(*inner[:axis], slice(part.stop, None))] = fill
    padded[tuple(inner)] = array
    return padded


def look_up(
    array: Array, indexes: Sequence[Index], positions: Sequence[Array], found: dict[int, Array], fill: Scalar
) -> Array:
    """`array` read through indexes of which some are lookups.

    `positions` holds each factor's positions and `found` each looked-up operand's values; all broadcast together.
    """
    merged = merge_dims(array, indexes)
    chosen, outside = [], np.zeros((), bool)
    for index, length in zip(indexes, merged.shape):
        if index.lookup is None:
            at = np.asarray(sum((coefficient * positions[f] for f, coefficient in index.terms), index.offset))
            outside = outside | (at < 0) | (at >= length)
            chosen.append(at.clip(0, length - 1))
            continue
        at = found[index.lookup]
        if (wrong := at[(at < 0) | (at >= length)]).size:
            raise InputError(f"index {wrong[0]} is out of range for a dimension of size {length}")
        chosen.append(at)
    values = np.asarray(merged[tuple(chosen)])
    return np.where(outside, np.asarray(fill, values.dtype), values) if outside.any() else values


def flatten_axes(array: Array, *groups: Sequence[int]) -> Array:
    """`array` with each group of axes flattened into one. Axes in no group must have length 1."""
    order = [axis for group in groups for axis in group]
    rest = [axis for axis in range(array.ndim) if axis not in order]
    return array.transpose(order + rest).reshape([prod(array.shape[axis] for axis in group) for group in groups])


def unflatten_axes(array: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    """The inverse of `flatten_axes`: `array` holds the axes `order` of `shape`, and the others have length 1."""
    rest = [axis for axis in range(len(shape)) if axis not in order]
    return array.reshape([shape[axis] for axis in order] + [1] * len(rest)).transpose(np.argsort([*order, *rest]))
