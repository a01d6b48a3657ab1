"""Interpolation along one axis."""

from __future__ import annotations

from math import ceil, gcd
from typing import TypeVar

import numpy as np

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast
from dojoc.ir.ops.movement import reshape
from dojoc.ir.ops.nn.common import widen
from dojoc.ir.ops.nn.indexing import split_access, take
from dojoc.ir.ops.reduction import reduce
from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.kernel.body import Step

# Resampling reads a sliding window instead of gathering if that adds no more than this many taps of weight zero.
_SPARE_TAPS = 3
_Numbers = TypeVar("_Numbers", Tensor, Array)


def cubic_near(distance: _Numbers, a: float) -> _Numbers:
    """Keys' cubic convolution kernel, for a distance from 0 to 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: _Numbers, a: float) -> _Numbers:
    """The cubic kernel's weight at a distance from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _cubic_kernel(distance: Array, a: float) -> Array:
    d = np.abs(distance)
    return np.where(d <= 1, cubic_near(d, a), np.where(d < 2, cubic_far(d, a), 0))


def grid_position(unit: Tensor, length: int, align_corners: bool) -> Tensor:
    """From a sampling grid's coordinate, which runs from -1 to 1, to a position along an axis of `length`."""
    return (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2


def reflected(at: Tensor, length: int, align_corners: bool) -> Tensor:
    """Mirrors positions at the outermost pixels' centres, or without `align_corners` at their edges."""
    if length <= 1:
        return at
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    return low + span - apply("abs", (at - low) % (2 * span) - span)


def resize_taps(
    coordinates: Array, length: int, mode: str, cubic_a: float = -0.75, stretch: float = 1, inside_only: bool = False
) -> tuple[Array, Array]:
    """Positions and weights, both (outputs, taps), that interpolate an axis of `length` at `coordinates`.

    `mode` is linear or cubic. A `stretch` above 1 widens the kernel, which antialiases. Taps beyond the ends repeat
    the edge, or are left out with `inside_only`.
    """
    radius = ceil(stretch * (2 if mode == "cubic" else 1))
    picked = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    distance = (picked - coordinates[:, None]) / stretch
    weights = _cubic_kernel(distance, cubic_a) if mode == "cubic" else np.maximum(1 - np.abs(distance), 0)
    if inside_only:
        weights = weights * ((picked >= 0) & (picked < length))
    total = weights.sum(axis=1, keepdims=True)
    return picked.clip(0, length - 1), weights / np.where(total == 0, 1, total)


def resample(x: Tensor, axis: int, picked: Array, weights: Array) -> Tensor:
    """`result[o] = sum(weights[o, t] * x[picked[o, t]])` along `axis`, for a float `x`. Nearest is `take` instead."""
    axis = x.axis(axis)
    outputs, taps = picked.shape
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if x.size == 0 or (((weights == 1).sum(axis=1) == 1).all() and np.count_nonzero(weights) == outputs):
        return take(x, picked[np.arange(outputs), weights.argmax(axis=1)], axis)
    periods = gcd(outputs, x.shape[axis])
    phases, stride = outputs // periods, x.shape[axis] // periods
    drift = picked - (np.arange(outputs) // phases * stride)[:, None]
    first = int(drift.min())
    span = int(drift.max()) - first + 1
    wide = widen(x)
    if span > taps + _SPARE_TAPS:
        scale = x.builder.constant(weights.reshape(outputs, taps, *[1] * len(after)), wide.dtype)
        return cast(reduce(take(wide, picked, axis) * scale, "add", [axis + 1]), x.dtype)
    table = np.zeros((outputs, span))
    np.add.at(table, (np.arange(outputs)[:, None], drift - first), weights)
    tap = x.rank + 1
    operands = [
        (wide, split_access(x.rank, axis, ((axis, stride), (tap, 1)), first)),
        (x.builder.constant(table.reshape(periods, phases, span), wide.dtype), Access.plain([axis, axis + 1, tap])),
    ]
    body = [
        Step("load", wide.dtype, value=0),
        Step("load", wide.dtype, value=1),
        Step("mul", wide.dtype, (0, 1)),
        Step("reduce_add", wide.dtype, (2,), factors=(tap,)),
    ]
    result = x.builder.emit((*before, periods, phases, *after), wide.dtype, operands, body, [span])
    return cast(reshape(result, (*before, outputs, *after)), x.dtype)
