"""The whole-tensor interpreter: what a graph means, with no machine involved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dojoc.ir.graph import Graph, Op, Value
from dojort.dtypes import Array, convert
from dojort.kernel.evaluate import Frame, evaluate
from dojort.kernel.views import affine_view, look_up


def run_op(op: Op, arrays: Sequence[Array], microbatch: int = 0, replica: int = 0) -> Array:
    """The op's result from its operands' arrays, all in their carrier types."""
    frame = Frame.whole(op.sizes, microbatch, replica)
    views: list[Array] = []
    for operand, array in zip(op.operands, arrays):
        access = operand.access
        if access.lookups:
            found = look_up(array, access.indexes, frame.positions, dict(enumerate(views)), access.fill)
            views.append(found)
        else:
            views.append(affine_view(array, access.indexes, op.sizes, access.fill))
    result = convert(evaluate(op.body, views, frame), op.result.dtype)
    return np.broadcast_to(result.reshape(result.shape[: op.rank]), op.result.shape)


def interpret(graph: Graph, feeds: Mapping[str, Array], state: dict[str, Array] | None = None) -> dict[str, Array]:
    """The graph's outputs. `state`, by name, overrides the initial state and receives the updated one."""
    state = {} if state is None else state
    feeds = {**graph.defaults, **feeds}
    arrays: dict[Value, Array] = {value: convert(feeds[value.name], value.dtype) for value in graph.inputs}
    for constant in (*graph.constants, *(item.initial for item in graph.state)):
        name = constant.value.name
        arrays[constant.value] = convert(state[name] if name in state else constant.read(), constant.value.dtype)
    for op in graph.ops:
        arrays[op.result] = run_op(op, [arrays[operand.value] for operand in op.operands])
        for operand in op.operands:
            if graph.consumers[operand.value][-1] is op and operand.value not in graph.results:
                arrays.pop(operand.value, None)
    state.update({item.value.name: arrays[item.update] for item in graph.state})
    return {name: arrays[value].astype(value.dtype.numpy) for name, value in graph.outputs.items()}
