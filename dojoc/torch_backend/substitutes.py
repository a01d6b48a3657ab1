"""Functions that take the place of PyTorch's own in Dynamo's graphs, before AOTAutograd traces them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dojoc.torch_backend.products import batched_linear, batched_matmul


def functional_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """When it is off, eager PyTorch returns the argument itself, and tracing a copy."""
    return torch.nn.functional.dropout(input, p, training, inplace) if training and p else input


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return functional_dropout(input, p, train)


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """AOTAutograd can write through this view only if it is taken of no other view."""
    base = input._base if input._base is not None and input._base.dtype == input.dtype else input
    return base.as_strided(size, stride, input.storage_offset() if storage_offset is None else storage_offset)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A write through PyTorch's own is traced as its gradient, which drops the elements that are in no window."""
    windows = input.unfold(dimension, size, step)
    return as_strided(input, windows.shape, windows.stride())


_SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    torch.nn.functional.linear: batched_linear,
    **dict.fromkeys((torch.matmul, operator.matmul, "matmul"), batched_matmul),
    torch.nn.functional.dropout: functional_dropout,
    **dict.fromkeys((torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default), dropout),
    **dict.fromkeys((torch.as_strided, "as_strided"), as_strided),
}


def substitute(root: fx.GraphModule) -> None:
    """Rewrites one of Dynamo's graphs in place."""
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method") and (function := _substitute(node)):
                node.op, node.target = "call_function", function
        module.recompile()


def _substitute(node: fx.Node) -> Callable[..., Tensor] | None:
    if node.target == "unfold":
        example = node.meta.get("example_value")
        return unfold if example is None or example.is_inference() or example._version else None
    function = _SUBSTITUTES.get(node.target)
    return None if function is batched_matmul and node.kwargs else function
