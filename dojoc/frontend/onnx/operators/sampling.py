"""Interpolation at positions that are known only when the program runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from dojoc.frontend.onnx.operators.arithmetic import clip
from dojoc.frontend.onnx.operators.geometry import declared_windows
from dojoc.frontend.onnx.operators.linear import with_bias
from dojoc.frontend.onnx.operators.shape import unsqueeze, unstack
from dojoc.frontend.onnx.registry import Node, choose, one_of, operator
from dojoc.frontend.onnx.static import known
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType

# Along one axis: whole positions, still as floats, each with its weight
Taps = list[tuple[Tensor, Tensor]]


def _linear_taps(at: Tensor) -> Taps:
    first = ops.apply("floor", at)
    return [(first, 1 - (at - first)), (first + 1, at - first)]


def _cubic_taps(at: Tensor, a: float = -0.75) -> Taps:
    first = ops.apply("floor", at)
    t = at - first
    near = [nn.cubic_near(d, a) for d in (t, 1 - t)]
    far = [nn.cubic_far(d, a) for d in (t + 1, 2 - t)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]


def _weighted_pixels(x: Tensor, batch: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """One term per combination of taps, with the channels last. Pixels outside the image are zero."""
    pixels = ops.transpose(nn.widen(x), [0, *range(2, x.rank), 1])
    bounded = []
    for along, length in zip(taps, x.shape[2:], strict=True):
        tests = [((at >= 0) & (at < length), at, weight) for at, weight in along]
        bounded.append([(ops.cast(ops.where(ok, at, 0), DType.I64), ops.where(ok, w, 0)) for ok, at, w in tests])
    terms = []
    for corner in product(*bounded):
        weight = ops.cast(reduce(Tensor.__mul__, [weight for _, weight in corner]), pixels.dtype)
        terms.append(nn.gather_nd(pixels, [batch, *(at for at, _ in corner)]) * unsqueeze(weight, [-1]))
    return terms


def _channels_second(y: Tensor) -> Tensor:
    return ops.transpose(y, [0, -1, *range(1, y.rank - 1)])


def _folded(at: Tensor, length: int, padding_mode: str, align_corners: int) -> Tensor:
    """Positions outside the image, moved to the ones that the padding repeats."""
    at = nn.reflected(at, length, bool(align_corners)) if padding_mode == "reflection" else at
    return at if padding_mode == "zeros" else clip(at, 0, length - 1)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    one_of("mode", mode, "nearest", "linear", "bilinear", "cubic", "bicubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    coordinates = unstack(nn.widen(grid), -1)[::-1]
    taps = []
    for unit, length in zip(coordinates, x.shape[2:], strict=True):
        at = nn.grid_position(unit, length, bool(align_corners))
        fold = partial(_folded, length=length, padding_mode=padding_mode, align_corners=align_corners)
        if mode == "nearest":
            taps.append([(ops.apply("round", fold(at)), ops.full(x.builder, (), 1, at.dtype))])
        else:
            taps.append(_linear_taps(fold(at)) if "linear" in mode else [(fold(p), w) for p, w in _cubic_taps(at)])
    source = x if x.dtype.is_float else ops.cast(x, DType.F64)
    total = reduce(Tensor.__add__, _weighted_pixels(source, nn.positions(coordinates[0], 0), taps))
    return ops.cast(_channels_second(total), x.dtype)


@operator("RoiAlign", note="Constant regions if `sampling_ratio` is 0", fixed=(1,))
def roi_align(
    node: Node,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    one_of("mode", mode, "avg", "max")
    transformation = coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "output_half_pixel")
    shift = choose("coordinate_transformation_mode", transformation, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    # The axes are (region, row, column, sample row, sample column).
    left, top, right, bottom = (nn.along(edge, 0, 5) for edge in unstack(nn.widen(rois) * spatial_scale - shift, 1))
    taps, used, counts = [], [], []
    for axis, (start, end, bins) in enumerate([(top, bottom, output_height), (left, right, output_width)]):
        length = x.shape[2 + axis]
        size = (end - start if shift else ops.apply("max", end - start, 1)) / bins
        count = ops.full(x.builder, (), sampling_ratio, size.dtype) if sampling_ratio > 0 else ops.apply("ceil", size)
        cell, sample = (
            nn.along(ops.cast(ops.iota(x.builder, (n,), 0), size.dtype), dim + axis, 5)
            for n, dim in ((bins, 1), (int(known(count).max(initial=1)), 3))
        )
        counts.append(ops.apply("max", count, 1))
        used.append(sample < count)
        at = start + cell * size + (sample + 0.5) * size / counts[-1]
        inside = (at >= -1) & (at <= length) & used[-1]
        taps.append([(p, ops.where(inside, w, 0)) for p, w in _linear_taps(clip(at, 0, length - 1))])
    terms = _weighted_pixels(x, nn.along(batch_indices, 0, 5), taps)
    if mode == "avg":
        pooled = ops.reduce(reduce(Tensor.__add__, terms) / unsqueeze(counts[0] * counts[1], [-1]), "add", [3, 4])
    else:  # The standard takes the largest of the weighted corners, not of the interpolated values.
        largest = ops.where(unsqueeze(used[0] & used[1], [-1]), reduce(partial(ops.apply, "max"), terms), -np.inf)
        pooled = ops.reduce(largest, "max", [3, 4])
        pooled = ops.where(ops.apply("eq", pooled, -np.inf), 0, pooled)
    return ops.cast(_channels_second(pooled), x.dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Tensor:
    geometry["kernel_shape"] = kernel = weight.shape[2:]
    (batch, channels), space, outputs = x.shape[:2], len(kernel), offset.shape[2:]
    # Each offset group samples its own channels, as if it were another image.
    images = ops.reshape(x, (batch * offset_group, -1, *x.shape[2:]))
    shifts = unstack(ops.reshape(nn.widen(offset), (images.shape[0], *kernel, space, *outputs)), 1 + space)
    taps = []
    for axis, (shift, window) in enumerate(zip(shifts, declared_windows(space, **geometry))):
        base = nn.positions(shift, 1 + space + axis) * window.stride + nn.positions(shift, 1 + axis) * window.dilation
        taps.append(_linear_taps(shift + ops.cast(base - window.before, shift.dtype)))
    sampled = ops.cast(reduce(Tensor.__add__, _weighted_pixels(images, nn.positions(shifts[0], 0), taps)), x.dtype)
    if mask is not None:
        sampled = sampled * ops.reshape(mask, (*shifts[0].shape, 1))
    columns = ops.reshape(_channels_second(sampled), (batch, group, channels // group * prod(kernel), prod(outputs)))
    y = ops.matmul(ops.reshape(weight, (group, -1, columns.shape[2])), columns)
    return with_bias(ops.reshape(y, (batch, weight.shape[0], *outputs)), bias)
