"""Interpolation to a new size, and sampling at the points of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod

import numpy as np

from dojoc.frontend.torch.registry import Call, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError

_CUBIC_A, _ANTIALIASED_CUBIC_A = -0.75, -0.5
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _per_axis_scales(call: Call, scales: Sequence[Sequence[float] | float | None]) -> Sequence[float | None]:
    """The `vec` overloads give one list or None, and the others an argument per axis."""
    listed = scales[0] if isinstance(scales[0], Sequence) else scales
    return [scale if isinstance(scale, int | float) else None for scale in listed] + [None] * len(call.shape)


def _nearest(exact: bool, call: Call, x: Tensor, _size: object, *scales: Sequence[float] | float | None) -> Tensor:
    for axis, scale in zip(range(2, x.rank), _per_axis_scales(call, scales)):
        length, outputs = x.shape[axis], call.shape[axis]
        step = np.float32(1 / scale if scale else length / outputs)  # PyTorch's rounding decides which is nearest.
        if not exact and outputs in (length, 2 * length) and x.rank == 4:
            step = np.float32(length / outputs)
        picked = np.floor((np.arange(outputs, dtype=np.float32) + np.float32(0.5 * exact)) * step).astype(np.int64)
        x = nn.take(x, np.minimum(picked, length - 1), axis)
    return x


def _interpolate(
    mode: str,
    antialias: bool,
    call: Call,
    x: Tensor,
    _size: object,
    align_corners: bool,
    *scales: Sequence[float] | float | None,
) -> Tensor:
    if not x.dtype.is_float:
        raise ModelError(f"cannot interpolate {x.dtype}: convert the image to floats first")
    x = nn.widen(x)
    for axis, scale in zip(range(2, x.rank), _per_axis_scales(call, scales)):
        length, outputs = x.shape[axis], call.shape[axis]
        if outputs == length and (antialias or mode == "linear"):
            continue
        if align_corners:
            step = (length - 1) / (outputs - 1) if outputs > 1 else 0
        else:
            step = 1 / scale if scale else length / outputs
        at = np.arange(outputs) * step if align_corners and not antialias else (np.arange(outputs) + 0.5) * step - 0.5
        if antialias:
            taps = nn.resize_taps(at, length, mode, _ANTIALIASED_CUBIC_A, max(step, 1), inside_only=True)
        else:
            taps = nn.resize_taps(at, length, mode, _CUBIC_A)
        x = nn.resample(x, axis, *taps)
    return x


rule(*(f"upsample_nearest{rank}d.*" for rank in (1, 2, 3)))(partial(_nearest, False))
rule(*(f"_upsample_nearest_exact{rank}d.*" for rank in (1, 2, 3)))(partial(_nearest, True))
rule("upsample_linear1d.*", "upsample_bilinear2d.*", "upsample_trilinear3d.*")(partial(_interpolate, "linear", False))
rule("upsample_bicubic2d.*")(partial(_interpolate, "cubic", False))
rule("_upsample_bilinear2d_aa.*")(partial(_interpolate, "linear", True))
rule("_upsample_bicubic2d_aa.*")(partial(_interpolate, "cubic", True))


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    batch, channels, *space = x.shape
    points = ops.reshape(call.wide(grid), (batch, 1, prod(grid.shape[1:-1]), len(space)))
    flat = ops.reshape(call.wide(x), (batch, channels, prod(space)))
    taps = []
    for length, column in zip(space, reversed(range(len(space)))):
        at = ops.reshape(ops.slice_axis(points, 3, column, column + 1), points.shape[:3])
        at = nn.grid_position(at, length, align_corners)
        taps.append(_grid_taps(at, length, mode, padding, align_corners))
    terms = []
    for (index, weight), *others in product(*taps):
        for length, (position, factor) in zip(space[1:], others):
            index, weight = index * length + position, weight * factor
        terms.append(ops.gather_elements(flat, ops.broadcast_to(index, (batch, channels, index.shape[2])), 2) * weight)
    return ops.reshape(sum(terms[1:], terms[0]), call.shape)


def _grid_taps(at: Tensor, length: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The positions along one axis that each point reads, with their weights."""
    if mode != _BICUBIC:
        at = _bring_inside(at, length, padding, align_corners)
    floor = ops.apply("floor", at)
    fraction = at - floor
    if mode == _NEAREST:
        taps = [(ops.apply("round", at), ops.full(at.builder, (), 1, at.dtype))]
    elif mode == _BILINEAR:
        taps = [(floor, 1 - fraction), (floor + 1, fraction)]
    else:
        near, far = partial(nn.cubic_near, a=_CUBIC_A), partial(nn.cubic_far, a=_CUBIC_A)
        weights = [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]
        taps = [(_bring_inside(floor + n, length, padding, align_corners), w) for n, w in enumerate(weights, -1)]
    inside = [(position >= 0) & (position < length) for position, _ in taps]
    return [(ops.cast(ops.where(ok, p, 0), DType.I64), ops.where(ok, w, 0)) for ok, (p, w) in zip(inside, taps)]


def _bring_inside(at: Tensor, length: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return at
    at = nn.reflected(at, length, align_corners) if padding == _REFLECTION else at
    return ops.where(at <= 0, 0, ops.where(at >= length - 1, length - 1, at))
