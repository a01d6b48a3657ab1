"""Tells parameters from other initializers, which ONNX itself does not."""

from __future__ import annotations

import onnx

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.registry import OPERATORS, qualified
from dojoc.frontend.onnx.structure import all_nodes

# Inputs that are never trained, of the operators that are imported through their function bodies
_FIXED_IN_FUNCTIONS = {
    "Attention": (3,),
    "RotaryEmbedding": (1, 2),
    "NegativeLogLikelihoodLoss": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
}
_PASSING = ("Identity", "Cast", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Expand")
_SCALING = ("Mul", "Div", "Sub")


def trainable_names(graph: onnx.GraphProto, initializers: dict[str, onnx.TensorProto]) -> set[str]:
    """Those that PyTorch's exporter marked as parameters, and unmarked floats that no use shows to be a setting."""
    marks = {
        info.name: entry.value == "PARAMETER"
        for info in (*graph.input, *graph.value_info)
        for entry in info.metadata_props
        if entry.key.endswith("InputSpec.kind")
    }
    settings = _settings(graph, initializers)
    return {name for name, tensor in initializers.items() if marks.get(name, name not in settings) and _is_real(tensor)}


def _settings(graph: onnx.GraphProto, initializers: dict[str, onnx.TensorProto]) -> set[str]:
    """Scalars, and what is used as a fixed input, a mask, a factor or a table."""
    nodes = list(all_nodes(graph.node))
    passed_from = {
        node.output[0]: node.input[0] for node in nodes if node.op_type in _PASSING and node.input and node.output
    }
    scores = {name for node in nodes if node.op_type == "Softmax" for name in node.input}
    excluded = {name for name, tensor in initializers.items() if not tensor.dims}
    constant = {"", *initializers}
    for node in nodes:
        if on_weights_alone := constant.issuperset(node.input):
            constant.update(node.output)
        operator = OPERATORS.get(qualified(node.domain, node.op_type))
        fixed = operator.fixed if operator else _FIXED_IN_FUNCTIONS.get(node.op_type, ())
        for position, name in enumerate(node.input):
            seen = set()
            while name not in initializers and name in passed_from and name not in seen:
                seen.add(name)
                name = passed_from[name]
            if name not in initializers:
                continue
            long_dims = sum(length > 1 for length in initializers[name].dims)
            mask = node.op_type == "Add" and long_dims > 1 and not scores.isdisjoint(node.output)
            # A learned gain is a vector. One number is a fixed factor. A matrix that scales an activation is a mask or
            # a rotary table, but weight normalisation scales one by its own norm.
            factor = node.op_type in _SCALING and (long_dims == 0 or (long_dims > 1 and not on_weights_alone))
            if position in fixed or mask or factor:
                excluded.add(name)
    return excluded


def _is_real(tensor: onnx.TensorProto) -> bool:
    dtype = dtype_of(tensor.data_type)
    return dtype.is_float and dtype.bits >= 16 and 0 not in tensor.dims
