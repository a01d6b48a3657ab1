"""The fused layers that ONNX Runtime's optimisers and quantisers write."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from dojoc.frontend.onnx.operators.activation import named
from dojoc.frontend.onnx.operators.arithmetic import clip
from dojoc.frontend.onnx.operators.linear import conv, gemm, scaled, transposed
from dojoc.frontend.onnx.operators.normalization import affine, simplified_layer_normalization
from dojoc.frontend.onnx.registry import operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType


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


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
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
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = plus(conv(x, weight, bias, **attributes), residual)
    if activation == "Clip":
        return clip(y, *activation_params)
    given = iter(activation_params)
    return named(activation, alpha=given, beta=given)(y) if activation else y


@operator("com.microsoft.FusedGemm")
def fused_gemm(*inputs: Tensor, activation: str = "", **attributes: Any) -> Tensor:
    keys = [key for key in ("alpha", "beta", "gamma") if f"activation_{key}" in attributes]
    settings = {key: iter([attributes.pop(f"activation_{key}")]) for key in keys}
    y = gemm(*inputs, **attributes)
    return named(activation, **settings)(y) if activation else y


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


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, ops.full(x.builder, inverse.shape, 0, inverse.dtype), inverse, total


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
    return *normalized_embedding(total, gamma, beta, mask, epsilon), total


def normalized_embedding(
    total: Tensor, gamma: Tensor, beta: Tensor, mask: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Also gives the length of each sequence."""
    lengths = ops.reduce(mask, "add", [1]) if mask else ops.full(total.builder, total.shape[:1], 0, DType.I32)
    return affine(nn.normalize(total, [-1], epsilon)[0], gamma, beta), lengths
