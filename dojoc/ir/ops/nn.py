"""Composites that both frontends need, spelled so that they differentiate and shard well."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, gcd, nan, pi, prod, sqrt

import numpy as np

from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops.elementwise import apply, cast, detach, iota, where
from dojoc.ir.ops.indexing import gather, gather_elements, scatter
from dojoc.ir.ops.movement import broadcast_to, concat, flip, pad, reshape, slice_axis, view
from dojoc.ir.ops.reduction import RUN, in_runs, joined_runs, mean, reduce
from dojoc.ir.ops.sorting import argsort
from dojoc.ir.ops.window import Window, pool
from dojort.dtypes import Array, DType
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from dojort.kernel.views import OUTSIDE

# Resampling reads a sliding window instead of gathering if that adds no more than this many taps of weight zero.
_SPARE_TAPS = 3


def widen(x: Tensor) -> Tensor:
    return cast(x, x.dtype.wide)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(vector, [vector.size if dim == axis % rank else 1 for dim in range(rank)])


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along `axis`, shaped to broadcast against `x`."""
    axis = x.axis(axis)
    return iota(x.builder, [length if dim == axis else 1 for dim, length in enumerate(x.shape)], axis)


# Normalisation


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in the wide type and with `axes` kept."""
    x = widen(x)
    centre = mean(x, axes, keepdims=True)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes, keepdims=True)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return 1 / apply("sqrt", widen(variance) + epsilon)


def standardize(x: Tensor, centre: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """`(x - centre) / sqrt(variance + epsilon)`, computed wide and rounded to the type of `x`."""
    wide = x.dtype.wide
    return cast((widen(x) - cast(centre, wide)) * cast(inverse_deviation(variance, epsilon), wide), x.dtype)


def normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` standardized over `axes`, then its `moments`. Layer and instance norm differ only in `axes`."""
    centre, variance = moments(x, axes)
    return standardize(x, centre, variance, epsilon), centre, variance


def batch_normalize(
    x: Tensor, axes: Sequence[int], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`normalize`, then a `scale` and a `bias` that are constant along `axes`.

    It is spelled so that its gradient takes only two sums over x's size: of the incoming gradient, and of that times
    the deviation. The variance is least at the mean, so no gradient passes between them, and what the result passes
    to the mean goes through the shift, by a term whose value is zero.
    """
    wide = widen(x)
    centre = mean(wide, axes, keepdims=True)
    deviation = wide - detach(centre)
    variance = mean(deviation * deviation, axes, keepdims=True)
    gain = inverse_deviation(variance, epsilon)
    gain = gain if scale is None else gain * cast(scale, wide.dtype)
    shift = (detach(centre) - centre) * detach(gain)
    shift = shift if bias is None else shift + cast(bias, wide.dtype)
    return cast(deviation * gain + shift, x.dtype), centre, variance


def group_normalize(x: Tensor, groups: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`normalize` within each group of channels. The moments are (batch, groups)."""
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y, centre, variance = normalize(grouped, range(2, grouped.rank), epsilon)
    return reshape(y, x.shape), reshape(centre, grouped.shape[:2]), reshape(variance, grouped.shape[:2])


def rms_normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    wide = widen(x)
    return cast(wide * inverse_deviation(mean(wide * wide, axes, keepdims=True), epsilon), x.dtype)


# Activations


def relu(x: Tensor) -> Tensor:
    """Keeps NaN, and has no gradient at zero."""
    return where(x <= 0, 0, x)


def gelu(x: Tensor, tanh: bool = False) -> Tensor:
    wide = widen(x)
    if tanh:
        gate = apply("tanh", (wide + wide * wide * wide * 0.044715) * sqrt(2 / pi))
    else:
        gate = apply("erf", wide * sqrt(0.5))
    return cast(wide * 0.5 * (gate + 1), x.dtype)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))` without overflow. One test picks both branches, so the gradient at zero is a half."""
    positive = x > 0
    return where(positive, x, 0) + apply("log1p", apply("exp", where(positive, -x, x)))


def log_softmax(x: Tensor, axes: Sequence[int], exact: bool = False) -> Tensor:
    """With `exact`, which costs one more reduction, the log-probability of a near-certain class does not round to 0."""
    shifted = widen(x) - widen(detach(reduce(x, "max", axes, keepdims=True)))
    powers = apply("exp", shifted)
    if not exact:
        return cast(shifted - apply("log", reduce(powers, "add", axes, keepdims=True)), x.dtype)
    # At a maximum, `shifted` has the value and the slope of `powers - 1`.
    top = apply("eq", shifted, 0)
    rest = reduce(where(top, shifted, powers), "add", axes, keepdims=True)
    ties = reduce(cast(top, rest.dtype), "add", axes, keepdims=True)
    return cast(shifted - apply("log1p", rest + (ties - 1)), x.dtype)


def logsumexp(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    top = widen(detach(reduce(x, "max", axes, keepdims=True)))
    top = where(apply("abs", top) < np.inf, top, 0)
    total = reduce(apply("exp", widen(x) - top), "add", axes, keepdims)
    return cast(apply("log", total) + reshape(top, total.shape), x.dtype)


# Ordering


def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first (or last) position of the maximum. NaN wins."""
    return _position_of("max", x, axis, keepdims, last)


def argmin(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    return _position_of("min", x, axis, keepdims, last)


def _position_of(combine: str, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    chosen = _attains(x, reduce(x, combine, [axis], keepdims=True))
    candidates = where(chosen, positions(x, axis), -1 if last else x.shape[axis])
    return reduce(candidates, "max" if last else "min", [axis], keepdims)


def _attains(x: Tensor, extreme: Tensor) -> Tensor:
    equal = apply("eq", x, extreme)
    return equal | apply("ne", x, x) if x.dtype.is_float else equal


def topk(x: Tensor, k: int, axis: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Values and positions, in order. Equal values keep their order, and NaN counts as largest."""
    length = x.shape[x.axis(axis)]
    if not 0 <= k <= length:
        raise ModelError(f"cannot take the top {k} of {length} elements")
    axis, run = x.axis(axis), max(RUN, 2 * k)
    # The best of all are among the best of their runs. Some 8-bit floats have no infinity or NaN to pad with.
    if length > 2 * run and k and x.size and not (x.dtype.is_float and x.dtype.bytes == 1):
        worst = x.dtype.lowest if largest else nan if x.dtype.is_float else x.dtype.highest
        best, within = topk(in_runs(x, axis, run, worst), k, axis + 1, largest)
        values, chosen = topk(joined_runs(best, axis), k, axis, largest)
        return values, gather_elements(joined_runs(within + positions(within, axis) * run, axis), chosen, axis)
    order = length - 1 - flip(argsort(flip(x, axis), axis), axis) if largest else argsort(x, axis)
    order = slice_axis(order, axis, 0, k)
    return gather_elements(x, order, axis), order


def sort(x: Tensor, axis: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    return topk(x, x.shape[x.axis(axis)], axis, descending)


# Indexing


def wrap_negative(indices: Tensor, length: int) -> Tensor:
    """int64 positions counted from the front. Those below `-length` stay as they are, for the error to quote."""
    indices = cast(indices, DType.I64)
    return where((indices < 0) & (indices >= -length), indices + length, indices)


def linear_index(coordinates: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """The row-major position of coordinates that broadcast together and may be negative, or else `OUTSIDE`."""
    wrapped = [wrap_negative(coordinate, length) for coordinate, length in zip(coordinates, lengths, strict=True)]
    linear = wrapped[0]
    if len(wrapped) > 1:  # A huge one could overflow back into range.
        linear = where((linear >= 0) & (linear < lengths[0]), linear, OUTSIDE)
    for coordinate, length in zip(wrapped[1:], lengths[1:]):
        is_inside = (linear >= 0) & (coordinate >= 0) & (coordinate < length)
        linear = where(is_inside, linear * length + coordinate, OUTSIDE)
    return linear


def gather_nd(x: Tensor, coordinates: Sequence[Tensor], axis: int = 0) -> Tensor:
    """NumPy's `x[:, i, j]`, with `axis` whole dimensions before the coordinates."""
    end = axis + len(coordinates)
    flat = reshape(x, (*x.shape[:axis], prod(x.shape[axis:end]), *x.shape[end:]))
    return gather(flat, linear_index(coordinates, x.shape[axis:end]), axis)


def scatter_into(x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str | None = None) -> Tensor:
    """PyTorch's `scatter`: `x` combined with `updates`, or overwritten (the last one wins) if `combine` is None.

    `indices` is not negative, has the rank of `updates` and broadcasts to it. `updates` may be smaller than `x`.
    """
    axis = x.axis(axis)
    length = x.shape[axis]
    if updates.size == 0:
        return x
    widths = [(0, 0 if dim == axis else n - m) for dim, (n, m) in enumerate(zip(x.shape, updates.shape, strict=True))]
    if any(after < 0 for _, after in widths):
        raise ModelError(f"cannot scatter {updates.shape} into {x.shape}")
    # A scatter ignores an index that is out of range, but a gather reports it.
    indices = gather(iota(x.builder, (length,), 0), indices, 0)
    if any(after for _, after in widths):
        indices, updates = pad(broadcast_to(indices, updates.shape), widths, -1), pad(updates, widths)
    if combine is not None:
        return apply(combine, x, scatter(updates, indices, axis, length, combine))
    lanes = [updates.shape[axis] if dim == axis else n for dim, n in enumerate(indices.shape)]
    winner = scatter(iota(x.builder, lanes, axis), indices, axis, length, "max")
    source = apply("max", winner, 0)
    if source.size == length:
        return where(winner >= 0, gather(updates, reshape(source, (length,)), axis), x)
    return where(winner >= 0, gather_elements(updates, broadcast_to(source, x.shape), axis), x)


def scatter_nd(
    x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, combine: str | None = None, axis: int = 0
) -> Tensor:
    """NumPy's `x[:, i, j] = updates`, with `axis` whole dimensions before the coordinates."""
    end = axis + len(coordinates)
    before, after = x.shape[:axis], x.shape[end:]
    linear = linear_index(coordinates, x.shape[axis:end])
    rows = reshape(broadcast_to(updates, (*before, *linear.shape, *after)), (*before, linear.size, *after))
    flat = reshape(x, (*before, prod(x.shape[axis:end]), *after))
    return reshape(scatter_into(flat, along(linear, axis, flat.rank), rows, axis, combine), x.shape)


# Pooling and padding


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
    lead = x.rank - len(windows)
    space, taps = x.shape[lead:], [window.taps for window in windows]
    indexes = Access.plain(range(lead)).indexes
    indexes += tuple(window.index(lead + at, lead + at, x.rank + at) for at, window in enumerate(windows))
    flat = broadcast_to(reshape(iota(x.builder, (prod(space),), 0), space), x.shape)
    values, places = (
        view(source, (*pooled.shape, *taps), Access(indexes, fill)) for source, fill in ((x, 0), (flat, prod(space)))
    )
    chosen = _attains(values, reshape(pooled, (*pooled.shape, *[1] * len(taps))))
    return reduce(where(chosen, places, prod(space)), "min", range(x.rank, values.rank))


def pad_from_input(x: Tensor, widths: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """NumPy's pad modes `reflect`, `edge` and `wrap`. Negative widths crop first."""
    if mode not in ("reflect", "edge", "wrap"):
        raise ModelError(f"unknown padding mode {mode!r}")
    x = pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        before, after, length = max(before, 0), max(after, 0), x.shape[axis]
        if before or after:
            check_table(before + length + after)
            source = np.pad(np.arange(length), (before, after), mode)  # type: ignore[call-overload]
            x = concat([take(x, source[:before], axis), x, take(x, source[before + length :], axis)], axis)
    return x


def take(x: Tensor, picked: Array, axis: int) -> Tensor:
    """`gather` at known positions, none negative. It is a view where they are evenly spaced or evenly repeated."""
    axis = x.axis(axis)
    if picked.size == 0:
        return x.builder.constant(np.zeros((*x.shape[:axis], *picked.shape, *x.shape[axis + 1 :])), x.dtype)
    if picked.min() < 0 or picked.max() >= x.shape[axis]:
        wrong = picked.min() if picked.min() < 0 else picked.max()
        raise ModelError(f"index {wrong} is out of range for a dimension of size {x.shape[axis]}")
    flat = picked.ravel()
    shape = (*x.shape[:axis], *picked.shape, *x.shape[axis + 1 :])
    repeats = int(np.argmax(flat != flat[0])) or flat.size
    step = int(flat[repeats] - flat[0]) if repeats < flat.size else 0
    if flat.size % repeats or (flat != flat[0] + np.arange(flat.size) // repeats * step).any():
        return gather(x, x.builder.constant(picked, DType.I64), axis)
    if flat.size == x.shape[axis] and step == 1 and repeats == 1:
        return reshape(x, shape)
    split = (*x.shape[:axis], flat.size // repeats, repeats, *x.shape[axis + 1 :])
    return reshape(view(x, split, _split_access(x.rank, axis, ((axis, step),), int(flat[0]))), shape)


def _split_access(rank: int, axis: int, terms: tuple[tuple[int, int], ...], offset: int) -> Access:
    """Reads `axis` at `terms`, for a result in which that axis has become two."""
    return Access(
        tuple(Index((d,), terms, offset) if d == axis else Index((d,), ((d + (d > axis), 1),)) for d in range(rank))
    )


# Resampling


def cubic_kernel(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def resize_taps(
    coordinates: Array, length: int, mode: str, cubic_a: float = -0.75, stretch: float = 1, inside_only: bool = False
) -> tuple[Array, Array]:
    """Positions and weights, both (outputs, taps), that interpolate an axis of `length` at `coordinates`.

    `mode` is linear or cubic. A `stretch` above 1 widens the kernel, which antialiases. Taps beyond the ends repeat
    the edge, or are left out with `inside_only`.
    """
    radius = ceil(stretch * (2 if mode == "cubic" else 1))
    picked = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    distance = (picked - coordinates[:, None]) / stretch
    weights = cubic_kernel(distance, cubic_a) if mode == "cubic" else np.maximum(1 - np.abs(distance), 0)
    if inside_only:
        weights = weights * ((picked >= 0) & (picked < length))
    total = weights.sum(axis=1, keepdims=True)
    return picked.clip(0, length - 1), weights / np.where(total == 0, 1, total)


def resample(x: Tensor, axis: int, picked: Array, weights: Array) -> Tensor:
    """`result[o] = sum(weights[o, t] * x[picked[o, t]])` along `axis`, for a float `x`. Nearest is `take` instead."""
    axis = x.axis(axis)
    outputs, taps = picked.shape
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if x.size == 0 or (((weights == 1).sum(axis=1) == 1).all() and np.count_nonzero(weights) == outputs):
        return take(x, picked[np.arange(outputs), weights.argmax(axis=1)], axis)
    periods = gcd(outputs, x.shape[axis])
    phases, stride = outputs // periods, x.shape[axis] // periods
    drift = picked - (np.arange(outputs) // phases * stride)[:, None]
    first = int(drift.min())
    span = int(drift.max()) - first + 1
    wide = widen(x)
    if span > taps + _SPARE_TAPS:
        scale = x.builder.constant(weights.reshape(outputs, taps, *[1] * len(after)), wide.dtype)
        return cast(reduce(take(wide, picked, axis) * scale, "add", [axis + 1]), x.dtype)
    table = np.zeros((outputs, span))
    np.add.at(table, (np.arange(outputs)[:, None], drift - first), weights)
    tap = x.rank + 1
    operands = [
        (wide, _split_access(x.rank, axis, ((axis, stride), (tap, 1)), first)),
        (x.builder.constant(table.reshape(periods, phases, span), wide.dtype), Access.plain([axis, axis + 1, tap])),
    ]
    body = [
        Step("load", wide.dtype, value=0),
        Step("load", wide.dtype, value=1),
        Step("mul", wide.dtype, (0, 1)),
        Step("reduce_add", wide.dtype, (2,), factors=(tap,)),
    ]
    result = x.builder.emit((*before, periods, phases, *after), wide.dtype, operands, body, [span])
    return cast(reshape(result, (*before, outputs, *after)), x.dtype)
