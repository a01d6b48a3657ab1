"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dojoc.frontend.onnx.operators.geometry import AUTO_PADS, declared_windows, windows_over
from dojoc.frontend.onnx.registry import one_of, operator
from dojoc.frontend.onnx.static import MAX_STEPS
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_limit
from dojoc.ir.ops import nn
from dojort.dtypes import DType


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    result = scaled(ops.matmul(transposed(a, transA), transposed(b, transB)), alpha)
    return result if c is None or beta == 0 else result + scaled(c, beta)


def transposed(x: Tensor, wanted: int) -> Tensor:
    return ops.transpose(x, [*range(x.rank - 2), -1, -2]) if wanted and x.rank > 1 else x


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return (
        x * factor if x.dtype.is_float or factor == int(factor) else ops.cast(ops.cast(x, DType.F64) * factor, x.dtype)
    )


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.contract(equation, operands)


@operator("Det", note="Unrolled")
def det(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    rest = nn.widen(x)
    result = ops.full(x.builder, (*x.shape[:-2], 1, 1), 1, rest.dtype)
    for _ in range(check_limit(x.shape[-1], MAX_STEPS, "steps to unroll")):
        best = nn.argmax(ops.apply("abs", ops.slice_axis(rest, -1, 0, 1)), -2, keepdims=True)
        chosen = ops.apply("eq", nn.positions(rest, -2), best)
        row = ops.reduce(ops.where(chosen, rest, 0), "add", [-2], keepdims=True)
        others = ops.slice_axis(ops.where(chosen, ops.slice_axis(rest, -2, 0, 1), rest), -2, 1, None)
        pivot = ops.slice_axis(row, -1, 0, 1)
        result = result * ops.where(best > 0, -pivot, pivot)
        multiples = ops.slice_axis(others, -1, 0, 1) / ops.where(ops.apply("eq", pivot, 0), 1, pivot)
        rest = ops.slice_axis(others - multiples * row, -1, 1, None)
    return ops.cast(ops.reshape(result, x.shape[:-2]), x.dtype)


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + nn.along(bias, 1, y.rank)


@operator("Conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any) -> Tensor:
    geometry["kernel_shape"] = weight.shape[2:]
    return with_bias(ops.conv(x, weight, windows_over(x.shape[2:], **geometry), group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    geometry["kernel_shape"] = weight.shape[2:]
    one_of("auto_pad", auto_pad, *AUTO_PADS)
    space, windows = x.shape[2:], []
    for axis, (window, length) in enumerate(zip(declared_windows(len(space), **geometry), space)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(space)] if output_shape else length * window.stride
            excess = (length - 1) * window.stride + window.reach + extra - wanted
            before = (max(excess, 0) + (auto_pad != "SAME_UPPER")) // 2
            window = replace(window, before=before, after=excess - before)
        windows.append(replace(window, after=window.after - extra))
    return with_bias(ops.conv_transpose(x, weight, windows, group), bias)
