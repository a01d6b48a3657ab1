"""The reference for ONNX models with user-defined operators, of which onnxruntime knows only those with a body."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx.inliner
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from dojoc.check.ort import OnnxReference, refuse_training_modes, refusing
from dojoc.check.reference import Arrays
from dojoc.frontend.onnx.custom import user_operator
from dojoc.frontend.onnx.structure import all_nodes
from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojort.dtypes import Array, DType
from dojort.errors import ModelError
from dojort.kernel.operators import Operator


def onnx_reference(path: str | Path, options: Options, graph: Graph) -> OnnxReference:
    first_output = next(iter(graph.outputs), "")
    try:
        return OnnxReference(path, options, first_output)
    except ModelError:
        if not any(op.call for op in graph.ops):
            raise
    return _KernelReference(path, options, first_output)


class _KernelReference(OnnxReference):
    """Each kernel gets whole tensors, so agreement shows that its signature and its sharding are right."""

    name = "onnx.reference with the operators' own kernels"

    def __init__(self, path: str | Path, options: Options, first_output: str) -> None:
        if options.train:
            refuse_training_modes(Path(path))
        with refusing("onnx.reference refuses this model, so there is nothing to compare with"):
            model = onnx.load(path)
            model = onnx.inliner.inline_local_functions(model) if model.functions else model
            nodes = {(node.domain, node.op_type): user_operator(node) for node in all_nodes(model.graph.node)}
            kernels = [_as_onnx(*name, operator) for name, operator in nodes.items() if operator]
            self._evaluator = ReferenceEvaluator(model, new_ops=kernels)
        self._options, self._first_output = options, first_output

    def outputs(self, feeds: Arrays) -> Arrays:
        evaluator = self._evaluator
        with refusing("onnx.reference cannot run the model"), np.errstate(all="ignore"):
            results = evaluator.run(None, {name: feeds[name] for name in evaluator.input_names if name in feeds})
        return dict(zip(evaluator.output_names, map(np.asarray, results)))


def _as_onnx(domain: str, name: str, operator: Operator) -> Any:
    def run(node: OpRun, *arrays: Array, **attributes: Any) -> tuple[Array, ...]:
        signature, lengths = operator.signature.bound([array.shape for array in arrays])
        types = [DType.of(array.dtype) for array in arrays]
        inputs = [
            np.broadcast_to(array.astype(dtype.carrier), [lengths[index] for index in term])
            for array, dtype, term in zip(arrays, types, signature.inputs)
        ]
        results = operator.kernel.run(inputs, {key: np.asarray(value).tolist() for key, value in attributes.items()})
        typed = [result.astype(dtype.numpy) for result, dtype in zip(results, operator.result_types(types))]
        return tuple(typed[: len(node.onnx_node.output)])

    return type(name, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})
