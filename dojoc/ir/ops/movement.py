"""Ops that only move elements. Nearly all end up folded into their readers' accesses."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from dojoc.ir.builder import Tensor, broadcast_access
from dojort.dtypes import DType, Scalar, convert
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step

# Each operand of a concatenation takes a whole tile of SRAM, so long lists are joined as a tree.
_CONCAT_FAN_IN = 4


def view(x: Tensor, shape: Sequence[int], access: Access) -> Tensor:
    """`x` read through any access whose factors are the dimensions of `shape`."""
    if x.size == 0:
        return x.builder.emit(shape, x.dtype, [], [Step("const", x.dtype, value=convert(access.fill, x.dtype).item())])
    return x.builder.emit(shape, x.dtype, [(x, access)], [Step("load", x.dtype, value=0)])


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One length may be -1."""
    known = prod(length for length in shape if length != -1)
    new = tuple(x.size // max(known, 1) if length == -1 else int(length) for length in shape)
    if prod(new) != x.size or min(new, default=0) < 0 or list(shape).count(-1) > 1:
        raise ModelError(f"cannot reshape {x.shape} to {tuple(shape)}")
    if new == x.shape:
        return x
    return view(x, new, reshape_access(x.shape, new) if x.size else Access(()))


def reshape_access(old: Sequence[int], new: Sequence[int]) -> Access:
    """Pairs the shortest runs of old and new dimensions that hold the same number of elements."""
    indexes = [Index((dim,)) for dim, length in enumerate(old) if length == 1]
    dims = [dim for dim, length in enumerate(old) if length > 1]
    factors = [factor for factor, length in enumerate(new) if length > 1]
    while dims:
        merged, split = [dims.pop(0)], [factors.pop(0)]
        while (held := prod(old[d] for d in merged)) != (wanted := prod(new[f] for f in split)):
            if held < wanted:
                merged.append(dims.pop(0))
            else:
                split.append(factors.pop(0))
        terms = tuple((factor, prod(new[f] for f in split[at + 1 :])) for at, factor in enumerate(split))
        indexes.append(Index(tuple(merged), terms))
    return Access(tuple(sorted(indexes, key=lambda index: index.dims)))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.axis(axis) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is not an order of the axes of {x.shape}")
    if order == sorted(order):
        return x
    return view(x, [x.shape[axis] for axis in order], Access.plain([order.index(dim) for dim in range(x.rank)]))


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.rank > len(shape) or any(have not in (1, want) for have, want in zip(x.shape[::-1], shape[::-1])):
        raise ModelError(f"cannot broadcast {x.shape} to {tuple(shape)}")
    return x if x.shape == tuple(shape) else view(x, shape, broadcast_access(x.shape, len(shape)))


def slice_axis(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    """Python's slicing, along one axis."""
    axis = x.axis(axis)
    picked = range(x.shape[axis])[start:stop:step]
    if picked == range(x.shape[axis]):
        return x
    shape = (*x.shape[:axis], len(picked), *x.shape[axis + 1 :])
    return view(x, shape, _shifted(x.rank, axis, picked.start, picked.step))


def flip(x: Tensor, axis: int) -> Tensor:
    return slice_axis(x, axis, None, None, -1)


def pad(x: Tensor, widths: Sequence[tuple[int, int]], fill: Scalar = 0) -> Tensor:
    """`widths` has (before, after) for each axis. Negative ones crop."""
    if not any(before or after for before, after in widths):
        return x
    shape = [length + before + after for length, (before, after) in zip(x.shape, widths, strict=True)]
    if min(shape) < 0:
        raise ModelError(f"cannot pad {x.shape} by {list(widths)}")
    indexes = tuple(Index((dim,), ((dim, 1),), -before) for dim, (before, _) in enumerate(widths))
    return view(x, shape, Access(indexes, convert(fill, x.dtype).item()))


def delayed(x: Tensor, axis: int, steps: int, fill: Scalar) -> Tensor:
    """`x` moved `steps` further along `axis`, with its shape kept."""
    return pad(x, [(steps, -steps) if dim == x.axis(axis) else (0, 0) for dim in range(x.rank)], fill)


def dilate(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with `step - 1` zeros between neighbours along `axis`."""
    axis = x.axis(axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if step == 1 or length <= 1:
        return x
    widths = [(0, step - 1 if dim == axis + 1 else 0) for dim in range(x.rank + 1)]
    spaced = pad(reshape(x, (*before, length, 1, *after)), widths)
    return slice_axis(reshape(spaced, (*before, length * step, *after)), axis, 0, (length - 1) * step + 1)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = first.axis(axis)
    parts = [part for part in parts if part.size] or parts
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.rank, part.dtype) for part in parts}) > 1:
        raise ModelError(f"cannot concatenate {[f'{part.dtype}{list(part.shape)}' for part in parts]} on axis {axis}")
    while len(parts) > _CONCAT_FAN_IN:
        parts = [concat(parts[at : at + _CONCAT_FAN_IN], axis) for at in range(0, len(parts), _CONCAT_FAN_IN)]
    if len(parts) == 1:
        return parts[0]
    dtype = first.dtype
    operands = [(parts[0], _shifted(first.rank, axis, 0))]
    body = [Step("index", DType.I64, factors=(axis,)), Step("load", dtype, value=0)]
    start = parts[0].shape[axis]
    for part in parts[1:]:
        so_far = len(body) - 1
        body += [
            Step("const", DType.I64, value=start),
            Step("lt", DType.BOOL, (0, so_far + 1)),
            Step("load", dtype, value=len(operands)),
            Step("where", dtype, (so_far + 2, so_far, so_far + 3)),
        ]
        operands.append((part, _shifted(first.rank, axis, -start)))
        start += part.shape[axis]
    return first.builder.emit((*parts[0].shape[:axis], start, *parts[0].shape[axis + 1 :]), dtype, operands, body)


def _shifted(rank: int, axis: int, offset: int, step: int = 1) -> Access:
    return Access(tuple(Index((d,), ((d, step if d == axis else 1),), offset * (d == axis)) for d in range(rank)))
