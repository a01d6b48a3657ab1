"""Says, in the words of an operator's own schema, why a converter could not take a node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx

from dojoc.frontend.onnx.registry import OPERATORS, qualified
from dojort.messages import suggestion


def misuse(domain: str, op_type: str, opset: int, inputs: Sequence[str], attributes: Collection[str]) -> str | None:
    """None if the node has all that it needs, and nothing that is unknown or unsupported."""
    operator, schema = OPERATORS.get(qualified(domain, op_type)), _schema(domain, op_type, opset)
    if operator is None or schema is None:
        return None
    for name in attributes:
        if name not in schema.attributes:
            return f"{op_type} has no attribute {name!r} in this opset{suggestion(name, schema.attributes)}"
        if not operator.takes_attribute(name):
            return f"the attribute {name!r} is not supported"
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in attributes:
            return f"the attribute {name!r} is missing"
    if len(inputs) > schema.max_input:
        return f"it has {len(inputs)} inputs, but {op_type} takes at most {schema.max_input}"
    for position, formal in enumerate(schema.inputs):
        is_given = position < len(inputs) and inputs[position]
        if not is_given and formal.option.name != "Optional" and position < schema.min_input:
            return f"the input {formal.name!r} is missing"
        if is_given and not operator.takes_input(position):
            return f"the input {formal.name!r} is not supported"
    return None


def _schema(domain: str, op_type: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        return next((each for each in get_all_operator_schema() if (each.domain, each.name) == (domain, op_type)), None)
