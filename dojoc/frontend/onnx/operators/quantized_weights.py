"""ONNX Runtime's layers that take and give floats, and hold their weights as integers."""

from __future__ import annotations

from typing import Any

from dojoc.frontend.onnx.operators.fused import normalized_embedding, plus
from dojoc.frontend.onnx.operators.fused_attention import projected_attention
from dojoc.frontend.onnx.operators.indexing import gather
from dojoc.frontend.onnx.operators.linear import transposed
from dojoc.frontend.onnx.operators.quantization import dequantize_linear, dynamic_quantize_linear, matmul_integer
from dojoc.frontend.onnx.operators.shape import pieces
from dojoc.frontend.onnx.registry import Node, one_of, operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType
from dojort.errors import ModelError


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


@operator("com.microsoft.QAttention", fixed=(3, 4), only={"do_rotary": [0], "past_present_share_buffer": [0]})
def quantized_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    packed = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero)
    parts = pieces(packed, 2, [packed.shape[2] // 3] * 3)
    return projected_attention(node, parts, bias, mask, past, None, **attributes)


@operator("com.microsoft.QEmbedLayerNormalization", fixed=(8, 9, 10, 11, 12))
def quantized_embed_layer_normalization(
    ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, places, segments, gamma, beta = zip(codes, scales, zeros, strict=True)

    def rows(table: tuple[Tensor, ...], at: Tensor) -> Tensor:
        return dequantize_linear(ops.gather(table[0], at, 0), *table[1:])

    placed = rows(places, ops.iota(ids.builder, ids.shape[1:], 0))
    total = plus(rows(words, ids), placed, segment_ids and rows(segments, segment_ids))
    return normalized_embedding(total, dequantize_linear(*gamma), dequantize_linear(*beta), mask, epsilon)


def _unpacked(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields along the last axis. A byte holds the first in its lowest bits."""
    shifts = ops.cast(ops.iota(packed.builder, (8 // bits,), 0) * bits, DType.U8)
    fields = ops.apply("shr", ops.reshape(packed, (*packed.shape, 1)), shifts) & (2**bits - 1)
    codes = ops.slice_axis(ops.reshape(fields, (*packed.shape[:-1], -1)), -1, 0, count)
    return ops.cast(codes, DType(f"uint{bits}"))


@operator("com.microsoft.MatMulNBits", note="Multiplied as floats", fixed=(2, 3), only={"weight_prepacked": [0]})
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    one_of("bits", bits, 2, 4, 8)
    scales = ops.reshape(scales, (N, -1))
    if zeros is None:
        zeros = ops.full(a.builder, (), 2 ** (bits - 1), DType.U8)
    else:
        zeros = ops.reshape(zeros, (N, -1))
        zeros = _unpacked(zeros, bits, scales.shape[1]) if zeros.dtype is DType.U8 else zeros
    if groups is not None:  # Each input feature names its block.
        groups, block_size = ops.slice_axis(groups, 0, 0, K), 0
        scales, zeros = (ops.gather(each, groups, 1) if each.rank else each for each in (scales, zeros))
    weights = dequantize_linear(_unpacked(ops.reshape(b, (N, -1)), bits, K), scales, zeros, block_size=block_size)
    return plus(ops.matmul(a, transposed(weights, True)), bias)


@operator("com.microsoft.GatherBlockQuantized", note="Blocks along another axis than the gathered one", fixed=(2,))
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    looked_up, blocked = table.axis(gather_axis), table.axis(quantize_axis)
    if looked_up == blocked:
        raise ModelError("gather_axis and quantize_axis must differ")

    def rows(x: Tensor) -> Tensor:
        return x if x.size == 1 else gather(x, indices if x.shape[looked_up] > 1 else indices * 0, axis=looked_up)

    codes, scales, zeros = rows(table), rows(scales), zeros and rows(zeros)
    if table.dtype is DType.U8:
        one_of("bits", bits, 2, 4, 8)
        codes = _unpacked(codes, bits, codes.shape[-1] * 8 // bits)
        middle = ops.full(table.builder, (), 2 ** (bits - 1), DType.U8)
        zeros = middle if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
    axis = blocked + (indices.rank - 1) * (blocked > looked_up)
    return dequantize_linear(codes, scales, zeros, axis=axis, block_size=block_size or codes.shape[axis])
