"""Linear quantisation, and the matmuls of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any

import numpy as np

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.operators.arithmetic import clip, rounded
from dojoc.frontend.onnx.operators.linear import conv, with_bias
from dojoc.frontend.onnx.registry import operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops import nn
from dojort.dtypes import DType


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each position along `axis`, or for each block along it."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    if not block_size:
        return nn.along(parameter, x.axis(axis), x.rank) if parameter.rank == 1 else parameter
    check_table(parameter.shape[axis], block_size)
    run = gcd(x.shape[axis], block_size)  # Equal blocks are a view, which a short last one would spoil.
    each = nn.take(parameter, np.arange(0, x.shape[axis], run) // block_size, axis)
    return nn.take(each, np.arange(each.shape[axis]).repeat(run), axis)


def _centred(x: Tensor, zero_point: Tensor | None, axis: int, dtype: DType = DType.I32, block_size: int = 0) -> Tensor:
    x = ops.cast(x, dtype)
    return x if zero_point is None else x - ops.cast(_spread(zero_point, x, axis, block_size), dtype)


def _quantized(steps: Tensor, zero_point: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    """`steps` is the real value over the scale."""
    steps = nn.widen(steps) if dtype.is_float else ops.apply("round", nn.widen(steps))
    if zero_point is not None:
        steps = steps + ops.cast(zero_point, steps.dtype)
    return rounded(steps if dtype.is_float else clip(steps, dtype.lowest, dtype.highest), dtype, saturate)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", fixed=(1, 2))
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else dtype_of(output_dtype) if output_dtype else DType.U8
    divided = (
        dtype_of(precision)
        if precision
        else scale.dtype
        if scale.dtype.is_float and scale.dtype.bits > 8
        else DType.F32
    )
    steps = ops.cast(x, divided) / ops.cast(_spread(scale, x, axis, block_size), divided)
    return _quantized(steps, zero_point and _spread(zero_point, x, axis, block_size), dtype, saturate)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", fixed=(1, 2))
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    real = _centred(x, zero_point, axis, DType.F32, block_size) * ops.cast(
        _spread(scale, x, axis, block_size), DType.F32
    )
    return ops.cast(real, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (ops.apply(end, ops.reduce(x, end, range(x.rank)), 0) for end in ("min", "max"))
    scale = ops.where(high > low, (high - low) / 255, 1)
    zero_point = _quantized(-low / scale, None, DType.U8)
    return _quantized(x / scale, zero_point, DType.U8), scale, zero_point


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    exact = DType.F32 if a.dtype.is_float or b.dtype.is_float else DType.I32
    return ops.matmul(_centred(a, a_zero, -2, exact), _centred(b, b_zero, -1, exact))


@operator("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **attributes)


def requantized(total: Tensor, scales: Sequence[tuple[Tensor, int]], zero_point: Tensor) -> Tensor:
    """`scales` has the two operands' and the result's, each with the axis that it may vary along."""
    left, right, result = (ops.cast(_spread(scale, total, axis), DType.F32) for scale, axis in scales)
    steps = ops.cast(total, DType.F32) * (left * right / result)
    return _quantized(steps, _spread(zero_point, total, scales[2][1]), zero_point.dtype)


@operator("QLinearMatMul", fixed=(1, 4, 6))
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    return requantized(matmul_integer(a, b, a_zero, b_zero), [(a_scale, -2), (b_scale, -1), (y_scale, -2)], y_zero)


@operator("QLinearConv", fixed=(1, 4, 6))
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    total = with_bias(conv_integer(x, w, x_zero, w_zero, **attributes), bias)
    return requantized(total, [(x_scale, 1), (w_scale, 1), (y_scale, 1)], y_zero)
