"""Operators whose positions come from the values of a tensor."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dojoc.frontend.onnx.operators.shape import unsqueeze, unstack
from dojoc.frontend.onnx.registry import choose, operator
from dojoc.frontend.onnx.static import known, peek
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    length = x.shape[x.axis(axis)]
    if (picked := peek(indices)) is not None:
        picked = picked.astype(np.int64)
        return nn.take(x, np.where((picked < 0) & (picked >= -length), picked + length, picked), axis)
    return ops.gather(x, nn.wrap_negative(indices, length), axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.gather_elements(x, nn.wrap_negative(indices, x.shape[x.axis(axis)]), axis)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    coordinates = unstack(indices, -1)
    return nn.gather_nd(x, [*(nn.positions(coordinates[0], dim) for dim in range(batch_dims)), *coordinates])


def _scattered(
    scatter: Callable[[Tensor, Tensor, str | None], Tensor], x: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    combine = choose("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return scatter(x, updates, combine)
    wide = x.dtype.wide if x.dtype.is_float else DType.U64 if x.dtype is DType.U64 else DType.I64
    total = scatter(ops.cast(x, wide), ops.cast(updates, wide), "add")
    count = scatter(ops.full(x.builder, x.shape, 1, wide), ops.full(x.builder, updates.shape, 1, wide), "add")
    return ops.cast((total if wide.is_float else total - total % count) / count, x.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    at = nn.wrap_negative(indices, x.shape[x.axis(axis)])
    return _scattered(lambda into, new, combine: nn.scatter_into(into, at, new, axis, combine), x, updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    # A tuple with no coordinates names the whole tensor.
    whole = indices.shape[-1] == 0
    at = [ops.full(x.builder, indices.shape[:-1], 0, DType.I64)] if whole else unstack(indices, -1)
    target = unsqueeze(x, [0]) if whole else x
    result = _scattered(lambda into, new, combine: nn.scatter_nd(into, at, new, combine), target, updates, reduction)
    return ops.reshape(result, x.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    at = nn.positions(update, axis)
    if write_indices is not None:
        at = at + nn.along(write_indices, 0, update.rank)
    circular = choose("mode", mode, {"linear": False, "circular": True})
    return nn.scatter_into(cache, at % cache.shape[axis] if circular else at, update, axis)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    time, end = nn.positions(x, time_axis), nn.along(ops.cast(lengths, DType.I64), batch_axis, x.rank)
    return ops.gather_elements(x, ops.broadcast_to(ops.where(time < end, end - 1 - time, time), x.shape), time_axis)


@operator("Compress", note="Constant condition")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return nn.take(ops.reshape(x, (x.size,)) if axis is None else x, np.flatnonzero(known(condition)), axis or 0)


@operator("NonZero", note="Constant input")
def non_zero(x: Tensor) -> Tensor:
    return x.builder.constant(np.argwhere(known(x)).T, DType.I64)


@operator("Unique", note="Constant input")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (ops.reshape(x, (x.size,)), 0) if axis is None else (x, axis)
    _, first, inverse, counts = np.unique(known(x), True, True, True, axis if x.rank > 1 else None)
    order = np.arange(first.size) if sorted else np.argsort(first)
    tables = (first[order], np.argsort(order)[inverse.ravel()], counts[order])
    return nn.take(x, first[order], axis), *(x.builder.constant(table, DType.I64) for table in tables)
