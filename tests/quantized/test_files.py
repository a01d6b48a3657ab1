"""The weights of quantised files stay at their real size."""

from copy import copy

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import dojoc
from tests.machines import small
from tests.rdu.support import SMALL

MACHINES = {
    "mesh": {"overrides": small(3, 2, core__sram=8192)},
    "torus": {"target": "tpu-v3", "slice": (2, 1)},
    "rdu": {"target": "sn10", "overrides": SMALL},
}


def model_of(nodes, x, **arrays):
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    is_integer = nodes[-1].op_type.endswith("Integer")
    result = helper.make_tensor_value_info("y", TensorProto.INT32 if is_integer else TensorProto.FLOAT, None)
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "quantised", [given], [result], constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), x


def floats(*shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(1).integers(limits.min, limits.max + 1, shape, np.int16).astype(dtype)


def dequantized(reader, x, w, s, z=None, reading=None, **attributes):
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "s", *["z"] * (z is not None)], ["real"], **attributes),
        helper.make_node(reader, ["real", "x"] if reader == "Gather" else ["x", "real"], ["y"], **(reading or {})),
    ]
    return model_of(nodes, x, w=w, s=s, **({} if z is None else {"z": z}))


def n_bits(k, n, bits=4, block=32, zeros=False):
    blocks = -(-k // block)
    arrays = {"w": codes(np.uint8, n, blocks, block * bits // 8), "s": floats(n * blocks)}
    arrays |= {"z": codes(np.uint8, n * -(-blocks * bits // 8))} if zeros else {}
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    return model_of(
        [helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **sizes)],
        floats(2, k),
        **arrays,
    )


def integers(operator, x, w, zeros=True, **attributes):
    arrays = {"w": w} | ({"xz": x.dtype.type(7), "wz": w.dtype.type(3)} if zeros else {})
    return model_of([helper.make_node(operator, ["x", *arrays], ["y"], **attributes)], x, **arrays)


INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4

# For a matrix of k x n weights: the model with its input, and the bytes that its file has for each weight
CASES = {
    "int8": lambda k, n: (dequantized("MatMul", floats(2, k), codes(np.int8, k, n), floats(n)), 1),
    "uint8 Gemm": lambda k, n: (
        dequantized("Gemm", floats(2, k), codes(np.uint8, n, k), floats(n), codes(np.uint8, n), {"transB": 1}, axis=0),
        1,
    ),
    "int8 Conv": lambda k, n: (
        dequantized(
            "Conv", floats(1, k // 4, 2, 2), codes(np.int8, n, k // 4, 2, 2), floats(), None, {"pads": [1] * 4}
        ),
        1,
    ),
    "fp8": lambda k, n: (
        dequantized("MatMul", floats(2, k), floats(k, n).astype(ml_dtypes.float8_e4m3fn), floats()),
        1,
    ),
    "int4": lambda k, n: (dequantized("MatMul", floats(2, k), codes(INT4, k, n), floats(n)), 0.5),
    "uint4 blocks": lambda k, n: (
        dequantized(
            "MatMul",
            floats(2, k),
            codes(UINT4, k, n),
            floats(k // 32, n),
            codes(UINT4, k // 32, n),
            axis=0,
            block_size=32,
        ),
        0.5 + 4.5 / 32,
    ),
    "MatMulNBits": lambda k, n: (n_bits(k, n), 0.5 + 4 / 32),
    "MatMulNBits zeros": lambda k, n: (n_bits(k, n, zeros=True), 0.5 + 4.5 / 32),
    "MatMulNBits of 8": lambda k, n: (n_bits(k, n, bits=8), 1 + 4 / 32),
    "MatMulInteger": lambda k, n: (integers("MatMulInteger", codes(np.uint8, 2, k), codes(np.uint8, k, n)), 1),
}
AWKWARD = {
    "a short last block": lambda: n_bits(72, 5),
    "odd lengths": lambda: dequantized("MatMul", floats(2, 9), codes(INT4, 9, 7), floats(7)),
    "an odd depth": lambda: dequantized("MatMul", floats(2, 9), codes(INT4, 9, 6), floats(6)),
    "a table": lambda: dequantized("Gather", np.array([[3, 0, 9]]), codes(INT4, 10, 8), floats(10), axis=0),
    "padded integers": lambda: integers(
        "ConvInteger", codes(np.uint8, 1, 3, 5, 5), codes(np.uint8, 4, 3, 3, 3), pads=[1] * 4
    ),
}


def expected(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("case", [*CASES, *AWKWARD])
def test_values(case, machine):
    model, x = CASES[case](128, 24)[0] if case in CASES else AWKWARD[case]()
    right = expected(model, x)
    result = dojoc.compile(model, **MACHINES[machine]).run({"x": x})["y"]
    np.testing.assert_allclose(result, right, atol=1e-5 * np.abs(right).max() * (right.dtype.kind == "f"))


@pytest.mark.parametrize("case", CASES)
def test_weights_are_moved_and_saved_at_their_real_size(case, tmp_path):
    (model, _), size = CASES[case](1024, 512)
    program = dojoc.compile(model, overrides=small(2, 1, core__sram=65536, dram__bandwidth="10MB/s"))
    program.save(tmp_path / "model.dojo")
    assert (tmp_path / "model.dojo").stat().st_size == pytest.approx(size * 1024 * 512, rel=0.05)
    assert 0.7 < program.summary()["dram_bytes"] / (size * 1024 * 512) < 1.15


@pytest.mark.parametrize("case", ["MatMulNBits zeros", "uint4 blocks", "int8"])
def test_each_of_many_layers_keeps_its_own_codes(case, tmp_path):
    (layer, x), size = CASES[case](256, 256)
    nodes, arrays, rng = [], {}, np.random.default_rng(2)
    for number in range(8):
        names = {"x": f"h{number - 1}" if number else "x"}
        for node in layer.graph.node:
            nodes.append(copy(node))
            nodes[-1].input[:] = [names.get(name, f"{name}{number}") for name in node.input]
            nodes[-1].output[:] = [f"{name}{number}" for name in node.output]
        nodes.append(helper.make_node("Softsign", [f"y{number}"], [f"h{number}" if number < 7 else "y"]))
        arrays |= {f"{a.name}{number}": rng.permutation(numpy_helper.to_array(a)) for a in layer.graph.initializer}
    model, _ = model_of(nodes, x, **{name: a / 1024 if name[0] == "s" else a for name, a in arrays.items()})
    program = dojoc.compile(model, overrides=small(2, 1), dump_ir=tmp_path)
    np.testing.assert_allclose(program.run({"x": x})["y"], expected(model, x), atol=1e-4)
    assert "\nrepeat " in next(tmp_path.glob("*pack_codes.txt")).read_text()
    program.save(tmp_path / "model.dojo")
    assert (tmp_path / "model.dojo").stat().st_size == pytest.approx(8 * size * 256**2, rel=0.05)
