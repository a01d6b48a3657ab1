"""Reads and writes one tensor through another that shares its memory, from their strides alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import fx

from dojoc.frontend.torch.rules.complex_numbers import Complex
from dojoc.frontend.torch.storage import Layout, contains, in_one_type, locate
from dojoc.frontend.torch.tensors import ir_dtype
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojoc.ir.ops.bits import bitcast
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index

_OUTSIDE = "it reaches memory outside the tensor that it is given"


def read_view(x: Tensor | Complex, base: Layout, view: Layout) -> Tensor | Complex:
    """What `view` shows of the memory in which `x` lies as `base`."""
    outer, inner = in_one_type(base, view)
    if (place := locate(outer, inner)) is None:
        raise ModelError(_OUTSIDE)
    memory = _compact(_stored(x, base, outer), outer)
    groups = _groups(memory.shape, place) if place.span else []
    return _shown(ops.view(memory, place.shape, Access(tuple(groups))), view)


def write_view(x: Tensor | Complex, base: Layout, view: Layout, part: Tensor | Complex) -> Tensor | Complex:
    """`x`, which lies in memory as `base`, once `part` is written to `view`."""
    outer, inner = in_one_type(base, view)
    if (place := locate(outer, inner)) is None:
        raise ModelError(_OUTSIDE)
    if outer.overlaps_itself:
        raise ModelError("it writes to a tensor whose elements overlap: clone that first")
    if not place.span:
        return x
    memory, written = _compact(_stored(x, base, outer), outer), _compact(_stored(part, view, inner), inner)
    place = replace(place, shape=written.shape, strides=tuple(place.strides[dim] for dim in inner.moving))
    memory = _scattered(memory, place, written) if place.overlaps_itself else _selected(memory, place, written)
    if outer.moving != list(range(len(outer.shape))):
        memory = ops.view(memory, outer.shape, Access.plain(outer.moving))
    return _shown(memory, base)


def read_storage(source: fx.Node, traced: Mapping[fx.Node, Any], built: Mapping[fx.Node, Any], view: Layout) -> Any:
    """`as_strided`: reads the nearest tensor, among `source` and those it is a view of, that has all of `view`."""
    while not (isinstance(base := traced[source], torch.Tensor) and contains(Layout.of(base), view)):
        if source.op != "call_function" or not getattr(source.target, "is_view", True):
            raise ModelError(_OUTSIDE)
        source = source.args[0]
    return read_view(built[source], Layout.of(base), view)


def _stored(x: Tensor | Complex, layout: Layout, split: Layout) -> Tensor:
    """The elements in memory, of the shape and type of `split`."""
    x = _signed(x, layout)
    return bitcast(x.pack() if isinstance(x, Complex) else x, ir_dtype(split.dtype))


def _shown(stored: Tensor, layout: Layout) -> Tensor | Complex:
    x = bitcast(stored, ir_dtype(layout.dtype.to_real()))
    return _signed(Complex.unpack(x) if layout.dtype.is_complex else x, layout)


def _signed(x: Tensor | Complex, layout: Layout) -> Tensor | Complex:
    if isinstance(x, Tensor):
        return -x if layout.is_negative else x
    return Complex(
        -x.real if layout.is_negative else x.real, -x.imag if layout.is_negative != layout.is_conjugate else x.imag
    )


def _compact(x: Tensor, layout: Layout) -> Tensor:
    """`x` without its broadcast dimensions, in the order of memory."""
    if not x.size or layout.moving == list(range(x.rank)):
        return x
    factors = [layout.moving.index(dim) if dim in layout.moving else None for dim in range(x.rank)]
    return ops.view(x, [x.shape[dim] for dim in layout.moving], Access.plain(factors))


def _groups(shape: Sequence[int], place: Layout) -> list[Index]:
    """Indexes that read `place` from a contiguous tensor. They merge only those dimensions that the view runs across,
    so that slices and transposes can be sharded and costed as what they are.
    """
    moving = place.moving
    groups, first, outer = [], 0, prod(shape)
    for dim in range(len(shape)):
        stride = prod(shape[dim + 1 :])
        within = sum((place.shape[d] - 1) * place.strides[d] for d in moving if place.strides[d] % stride)
        if place.offset % stride + within < stride:
            mine = [d for d in moving if stride <= place.strides[d] < outer]
            terms = tuple((d, place.strides[d] // stride) for d in mine)
            groups.append(Index(tuple(range(first, dim + 1)), terms, place.offset % outer // stride))
            first, outer = dim + 1, stride
    return groups


def _selected(memory: Tensor, place: Layout, part: Tensor) -> Tensor:
    """Chooses for each element between the old one and `part`, which is padded to the size of `memory`."""
    if part.size == memory.size:
        return ops.reshape(part, memory.shape)
    groups = _groups(memory.shape, place)
    merged = ops.reshape(memory, [group.length(memory.shape) for group in groups])
    conditions = []
    for axis, group in enumerate(groups):
        steps = [(place.shape[dim], step) for dim, step in group.terms]
        part = _spread(part, axis, steps, group.offset, merged.shape[axis])
        if prod(length for length, _ in steps) < merged.shape[axis]:
            conditions += _is_reached(nn.positions(merged, axis), steps, group.offset)
    return ops.reshape(ops.where(reduce(Tensor.__and__, conditions), part, merged), memory.shape)


def _spread(part: Tensor, axis: int, steps: Sequence[tuple[int, int]], offset: int, length: int) -> Tensor:
    """Turns one axis for each (count, step) into a single axis of `length`. No steps give one to broadcast."""
    end = axis + len(steps)
    part = ops.reshape(part, (*part.shape[:end], 1, *part.shape[end:]))
    for at, (count, step) in reversed(list(enumerate(steps, axis))):
        part = _padded(part, at + 1, 0, step)
        part = ops.reshape(part, (*part.shape[:at], count * step, *part.shape[at + 2 :]))
    return _padded(part, axis, offset, length) if steps else part


def _padded(x: Tensor, axis: int, before: int, length: int) -> Tensor:
    return ops.pad(x, [(before, length - before - n) if dim == axis else (0, 0) for dim, n in enumerate(x.shape)])


def _is_reached(positions: Tensor, steps: Sequence[tuple[int, int]], offset: int) -> list[Tensor]:
    """Conditions that all hold just where a position is `offset` plus, of each step, fewer than its count."""
    if not steps:
        return [ops.apply("eq", positions, offset)]
    rest = positions - offset if offset else positions
    conditions = [rest >= 0] if offset else []
    for count, step in steps:
        conditions.append(rest < count * step)
        if step == 1:
            return conditions
        rest = rest % step
    return [*conditions, ops.apply("eq", rest, 0)]


def _scattered(memory: Tensor, place: Layout, part: Tensor) -> Tensor:
    addresses = ops.iota(memory.builder, (memory.size,), 0)
    positions = ops.view(addresses, place.shape, Access((Index((0,), tuple(enumerate(place.strides)), place.offset),)))
    return ops.reshape(nn.scatter_nd(ops.reshape(memory, (memory.size,)), [positions], part), memory.shape)
