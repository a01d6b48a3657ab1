"""Function bodies: those with which the standard defines some operators, and the attributes that a call passes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, helper

from dojoc.frontend.onnx.registry import Item
from dojort.errors import ModelError


@cache
def function_schema(domain: str, name: str, opset: int) -> Any:
    """The operator's schema if it has a body, and otherwise None."""
    try:
        schema: Any = onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.function_opset_versions or schema.context_dependent_function_opset_versions else None


def schema_body(schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[Item]) -> onnx.FunctionProto:
    """The body for this node, whose attributes must hold values and no references."""
    if unknown := [attribute.name for attribute in node.attribute if attribute.name not in schema.attributes]:
        raise ModelError(f"the attribute {unknown[0]!r} is not supported")
    versions = sorted([*schema.function_opset_versions, *schema.context_dependent_function_opset_versions])
    version = max((version for version in versions if version <= opset), default=versions[0])
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(item).SerializeToString() for item in inputs]
        data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    body = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise ModelError("the standard defines no result for these inputs and attributes")
    if not any(entry.domain == "" for entry in body.opset_import):
        body.opset_import.add(domain="", version=version)
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body


def resolved_attributes(node: NodeProto, callers: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    """The node's attributes, with references replaced by the caller's values and dropped where there are none."""
    found = {}
    for attribute in node.attribute:
        if attribute.ref_attr_name in callers:
            found[attribute.name] = copy = AttributeProto()
            copy.CopyFrom(callers[attribute.ref_attr_name])
            copy.name = attribute.name
        elif not attribute.ref_attr_name and attribute.name != "consumed_inputs":  # A memory hint of opset 1
            found[attribute.name] = attribute
    return found


def _type_of(item: Item) -> onnx.TypeProto:
    if item is None:
        return onnx.TypeProto()
    if isinstance(item, list):
        element = _type_of(item[0]) if item else helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        element.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(element)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(item.dtype.numpy), item.shape)
