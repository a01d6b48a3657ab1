"""ONNX Runtime's attention operators. Inside, tensors are (batch, head, position, feature)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dojoc.frontend.onnx.operators.shape import pieces, stack, unsqueeze, unstack
from dojoc.frontend.onnx.registry import Node, one_of, operator
from dojoc.frontend.onnx.static import integer
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.rank == 4 else ops.transpose(ops.reshape(x, (*x.shape[:2], count, -1)), (0, 2, 1, 3))


def _merged(x: Tensor) -> Tensor:
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, adjust: Callable[[Tensor], Tensor]) -> Tensor:
    """`adjust` masks and biases the scores."""
    check_table(q.shape[1])
    k, v = (nn.take(x, np.arange(q.shape[1]) // (q.shape[1] // x.shape[1]), 1) for x in (k, v))
    scores = nn.widen(ops.einsum([(q, "bhqd"), (k, "bhkd")], "bhqk")) * (scale or q.shape[3] ** -0.5)
    return _merged(ops.matmul(ops.cast(ops.softmax(adjust(scores), [3]), v.dtype), v))


def _masked(scores: Tensor, mask: Tensor | None, bias: Tensor | None, causal: int, penalty: float) -> Tensor:
    """`mask` holds each sequence's length, or flags for each key, or for each query and key."""
    batch, _, queries, keys = scores.shape
    if mask is not None:
        if mask.shape == (batch,):
            allowed = nn.positions(scores, 3) < nn.along(ops.cast(mask, DType.I64), 0, 4)
        elif mask.rank in (2, 3):
            allowed = ops.reshape(mask > 0, (mask.shape[0], 1, -1, mask.shape[-1]))
        else:
            raise ModelError(f"a mask of shape {mask.shape} is not supported")
        scores = scores + ops.where(allowed, 0, penalty, scores.dtype)
    scores = scores if bias is None else scores + nn.widen(bias)
    return (
        ops.where(nn.positions(scores, 3) <= nn.positions(scores, 2) + (keys - queries), scores, -np.inf)
        if causal
        else scores
    )


@operator("com.microsoft.MultiHeadAttention", note="Separate query, key and value; no shared cache buffer")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    parts = [query, key, value]
    if bias is not None:  # Keys and values that come split into heads already have theirs.
        biases = pieces(bias, 0, [query.shape[2], query.shape[2], bias.size - 2 * query.shape[2]])
        parts = [x + b if x.rank == 3 else x for x, b in zip(parts, biases)]
    q, k, v = (_heads(x, num_heads) for x in parts)
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    return _attend(q, k, v, scale, lambda s: _masked(s, mask, attention_bias, unidirectional, mask_filter_value)), k, v


@operator("com.microsoft.Attention", note="No rotary embedding or shared cache buffer")
def attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    q, k, v = (ops.matmul(x, part) for part in pieces(weights, 1, qkv_hidden_sizes or [weights.shape[1] // 3] * 3))
    y, k, v = multi_head_attention(
        q, k, v, bias, mask, attention_bias, *(unstack(past, 0) if past else ()), **attributes
    )
    return (y, stack([k, v], 0)) if node.wants(1) else (y,)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`positions` is (batch, position). The tables are half as wide as the features that turn."""
    half = cos.shape[1]
    cos, sin = (unsqueeze(ops.gather(table, positions, 0), [1]) for table in (cos, sin))
    turning, rest = pieces(x, 3, [2 * half, x.shape[3] - 2 * half])
    pair_axis = 4 if interleaved else 3
    a, b = unstack(ops.reshape(turning, (*x.shape[:3], *((half, 2) if interleaved else (2, half)))), pair_axis)
    return ops.concat([ops.reshape(stack([a * cos - b * sin, a * sin + b * cos], pair_axis), turning.shape), rest], 3)


@operator("com.microsoft.RotaryEmbedding", fixed=(2, 3))
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    one_of("scale", scale, 1.0)
    if rotary_embedding_dim:
        cos, sin = (ops.slice_axis(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if position_ids.rank < 2:  # Only the first position is given.
        position_ids = position_ids + ops.iota(x.builder, (1, heads.shape[2]), 1)
    turned = _rotated(heads, position_ids, cos, sin, interleaved)
    return turned if x.rank == 4 else _merged(turned)


def _cached(past: Tensor | None, new: Tensor, positions: Tensor, length: int) -> Tensor:
    if past is None or past.size == 0:
        return new
    room = ops.pad(past, [(0, 0), (0, 0), (0, max(length - past.shape[2], 0)), (0, 0)])
    return nn.scatter_into(room, unsqueeze(positions, [1, 3]), new, 2)


@operator(
    "com.microsoft.GroupQueryAttention", note="Constant total length; no bias, sink or quantised cache", fixed=(7, 8)
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if key and value:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    else:
        q, k, v = pieces(_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    length, new = integer(total_length), q.shape[2]
    last = nn.along(ops.cast(last_positions, DType.I64), 0, 2)
    positions = ops.iota(q.builder, (1, new), 1)
    positions = positions if length == new else positions + (last + 1 - new)
    if do_rotary and cos and sin:
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = _cached(past_key, k, positions, length), _cached(past_value, v, positions, length)

    def adjust(scores: Tensor) -> Tensor:
        age = unsqueeze(positions, [1, 3]) - nn.positions(scores, 3)
        allowed = (age >= 0) & (age < local_window_size) if local_window_size > 0 else age >= 0
        return ops.where(allowed, ops.apply("tanh", scores / softcap) * softcap if softcap else scores, -np.inf)

    return _attend(q, k, v, scale, adjust), k, v
