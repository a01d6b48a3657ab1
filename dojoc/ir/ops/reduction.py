"""Ops that combine or reorder elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast, detach, full
from dojoc.ir.ops.movement import delayed, pad, reshape, slice_axis
from dojort.dtypes import DType, Scalar
from dojort.kernel.access import Access
from dojort.kernel.body import Step, identity

# A scan or a sort keeps its whole axis on one core, so long axes are cut into runs of this length.
RUN = 1024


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


def softmax(x: Tensor, axes: Sequence[int], held: DType | None = None) -> Tensor:
    """`x` and each step towards the quotient are rounded to the type `held`."""

    def rounded(y: Tensor) -> Tensor:
        return cast(cast(y, held or x.dtype), x.dtype)

    scores = rounded(x)
    powers = rounded(apply("exp", rounded(scores - detach(reduce(scores, "max", axes, keepdims=True)))))
    return powers / rounded(reduce(powers, "add", axes, keepdims=True))


def cumsum(x: Tensor, axis: int) -> Tensor:
    """A long axis is summed in runs, each of which then gains the total of those before it."""
    axis = x.axis(axis)
    if x.shape[axis] <= 2 * RUN or not x.size:
        return scan(x, "cumsum", axis, x.dtype)
    within = cumsum(in_runs(cast(x, x.dtype.wide), axis, RUN, 0), axis + 1)
    totals = cumsum(slice_axis(within, axis + 1, -1, None), axis)
    before = delayed(totals, axis, 1, 0)
    return cast(slice_axis(joined_runs(within + before, axis), axis, 0, x.shape[axis]), x.dtype)


def cumprod(x: Tensor, axis: int) -> Tensor:
    """The machine's own scan only adds, so each round doubles the length of the run that an element covers."""
    wide = cast(x, x.dtype.wide)
    for doubling in range(max(x.shape[x.axis(axis)] - 1, 0).bit_length()):
        wide = wide * delayed(wide, axis, 2**doubling, 1)
    return cast(wide, x.dtype)


def in_runs(x: Tensor, axis: int, length: int, fill: Scalar) -> Tensor:
    """`axis` as two: the runs, and the positions in each."""
    padded = pad(x, [(0, -size % length * (dim == axis)) for dim, size in enumerate(x.shape)], fill)
    return reshape(padded, (*x.shape[:axis], padded.shape[axis] // length, length, *x.shape[axis + 1 :]))


def joined_runs(x: Tensor, axis: int) -> Tensor:
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def scan(x: Tensor, fn: str, axis: int, dtype: DType) -> Tensor:
    """A scan as one step, for which a core holds the whole axis."""
    body = [Step("load", x.dtype, value=0), Step(fn, dtype, (0,), factors=(x.axis(axis),))]
    return x.builder.emit(x.shape, dtype, [(x, Access.plain(range(x.rank)))], body)
