"""The fused layers that ONNX Runtime's optimisers and quantisers write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from dojoc.frontend.onnx.operators import activation, arithmetic
from dojoc.frontend.onnx.operators.linear import conv, gemm, scaled, transposed
from dojoc.frontend.onnx.operators.normalization import affine
from dojoc.frontend.onnx.operators.quantization import dequantize_linear, dynamic_quantize_linear, matmul_integer
from dojoc.frontend.onnx.registry import Item, choose, one_of, operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError

_FUSED_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Relu": nn.relu,
    "Tanh": partial(ops.apply, "tanh"),
    "Sigmoid": partial(ops.apply, "sigmoid"),
    "Clip": arithmetic.clip,
    "LeakyRelu": lambda x, alpha: activation.leaky_relu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: activation.hard_sigmoid(x, alpha=alpha, beta=beta),
}


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return reduce(Tensor.__add__, filter(None, others), x)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(plus(x, bias), tanh=True)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * ops.apply("sigmoid", scaled(x, alpha))


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (
        ops.transpose(x, [*range(1, x.rank - 1), 0, -1]) if moved else x
        for x, moved in ((a, transBatchA), (b, transBatchB))
    )
    return scaled(ops.matmul(transposed(a, transA), transposed(b, transB)), alpha)


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str,
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = plus(conv(x, weight, bias, **attributes), residual)
    return choose("activation", activation, _FUSED_ACTIVATIONS)(y, *activation_params)


@operator("com.microsoft.FusedGemm")
def fused_gemm(*inputs: Tensor, activation: str, **attributes: Any) -> Tensor:
    parameters = [attributes.pop(key) for key in ("activation_alpha", "activation_beta") if key in attributes]
    return choose("activation", activation, _FUSED_ACTIVATIONS)(gemm(*inputs, **attributes), *parameters)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x, skip, bias)
    y, mean, variance = nn.normalize(total, [-1], epsilon)
    return affine(y, gamma, beta), mean, nn.inverse_deviation(variance, epsilon), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization", note="Without the saved statistics")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Item, ...]:
    total = plus(x, skip, bias)
    return nn.rms_normalize(total, [-1], epsilon) * gamma, None, None, total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    placed = ops.gather(places, position_ids, 0) if position_ids else ops.slice_axis(places, 0, 0, ids.shape[1])
    total = plus(ops.gather(words, ids, 0), placed, segments and segment_ids and ops.gather(segments, segment_ids, 0))
    lengths = ops.reduce(mask, "add", [1]) if mask else ops.full(ids.builder, ids.shape[:1], 0, DType.I32)
    return affine(nn.normalize(total, [-1], epsilon)[0], gamma, beta), lengths, total


@operator("com.microsoft.MatMulIntegerToFloat", fixed=(2, 3))
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return plus(ops.cast(matmul_integer(a, b, a_zero, b_zero), a_scale.dtype) * (a_scale * b_scale), bias)


@operator("com.microsoft.DynamicQuantizeMatMul", fixed=(2,))
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(packed: Tensor, rows: int, bits: int) -> Tensor:
    """Each row's fields, of which a byte holds the first in its lowest bits."""
    shifts = ops.cast(ops.iota(packed.builder, (8 // bits,), 0) * bits, DType.U8)
    return ops.reshape(ops.apply("shr", ops.reshape(packed, (rows, -1, 1)), shifts) & (2**bits - 1), (rows, -1))


@operator("com.microsoft.MatMulNBits", note="Without `g_idx`; multiplied as floats", fixed=(2, 3))
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    one_of("bits", bits, 2, 4, 8)
    if g_idx is not None:
        raise ModelError("the input g_idx is not supported")
    scales = ops.reshape(scales, (N, -1))
    if zeros is None:
        zeros = ops.full(a.builder, (), 2 ** (bits - 1), DType.U8)
    elif zeros.dtype is DType.U8:
        zeros = ops.slice_axis(_unpacked(zeros, N, bits), 1, 0, scales.shape[1])
    else:
        zeros = ops.reshape(zeros, scales.shape)
    weights = dequantize_linear(ops.slice_axis(_unpacked(b, N, bits), 1, 0, K), scales, zeros, block_size=block_size)
    return plus(ops.matmul(a, transposed(weights, True)), bias)
