"""Scaled dot-product attention."""

from __future__ import annotations

from math import inf, sqrt

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.frontend.torch.rules.activation import safe_softmax
from dojoc.frontend.torch.rules.random import drop
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType


@rule("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool = True,
) -> Tensor:
    weights = attention_weights(call, query, key, mask, is_causal, scale)
    if dropout:
        weights = drop(call, weights, dropout)[0]
    return ops.matmul(call.tensor(weights), _per_query_head(call.tensor(value), query))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> Results:
    return (
        attention(call, query, key, value, attn_mask, dropout, is_causal, scale=scale),
        lambda: nn.logsumexp(_scores(call, query, key, attn_mask, is_causal, scale), [-1]),
    )


def attention_weights(
    call: Call, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = _scores(call, query, key, mask, is_causal, scale)
    return ops.softmax(scores, [-1]) if mask is None else safe_softmax(call, scores, -1)


def _scores(
    call: Call, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    key = _per_query_head(call.tensor(key), query)
    operands = [(x, [*range(2 - x.rank, 0), row, "d"]) for x, row in ((call.tensor(query), "q"), (key, "k"))]
    scores = call.wide(ops.einsum(operands, [*range(2 - max(query.rank, key.rank), 0), "q", "k"]))
    scores = scores * (1 / sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = ops.where(nn.positions(scores, -1) <= nn.positions(scores, -2), scores, -inf)
    if mask is None:
        return scores
    return ops.where(mask, scores, -inf) if mask.dtype is DType.BOOL else scores + call.wide(mask)


def _per_query_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeats each key or value head for the group of query heads that share it."""
    if min(x.rank, query.rank) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    *batch, heads, length, depth = x.shape
    spaced = ops.reshape(x, (*batch, heads, 1, length, depth))
    grouped = ops.broadcast_to(spaced, (*batch, heads, query.shape[-3] // heads, length, depth))
    return ops.reshape(grouped, (*batch, query.shape[-3], length, depth))
