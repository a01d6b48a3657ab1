"""Gives the chunks of a fused projection a dimension of their own, so that each can be cut across devices alike.

y[t, 3n] = dot(x, w[k, 3n]);  q = y[t, 0:n]     becomes     y[t, 3, n] = dot(x, w[k, 3, n]);  q = y[t, 0, :]

Cut into blocks as it was, `y` would have all queries on the first third of the devices. Likewise, the
halves of each head that a rotary embedding swaps would seem to reach into the next device's head.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.passes.accesses import normalize, pinned_factors, separate
from dojoc.passes.inline import is_elementwise
from dojoc.passes.views import split_factor
from dojort.dtypes import Array
from dojort.kernel.access import Index

_CHUNKS = (2, 3, 4)  # A gate and its input; queries, keys and values; the gates of an LSTM

Cuts = dict[Value, tuple[int, int]]  # The dimension, and the length of its chunks


def separate_chunks(graph: Graph) -> Graph:
    """Reshapes the results of matmuls and of their biases. It comes before autodiff, so gradients follow suit."""
    cuts: Cuts = {}
    for value in graph.producers:
        if len(_reads(graph, value)) > 1 and (cut := _chunked(graph, value)):
            cuts |= _back_to_matmul(graph, value, *cut)
    return _with_cuts(graph, cuts)


def separate_chunked_weights(graph: Graph) -> Graph:
    """Reshapes the constants and rounded weights that such matmuls read. State keeps the shape that users know."""
    constants, kept = {each.value for each in graph.constants}, {*graph.results, *graph.state_dict.values()}
    state = {each.value for each in graph.state}

    def is_weight(value: Value) -> bool:
        op = graph.producers.get(value)
        return value in constants or bool(op and is_elementwise(op) and state & {o.value for o in op.operands})

    cuts: Cuts = {}
    for op in graph.ops:
        for operand in op.operands if op.has_dot else ():
            for index in operand.access.indexes:
                length, value = max((step for _, step in index.terms), default=0), operand.value
                is_chunked = any(length * count == value.shape[index.dims[0]] for count in _CHUNKS) and length > 1
                if len(index.dims) == 1 and is_chunked and value not in kept and is_weight(value):
                    cuts[value] = index.dims[0], length
    return _with_cuts(graph, cuts)


def _reads(graph: Graph, value: Value) -> list[tuple[Op, Operand]]:
    return [(op, operand) for op in graph.consumers[value] for operand in op.operands if operand.value == value]


def _index_of(operand: Operand, dim: int) -> Index:
    return next(index for index in operand.access.indexes if dim in index.dims)


def _chunked(graph: Graph, value: Value) -> tuple[int, int] | None:
    """The cut across which no reader reads, where some take a slice: of the whole, or of each head."""
    for dim, size in enumerate(value.shape):
        indexes = [(op, _index_of(operand, dim)) for op, operand in _reads(graph, value)]
        offsets = {index.offset for _, index in indexes}
        if len(offsets) == 1 or any(index.dims != (dim,) or index.lookup is not None for _, index in indexes):
            continue
        lengths = [size // len(offsets)] * (len(offsets) in _CHUNKS)
        lengths += [max((step for _, index in indexes for _, step in index.terms), default=1)]
        for length in (each for each in lengths if 1 < each < size and size % each == 0):
            shape = (size // length, length)
            if all(len(separate(replace(index, dims=(0, 1)), shape, op.sizes)) == 2 for op, index in indexes):
                return dim, length
    return None


def _back_to_matmul(graph: Graph, value: Value, dim: int, length: int) -> Cuts:
    """The cuts from `value` back to the matmul that makes it. Empty if there is none."""
    op = graph.producers.get(value)
    if op is None or op.call or value in graph.results or dim in pinned_factors(op):
        return {}
    if op.has_dot:
        return {value: (dim, length)}
    for operand in op.operands if is_elementwise(op) else ():
        for index in operand.access.indexes:
            is_same = index.terms == ((dim, 1),) and len(index.dims) == 1 and operand.value.size == value.size
            is_only = is_same and len(graph.consumers[operand.value]) == 1
            is_whole = is_only and operand.value.shape[index.dims[0]] == value.shape[dim]
            if is_whole and (earlier := _back_to_matmul(graph, operand.value, index.dims[0], length)):
                return earlier | {value: (dim, length)}
    return {}


def _with_cuts(graph: Graph, cuts: Cuts) -> Graph:
    def cut_shape(value: Value, dim: int, length: int) -> Shape:
        return (*value.shape[:dim], value.shape[dim] // length, length, *value.shape[dim + 1 :])

    if not cuts:
        return graph
    values = {value: replace(value, shape=cut_shape(value, *cut)) for value, cut in cuts.items()}
    constants = (
        replace(each, value=new, read=partial(_reshaped, each.read, new.shape))
        if (new := values.get(each.value))
        else each
        for each in graph.constants
    )
    return replace(graph, constants=tuple(constants), ops=tuple(_op_with_cuts(op, cuts, values) for op in graph.ops))


def _op_with_cuts(op: Op, cuts: Cuts, values: Mapping[Value, Value]) -> Op:
    def read(operand: Operand) -> Operand:
        if operand.value not in cuts:
            return operand
        cut = cuts[operand.value][0]
        indexes = (
            replace(
                index, dims=tuple(new for d in index.dims for new in ((d, d + 1) if d == cut else (d + (d > cut),)))
            )
            for index in operand.access.indexes
        )
        return normalize(Operand(values[operand.value], replace(operand.access, indexes=tuple(indexes))), op.sizes)

    if op.result in cuts:
        op = split_factor(op, *cuts[op.result])
    return replace(op, operands=tuple(map(read, op.operands))) if any(o.value in cuts for o in op.operands) else op


def _reshaped(read: Callable[[], Array], shape: Shape) -> Array:
    return read().reshape(shape)
