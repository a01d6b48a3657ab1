"""Reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, prod

import numpy as np

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType

Axes = Sequence[int] | int | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """None and the empty list mean all axes, and a 0-d tensor accepts axis 0."""
    axes = [axes] if isinstance(axes, int) else axes
    return [x.axis(axis) for axis in axes] if axes and x.rank else list(range(x.rank))


def _reduce(combine: str, call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return ops.reduce(call.tensor(x), combine, _axes(x, axes), keepdim)


rule("sum", "sum.dim_IntList")(partial(_reduce, "add"))
rule("prod", "prod.dim_int")(partial(_reduce, "mul"))
rule("amax", "max")(partial(_reduce, "max"))
rule("amin", "min")(partial(_reduce, "min"))


def _test(combine: str, call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """Here alone, the empty list means no axis."""
    return ops.reduce(ops.cast(x, DType.BOOL), combine, [] if axes == [] else _axes(x, axes), keepdim)


rule("any", "any.dim", "any.dims")(partial(_test, "max"))
rule("all", "all.dim", "all.dims")(partial(_test, "min"))


@rule("mean", "mean.dim")
def mean(call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return ops.mean(call.tensor(x), _axes(x, axes), keepdim)


@rule("var_mean.correction")
def var_mean(call: Call, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    count = prod(x.shape[axis] for axis in _axes(x, axes))
    freedom = count - (1 if correction is None else correction)
    centre, variance = (ops.reshape(moment, call.shape) for moment in nn.moments(x, _axes(x, axes)))
    return variance * (count / freedom if freedom > 0 else inf), centre


@rule("var.correction")
def var(call: Call, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> Tensor:
    return var_mean(call, x, axes, correction=correction, keepdim=keepdim)[0]


@rule("std.correction")
def std(call: Call, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> Tensor:
    return _root(var(call, x, axes, correction=correction, keepdim=keepdim), 2)


@rule("std_mean.correction")
def std_mean(call: Call, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> Results:
    variance, centre = var_mean(call, x, axes, correction=correction, keepdim=keepdim)
    return _root(variance, 2), centre


def _root(x: Tensor, degree: float) -> Tensor:
    """With PyTorch's gradient of 0 at 0, where the true one is infinite."""
    zero = x <= 0
    safe = ops.where(zero, 1, x)
    root = ops.apply("sqrt", safe) if degree == 2 else ops.apply("pow", safe, 1 / degree)
    return ops.where(zero, 0 if degree > 0 else inf, root)


@rule("linalg_vector_norm")
def vector_norm(call: Call, x: Tensor, order: float, axes: Axes, keepdim: bool = False) -> Tensor:
    x, axes = call.wide(x), _axes(x, axes)
    size = ops.apply("abs", x)
    if abs(order) == inf:
        return ops.reduce(size, "max" if order > 0 else "min", axes, keepdim)
    if order in (0, 1):
        return ops.reduce(size if order else call.wide(ops.apply("ne", x, 0)), "add", axes, keepdim)
    return _root(ops.reduce(x * x if order == 2 else ops.apply("pow", size, order), "add", axes, keepdim), order)


@rule("_cdist_forward")
def cdist(call: Call, x: Tensor, y: Tensor, order: float, _mode: object = None) -> Tensor:
    x = ops.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    return vector_norm(call, x - ops.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])), order, -1)


@rule("_pdist_forward")
def pdist(call: Call, x: Tensor, order: float) -> Tensor:
    first, second = (nn.take(x, rows, 0) for rows in np.triu_indices(x.shape[0], 1))
    return vector_norm(call, first - second, order, -1)


@rule("logsumexp")
def logsumexp(call: Call, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    return nn.logsumexp(call.tensor(x), _axes(x, axes), keepdim)


def _position(combine: str, call: Call, x: Tensor, axis: int | None, _keepdim: bool) -> Tensor:
    if axis is None or x.rank == 0:
        x, axis = ops.reshape(x, (x.size,)), 0
    return ops.reshape((nn.argmax if combine == "max" else nn.argmin)(x, axis), call.shape)


def _extreme(combine: str, call: Call, x: Tensor, axis: int, keepdim: bool) -> Results:
    """Unlike with `amax`, the whole gradient goes to the one element that the position names."""
    position = _position(combine, call, x, axis, keepdim)
    if not call.context.for_training or x.rank == 0:
        return _reduce(combine, call, x, axis, keepdim), position
    kept = ops.reshape(position, [1 if dim == x.axis(axis) else n for dim, n in enumerate(x.shape)])
    return _reduce("add", call, ops.where(ops.apply("eq", nn.positions(x, axis), kept), x, 0), axis, keepdim), position


for _combine in ("max", "min"):
    rule(f"arg{_combine}")(partial(_position, _combine))
    rule(f"{_combine}.dim")(partial(_extreme, _combine))


@rule("cumsum")
def cumsum(call: Call, x: Tensor, axis: int) -> Tensor:
    return ops.cumsum(call.tensor(x), axis) if x.rank else x


@rule("cumprod")
def cumprod(call: Call, x: Tensor, axis: int) -> Tensor:
    return ops.cumprod(call.wide(x), axis) if x.rank else call.wide(x)


@rule("median.dim")
def median(call: Call, x: Tensor, axis: int, _keepdim: bool) -> Results:
    """The lower of the two middle elements, or NaN if there is one."""
    x = x if x.rank else ops.reshape(x, (1,))
    middle = ops.slice_axis(ops.argsort(x, axis), axis, (x.shape[axis] - 1) // 2, (x.shape[axis] + 1) // 2)
    has_nan = ops.reduce(ops.apply("ne", x, x), "max", [axis], keepdims=True)
    position = ops.where(has_nan, nn.argmax(x, axis, keepdims=True), middle)
    return ops.reshape(ops.gather_elements(x, position, axis), call.shape), ops.reshape(position, call.shape)


@rule("topk")
def topk(call: Call, x: Tensor, k: int, axis: int, largest: bool, _sorted: bool = True) -> Results:
    return nn.topk(x, k, axis, largest) if x.rank else (x, ops.full(call.builder, (), 0, DType.I64))


@rule("sort", "sort.stable")
def sort(call: Call, x: Tensor, dim: int, descending: bool) -> Results:
    return topk(call, x, x.shape[dim] if x.rank else 1, dim, descending)
