"""Strided views of arrays, which is how accesses are read without copying."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dojort.dtypes import Array, Scalar
from dojort.errors import InputError
from dojort.kernel.access import Index

# The position of several coordinates, if one of them is out of range
OUTSIDE = -(2**62)


def merge_dims(array: Array, indexes: Sequence[Index]) -> Array:
    """`array` with one axis per index."""
    order = [dim for index in indexes for dim in index.dims]
    if all(len(index.dims) == 1 for index in indexes):
        return array.transpose(order)
    return array.transpose(order).reshape([index.length(array.shape) for index in indexes])


def affine_view(array: Array, indexes: Sequence[Index], lengths: Sequence[int], fill: Scalar) -> Array:
    """`array` read through `indexes`, with an axis per entry of `lengths`. Axes in no term have length 1."""
    merged = merge_dims(np.asarray(array), indexes)
    hull = _hull(tuple(indexes), tuple(lengths), merged.shape)
    held = merged[hull.inside]
    if held.shape != hull.shape:
        held = _embed(held, hull.shape, hull.corner, fill)
    strides = [0] * len(lengths)
    for index, stride in zip(indexes, held.strides):
        for axis, coefficient in index.terms:
            strides[axis] += coefficient * stride
    return as_strided(held[hull.origin], hull.view_shape, strides, writeable=False)


class _Hull(NamedTuple):
    """The box around all the positions that some indexes read."""

    shape: tuple[int, ...]
    inside: tuple[Any, ...]  # Selects the part of the array that it holds,
    corner: tuple[int, ...]  # which starts here
    origin: tuple[Any, ...]
    view_shape: tuple[int, ...]


@lru_cache(maxsize=8192)
def _hull(indexes: tuple[Index, ...], lengths: tuple[int, ...], shape: tuple[int, ...]) -> _Hull:
    bounds = [index.bounds(lengths) for index in indexes]
    moving = {axis for index in indexes for axis, _ in index.terms}
    return _Hull(
        tuple(last + 1 - first for first, last in bounds),
        (*(slice(max(first, 0), max(min(last + 1, n), 0)) for (first, last), n in zip(bounds, shape)), ...),
        tuple(max(-first, 0) for first, _ in bounds),
        (*(slice(index.offset - first, None) for index, (first, _) in zip(indexes, bounds)), ...),
        tuple(length if axis in moving else 1 for axis, length in enumerate(lengths)),
    )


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
            if int(wrong[0]) == OUTSIDE:
                raise InputError("an index is out of range for its dimension")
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
