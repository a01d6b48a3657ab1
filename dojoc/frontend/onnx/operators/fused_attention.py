"""ONNX Runtime's attention operators. Inside, tensors are (batch, head, position, feature)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dojoc.frontend.onnx.operators.shape import pieces, stack, unsqueeze, unstack
from dojoc.frontend.onnx.registry import Item, Node, choose, operator
from dojoc.frontend.onnx.static import integer
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.rank == 4 else ops.transpose(ops.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _merged(x: Tensor) -> Tensor:
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    k = _for_each_head(k, q.shape[1])
    return nn.widen(ops.einsum([(q, "bhqd"), (k, "bhkd")], "bhqk")) * (scale or q.shape[3] ** -0.5)


def _mixed(weights: Tensor, v: Tensor) -> Tensor:
    return _merged(ops.matmul(ops.cast(weights, v.dtype), _for_each_head(v, weights.shape[1])))


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    check_table(heads)
    return nn.take(x, np.arange(heads) // (heads // x.shape[1]), 1)


def _allowed(scores: Tensor, mask: Tensor) -> Tensor:
    """`mask` holds where each sequence ends, then perhaps where each starts; or flags for each key, or each pair."""
    batch = scores.shape[0]
    if mask.shape in ((batch,), (2 * batch,)):
        end, *start = (nn.along(x, 0, 4) for x in unstack(ops.reshape(ops.cast(mask, DType.I64), (-1, batch)), 0))
        key = nn.positions(scores, 3)
        return (key < end) & (key >= start[0]) if start else key < end
    if mask.rank not in (2, 3):
        raise ModelError(f"a mask of shape {mask.shape} is not supported")
    return ops.reshape(mask > 0, (mask.shape[0], 1, -1, mask.shape[-1]))


@operator("com.microsoft.MultiHeadAttention", note="No shared cache buffer")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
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
) -> tuple[Tensor, ...]:
    parts = [part for x in (query, key, value) if x for part in _unpacked(x)]
    if bias is not None:  # Keys and values that come split into heads already have theirs.
        width = parts[0].shape[2]
        parts = [
            x + b if x.rank == 3 else x for x, b in zip(parts, pieces(bias, 0, [width, width, bias.size - 2 * width]))
        ]
    q, k, v = (_heads(x, num_heads) for x in parts)
    past = 0
    if past_key and past_value:
        past, k, v = past_key.shape[2], ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    scores = _scores(q, k, scale)
    if mask is not None:
        scores = scores + ops.where(_allowed(scores, mask), 0, mask_filter_value, scores.dtype)
    if attention_bias is not None:
        scores = scores + nn.widen(attention_bias)
    if unidirectional and q.shape[2] > 1:
        seen = nn.positions(scores, 3) <= nn.positions(scores, 2) + past
        if k.shape[2] > past + q.shape[2]:  # ONNX Runtime, which defines the operator, never masks the last query.
            seen = seen | (nn.positions(scores, 2) >= q.shape[2] - 1)
        scores = ops.where(seen, scores, -np.inf)
    return _mixed(ops.softmax(scores, [3]), v), k, v, ops.cast(scores, q.dtype)


def _unpacked(x: Tensor) -> list[Tensor]:
    """Packed queries, keys and values are (batch, position, head, which, feature)."""
    return [ops.reshape(part, (*x.shape[:2], -1)) for part in unstack(x, 3)] if x.rank == 5 else [x]


@operator(
    "com.microsoft.Attention",
    note="No rotary embedding or shared cache buffer",
    only={"do_rotary": [0], "past_present_share_buffer": [0]},
)
def attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    shared_length: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    parts = [ops.matmul(x, part) for part in pieces(weights, 1, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)]
    return projected_attention(node, parts, bias, mask, past, attention_bias, **attributes)


def projected_attention(
    node: Node,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """`parts` are the queries, keys and values, and `past` has the keys and values stacked."""
    if mask and mask.rank == 2 and mask.shape[1] == 1:  # The same flag for every key masks nothing.
        mask = None
    q, k, v = parts
    cache = unstack(past, 0) if past else ()
    y, k, v, _ = multi_head_attention(q, k, v, bias, mask, attention_bias, *cache, **attributes)
    return (y, stack([k, v], 0)) if node.wants(1) else (y,)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`positions` is (batch, position). The tables are half as wide as the features that turn."""
    half = cos.shape[1]
    cos, sin = (unsqueeze(ops.gather(table, positions, 0), [1]) for table in (cos, sin))
    turning, rest = pieces(x, 3, [2 * half, x.shape[3] - 2 * half])
    pair_axis = 4 if interleaved else 3
    a, b = unstack(ops.reshape(turning, (*x.shape[:3], *((half, 2) if interleaved else (2, half)))), pair_axis)
    return ops.concat([ops.reshape(stack([a * cos - b * sin, a * sin + b * cos], pair_axis), turning.shape), rest], 3)


@operator("com.microsoft.RotaryEmbedding", fixed=(2, 3), only={"scale": [1.0], "is_packed_batching": [0, 1]})
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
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
    "com.microsoft.GroupQueryAttention",
    note="Constant total length; no quantised or windowed cache",
    fixed=(7, 8),
    only={"sliding_window_cache": [0], "k_quant_type": ["NONE"], "v_quant_type": ["NONE"], "kv_cache_bit_width": [0]},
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
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> tuple[Item, ...]:
    if key and value:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    else:
        q, k, v = pieces(_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    if query_gain and key_gain:
        q = nn.rms_normalize(q, [3], q_norm_epsilon or qk_norm_epsilon) * query_gain
        k = nn.rms_normalize(k, [3], k_norm_epsilon or qk_norm_epsilon) * key_gain
    length, new = integer(total_length), q.shape[2]
    filled = ops.reshape(ops.cast(last_positions, DType.I64), (-1, 1)) + 1
    steps = positions = ops.iota(q.builder, (1, new), 1)
    is_prompt = length == new and query_lengths is None
    if query_lengths is not None:
        positions = steps + (filled - ops.reshape(ops.cast(query_lengths, DType.I64), (-1, 1)))
    elif not is_prompt:
        positions = steps + ops.apply("max", filled - new, 0)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the inputs 'cos_cache' and 'sin_cache'")
        angles = position_ids or positions
        if position_ids and is_prompt:  # Only the very first one counts.
            angles = steps + ops.slice_axis(ops.reshape(position_ids, (-1,)), 0, 0, 1)
        q, k = (_rotated(x, angles, cos, sin, rotary_interleaved) if x.size else x for x in (q, k))
    k, v = _cached(past_key, k, positions, length), _cached(past_value, v, positions, length)

    scores = _scores(q, k, scale)
    scores = ops.apply("tanh", scores / softcap) * softcap if softcap else scores
    if attention_bias is not None:
        scores = scores + nn.widen(_with_keys(attention_bias, scores.shape[3]))
    age = unsqueeze(positions, [1, 3]) - nn.positions(scores, 3)
    allowed = age >= 0 if causal else nn.positions(scores, 3) < unsqueeze(filled, [2, 3])
    allowed = allowed & (age < local_window_size) if local_window_size > 0 else allowed
    masked = ops.where(allowed, scores, -np.inf)
    if sinks or smooth_softmax == 1:
        weights = _softmax_with_sink(masked, nn.along(nn.widen(sinks), 1, 4) if sinks else 0)
    else:
        weights = ops.softmax(masked, [3])
    shown = choose("qk_output", qk_output, {0: None, 1: ops.where(allowed, scores, 0), 2: weights})
    return _mixed(weights, v), k, v, shown and ops.cast(_with_keys(shown, length), q.dtype)


def _with_keys(x: Tensor, count: int) -> Tensor:
    """A cache may have room beyond the total length."""
    return ops.slice_axis(ops.pad(x, [(0, 0)] * 3 + [(0, max(count - x.shape[3], 0))]), 3, 0, count)


def _softmax_with_sink(scores: Tensor, sink: Tensor | float) -> Tensor:
    """The sink is the score of one more key, whose value is zero."""
    top = ops.detach(ops.apply("max", ops.reduce(scores, "max", [3], keepdims=True), sink))
    powers = ops.apply("exp", scores - top)
    return powers / (ops.reduce(powers, "add", [3], keepdims=True) + ops.apply("exp", sink - top))
