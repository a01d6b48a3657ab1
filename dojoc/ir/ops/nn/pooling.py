"""Average pooling, partial windows, and the positions of maxima."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops.elementwise import cast, iota, where
from dojoc.ir.ops.movement import broadcast_to, reshape
from dojoc.ir.ops.nn.common import along, widen
from dojoc.ir.ops.nn.ordering import attains
from dojoc.ir.ops.reduction import reduce
from dojoc.ir.ops.window import Window, patches, pool


def ceil_windows(x: Tensor, windows: Sequence[Window]) -> list[Window]:
    """Extends the padding so that a last, partial window counts, unless it would start beyond the input."""
    extended = []
    for window, length in zip(windows, x.shape[x.rank - len(windows) :]):
        last = -(-(length + window.before + window.after - window.reach) // window.stride)
        last -= last * window.stride >= length + window.before
        extended.append(replace(window, after=last * window.stride + window.reach - length - window.before))
    return extended


def average_pool(
    x: Tensor, windows: Sequence[Window], ceil_mode: bool = False, count_include_pad: bool = False
) -> Tensor:
    """Over the last `len(windows)` axes. What `ceil_mode` adds to the padding never counts."""
    total = pool(widen(x), "add", ceil_windows(x, windows) if ceil_mode else windows)
    even, uneven = 1, []  # The divisor is a product over the axes, since an image may be too large for a table.
    for axis, window in enumerate(windows, x.rank - len(windows)):
        check_table(total.shape[axis], window.taps)
        at = np.arange(total.shape[axis])[:, None] * window.stride + np.arange(window.taps) * window.dilation
        first = 0 if count_include_pad else window.before
        end = window.before + x.shape[axis] + (window.after if count_include_pad else 0)
        counts = ((at >= first) & (at < end)).sum(axis=1)
        if np.unique(counts).size == 1:
            even *= int(counts[0])
        else:
            uneven.append(along(x.builder.constant(counts, total.dtype), axis, x.rank))
    return cast(total / prod(uneven, start=even), x.dtype)


def max_pool_positions(x: Tensor, pooled: Tensor, windows: Sequence[Window]) -> Tensor:
    """Where each window's first maximum lies, counted row-major over the pooled axes of `x`."""
    space = x.shape[x.rank - len(windows) :]
    flat = broadcast_to(reshape(iota(x.builder, (prod(space),), 0), space), x.shape)
    values, places = patches(x, windows), patches(flat, windows, prod(space))
    chosen = attains(values, reshape(pooled, (*pooled.shape, *[1] * len(windows))))
    return reduce(where(chosen, places, prod(space)), "min", range(x.rank, values.rank))
