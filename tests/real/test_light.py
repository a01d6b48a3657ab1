"""The nine architectures that onnx ships. All their weights are equal, so their outputs prove little."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import dojoc
from tests.slow import slow

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NAMES = ["bvlc_alexnet", "shufflenet", "squeezenet"]
NAMES += map(slow, ["densenet121", "inception_v1", "inception_v2", "resnet50", "vgg19", "zfnet512"])


@pytest.mark.parametrize("name", NAMES)
def test_compiles_and_runs(name):
    model = onnx.load(FOLDER / f"light_{name}.onnx")
    # The logits are equal and huge, so one rounding decides their softmax. They are what can be compared.
    logits = [node.input[0] for node in model.graph.node if node.op_type == "Softmax"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, logits))
    program = dojoc.compile(model)
    ((key, port),) = program.code.inputs.items()
    feeds = {key: np.random.default_rng(0).random(port.shape, np.float32)}
    outputs = list(program.run(feeds).values())
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds)
    np.testing.assert_allclose(outputs[-1], expected[-1], rtol=1e-4, strict=True)
    if logits:
        assert outputs[0].sum() == pytest.approx(1, rel=1e-4)
    summary = program.summary()
    assert summary["step_seconds"] >= summary["bound_seconds"] > 0
