"""Nodes of custom domains, as the user-defined operators of the same names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import NodeProto

from dojoc.frontend.onnx.registry import Item
from dojoc.ir.builder import Tensor
from dojoc.ir.ops.custom import call_operator
from dojort.errors import ModelError
from dojort.kernel.operators import Operator, find_operator


def user_operator(node: NodeProto) -> Operator | None:
    return None if node.domain in ("", "ai.onnx") else find_operator(f"{node.domain}::{node.op_type}")


def convert_user_operator(operator: Operator, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> Sequence[Item]:
    tensors = [item for item in inputs if isinstance(item, Tensor)]
    if len(tensors) < len(inputs):
        raise ModelError("a user-defined operator takes only tensors: no sequences, and none left out")
    return call_operator(operator, tensors, attributes)
