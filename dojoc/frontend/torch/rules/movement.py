"""Operators that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import Scalar
from dojort.kernel.access import Access, Index


@rule("view", "view_copy", "_unsafe_view", "_reshape_alias", "reshape", "view_as", "reshape_as", "flatten.using_ints")
@rule("squeeze.*", "unsqueeze", "unflatten.int", "prims.squeeze", "prims.split_dim", "prims.collapse_view")
def reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return ops.reshape(x, call.shape)


@rule("resize")
def resize(call: Call, x: Tensor, shape: Sequence[int]) -> Tensor:
    """New elements, which PyTorch leaves undefined, are zeros."""
    return ops.reshape(ops.pad(ops.reshape(x, (x.size,)), [(0, prod(shape) - x.size)]), shape)


@rule("expand", "expand_as", "broadcast_to")
def expand(call: Call, x: Tensor, *_: Any) -> Tensor:
    return ops.broadcast_to(x, call.shape)


@rule("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    lengths = dict(zip(axes, x.shape))
    return expand(call, ops.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))]))


@rule("permute", "prims.transpose")
def permute(call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return ops.transpose(x, order)


@rule("transpose.int", "t")
def transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


@rule("slice.Tensor")
def slice_(call: Call, x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return ops.slice_axis(x, axis, start, stop, step)


@rule("select.int")
def select(call: Call, x: Tensor, axis: int, position: int) -> Tensor:
    return ops.reshape(ops.slice_axis(x, axis, position, position + 1 or None), call.shape)


@rule("split.Tensor", "split.sizes", "split_with_sizes", "chunk", "unsafe_split.Tensor", "unsafe_chunk")
def split(call: Call, x: Tensor, _sizes: object, axis: int) -> Results:
    ends = list(accumulate(part.shape[axis] for part in call.traced))
    return [ops.slice_axis(x, axis, start, stop) for start, stop in zip([0, *ends], ends)]


@rule("unbind.int")
def unbind(call: Call, x: Tensor, axis: int) -> Results:
    return [select(call, x, axis, position) for position in range(x.shape[axis])]


@rule("cat")
def cat(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [call.tensor(part) for part in parts if part.size]
    return ops.concat(parts, axis) if parts else call.full(0)


@rule("stack")
def stack(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(call.shape)
    shape[axis] = 1
    return cat(call, [ops.reshape(part, shape) for part in parts], axis)


@rule("flip")
def flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.rank else ():
        x = ops.flip(x, axis)
    return x


@rule("roll")
def roll(call: Call, x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    x = x if axes else ops.reshape(x, (x.size,))
    for shift, axis in zip(shifts, axes or [0]):
        if x.size and (cut := -shift % x.shape[axis]):
            x = ops.concat([ops.slice_axis(x, axis, cut, None), ops.slice_axis(x, axis, 0, cut)], axis)
    return ops.reshape(x, call.shape)


@rule("repeat")
def repeat(call: Call, x: Tensor, counts: Sequence[int]) -> Tensor:
    lengths = (1,) * (len(counts) - x.rank) + x.shape
    spaced = ops.reshape(x, [n for length in lengths for n in (1, length)])
    return ops.reshape(ops.broadcast_to(spaced, [n for pair in zip(counts, lengths) for n in pair]), call.shape)


@rule("diagonal")
def diagonal(call: Call, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    starts = {x.axis(rows): max(-offset, 0), x.axis(columns): max(offset, 0)}
    others = [dim for dim in range(x.rank) if dim not in starts]
    factors = [len(others) if dim in starts else others.index(dim) for dim in range(x.rank)]
    indexes = tuple(Index((dim,), ((factor, 1),), starts.get(dim, 0)) for dim, factor in enumerate(factors))
    return ops.view(x, call.shape, Access(indexes))


@rule("unfold")
def unfold(call: Call, x: Tensor, axis: int, _size: int, step: int) -> Tensor:
    if x.rank == 0:
        return ops.broadcast_to(x, call.shape)
    indexes = list(Access.plain(range(x.rank)).indexes)
    indexes[axis] = Index((x.axis(axis),), ((x.axis(axis), step), (x.rank, 1)))
    return ops.view(x, call.shape, Access(tuple(indexes)))


@rule("slice_scatter")
def slice_scatter(
    call: Call, x: Tensor, part: Tensor, axis: int, start: int | None, stop: int | None, step: int
) -> Tensor:
    axis = x.axis(axis)
    picked = range(x.shape[axis])[start:stop:step]
    if len(picked) in (0, x.shape[axis]):
        return part if picked else x
    widths = [(picked[0], x.shape[axis] - 1 - picked[-1]) if dim == axis else (0, 0) for dim in range(x.rank)]
    offsets = nn.positions(x, axis) - picked[0]
    inside = (offsets >= 0) & (offsets <= picked[-1] - picked[0])
    inside = inside if step == 1 else inside & ops.apply("eq", offsets % step, 0)
    return ops.where(inside, ops.pad(ops.dilate(call.tensor(part), axis, step), widths), x)


@rule("select_scatter")
def select_scatter(call: Call, x: Tensor, part: Tensor, axis: int, position: int) -> Tensor:
    chosen = nn.positions(x, axis)
    part = ops.reshape(call.tensor(part), [1 if dim == x.axis(axis) else n for dim, n in enumerate(x.shape)])
    return ops.where(ops.apply("eq", chosen, position % x.shape[axis]), part, x)


@rule("diagonal_scatter")
def diagonal_scatter(call: Call, x: Tensor, part: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    others = Access.plain([dim for dim in range(x.rank) if dim not in (x.axis(rows), x.axis(columns))]).indexes
    along_rows = Index((len(others),), ((x.axis(rows), 1),), min(offset, 0))
    spread = ops.view(call.tensor(part), x.shape, Access((*others, along_rows)))
    return ops.where(ops.apply("eq", nn.positions(x, columns) - nn.positions(x, rows), offset), spread, x)


def _widths(x: Tensor, padding: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    return [(0, 0)] * (x.rank - len(padding) // 2) + list(zip(padding[::2], padding[1::2]))[::-1]


@rule("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, padding: Sequence[int], fill: Scalar) -> Tensor:
    return ops.pad(x, _widths(x, padding), fill)


def _pad_from_input(mode: str, call: Call, x: Tensor, padding: Sequence[int]) -> Tensor:
    """PyTorch crops after it pads, so a reflection may come from the part that goes."""
    widths = _widths(x, padding)
    padded = nn.pad_from_input(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode)
    return ops.pad(padded, [(min(before, 0), min(after, 0)) for before, after in widths])


rule(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad_from_input, "reflect"))
rule(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad_from_input, "edge"))
