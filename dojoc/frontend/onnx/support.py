"""Which of a model's nodes can be imported, and the refusal that lists the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import onnx
from onnx import NodeProto

from dojoc.frontend.onnx.custom import user_operator
from dojoc.frontend.onnx.expansion import FunctionKey
from dojoc.frontend.onnx.functions import function_schema
from dojoc.frontend.onnx.registry import OPERATORS, qualified
from dojoc.frontend.onnx.structure import all_nodes, label
from dojort.errors import ModelError
from dojort.kernel.operators import HOW_TO_REGISTER
from dojort.messages import abridged


def domain_of(name: str) -> str:
    """The standard domain has two names."""
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def is_supported(node: NodeProto, opsets: Mapping[str, int], functions: Container[FunctionKey]) -> bool:
    domain = domain_of(node.domain)
    return (
        qualified(domain, node.op_type) in OPERATORS
        or (node.domain, node.op_type, node.overload) in functions
        or function_schema(domain, node.op_type, opsets.get(domain, 1)) is not None
        or user_operator(node) is not None
    )


def unsupported_operators(model: onnx.ModelProto) -> ModelError:
    outer, functions = opsets_of(model.opset_import), functions_of(model)
    bodies = [(model.graph.node, outer), *((f.node, outer | opsets_of(f.opset_import)) for f in model.functions)]
    found = defaultdict(list)
    for nodes, opsets in bodies:
        for node in all_nodes(nodes):
            if not is_supported(node, opsets, functions):
                found[qualified(node.domain, node.op_type)].append(label(node))
    lines = [f"  {name}: {abridged(labels)}" for name, labels in sorted(found.items())]
    if any(name.startswith("com.microsoft.nchwc.") for name in found):
        lines.append(
            "onnxruntime's last level of optimisation laid these out for one CPU, in blocks whose size it does not "
            "record. Use the original model, or save it at the level ORT_ENABLE_EXTENDED."
        )
    elif any("." in name for name in found):
        lines.append(f"Is one your own? {HOW_TO_REGISTER}.")
    return ModelError("\n".join(["these operators are not supported (see docs/operators.md):", *lines]))
