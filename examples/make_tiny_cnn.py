"""Writes tiny_cnn.onnx, a small image classifier with random weights, and tiny_cnn_inputs.npz, a batch for it.

Usage: python examples/make_tiny_cnn.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
tiny_cnn (float[4, 1, 16, 16] images) => (float[4, 10] probabilities) {
    [conv1] features1 = Conv<pads = [1, 1, 1, 1]>(images, conv1_weight, conv1_bias)
    [relu1] active1 = Relu(features1)
    [pool1] pooled1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active1)
    [conv2] features2 = Conv<pads = [1, 1, 1, 1]>(pooled1, conv2_weight, conv2_bias)
    [relu2] active2 = Relu(features2)
    [pool2] pooled2 = GlobalAveragePool(active2)
    [flatten] flat = Flatten(pooled2)
    [classifier] logits = Gemm(flat, classifier_weight, classifier_bias)
    [softmax] probabilities = Softmax(logits)
}
"""
WEIGHTS = {
    "conv1_weight": (8, 1, 3, 3),
    "conv1_bias": (8,),
    "conv2_weight": (12, 8, 3, 3),
    "conv2_bias": (12,),
    "classifier_weight": (12, 10),
    "classifier_bias": (10,),
}


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    model = parser.parse_model(NETWORK)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.2, shape).astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "tiny_cnn.onnx")
    np.savez(folder / "tiny_cnn_inputs.npz", images=rng.random((4, 1, 16, 16), np.float32))


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
