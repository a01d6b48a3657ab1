"""The operators that ONNX Runtime's quantiser writes in its operator format: dequantise, compute and quantise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from dojoc.frontend.onnx.operators import activation, pooling, quantization
from dojoc.frontend.onnx.operators.quantization import dequantize_linear, matmul_integer, quantize_linear, requantized
from dojoc.frontend.onnx.registry import Node, operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType


def _like(x: Tensor, real: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantize_linear(real, scale, zero or x.builder.constant(0, x.dtype))


def _channels_first(compute: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    if not channels_last:
        return compute(x)
    return ops.transpose(compute(ops.transpose(x, (0, -1, *range(1, x.rank - 1)))), (0, *range(2, x.rank), 1))


def _unary(
    compute: Callable[..., Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    real = _channels_first(partial(compute, **attributes), dequantize_linear(x, x_scale, x_zero), channels_last)
    return _like(x, real, y_scale, y_zero)


def _binary(
    fn: str,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    real = ops.apply(fn, dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
    return _like(a, real, y_scale, y_zero)


@operator("com.microsoft.QLinearAdd", fixed=(1, 4, 6))
def qlinear_add(*inputs: Any) -> Tensor:
    return _binary("add", *inputs)


@operator("com.microsoft.QLinearMul", fixed=(1, 4, 6))
def qlinear_mul(*inputs: Any) -> Tensor:
    return _binary("mul", *inputs)


@operator("com.microsoft.QLinearSigmoid", fixed=(1, 3))
def qlinear_sigmoid(*inputs: Any) -> Tensor:
    return _unary(partial(ops.apply, "sigmoid"), *inputs)


@operator("com.microsoft.QLinearLeakyRelu", fixed=(1, 3))
def qlinear_leaky_relu(*inputs: Any, alpha: float = 0.01) -> Tensor:
    return _unary(activation.leaky_relu, *inputs, alpha=alpha)


@operator("com.microsoft.QLinearSoftmax", fixed=(1, 3))
def qlinear_softmax(node: Node, *inputs: Any, opset: int, axis: int = -1) -> Tensor:
    return _unary(partial(activation.softmax, replace(node, opset=opset)), *inputs, axis=axis)


@operator("com.microsoft.QLinearAveragePool", fixed=(1, 3))
def qlinear_average_pool(*inputs: Any, **attributes: Any) -> Tensor:
    return _unary(pooling.average_pool, *inputs, **attributes)


@operator("com.microsoft.QLinearGlobalAveragePool", fixed=(1, 3))
def qlinear_global_average_pool(*inputs: Any, channels_last: int = 0) -> Tensor:
    return _unary(pooling.global_average_pool, *inputs, channels_last=channels_last)


@operator("com.microsoft.QLinearConv", fixed=(1, 4, 6))
def qlinear_conv(x: Tensor, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
    return _channels_first(lambda x: quantization.qlinear_conv(x, *inputs, **attributes), x, channels_last)


@operator("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(node: Node, x: Tensor, **attributes: Any) -> Tensor:
    return _channels_first(lambda x: pooling.max_pool(node, x, **attributes)[0], x, 1)


@operator("com.microsoft.QLinearWhere", fixed=(2, 5, 7))
def qlinear_where(condition: Tensor, *inputs: Any) -> Tensor:
    real = ops.where(condition, dequantize_linear(*inputs[:3]), dequantize_linear(*inputs[3:6]))
    return _like(inputs[0], real, *inputs[6:])


@operator("com.microsoft.QLinearConcat", fixed=(0,))
def qlinear_concat(y_scale: Tensor, y_zero: Tensor | None, *inputs: Any, axis: int) -> Tensor:
    parts = [dequantize_linear(*part) for part in zip_longest(inputs[::3], inputs[1::3], inputs[2::3])]
    return _like(inputs[0], ops.concat(parts, axis), y_scale, y_zero)


@operator("com.microsoft.QGemm", fixed=(1, 4, 7))
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (ops.transpose(x, (1, 0)) if flipped else x for x, flipped in ((a, transA), (b, transB)))
    total = matmul_integer(a, b, a_zero, b_zero)
    total = total if bias is None else total + bias
    if y_scale is None:
        return ops.cast(total, DType.F32) * (a_scale * alpha * b_scale)
    scales = [(a_scale * alpha, 0), (b_scale, 1), (y_scale, 1)]
    return requantized(total, scales, y_zero or a.builder.constant(0, a.dtype))
