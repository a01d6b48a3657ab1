"""Sums over windows that have a filter per channel, without unfolding the windows.

Arrays have their channels first. A small image gives NumPy only short loops, so these run along the channels instead.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dojort.dtypes import Array

# Measured: from this many times an image's side, the longer loops repay turning the images.
_CHANNELS_PER_SIDE = 6


def has_many_channels(windows: Array) -> bool:
    return len(windows) >= _CHANNELS_PER_SIDE * _span(windows, _image_axes(windows)) ** 0.5 and windows.size > 0


def across_channels(filters: Array, windows: Array, taps: tuple[int, ...]) -> Array:
    """The sum over the axes `taps` of `windows`, which are the only ones that `filters` has besides its channels."""
    kept = [axis for axis in range(windows.ndim) if axis not in taps]
    return np.einsum(np.asfortranarray(filters), [0, *taps], _channels_inside(windows), list(range(windows.ndim)), kept)


def _image_axes(windows: Array) -> list[int]:
    """Those that move within one channel's memory."""
    return [axis for axis, stride in enumerate(windows.strides) if 0 < stride < windows.strides[0]]


def _span(windows: Array, axes: list[int]) -> int:
    return 1 + sum((windows.shape[axis] - 1) * windows.strides[axis] for axis in axes) // windows.itemsize


def _channels_inside(windows: Array) -> Array:
    """The same windows, over a copy of the images in which the channels lie side by side."""
    if windows.strides[0] == windows.itemsize:
        return windows
    channels, inner = len(windows), _image_axes(windows)
    outer = [axis for axis in range(1, windows.ndim) if axis not in inner]
    shape = (*(windows.shape[axis] for axis in outer), _span(windows, inner), channels)
    strides = (*(windows.strides[axis] for axis in outer), windows.itemsize, windows.strides[0])
    images = as_strided(windows, shape, strides).copy()
    moved = {0: windows.itemsize, **dict(zip(outer, images.strides))}
    moved |= {axis: windows.strides[axis] * channels for axis in inner}
    return as_strided(images, windows.shape, [moved[axis] for axis in range(windows.ndim)])
