"""Operators that read shapes, or rearrange elements without looking at them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from dojoc.frontend.onnx.registry import Item, Node, choose, operator
from dojoc.frontend.onnx.static import MAX_STEPS, Static, ints, known
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_limit
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError


@operator("Identity")
def identity(x: Item) -> Item:
    return x


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return x.builder.constant(np.array(x.shape[start:end], np.int64))


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return x.builder.constant(x.size, DType.I64)


@operator("Reshape", note="Constant shape")
def reshape(x: Tensor, shape: Static, *, allowzero: int = 0) -> Tensor:
    lengths = ints(shape)
    if not allowzero and 0 in lengths[x.rank :]:
        raise ModelError(f"cannot reshape {x.shape} to {tuple(lengths)}")
    return ops.reshape(x, [x.shape[dim] if n == 0 and not allowzero else n for dim, n in enumerate(lengths)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return ops.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze", note="Constant axes")
def squeeze(x: Tensor, axes: Static | None = None) -> Tensor:
    gone = [dim for dim, n in enumerate(x.shape) if n == 1] if axes is None else [x.axis(a) for a in ints(axes)]
    if any(x.shape[dim] != 1 for dim in gone):
        raise ModelError(f"cannot squeeze the axes {gone} of {x.shape}")
    return ops.reshape(x, [length for dim, length in enumerate(x.shape) if dim not in gone])


@operator("Unsqueeze", note="Constant axes")
def unsqueeze(x: Tensor, axes: Static) -> Tensor:
    added = ints(axes)
    rank = x.rank + len(added)
    new = {axis % rank for axis in added if -rank <= axis < rank}
    if len(new) != len(added):
        raise ModelError(f"cannot insert the axes {added} into {x.shape}")
    old = iter(x.shape)
    return ops.reshape(x, [1 if dim in new else next(old) for dim in range(rank)])


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand", note="Constant shape")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    lengths = ints(shape)
    rank = max(x.rank, len(lengths))
    old, new = ((1,) * (rank - len(each)) + tuple(each) for each in (x.shape, lengths))
    return ops.broadcast_to(x, [have if want == 1 else want for have, want in zip(old, new)])


@operator("Tile", note="Constant repeats")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    for axis, (length, count) in enumerate(zip(x.shape, ints(repeats), strict=True)):
        if count != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            copies = ops.broadcast_to(unsqueeze(x, [axis]), (*before, count, length, *after))
            x = ops.reshape(copies, (*before, count * length, *after))
    return x


@operator("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    # Exporters write an empty tensor of rank 1 for "nothing yet", whatever the rank of the others.
    return ops.concat([part for part in parts if part.shape != (0,)] or parts, axis)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return ops.concat([unsqueeze(part, [axis]) for part in parts], axis)


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    count = check_limit(x.shape[x.axis(axis)], MAX_STEPS, "steps to unroll")
    return [nn.take(x, np.array(position), axis) for position in range(count)]


def pieces(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if sum(lengths) != x.shape[x.axis(axis)] or min(lengths, default=0) < 0:
        raise ModelError(f"cannot split axis {axis} of {x.shape} into {list(lengths)}")
    return [ops.slice_axis(x, axis, end - length, end) for length, end in zip(lengths, accumulate(lengths))]


@operator("Split", note="Constant lengths")
def split_(
    node: Node, x: Tensor, split: Static | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    total, count = x.shape[x.axis(axis)], len(node.outputs)
    each = -(-total // count)
    even = [max(min(each, total - at * each), 0) for at in range(count)]
    return tuple(pieces(x, axis, even if split is None else ints(split)))


@operator("Slice", note="Constant bounds")
def slice_(x: Tensor, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None) -> Tensor:
    firsts = ints(starts)
    along = range(len(firsts)) if axes is None else ints(axes)
    strides = [1] * len(firsts) if steps is None else ints(steps)
    for axis, start, end, step in zip(along, firsts, ints(ends), strides, strict=True):
        # Unlike Python, ONNX clamps a start that lies before the first element even when stepping backwards.
        x = ops.slice_axis(x, axis, max(start, -x.shape[x.axis(axis)]), end, step)
    return x


@operator("Pad", note="Constant pads", fixed=(2,))
def pad(
    x: Tensor, pads: Static, value: Tensor | float | None = None, axes: Static | None = None, *, mode: str = "constant"
) -> Tensor:
    along = range(x.rank) if axes is None else [x.axis(axis) for axis in ints(axes)]
    amounts = ints(pads)
    if len(amounts) != 2 * len(along):
        raise ModelError(f"{len(along)} axes need {2 * len(along)} pads, not {len(amounts)}")
    by_axis = dict(zip(along, zip(amounts, amounts[len(along) :])))
    widths = [by_axis.get(dim, (0, 0)) for dim in range(x.rank)]
    if mode != "constant":
        return nn.pad_from_input(x, widths, mode)
    if isinstance(value, Tensor) and not value.is_constant:
        inside = ops.pad(ops.full(x.builder, x.shape, True, DType.BOOL), widths)
        return ops.where(inside, ops.pad(x, widths), ops.reshape(value, ()))
    return ops.pad(x, widths, 0 if value is None or known(value).size == 0 else known(value).item())


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    depth = c // (b * b)
    split, order = choose(
        "mode", mode, {"DCR": ((b, b, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, b, b), (0, 1, 4, 2, 5, 3))}
    )
    return ops.reshape(ops.transpose(ops.reshape(x, (n, *split, h, w)), order), (n, depth, h * b, w * b))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = ops.transpose(ops.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return ops.reshape(blocks, (n, c * b * b, h // b, w // b))
