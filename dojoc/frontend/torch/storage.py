"""`as_strided` and its scatter: the operators whose results depend on how their arguments lie in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index


def read_storage(
    source: fx.Node,
    traced: Mapping[fx.Node, Any],
    built: Mapping[fx.Node, Any],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
) -> Tensor:
    """Reads the nearest tensor, among `source` and those it is a view of, that has every element asked for."""
    first = traced[source].storage_offset() if offset is None else offset
    last = first + sum((length - 1) * stride for length, stride in zip(shape, strides))
    while True:
        base = traced[source]
        if isinstance(base, torch.Tensor) and (order := _memory_order(base)) is not None:
            start = base.storage_offset()
            if 0 in shape or (start <= first and last < start + base.numel()):
                flat = ops.reshape(ops.transpose(built[source], order), (base.numel(),))
                return _strided(flat, shape, strides, first - start)
        if source.op != "call_function" or not getattr(source.target, "is_view", True):
            raise ModelError("it reads memory outside the tensor that it is given")
        source = source.args[0]


def write_storage(
    traced: torch.Tensor, x: Tensor, part: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    """`x`, which lies in memory as `traced` does, with `part` in place of what `as_strided` would read."""
    if (order := _memory_order(traced)) is None:
        raise ModelError("it writes to a tensor with gaps or overlaps")
    first = 0 if offset is None else offset - traced.storage_offset()
    positions = _strided(ops.iota(x.builder, (x.size,), 0), shape, strides, first)
    ordered = ops.transpose(x, order)
    flat = nn.scatter_nd(ops.reshape(ordered, (x.size,)), [positions], ops.cast(part, x.dtype))
    return ops.transpose(ops.reshape(flat, ordered.shape), [order.index(dim) for dim in range(x.rank)])


def _strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int], first: int) -> Tensor:
    return ops.view(flat, shape, Access((Index((0,), tuple(enumerate(strides)), first),)))


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from slowest to fastest, unless the tensor has gaps or overlaps."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    expected = 1
    for dim in reversed(order):
        if tensor.shape[dim] > 1 and tensor.stride(dim) != expected:
            return None
        expected *= tensor.shape[dim]
    return order
