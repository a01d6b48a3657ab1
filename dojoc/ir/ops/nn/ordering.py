"""The positions of extremes, and the top k."""

from __future__ import annotations

from math import nan

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, where
from dojoc.ir.ops.indexing import gather_elements
from dojoc.ir.ops.movement import flip, slice_axis
from dojoc.ir.ops.nn.common import positions
from dojoc.ir.ops.reduction import RUN, in_runs, joined_runs, reduce
from dojoc.ir.ops.sorting import argsort
from dojort.errors import ModelError


def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first (or last) position of the maximum. NaN wins."""
    return _position_of("max", x, axis, keepdims, last)


def argmin(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    return _position_of("min", x, axis, keepdims, last)


def _position_of(combine: str, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    chosen = attains(x, reduce(x, combine, [axis], keepdims=True))
    candidates = where(chosen, positions(x, axis), -1 if last else x.shape[axis])
    return reduce(candidates, "max" if last else "min", [axis], keepdims)


def attains(x: Tensor, extreme: Tensor) -> Tensor:
    equal = apply("eq", x, extreme)
    return equal | apply("ne", x, x) if x.dtype.is_float else equal


def topk(x: Tensor, k: int, axis: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Values and positions, in order. Equal values keep their order, and NaN counts as largest."""
    length = x.shape[x.axis(axis)]
    if not 0 <= k <= length:
        raise ModelError(f"cannot take the top {k} of {length} elements")
    axis, run = x.axis(axis), max(RUN, 2 * k)
    # The best of all are among the best of their runs. Some 8-bit floats have no infinity or NaN to pad with.
    if length > 2 * run and k and x.size and not (x.dtype.is_float and x.dtype.bytes == 1):
        worst = x.dtype.lowest if largest else nan if x.dtype.is_float else x.dtype.highest
        best, within = topk(in_runs(x, axis, run, worst), k, axis + 1, largest)
        values, chosen = topk(joined_runs(best, axis), k, axis, largest)
        return values, gather_elements(joined_runs(within + positions(within, axis) * run, axis), chosen, axis)
    order = length - 1 - flip(argsort(flip(x, axis), axis), axis) if largest else argsort(x, axis)
    order = slice_axis(order, axis, 0, k)
    return gather_elements(x, order, axis), order
