"""Convolutions with small filters, whose windows would take longer to unfold than to multiply."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dojort.dtypes import Array
from dojort.kernel.views import grouped, is_finite, packed, ungrouped

Axes = tuple[int, ...]

_CACHED = 2**16  # So many elements stay in the host's cache between their copy and their product.
_SMALL_FILTERS = 2**14  # Elements of a group's. BLAS can read them again for every row of the image.
_WIDE = 32  # Narrower rows make too small products, unless groups make them small anyway.
_FEW_TAPS = 9


def convolved(left: Array, right: Array, summed: Axes) -> Array | None:
    """Their product, if it is such a convolution."""
    for windows, filters in [(left, right), (right, left)]:
        if roles := _roles(windows.shape, windows.strides, filters.shape, summed):
            break
    else:
        return None
    windows, filters = grouped(windows, roles.of_windows), grouped(filters, roles.of_filters)
    is_depthwise = filters.shape[1:3] == (1, 1)
    if is_depthwise and filters[0].size <= _FEW_TAPS and _has_short_rows(windows):
        return ungrouped(_as_one_row(windows, filters), roles.shape, roles.made)
    sums = _by_rows(windows, filters)
    # A band's zeros would spread a NaN or an infinity beyond the windows that hold it.
    return None if is_depthwise and not is_finite(sums) else ungrouped(sums, roles.shape, roles.made)


class _Roles(NamedTuple):
    of_windows: tuple[Axes, ...]  # Images, groups, channels, down, across, and the taps down and across
    of_filters: tuple[Axes, ...]  # Groups, features, channels, and the taps
    made: Axes  # Images, groups, features, down and across
    shape: tuple[int, ...]


@lru_cache(maxsize=4096)
def _roles(windows: Axes, strides: Axes, filters: Axes, summed: Axes) -> _Roles | None:
    """The strides show where windows overlap: a step down the result is then a few steps down the taps."""
    kept = [axis for axis in range(len(windows)) if axis not in summed]
    own = tuple(axis for axis in kept if windows[axis] > 1 == filters[axis])
    depth = tuple(axis for axis in sorted(summed) if windows[axis] > 1)
    if len(own) < 2 or len(depth) < 2 or not all(windows + filters):
        return None
    images, (down, across), channels, (tap, next_tap) = own[:-2], own[-2:], depth[:-2], depth[-2:]
    if not strides[tap] or strides[down] not in [strides[tap] * step for step in range(1, windows[tap])]:
        return None
    groups = tuple(axis for axis in kept if windows[axis] > 1 < filters[axis])
    features = tuple(axis for axis in kept if filters[axis] > 1 == windows[axis])
    if prod(filters[axis] for axis in (*features, *depth)) > _SMALL_FILTERS or not (groups or windows[across] >= _WIDE):
        return None
    return _Roles(
        (images, groups, channels, (down,), (across,), (tap,), (next_tap,)),
        (groups, features, channels, (tap,), (next_tap,)),
        (*images, *groups, *features, down, across),
        tuple(map(max, windows, filters)),
    )


def _has_short_rows(windows: Array) -> bool:
    """And little between them."""
    width, (pitch, step) = windows.shape[4], windows.strides[3:5]
    return width < _WIDE and step == windows.itemsize and pitch in range(width * step, 2 * width * step + 1, step)


def _as_one_row(windows: Array, filters: Array) -> Array:
    """A depthwise image's rows are run together, with what lies between. Its taps down then count as channels."""
    (images, groups, _, height, width, taps, across), strides = windows.shape, windows.strides
    shape = (images, groups, taps, 1, (height - 1) * strides[3] // strides[4] + width, 1, across)
    row = as_strided(windows, shape, (*strides[:2], strides[5], *strides[3:]))
    sums = _by_rows(row, filters.swapaxes(2, 3))
    return packed(as_strided(sums, (images, groups, height, width), (*sums.strides[:2], *strides[3:5])))


def _by_rows(windows: Array, filters: Array) -> Array:
    """Only the taps across are unfolded. What a row of the result reads is then one matrix, as it lies.

    A lone filter is repeated along a band, so as to make several rows at once.
    """
    images, groups, channels, height, width, taps, across = windows.shape
    features, strides, dtype = filters.shape[1], windows.strides, windows.dtype
    step = strides[3] // strides[5]
    rows = next(count for count in (4, 7, 5, 3, 2, 1) if height % count == 0) if features == channels == 1 else 1
    reach, depth = (rows - 1) * step + taps, channels * across
    band: Array = filters.swapaxes(2, 3).reshape(groups, -1)
    band = (band @ _shifts(rows, taps, step, across, dtype) if rows > 1 else band).reshape(groups, 1, -1, reach * depth)
    shape = (images, groups, (height - 1) * step + taps, channels, across, width)
    lines = as_strided(windows, shape, [strides[axis] for axis in (0, 1, 5, 2, 6, 4)])
    sums = np.empty((images, groups, features, height, width), dtype)
    blocks = sums.swapaxes(2, 3).reshape(images, groups, height // rows, rows * features, width)
    some_groups = max(_CACHED // prod(shape[2:]), 1)
    some_images = max(some_groups // groups, 1)
    for image in range(0, images, some_images):
        for group in range(0, groups, some_groups):
            part = slice(image, image + some_images), slice(group, group + some_groups)
            unfolded, out = packed(lines[part]), blocks[part]
            apart = (*unfolded.strides[:2], unfolded.strides[2] * rows * step, *unfolded.strides[4:])
            matrices = np.ndarray((*out.shape[:3], reach * depth, width), dtype, unfolded, 0, apart)
            np.matmul(band[part[1]], matrices, out=out)
    return sums


@lru_cache
def _shifts(rows: int, taps: int, step: int, across: int, dtype: np.dtype[Any]) -> Array:
    """Ones that take a flattened filter to its place in each row of a band."""
    length = ((rows - 1) * step + taps) * across
    return np.hstack([np.eye(taps * across, length, row * step * across, dtype) for row in range(rows)])
