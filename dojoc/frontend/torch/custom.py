"""Operators of `torch.library`, as the user-defined operators of the same names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.tensors import ir_dtype
from dojoc.ir.builder import Tensor
from dojoc.ir.ops.custom import call_operator
from dojort.errors import ModelError
from dojort.kernel.operators import Operator, find_operator


def is_custom(op: torch._ops.OpOverload) -> bool:
    return op.namespace not in ("aten", "prims", "dojoc_ir")


def user_operator(op: torch._ops.OpOverload) -> Operator | None:
    """That of the overload (`library::name.overload`), or else that of them all."""
    return (find_operator(op.name()) or find_operator(op._schema.name)) if is_custom(op) else None


def apply_user_operator(operator: Operator, arguments: Mapping[str, Any], traced: Any) -> Tensor | Sequence[Tensor]:
    """Tensor arguments are the inputs, in order, and the others are attributes."""
    inputs: list[Tensor] = []
    attributes = {}
    for name, value in arguments.items():
        tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
        inputs += tensors
        if not tensors:
            attributes[name] = value
    expected = pytree.tree_leaves(traced)
    if not all(isinstance(each, torch.Tensor) for each in expected):
        raise ModelError("a user-defined operator gives only tensors")
    results = call_operator(operator, inputs, attributes, [ir_dtype(each.dtype) for each in expected])
    return results[0] if isinstance(traced, torch.Tensor) else results
