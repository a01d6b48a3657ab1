"""Table lookups, alone and pooled into bags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.frontend.torch.rules.indexing import look_up, segment_of_each
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType
from dojort.kernel.body import identity

SUM, MEAN, MAX = range(3)


@rule("embedding")
def embedding(
    call: Call, table: Tensor, indices: Tensor, padding_index: int, scale_by_frequency: bool, _sparse: bool = False
) -> Tensor:
    rows = look_up(call, table, indices, 0)
    column = (*indices.shape, 1)
    if scale_by_frequency:
        flat = ops.reshape(indices, (indices.size,))
        counts = ops.scatter(ops.full(call.builder, flat.shape, 1, DType.I64), flat, 0, table.shape[0], "add")
        frequency = ops.cast(ops.reshape(ops.gather(counts, flat, 0), column), rows.dtype)
        rows = ops.detach(rows) + (rows - ops.detach(rows)) / frequency
    if padding_index >= 0:
        rows = ops.where(ops.apply("eq", ops.reshape(indices, column), padding_index), ops.detach(rows), rows)
    return rows


@rule("_embedding_bag", "_embedding_bag_forward_only", "embedding_bag")
def embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    _include_last_offset: bool,
    padding_index: int | None = None,
) -> Results:
    """The bags, each index's bag, each bag's size, and for MAX the row that each element came from."""
    count = indices.size
    indices = ops.cast(indices, DType.I64)
    bag = segment_of_each(ops.cast(offsets, DType.I64), count) - 1
    pool = _pooling(call, offsets, bag)
    rows = embedding(call, table, indices, -1, scale_by_frequency)
    rows = rows if weights is None else rows * ops.reshape(weights, (count, 1))
    padding_index = -1 if padding_index is None else padding_index
    counted = ops.apply("ne", ops.reshape(indices, (count, 1)), padding_index)
    sizes = pool(ops.cast(counted, DType.I64), "add")
    combine = "max" if mode == MAX else "add"
    if padding_index >= 0:
        rows = ops.where(counted, rows, identity(combine, rows.dtype))
    result = pool(rows, combine)
    sources = ops.reshape(sizes, (sizes.size,))
    if mode == MEAN:
        result = result / call.tensor(ops.apply("max", sizes, 1))
    elif mode == MAX and count:
        attains = ops.apply("eq", rows, ops.gather(result, ops.apply("min", bag, call.shape[0] - 1), 0))
        first = pool(ops.where(attains, ops.iota(call.builder, (count, 1), 0), count - 1), "min")
        sources = ops.where(sizes > 0, ops.gather(indices, ops.apply("min", first, count - 1), 0), 0)
        result = ops.where(sizes > 0, ops.gather_elements(table, sources, 0), 0)
    elif mode == MAX:
        result = sources = call.full(0)

    def fitted(position: int, x: Tensor) -> Tensor:  # The CPU pads these, or leaves them empty where it needs none.
        return ops.pad(x, [(0, wanted - have) for wanted, have in zip(call.traced[position].shape, x.shape)])

    return (
        result,
        lambda: fitted(1, bag),
        lambda: fitted(2, ops.reshape(sizes, (sizes.size,))),
        lambda: fitted(3, sources),
    )


@rule("embedding_bag.padding_idx")
def padded_embedding_bag(call: Call, table: Tensor, *arguments: Any) -> Results:
    """Here alone, a negative padding index counts from the end."""
    *rest, padding_index = arguments
    rest.append(padding_index and padding_index % table.shape[0])
    return embedding_bag(call, table, *rest)


def _pooling(call: Call, offsets: Tensor, bag: Tensor) -> Callable[[Tensor, str], Tensor]:
    """Combines rows by bag: a plain reduction if the bags are known to be equally long, and else a scatter."""
    bags = call.shape[0]
    length = bag.size // max(bags, 1)
    is_known = offsets.value in call.context.literals and length * bags == bag.size > 0
    if is_known and (offsets.numpy() == np.arange(offsets.size) * length).all():
        return lambda rows, combine: ops.reduce(ops.reshape(rows, (bags, length, rows.shape[1])), combine, [1])
    return lambda rows, combine: ops.scatter(rows, ops.reshape(bag, (bag.size, 1)), 0, bags, combine)
