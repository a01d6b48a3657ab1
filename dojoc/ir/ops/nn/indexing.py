"""Indexing by several coordinates, by known positions, and beyond a tensor's ends."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops.elementwise import apply, cast, iota, where
from dojoc.ir.ops.indexing import gather, gather_elements, scatter
from dojoc.ir.ops.movement import broadcast_to, concat, pad, reshape, view
from dojoc.ir.ops.nn.common import along
from dojort.dtypes import Array, DType
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.views import OUTSIDE, ZERO_DIVISOR


def wrap_negative(indices: Tensor, length: int) -> Tensor:
    """int64 positions counted from the front. Those below `-length` stay as they are, for the error to quote."""
    indices = cast(indices, DType.I64)
    return where((indices < 0) & (indices >= -length), indices + length, indices)


def checked_divisor(y: Tensor) -> Tensor:
    """`y`, through a lookup that refuses an integer zero when the program runs."""
    if y.dtype.is_float:
        return y
    index = where(apply("eq", y, 0), ZERO_DIVISOR, 0, DType.I64)
    return y + gather(y.builder.constant([0], y.dtype), index, 0)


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
    if updates.shape[axis] == 1:
        return where(apply("eq", along(iota(x.builder, (length,), 0), axis, x.rank), indices), updates, x)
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
    if not picked.shape:  # One op, since a scan takes each of its steps so.
        kept = [Index((dim,), ((dim - (dim > axis), 1),)) for dim in range(x.rank) if dim != axis]
        return view(x, shape, Access((*kept[:axis], Index((axis,), offset=int(picked)), *kept[axis:])))
    repeats = int(np.argmax(flat != flat[0])) or flat.size
    step = int(flat[repeats] - flat[0]) if repeats < flat.size else 0
    if flat.size % repeats or (flat != flat[0] + np.arange(flat.size) // repeats * step).any():
        return gather(x, x.builder.constant(picked, DType.I64), axis)
    if flat.size == x.shape[axis] and step == 1 and repeats == 1:
        return reshape(x, shape)
    split = (*x.shape[:axis], flat.size // repeats, repeats, *x.shape[axis + 1 :])
    return reshape(view(x, split, split_access(x.rank, axis, ((axis, step),), int(flat[0]))), shape)


def split_access(rank: int, axis: int, terms: tuple[tuple[int, int], ...], offset: int) -> Access:
    """Reads `axis` at `terms`, for a result in which that axis has become two."""
    return Access(
        tuple(Index((d,), terms, offset) if d == axis else Index((d,), ((d + (d > axis), 1),)) for d in range(rank))
    )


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
