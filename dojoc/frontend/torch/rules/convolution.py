"""Convolutions over any number of axes, and `im2col`, whose adjoint is `col2im`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dojoc.frontend.torch.registry import Call, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import Window, nn

Ints = Sequence[int] | int


def per_axis(values: Ints, rank: int) -> list[int]:
    """One number stands for all axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def windows(rank: int, taps: Ints, stride: Ints, dilation: Ints, padding: Ints) -> list[Window]:
    columns = (per_axis(values, rank) for values in (taps, stride, dilation, padding, padding))
    return [Window(*row) for row in zip(*columns, strict=True)]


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
    return ops.reshape(ops.transpose(ops.patches(x, windows(2, taps, stride, dilation, padding)), order), call.shape)
