"""Composites that both frontends need, spelled so that they differentiate and shard well."""

from dojoc.ir.ops.nn.activation import gelu, log_softmax, logsumexp, relu, softplus
from dojoc.ir.ops.nn.common import along, positions, widen
from dojoc.ir.ops.nn.indexing import (
    checked_divisor,
    gather_nd,
    pad_from_input,
    scatter_into,
    scatter_nd,
    take,
    wrap_negative,
)
from dojoc.ir.ops.nn.normalization import (
    batch_normalize,
    group_normalize,
    inverse_deviation,
    moments,
    normalize,
    rms_normalize,
    standardize,
)
from dojoc.ir.ops.nn.ordering import argmax, argmin, topk
from dojoc.ir.ops.nn.pooling import average_pool, ceil_windows, max_pool_positions
from dojoc.ir.ops.nn.resampling import cubic_far, cubic_near, grid_position, reflected, resample, resize_taps

__all__ = [
    "along",
    "argmax",
    "argmin",
    "average_pool",
    "batch_normalize",
    "ceil_windows",
    "checked_divisor",
    "cubic_far",
    "cubic_near",
    "gather_nd",
    "gelu",
    "grid_position",
    "group_normalize",
    "inverse_deviation",
    "log_softmax",
    "logsumexp",
    "max_pool_positions",
    "moments",
    "normalize",
    "pad_from_input",
    "positions",
    "reflected",
    "relu",
    "resample",
    "resize_taps",
    "rms_normalize",
    "scatter_into",
    "scatter_nd",
    "softplus",
    "standardize",
    "take",
    "topk",
    "widen",
    "wrap_negative",
]
