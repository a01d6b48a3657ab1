"""Fixes the shapes of a graph that was traced with symbolic ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.storage import Layout, empty
from dojort.errors import ModelError
from dojort.messages import cause

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_symbolic(traced: Any) -> bool:
    """Whether a traced value holds a symbolic number, size or stride."""
    if isinstance(traced, torch.Tensor) and not traced._has_symbolic_sizes_strides:
        return False
    return any(
        isinstance(number, _SYMBOLIC)
        for leaf in pytree.tree_leaves(traced)
        for number in (_layout(leaf) if isinstance(leaf, torch.Tensor) else [leaf])
    )


def _layout(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else ()


def trace_values(module: fx.GraphModule, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
    """Each node's fake tensors or number when the graph is given `inputs`, of which only layouts and numbers count.

    What depends on the contents of a tensor stays symbolic, and the lowering refuses it.
    """
    values = {node: node.meta.get("val") for node in module.graph.nodes}
    placeholders = module.graph.find_nodes(op="placeholder")
    if not any(is_symbolic(values[node]) for node in placeholders):
        return values
    with FakeTensorMode(allow_non_fake_inputs=True), enable_python_dispatcher(), torch.no_grad():
        fakes = [empty(Layout.of(x)) if isinstance(x, torch.Tensor) else x for x in inputs]
        values.update(zip(placeholders, fakes, strict=True))
        for node in module.graph.nodes:
            if node.op == "call_function":
                values[node] = _trace_node(node, values)
    return values


def _trace_node(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if isinstance(node.target, torch._ops.HigherOrderOperator) or any(
        is_symbolic(values[source]) for source in node.all_input_nodes
    ):
        return values[node]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    try:
        return node.target(*args, **kwargs)
    except (DataDependentOutputException, DynamicOutputShapeException):
        return values[node]
    except Exception as error:
        raise ModelError(f"{node.target} at {node.name} does not accept these shapes: {cause(error)}") from error
