"""Ops that combine or reorder elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast, detach, full
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.kernel.body import Step, identity


def reduce(x: Tensor, combine: str, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    """`combine` is add, mul, max or min. On booleans, max is "any" and min is "all"."""
    gone = sorted({x.axis(axis) for axis in axes})
    if not gone:
        return x
    kept = [dim for dim in range(x.rank) if keepdims or dim not in gone]
    shape = [1 if dim in gone else x.shape[dim] for dim in kept]
    if x.size == 0:
        return full(x.builder, shape, identity(combine, x.dtype), x.dtype)
    access = Access.plain([len(kept) + gone.index(dim) if dim in gone else kept.index(dim) for dim in range(x.rank)])
    factors = tuple(range(len(kept), len(kept) + len(gone)))
    body = [Step("load", x.dtype, value=0), Step(f"reduce_{combine}", x.dtype, (0,), factors=factors)]
    return x.builder.emit(shape, x.dtype, [(x, access)], body, [x.shape[dim] for dim in gone])


def mean(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    count = prod(x.shape[dim] for dim in {x.axis(axis) for axis in axes})
    # The sum of a narrow float can overflow where its mean does not.
    return cast(reduce(cast(x, x.dtype.wide), "add", axes, keepdims) / count, x.dtype)


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = apply("exp", x - detach(reduce(x, "max", axes, keepdims=True)))
    return powers / reduce(powers, "add", axes, keepdims=True)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return _along(x, "cumsum", axis, x.dtype)


def argsort(x: Tensor, axis: int) -> Tensor:
    """Ascending and stable, with NaN last."""
    return _along(x, "argsort", axis, DType.I64)


def _along(x: Tensor, fn: str, axis: int, dtype: DType) -> Tensor:
    body = [Step("load", x.dtype, value=0), Step(fn, dtype, (0,), factors=(x.axis(axis),))]
    return x.builder.emit(x.shape, dtype, [(x, Access.plain(range(x.rank)))], body)
