"""Convolutions over any number of axes, and the patch operators `im2col` and `col2im`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dojoc.frontend.torch.registry import Call, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import Window, nn
from dojort.dtypes import Scalar
from dojort.kernel.access import Access

Ints = Sequence[int] | int


def per_axis(values: Ints, rank: int) -> list[int]:
    """One number stands for all axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def windows(rank: int, taps: Ints, stride: Ints, dilation: Ints, padding: Ints) -> list[Window]:
    columns = (per_axis(values, rank) for values in (taps, stride, dilation, padding, padding))
    return [Window(*row) for row in zip(*columns, strict=True)]


def patches(x: Tensor, axes: Sequence[Window], fill: Scalar = 0) -> Tensor:
    """Each window over the last axes of `x`, as (..., outputs..., taps...)."""
    lead = x.rank - len(axes)
    lengths = [window.outputs(length) for window, length in zip(axes, x.shape[lead:])]
    indexes = Access.plain(range(lead)).indexes
    indexes += tuple(window.index(lead + at, lead + at, x.rank + at) for at, window in enumerate(axes))
    return ops.view(x, (*x.shape[:lead], *lengths, *(window.taps for window in axes)), Access(indexes, fill))


@rule("convolution")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    axes = windows(x.rank - 2, weight.shape[2:], stride, dilation, padding)
    if transposed:
        extra = per_axis(output_padding, len(axes))
        axes = [replace(window, after=window.after - more) for window, more in zip(axes, extra)]
    y = (ops.conv_transpose if transposed else ops.conv)(call.tensor(x), call.tensor(weight), axes, groups)
    return y if bias is None else y + nn.along(call.tensor(bias), 1, y.rank)


@rule("im2col")
def im2col(call: Call, x: Tensor, taps: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    order = [*range(x.rank - 2), -2, -1, -4, -3]
    return ops.reshape(ops.transpose(patches(x, windows(2, taps, stride, dilation, padding)), order), call.shape)
