"""Small whole networks, in floats and as onnxruntime's own tools quantise them."""

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.frontend.onnx.models import normal, parse

_STATIC = {
    "qdq": {},
    "qdq per channel": {"per_channel": True, "activation_type": QuantType.QUInt8},
    "qdq 16-bit": {"activation_type": QuantType.QInt16, "op_types_to_quantize": ["MatMul"]},
    "operators": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
    },
}


def convolutional():
    text = """g (float[3, 3, 9, 9] x) => (float[3, 5] y) {
        [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  [relu] b = Relu(a)
        [second] c = Conv <pads = [1, 1, 1, 1]> (b, w2)  [skip] d = Add(b, c)  [gate] s = Sigmoid(d)
        [swish] e = Mul(d, s)  [pool] p = AveragePool <kernel_shape = [3, 3], strides = [2, 2]> (e)
        [join] j = Concat <axis = 1> (p, p)  [leak] k = LeakyRelu(j)
        [mean] f = GlobalAveragePool(k)  [flat] h = Flatten(f)  [mix] m = MatMul(h, w3)  [head] l = Gemm(m, w4, b4)
        [soft] y = Softmax(l) }"""
    shapes = {"w1": (7, 3, 3, 3), "b1": (7,), "w2": (7, 7, 3, 3), "w3": (14, 11), "w4": (11, 5), "b4": (5,)}
    model = parse(text, 21, **{name: normal(*shape) / 4 for name, shape in shapes.items()})
    del model.opset_import[1:]
    return model, {"x": normal(3, 3, 9, 9)}


def quantized(scheme, folder):
    """The model, which is also at `folder / "quantized.onnx"`, and its feeds."""
    model, feeds = convolutional()
    paths = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, paths[0])

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    if scheme == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=QuantType.QUInt8)
    else:
        quantization.quantize_static(*paths, Calibration(), **_STATIC[scheme])
    return onnx.load(paths[1]), feeds


def attention_block(dtype):
    kind = {np.float16: "float16", np.float32: "float"}[dtype]
    text = f"""g ({kind}[2, 7, 10] x) => ({kind}[2, 7, 10] y) {{
        n = LayerNormalization(x, gain)  q = MatMul(n, wq)  k = MatMul(n, wk)  t = Transpose <perm = [0, 2, 1]> (k)
        s = MatMul(q, t)  p = Softmax(s)  v = MatMul(p, n)  r = Add(x, v)
        u = MatMul(r, up)  a = Gelu(u)  d = MatMul(a, down)  y = Add(r, d) }}"""
    weights = {"gain": normal(10), "wq": normal(10, 6), "wk": normal(6, 10).T, "up": normal(10, 13)}
    weights = {name: (array / 3).astype(dtype) for name, array in (weights | {"down": normal(13, 10)}).items()}
    return parse(text, 20, **weights), {"x": normal(2, 7, 10).astype(dtype)}
