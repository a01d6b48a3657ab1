"""Gathers, scatters and NumPy-style indexing by tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from dojoc.frontend.torch.registry import Call, Operand, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError
from dojort.kernel.body import identity

_COMBINES = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
_MASKS = (DType.BOOL, DType.U8)


def _at_least_vector(x: Tensor) -> Tensor:
    return x if x.rank else ops.reshape(x, (1,))


def look_up(call: Call, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`ops.gather`, or a mere view for positions such as `arange(n)`."""
    if indices.value in call.context.literals:
        return nn.take(x, indices.numpy(), axis)
    return ops.gather(x, indices, axis)


@rule("index_select")
def index_select(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return ops.reshape(look_up(call, _at_least_vector(x), indices, axis), call.shape)


@rule("gather")
def gather(call: Call, x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if indices.size == 0:
        return call.full(0)
    return ops.reshape(ops.gather_elements(_at_least_vector(x), _at_least_vector(indices), axis), call.shape)


def _side_by_side(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor], int]:
    """An order of the axes in which the indexed ones are neighbours, their indices, and where they start."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, order = list(given), list(range(x.rank))
    if axes[-1] - axes[0] == len(axes) - 1:
        return order, list(given.values()), axes[0]
    return axes + [axis for axis in order if axis not in given], list(given.values()), 0


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    order, coordinates, axis = _side_by_side(x, indices)
    if any(coordinate.dtype in _MASKS for coordinate in coordinates):
        raise ModelError("the shape of its result depends on the contents of a mask")
    if len(coordinates) == 1 and coordinates[0].value in call.context.literals:
        picked = coordinates[0].numpy()
        return nn.take(x, np.where(picked < 0, picked + x.shape[axis], picked), axis)
    return nn.gather_nd(ops.transpose(x, order), coordinates, axis)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, _unsafe: bool = False
) -> Tensor:
    order, coordinates, axis = _side_by_side(x, indices)
    values = call.tensor(values)
    if any(coordinate.dtype in _MASKS for coordinate in coordinates):
        if len(coordinates) > 1:
            raise ModelError("a mask beside other indices is not supported")
        mask = ops.cast(coordinates[0], DType.BOOL)
        return _put_where(x, mask, axis, values, accumulate)
    rank = x.rank - len(coordinates) + max(coordinate.rank for coordinate in coordinates)
    values = ops.reshape(values, values.shape[max(values.rank - rank, 0) :])
    result = nn.scatter_nd(ops.transpose(x, order), coordinates, values, "add" if accumulate else None, axis)
    return ops.transpose(result, np.argsort(order).tolist())


def _put_where(x: Tensor, mask: Tensor, axis: int, values: Tensor, accumulate: bool) -> Tensor:
    """`x[:, mask] = values`, where the n-th true element takes the n-th value along `axis`."""
    after = x.rank - axis - mask.rank
    values = ops.reshape(values, ((1,) * x.rank + values.shape)[-(axis + 1 + after) :])
    if values.size == 0:
        return x
    if values.shape[axis] == 1:
        values = ops.reshape(values, (*values.shape[:axis], *[1] * mask.rank, *values.shape[axis + 1 :]))
    else:
        values = ops.gather(values, _ranks(mask), axis)
    return ops.where(ops.reshape(mask, (*mask.shape, *[1] * after)), x + values if accumulate else values, x)


def _ranks(mask: Tensor) -> Tensor:
    """For each true element, how many come before it. False ones get 0."""
    counts = ops.cumsum(ops.cast(ops.reshape(mask, (mask.size,)), DType.I64), 0)
    return ops.where(mask, ops.reshape(counts, mask.shape) - 1, 0)


@rule("put")
def put(call: Call, x: Tensor, indices: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    flat = ops.reshape(x, (x.size,))
    return ops.reshape(index_put(call, flat, [indices], ops.reshape(values, indices.shape), accumulate), x.shape)


@rule("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if source.size == 0:
        return x
    mask = ops.broadcast_to(mask, call.shape)
    return ops.where(mask, ops.gather(ops.reshape(source, (source.size,)), _ranks(mask), 0), x)


@rule("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(call: Call, x: Tensor, axis: int, indices: Tensor, source: Operand, *, reduce: str | None = None) -> Tensor:
    x, indices = _at_least_vector(x), _at_least_vector(indices)
    if indices.size == 0:
        return ops.reshape(x, call.shape)
    if isinstance(source, Tensor):
        source = _at_least_vector(source)
        source = ops.pad(source, [(0, wanted - have) for wanted, have in zip(indices.shape, source.shape)])
    else:
        source = ops.full(call.builder, indices.shape, source, x.dtype)
    return ops.reshape(nn.scatter_into(x, indices, source, axis, reduce and _COMBINES[reduce]), call.shape)


@rule("scatter_add")
def scatter_add(call: Call, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(call, x, axis, indices, source, reduce="sum")


@rule("scatter_reduce.two")
def scatter_reduce(
    call: Call, x: Tensor, axis: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    counts = scatter(call, ops.full(call.builder, x.shape, 0, DType.I64), axis, indices, 1, reduce="sum")
    if not include_self:
        x = ops.where(counts > 0, identity(_COMBINES[reduce], x.dtype), x)
    result = scatter(call, x, axis, indices, source, reduce=reduce)
    if reduce != "mean":
        return result
    counts = call.tensor(ops.apply("max", counts + int(include_self), 1))
    return (result if x.dtype.is_float else result - result % counts) / counts


@rule("index_add")
def index_add(call: Call, x: Tensor, axis: int, indices: Tensor, source: Tensor, *, alpha: float) -> Tensor:
    x, source = _at_least_vector(x), _at_least_vector(source if alpha == 1 else source * alpha)
    return ops.reshape(nn.scatter_into(x, nn.along(indices, axis, x.rank), source, axis, "add"), call.shape)


@rule("one_hot")
def one_hot(call: Call, x: Tensor, classes: int) -> Tensor:
    positions = ops.iota(call.builder, (classes,), 0)
    checked = ops.gather(positions, x, 0)  # A lookup refuses a class that is out of range.
    return ops.apply("eq", ops.reshape(checked, (*x.shape, 1)), positions)


@rule("searchsorted.Tensor")
def searchsorted(
    call: Call, edges: Tensor, x: Tensor, *, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """Counts the edges below each value, for which their order does not matter."""
    dtype = DType.of(np.promote_types(edges.dtype.carrier, x.dtype.carrier))
    rows = (*edges.shape[:-1], 1) if edges.rank > 1 else ()
    edges = ops.reshape(ops.cast(edges, dtype), (*rows, edges.shape[-1]))
    x = ops.reshape(ops.cast(x, dtype), (*x.shape, 1))
    above = x < edges if right or side == "right" else x <= edges
    return ops.reduce(ops.cast(~above, DType.I64), "add", [-1])


@rule("bucketize.Tensor")
def bucketize(call: Call, x: Tensor, edges: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(call, edges, x, out_int32=out_int32, right=right, side=None, sorter=None)


@rule("histc")
def histc(call: Call, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    x = ops.reshape(ops.detach(call.wide(x)), (x.size,))
    first, last = call.wide(low), call.wide(high)
    if low == high:  # The data's own range, widened if it is a point
        first, last = (ops.reduce(x, combine, [0]) for combine in ("min", "max"))
        margin = call.wide(ops.apply("eq", first, last))
        first, last = first - margin, last + margin
    position = (x - first) * bins / (last - first)
    chosen = ops.apply("min", ops.cast(ops.where((first <= x) & (x <= last), position, -1), DType.I64), bins - 1)
    return ops.scatter(ops.full(call.builder, x.shape, 1, DType.I64), chosen, 0, bins, "add")


@rule("repeat_interleave.Tensor")
def repeat_interleave(call: Call, counts: Tensor, *, output_size: int | None) -> Tensor:
    return segment_of_each(ops.cumsum(ops.cast(counts, DType.I64), 0), prod(call.shape))


def segment_of_each(starts: Tensor, length: int) -> Tensor:
    """For each position below `length`, how many of `starts` are at or before it."""
    ones = ops.full(starts.builder, starts.shape, 1, DType.I64)
    return ops.cumsum(ops.scatter(ones, starts, 0, length, "add"), 0)
