"""Keeps onnxruntime's 8-bit matmuls exact.

On x86 processors without VNNI it multiplies unsigned by signed bytes with sums of 16 bits, which saturate: a full-range
MatMulInteger is then off by a sixth. Adding 128 to the signed operand and to its zero point means the same matmul.
"""

from __future__ import annotations

from copy import deepcopy

import onnx
from onnx import TensorProto, helper

# The positions of each operand and its zero point: first the one to shift, then the other
_MATMULS = {
    "MatMulInteger": ((1, 3), (0, 2)),
    "MatMulIntegerToFloat": ((1, 5), (0, 4)),
    "DynamicQuantizeMatMul": ((1, 3), (0,)),
    "QAttention": ((1, 7), (0, 6)),
    "ConvInteger": ((0, 2), (1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((3, 5), (0, 2))),
}


def without_mixed_signs(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself if it has no such matmul."""
    graph = model.graph
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    signed |= {i.name for i in (*graph.input, *graph.value_info) if i.type.tensor_type.elem_type == TensorProto.INT8}

    def is_mixed(node: onnx.NodeProto) -> bool:
        sides = ({name for at in side for name in node.input[at : at + 1]} for side in _MATMULS[node.op_type])
        return [not signed.isdisjoint(names) for names in sides] == [True, False]

    mixed = [number for number, node in enumerate(graph.node) if node.op_type in _MATMULS and is_mixed(node)]
    if not mixed:
        return model
    model = deepcopy(model)
    graph = model.graph
    graph.initializer.append(helper.make_tensor("#128", TensorProto.INT32, (), [128]))
    for number in mixed:
        node = graph.node[number]
        positions = _MATMULS[node.op_type][0]
        node.input.extend([""] * (positions[-1] + 1 - len(node.input)))
        for at in positions:
            name = f"#unsigned {number} {at}"
            if given := node.input[at]:  # onnxruntime puts nodes in order itself.
                graph.node.append(helper.make_node("Cast", [given], [f"{name} wide"], to=TensorProto.INT32))
                graph.node.append(helper.make_node("Add", [f"{name} wide", "#128"], [f"{name} sum"]))
            graph.node.append(
                helper.make_node("Cast", [f"{name} sum" if given else "#128"], [name], to=TensorProto.UINT8)
            )
            node.input[at] = name
    return model
