"""The nine architectures that onnx ships. All their weights are equal, so their outputs prove little."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import dojoc

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NAMES = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


@pytest.mark.parametrize("name", NAMES)
def test_compiles_and_runs(name):
    program = dojoc.compile(FOLDER / f"light_{name}.onnx")
    ((key, port),) = program.code.inputs.items()
    count = np.prod(port.shape)
    (got,) = program.run({key: (np.arange(count) / count).reshape(port.shape).astype(np.float32)}).values()
    want = onnx.numpy_helper.to_array(onnx.load_tensor(FOLDER / f"light_{name}_output_0.pb"))
    assert got.shape == want.shape
    if name == "densenet121":
        np.testing.assert_allclose(got, want, rtol=2e-3)  # ONNX's own tolerance for it
    else:  # A softmax of huge equal logits, where one rounding decides which classes get the whole sum
        assert got.min() >= 0
        assert got.sum() == pytest.approx(1, rel=1e-4)
    summary = program.summary()
    assert summary["step_seconds"] >= summary["bound_seconds"] > 0
