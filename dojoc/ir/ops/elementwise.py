"""Ops that compute each element on its own."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.ops.movement import reshape
from dojort.dtypes import DType, Scalar, convert
from dojort.kernel.body import Step


def apply(fn: str, *args: Tensor | Scalar) -> Tensor:
    """`fn` is one of `dojort.kernel.scalar.FUNCTIONS`."""
    return next(arg for arg in args if isinstance(arg, Tensor)).builder.apply(fn, *args)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.builder.apply("cast", x, dtype=dtype)


def where(condition: Tensor, then: Tensor | Scalar, otherwise: Tensor | Scalar, dtype: DType | None = None) -> Tensor:
    """`dtype` is needed when both choices are numbers."""
    return condition.builder.apply("where", condition, then, otherwise, dtype=dtype)


def detach(x: Tensor) -> Tensor:
    return apply("detach", x)


def full(builder: Builder, shape: Sequence[int], value: Scalar, dtype: DType) -> Tensor:
    return builder.emit(shape, dtype, [], [Step("const", dtype, value=convert(value, dtype).item())])


def iota(builder: Builder, shape: Sequence[int], axis: int) -> Tensor:
    """Each element's position along `axis`, as int64."""
    return builder.emit(shape, DType.I64, [], [Step("index", DType.I64, factors=(axis % len(shape),))])


def uniform(key: Tensor, shape: Sequence[int]) -> Tensor:
    """float32 in [0, 1), decided by the int64 scalar `key` and each element's position."""
    counter = full(key.builder, (), 0, DType.I64)
    for axis, length in enumerate(shape):
        along = reshape(iota(key.builder, (length,), 0), (length,) + (1,) * (len(shape) - axis - 1))
        counter = counter + along * prod(shape[axis + 1 :])
    return apply("uniform", key, counter)
