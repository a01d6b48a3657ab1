"""What every pass needs to put a graph back together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.passes.accesses import identity_access
from dojort.dtypes import DType
from dojort.kernel.body import Step


class Namer:
    """Makes values whose names the graph does not use."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {value.name for value in (*graph.inputs, *graph.stored, *graph.producers)}

    def value(self, name: str, shape: Shape, dtype: DType) -> Value:
        unique, serial = name, 1
        while unique in self._taken:
            unique, serial = f"{name}#{serial}", serial + 1
        self._taken.add(unique)
        return Value(unique, shape, dtype)


def copy_op(source: Value, result: Value, layers: tuple[str, ...] = ()) -> Op:
    """Copies `source`, rounding it if `result` has another type."""
    operand = Operand(source, identity_access(source.shape))
    return Op(result, source.shape, (operand,), (Step("load", source.dtype, value=0),), layers)


def with_results(graph: Graph, renamed: Mapping[Value, Value]) -> Graph:
    outputs = {name: renamed.get(value, value) for name, value in graph.outputs.items()}
    state = tuple(replace(item, update=renamed.get(item.update, item.update)) for item in graph.state)
    return replace(graph, outputs=outputs, state=state)


def with_live_ops(graph: Graph, ops: Iterable[Op]) -> Graph:
    """`graph` with those of `ops`, and of its constants, that its results and its state dict need."""
    return replace(graph, ops=tuple(ops)).pruned()
