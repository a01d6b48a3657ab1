"""Reductions, scans and ordering along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dojoc.frontend.onnx.registry import operator
from dojoc.frontend.onnx.static import Static, integer, ints
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType


def _sum(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return ops.reduce(x, "add", axes, keepdims)


def _real(x: Tensor) -> Tensor:
    return nn.widen(x) if x.dtype.is_float else ops.cast(x, DType.F64)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "ReduceSum": _sum,
    "ReduceProd": lambda x, axes, keep: ops.reduce(x, "mul", axes, keep),
    "ReduceMax": lambda x, axes, keep: ops.reduce(x, "max", axes, keep),
    "ReduceMin": lambda x, axes, keep: ops.reduce(x, "min", axes, keep),
    "ReduceMean": ops.mean,
    "ReduceL1": lambda x, axes, keep: _sum(ops.apply("abs", x), axes, keep),
    "ReduceL2": lambda x, axes, keep: lp_norm(_real(x), 2, lambda powers: _sum(powers, axes, keep)),
    "ReduceSumSquare": lambda x, axes, keep: _sum(_square(nn.widen(x)), axes, keep),
    "ReduceLogSum": lambda x, axes, keep: ops.apply("log", _sum(_real(x), axes, keep)),
    "ReduceLogSumExp": lambda x, axes, keep: nn.logsumexp(_real(x), axes, keep),
}


def _square(x: Tensor) -> Tensor:
    return x * x


def lp_norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm in the wide type, with `total` doing the sum."""
    x = nn.widen(x)
    if p == 2:
        return ops.apply("sqrt", total(x * x))
    size = ops.apply("abs", x)
    return total(size) if p == 1 else ops.apply("pow", total(ops.apply("pow", size, p)), 1 / p)


def _reduction(name: str) -> Callable[..., Tensor]:
    def convert(x: Tensor, axes: Static | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        given = [] if axes is None or (isinstance(axes, Tensor) and axes.size == 0) else ints(axes)
        along = given if given or noop_with_empty_axes else range(x.rank)
        return ops.cast(_REDUCTIONS[name](x, along, bool(keepdims)), x.dtype)

    return convert


for _name in _REDUCTIONS:
    operator(_name, note="Constant axes")(_reduction(_name))


@operator("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return nn.argmax(x, axis, bool(keepdims), bool(select_last_index))


@operator("ArgMin")
def argmin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return nn.argmin(x, axis, bool(keepdims), bool(select_last_index))


@operator("TopK", note="Constant k")
def top_k(x: Tensor, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    return nn.topk(x, integer(k), axis, bool(largest))


def _cumulative(scan: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = integer(axis)
        x = ops.flip(x, along) if reverse else x
        x = scan(ops.delayed(x, along, 1, neutral) if exclusive else x, along)
        return ops.flip(x, along) if reverse else x

    return convert


operator("CumSum", note="Constant axis")(_cumulative(ops.cumsum, 0))
operator("CumProd", note="Constant axis")(_cumulative(ops.cumprod, 1))
