"""Max and average pooling, with fixed or adaptive windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.frontend.torch.rules.convolution import Ints, windows
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import Window, nn
from dojort.dtypes import Array, DType


def _max_pool(
    rank: int, call: Call, x: Tensor, taps: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Results:
    axes = windows(rank, taps, stride or taps, dilation, padding)
    axes = nn.ceil_windows(x, axes) if ceil_mode else axes
    pooled = ops.pool(x, "max", axes)
    return pooled, lambda: nn.max_pool_positions(x, pooled, axes)


def _first_maximum(taps: Tensor, rank: int) -> Tensor:
    """The maximum over the last `rank` axes, as the choice of one element: ties do not share the gradient."""
    axes = range(-rank, 0)
    count = prod(taps.shape[-rank:])
    order = ops.reshape(ops.cast(ops.iota(taps.builder, (count,), 0), DType.I32), taps.shape[-rank:])
    attains = ops.apply("eq", taps, ops.reduce(taps, "max", axes, keepdims=True)) | ops.apply("ne", taps, taps)
    first = ops.reduce(ops.where(attains, order, count), "min", axes, keepdims=True)
    return ops.reduce(ops.where(ops.apply("eq", order, first), taps, 0), "add", axes)


def _average_pool(
    rank: int,
    call: Call,
    x: Tensor,
    taps: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    axes = windows(rank, taps, stride or taps, 1, padding)
    if divisor is None:
        return nn.average_pool(x, axes, ceil_mode, count_include_pad)
    return ops.pool(nn.widen(x), "add", nn.ceil_windows(x, axes) if ceil_mode else axes) / divisor


def _adaptive_taps(length: int, outputs: int) -> tuple[Array, Array]:
    """The positions in each window, where shorter windows repeat their last, and which are no such repeats."""
    starts, ends = np.arange(outputs) * length // outputs, -(-np.arange(1, outputs + 1) * length // outputs)
    picked = starts[:, None] + np.arange((ends - starts).max())
    return np.minimum(picked, ends[:, None] - 1), picked < ends[:, None]


def _adaptive_average_pool(rank: int, call: Call, x: Tensor, _size: object = None) -> Tensor:
    sizes = list(zip(x.shape[-rank:], call.shape[-rank:]))
    if all(outputs == 1 for _, outputs in sizes):
        return ops.mean(x, range(-rank, 0), keepdims=True)
    if all(length % outputs == 0 for length, outputs in sizes):
        return nn.average_pool(x, [Window(length // outputs, length // outputs) for length, outputs in sizes])
    x = nn.widen(x)
    for axis, (length, outputs) in enumerate(sizes, -rank):
        picked, counted = _adaptive_taps(length, outputs)
        x = nn.resample(x, axis, picked, counted / counted.sum(axis=1, keepdims=True))
    return x


def _adaptive_max_pool(rank: int, call: Call, x: Tensor, _size: Sequence[int] = ()) -> Results:
    space, sizes = x.shape[-rank:], call.shape[-rank:]
    if all(length % outputs == 0 for length, outputs in zip(space, sizes)):
        taps = [length // outputs for length, outputs in zip(space, sizes)]
        return _max_pool(rank, call, x, taps, taps, 0, 1, False)
    flat = np.zeros((1,) * 2 * rank, np.int64)
    for at, (length, outputs) in enumerate(zip(space, sizes)):
        others = [axis for axis in range(2 * rank) if axis not in (at, rank + at)]
        flat = flat * length + np.expand_dims(_adaptive_taps(length, outputs)[0], others)
    flat = flat.reshape(*sizes, -1)
    values = nn.take(ops.reshape(x, (*x.shape[:-rank], prod(space))), flat, -1)
    places = ops.broadcast_to(call.builder.constant(flat), values.shape)
    return (
        _first_maximum(values, 1) if call.context.for_training else ops.reduce(values, "max", [-1]),
        lambda: ops.reshape(ops.gather_elements(places, nn.argmax(values, -1, keepdims=True), -1), call.shape),
    )


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
for _rank in (1, 2, 3):
    rule(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
