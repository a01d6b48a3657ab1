"""Resizing, one axis at a time, with taps that are worked out when compiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dojoc.frontend.onnx.operators.arithmetic import clip
from dojoc.frontend.onnx.registry import Node, choose, one_of, operator
from dojoc.frontend.onnx.static import Static, ints, known
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops import nn
from dojort.dtypes import Array, DType
from dojort.errors import ModelError

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _coordinates(mode: str, length: int, outputs: int, scale: float, roi: Sequence[float]) -> Array:
    """Where in the input each output lies."""
    at = np.arange(outputs, dtype=np.float64)
    half_pixel = (at + 0.5) / scale - 0.5
    share = at / (outputs - 1) if outputs > 1 else at + 0.5
    modes = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + (length - outputs / scale) / 2,
        "pytorch_half_pixel": half_pixel if outputs > 1 else at,
        "align_corners": at * (length - 1) / max(outputs - 1, 1),
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
        "tf_crop_and_resize": (roi[0] + share * (roi[1] - roi[0])) * (length - 1),
    }
    # A position that is a tie in exact arithmetic must stay one.
    return choose("coordinate_transformation_mode", mode, modes).round(9)


def _targets(
    lengths: Sequence[int], scales: Static | None, sizes: Static | None, policy: str
) -> list[tuple[int, float]]:
    """Each axis's new length and scale."""
    if sizes is None or known(sizes).size == 0:
        if scales is None or not (known(scales) > 0).all():
            raise ModelError("it needs sizes, or scales that are positive")
        # The product is rounded to float32, as in shape inference: 10 x 0.7 is 7.
        return [(int(np.float32(n * s)), _as_meant(s)) for n, s in zip(lengths, known(scales).tolist(), strict=True)]
    wanted = [(size, size / length) for length, size in zip(lengths, ints(sizes), strict=True)]
    if policy == "stretch":
        return wanted
    scale = choose("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})(s for _, s in wanted)
    return [(int(length * scale + 0.5), scale) for length in lengths]


def _as_meant(scale: float) -> float:
    """The simple fraction that a float32 scale stands for, if any, so that its rounding error decides no tie."""
    simple = float(Fraction(scale).limit_denominator(1000))
    return simple if np.float32(simple) == scale else scale


@operator("Resize", note="Constant scales, sizes and region", fixed=(1, 2))
def resize(node: Node, x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    return upsample(x, inputs[0], **attributes) if node.opset < 11 else _resize(x, *inputs, **attributes)


@operator("Upsample", note="Constant scales", fixed=(1,))
def upsample(x: Tensor, scales: Static | None, *, mode: str = "nearest") -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    return _resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=None)


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Static | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str | None = "round_prefer_floor",
    axes: Sequence[int] = (),
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    one_of("mode", mode, "nearest", "linear", "cubic")
    along = [x.axis(axis) for axis in axes or range(x.rank)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    region = known(roi).reshape(2, -1).T.tolist() if crops and roi and roi.size else [(0, 1)] * len(along)
    targets = _targets([x.shape[axis] for axis in along], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else ops.cast(x, x.dtype.wide if x.dtype.is_float else DType.F32)
    outside = []
    for axis, (outputs, scale), ends in zip(along, targets, region, strict=True):
        length = x.shape[axis]
        if outputs == length and scale == 1 and tuple(ends) == (0, 1):
            continue
        check_table(4, max(outputs, length))
        at = _coordinates(coordinate_transformation_mode, length, outputs, scale or 1, ends)
        if mode == "nearest":
            # Before opset 11 there is no such attribute, and shrinking rounds up.
            rounding = choose("nearest_mode", nearest_mode or ("ceil" if scale < 1 else "floor"), _ROUNDINGS)
            y = nn.take(y, rounding(at).clip(0, length - 1).astype(np.int64), axis)
        else:
            stretch = 1 / scale if antialias and 0 < scale < 1 else 1
            y = nn.resample(y, axis, *nn.resize_taps(at, length, mode, cubic_coeff_a, stretch, bool(exclude_outside)))
        if crops:
            outside.append(nn.along(x.builder.constant((at < 0) | (at > length - 1)), axis, x.rank))
    for mask in outside:
        y = ops.where(mask, extrapolation_value, y)
    if y.dtype.is_float and not x.dtype.is_float:
        y = clip(ops.apply("round", y), x.dtype.lowest, x.dtype.highest)
    return ops.cast(y, x.dtype)
