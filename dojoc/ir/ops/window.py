"""Convolutions and pooling over any number of spatial axes, on tensors laid out as (batch, channel, space...)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.contraction import dot
from dojoc.ir.ops.elementwise import full
from dojoc.ir.ops.movement import dilate, pad, reshape, view
from dojort.dtypes import Scalar
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import FIRST_WINS, Step, identity


@dataclass(frozen=True)
class Window:
    """One spatial axis: input position = stride * output position + dilation * tap - before."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        return max((length + self.before + self.after - self.reach) // self.stride + 1, 0)

    def index(self, dim: int, output: int, tap: int) -> Index:
        return Index((dim,), ((output, self.stride), (tap, self.dilation)), -self.before)


def conv(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """`weight` is (out channels, in channels / groups, taps...)."""
    space = len(windows)
    if not x.rank == weight.rank == space + 2 or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ModelError(f"cannot convolve {x.shape} with the weights {weight.shape} in {groups} group(s)")
    ins, outs = weight.shape[1], weight.shape[0] // groups
    lengths = [window.outputs(length) for window, length in zip(windows, x.shape[2:])]
    # A group or channel factor of size 1 is left out, so that only true grouped convolutions need a reshape.
    channels = [groups, outs] if groups > 1 and outs > 1 else [groups * outs]
    first_output = 1 + len(channels)
    channel = first_output + space
    group_term = [(1, ins)] if groups > 1 else []
    x_indexes = [Index((0,), ((0, 1),)), Index((1,), (*group_term, (channel, 1)))]
    x_indexes += [window.index(2 + at, first_output + at, channel + 1 + at) for at, window in enumerate(windows)]
    weight_indexes = [Index((0,), ((1, outs), (2, 1)) if len(channels) == 2 else ((1, 1),))]
    weight_indexes += [Index((1 + at,), ((channel + at, 1),)) for at in range(space + 1)]
    shape = (x.shape[0], *channels, *lengths)
    result = dot(shape, weight.shape[1:], (x, Access(tuple(x_indexes))), (weight, Access(tuple(weight_indexes))))
    return reshape(result, (x.shape[0], groups * outs, *lengths))


def conv_transpose(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """`weight` is (in channels, out channels / groups, taps...). `before` and `after` crop, or extend if negative.

    Output position `stride * q + r` takes `x[q - t] * weight[stride * t + r]`, so no zeros are put between inputs.
    """
    space = len(windows)
    if not x.rank == weight.rank == space + 2 or x.shape[1] != weight.shape[0] or x.shape[1] % groups:
        raise ModelError(f"cannot transpose-convolve {x.shape} with the weights {weight.shape} in {groups} group(s)")
    asked = x.size * prod(weight.shape[1:])
    ins, outs = x.shape[1] // groups, weight.shape[1]
    channel = 3 + 2 * space
    channel_terms = ((1, ins), (channel, 1))
    x_indexes = [Index((0,), ((0, 1),)), Index((1,), channel_terms)]
    weight_indexes = [Index((0,), channel_terms), Index((1,), ((2, 1),))]
    shape, reduced, merged, crops = [x.shape[0], groups, outs], [ins], [x.shape[0], groups * outs], [(0, 0), (0, 0)]
    for at, (window, length) in enumerate(zip(windows, x.shape[2:])):
        weight = dilate(weight, 2 + at, window.dilation)
        q, r, t = 3 + 2 * at, 4 + 2 * at, channel + 1 + at
        end = (length - 1) * window.stride + window.reach - window.after
        first, last = window.before // window.stride, -(-end // window.stride)
        x_indexes.append(Index((2 + at,), ((q, 1), (t, -1)), first))
        weight_indexes.append(Index((2 + at,), ((r, 1), (t, window.stride))))
        shape += [last - first, window.stride]
        reduced.append(-(-window.reach // window.stride))
        merged.append((last - first) * window.stride)
        crops.append((first * window.stride - window.before, end - last * window.stride))
    useful = min(asked / max(prod(shape) * prod(reduced), 1), 1.0)
    result = dot(shape, reduced, (x, Access(tuple(x_indexes))), (weight, Access(tuple(weight_indexes))), useful)
    return pad(reshape(result, merged), crops)


def pool(x: Tensor, combine: str, windows: Sequence[Window]) -> Tensor:
    """Combines each window over the last `len(windows)` axes. Padding never takes part."""
    if any(window.taps < 1 for window in windows):
        raise ModelError(f"cannot pool over windows of {[window.taps for window in windows]} positions")
    shape = _pooled_shape(x, windows)
    if x.size == 0:
        return full(x.builder, shape, identity(combine, x.dtype), x.dtype)
    taps = tuple(range(x.rank, x.rank + len(windows)))
    ties = FIRST_WINS if combine in ("max", "min") else None
    body = [Step("load", x.dtype, value=0), Step(f"reduce_{combine}", x.dtype, (0,), ties, taps)]
    access = _window_access(x.rank, windows, identity(combine, x.dtype))
    # With ceil_mode a window may be far larger than its axis, as in EfficientNet. Its later taps are always padding.
    inside = (-(-(length + w.before) // w.dilation) for w, length in zip(windows, x.shape[x.rank - len(windows) :]))
    counts = [min(window.taps, max(count, 1)) for window, count in zip(windows, inside)]
    return x.builder.emit(shape, x.dtype, [(x, access)], body, counts)


def patches(x: Tensor, windows: Sequence[Window], fill: Scalar = 0) -> Tensor:
    """Each window over the last axes of `x`, as (..., outputs..., taps...)."""
    shape = (*_pooled_shape(x, windows), *(window.taps for window in windows))
    return view(x, shape, _window_access(x.rank, windows, fill))


def _pooled_shape(x: Tensor, windows: Sequence[Window]) -> tuple[int, ...]:
    lead = x.rank - len(windows)
    return (*x.shape[:lead], *(window.outputs(length) for window, length in zip(windows, x.shape[lead:])))


def _window_access(rank: int, windows: Sequence[Window], fill: Scalar) -> Access:
    """The taps are the factors after the first `rank`."""
    lead = rank - len(windows)
    sliding = (window.index(lead + at, lead + at, rank + at) for at, window in enumerate(windows))
    return Access((*Access.plain(range(lead)).indexes, *sliding), fill)
