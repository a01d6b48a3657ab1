"""The single operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` become in inference."""

from __future__ import annotations

from typing import Any

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.frontend.torch.rules.attention import attention_weights
from dojoc.frontend.torch.rules.contraction import linear
from dojoc.frontend.torch.rules.normalization import layer_norm
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType

_KEY_PADDING_MASK = 1


@rule("_native_multi_head_attention")
def multi_head_attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    _need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> Results:
    def project(x: Tensor, third: int) -> Tensor:
        weight, bias = (ops.slice_axis(whole, 0, third * width, (third + 1) * width) for whole in (in_weight, in_bias))
        return ops.transpose(ops.reshape(linear(call, x, weight, bias), (*x.shape[:2], heads, -1)), [0, 2, 1, 3])

    if mask is not None:  # Whatever its type, anything but zero hides a key.
        mask = ~ops.cast(mask, DType.BOOL)
        mask = ops.reshape(mask, (mask.shape[0], 1, 1, -1)) if mask_type == _KEY_PADDING_MASK else mask
    weights = call.tensor(attention_weights(call, project(query, 0), project(key, 1), mask, False, None))
    mixed = ops.reshape(ops.transpose(ops.matmul(weights, project(value, 2)), [0, 2, 1, 3]), query.shape)
    return linear(call, mixed, out_weight, out_bias), lambda: ops.mean(weights, [1] if average_weights else [])


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections, (use_gelu, norm_first, epsilon) = arguments[:4], arguments[4:7]
    norms, (up, up_bias, down, down_bias, mask, mask_type) = (arguments[7:9], arguments[9:11]), arguments[11:]

    def attend(x: Tensor) -> Any:
        rest: list[Any] = [*projections, mask, False, False, mask_type]
        return multi_head_attention(call, x, x, x, width, heads, *rest)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(call, x, up, up_bias)
        return linear(call, nn.gelu(hidden) if use_gelu else nn.relu(hidden), down, down_bias)

    def normalize(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return call.tensor(layer_norm(call, x, [width], weight, bias, epsilon)[0])

    for block, norm in zip((attend, feed_forward), norms):
        x = x + block(normalize(x, *norm)) if norm_first else normalize(x + block(x), *norm)
    return x
