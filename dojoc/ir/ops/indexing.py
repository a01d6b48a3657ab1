"""Ops whose positions come from another tensor. Indices are never negative here: frontends wrap them first."""

from __future__ import annotations

from collections.abc import Sequence

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import cast, full
from dojort.dtypes import DType
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step, identity


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """NumPy's `take`. An index out of range is an error when the program runs."""
    axis = x.axis(axis)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    factors = [dim if dim < axis else dim + indices.rank - 1 for dim in range(x.rank)]
    return _look_up(x, axis, factors, shape, (indices, Access.plain(range(axis, axis + indices.rank))))


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """PyTorch's `gather`: the result has the shape of `indices`, and only `axis` is looked up."""
    axis = x.axis(axis)
    if indices.rank != x.rank or any(indices.shape[d] > x.shape[d] for d in range(x.rank) if d != axis):
        raise ModelError(f"cannot gather from {x.shape} with indices of shape {indices.shape}")
    return _look_up(x, axis, range(x.rank), indices.shape, (indices, Access.plain(range(x.rank))))


def _look_up(
    x: Tensor, axis: int, factors: Sequence[int], shape: Sequence[int], indices: tuple[Tensor, Access]
) -> Tensor:
    if x.size == 0 and 0 not in shape:
        raise ModelError(f"cannot gather from the empty shape {x.shape}")
    indexes = tuple(Index((d,), lookup=0) if d == axis else Index((d,), ((f, 1),)) for d, f in enumerate(factors))
    return x.builder.emit(shape, x.dtype, [indices, (x, Access(indexes))], [Step("load", x.dtype, value=1)])


def scatter(updates: Tensor, indices: Tensor, axis: int, length: int, combine: str) -> Tensor:
    """`updates` with `axis` replaced by `length` bins, each combining the updates whose index names it.

    `indices` has the rank of `updates` and broadcasts to it. A bin that nothing names holds the identity of
    `combine`, and an index that names no bin is ignored.
    """
    axis = updates.axis(axis)
    shape = (*updates.shape[:axis], length, *updates.shape[axis + 1 :])
    if indices.rank != updates.rank or any(have not in (1, want) for have, want in zip(indices.shape, updates.shape)):
        raise ModelError(f"cannot scatter {updates.shape} with indices of shape {indices.shape}")
    if updates.size == 0:
        return full(updates.builder, shape, identity(combine, updates.dtype), updates.dtype)
    factors = [updates.rank if dim == axis else dim for dim in range(updates.rank)]
    operands = [
        (cast(indices, DType.I64), Access.plain([f if n > 1 else None for f, n in zip(factors, indices.shape)])),
        (updates, Access.plain(factors)),
    ]
    body = [
        Step("load", DType.I64, value=0),
        Step("load", updates.dtype, value=1),
        Step(f"scatter_{combine}", updates.dtype, (0, 1), value=axis, factors=(updates.rank,)),
    ]
    return updates.builder.emit(shape, updates.dtype, operands, body, [updates.shape[axis]])
