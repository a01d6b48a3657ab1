"""Small ONNX models for tests, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from dojoc.frontend.onnx import import_onnx
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def parse(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def single(op, opset, inputs, outputs=1, fed=1, **attributes):
    """A model of one node, and its feeds. The inputs after the first `fed` are initializers; None is omitted."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    feeds = {name: arrays.pop(name) for name in names[:fed] if name}
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "subject", domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run(model, feeds, **options):
    graph = import_onnx(model, **options)
    verify(graph)
    return list(interpret(graph, feeds).values())


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_matches_onnxruntime(model, feeds, tolerance=2e-5):
    for got, want in zip(run(model, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
