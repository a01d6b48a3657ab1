"""The backend as ONNX's own tools, and its users, call it."""

import subprocess
import sys
import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper, numpy_helper

import dojoc
from dojoc import DojocError
from dojoc import onnx_backend as backend
from tests.frontend.onnx.models import normal, parse
from tests.machines import small

SMALL = {"overrides": small(3, 2)}


def dense():
    return parse("g (float[batch, 6] x) => (y, z) { y = MatMul(x, w) z = Neg(x) }", w=normal(6, 5))


def test_it_is_imported_on_first_use():
    script = "import sys, dojoc; assert 'onnx' not in sys.modules; assert dojoc.onnx_backend.supports_device('CPU')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_onnx_runs_the_module_as_a_backend():
    """The simple models lie in ONNX's own package. The others would be downloaded."""
    keywords = {"test_sequence_model1": {"rtol": 1e-4, **SMALL}}
    tests = onnx.backend.test.BackendTest(backend, __name__, keywords).test_cases["OnnxBackendSimpleModelTest"]
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(tests).run(result)
    assert not result.errors and not result.failures
    ran = result.testsRun - len(result.skipped)
    assert ran >= 15 and all("cuda" in t.id() or "strnorm" in t.id() or "gradient" in t.id() for t, _ in result.skipped)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x], lambda x: {"x": x}, lambda x: [numpy_helper.from_array(x)]]
)
def test_inputs_in_any_form_and_outputs_by_position_and_name(wrap):
    outputs = backend.run_model(dense(), wrap(normal(4, 6)), **SMALL)
    np.testing.assert_allclose(outputs[0], normal(4, 6) @ normal(6, 5), 1e-5, 1e-6)
    assert outputs["z"] is outputs.z is outputs[1]


def test_dimensions_bind_from_each_run_and_programs_are_reused():
    model = dense()
    prepared = backend.prepare(model, **SMALL)
    model.graph.ClearField("node")
    assert prepared.program is None
    programs = []
    for batch in (4, 7, 4):
        assert prepared.run([normal(batch, 6)]).y.shape == (batch, 5)
        programs.append(prepared.program)
    assert programs[0] is programs[2] is not programs[1]
    assert programs[1].summary()["flops"] == 2 * 7 * 6 * 5


def test_only_what_a_shape_needs_becomes_constant_and_each_value_gets_its_program():
    prepared = backend.prepare(parse("g (float[12] x, int64[2] to) => (y) { y = Reshape(x, to) }"), **SMALL)
    shape = np.array([3, 4])
    for rows in (3, 2, 3):
        shape[:] = rows, 12 // rows
        np.testing.assert_array_equal(prepared.run([normal(12) * rows, shape]).y, normal(12).reshape(shape) * rows)
    assert list(prepared.program.code.inputs) == ["x"]
    assert "given values of 'to'" in prepared.program.summary()["notes"][-1]


def test_an_input_with_an_initializer_may_be_left_out_or_given():
    prepared = backend.prepare(parse("g (float[3] w, float[3] x) => (y) { y = Add(x, w) }", w=normal(3)), **SMALL)
    x = np.ones(3, np.float32)
    for inputs, expected in [([x], x + normal(3)), ({"x": x, "w": x}, x + x), ({"x": x}, x + normal(3))]:
        np.testing.assert_array_equal(prepared.run(inputs).y, expected)


def test_sequences_and_optionals():
    text = """g (seq(float[n]) parts, float[2] x, optional(float[2]) maybe) => (longer, has, same) {
        y = Neg(x)  longer = SequenceInsert(parts, y)  has = OptionalHasElement(maybe)  same = Identity(maybe) }"""
    prepared = backend.prepare(parse(text), **SMALL)
    longer, has, same = prepared.run([[normal(1), normal(3)], normal(2), None])
    assert [part.tolist() for part in longer] == [normal(1).tolist(), normal(3).tolist(), (-normal(2)).tolist()]
    assert (has, same) == (False, None)
    longer, has, same = prepared.run([[], normal(2), normal(2)])
    assert (len(longer), has, same.tolist()) == (1, True, normal(2).tolist())
    with pytest.raises(DojocError, match="'parts' is a sequence"):
        dojoc.compile(parse(text))


def test_compile_keywords_reach_the_compiler():
    prepared = backend.prepare(dense(), "CPU:0", dims={"batch": 4}, precision="bf16", target="tpu-v2", slice=(1, 1))
    assert prepared.program.summary()["target"] == "tpu-v2"
    error = np.abs(prepared.run([normal(4, 6)]).y - normal(4, 6) @ normal(6, 5)).max()
    assert 1e-4 < error < 0.1


def test_training_advances_and_never_starts_again_unasked():
    prepared = backend.prepare(dense(), train="sgd", lr=0.1, loss="mse", **SMALL)
    first, second = (prepared.run([normal(4, 6), normal(4, 5)]).loss for _ in range(2))
    assert second < first
    with pytest.raises(DojocError, match="lose the training"):
        prepared.run([normal(2, 6), normal(2, 5)])


@pytest.mark.parametrize(
    ("op", "names", "inputs", "expected"),
    [
        ("Clip", ["x", "", "high"], [np.float32([1, 5]), np.float32(2)], [1, 2]),
        ("Clip", ["x", "", "high"], [np.float32([1, 5]), None, np.float32(2)], [1, 2]),
        ("Mul", ["x", "x"], [np.int32([3])], [9]),
        ("Mul", ["x", "x"], [np.int32([3]), np.int32([3])], [9]),
        ("Tile", ["x", "times"], {"x": np.int32([3]), "times": np.array([2])}, [3, 3]),
        ("SequenceLength", ["parts"], [[normal(1), normal(2)]], 2),
    ],
)
def test_run_node(op, names, inputs, expected):
    assert backend.run_node(helper.make_node(op, names, ["y"]), inputs, **SMALL).y.tolist() == expected


def test_run_node_reads_an_old_opset_by_its_own_meaning():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert backend.run_node(node, [x], opset_version=11, **SMALL).y.max() == 1 / 8
    assert backend.run_node(node, [x], **SMALL).y.max() == 1 / 4


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: backend.prepare(dense(), "CUDA"), "must be 'CPU'"),
        (lambda: backend.prepare(b"bytes"), "cannot prepare a bytes"),
        (lambda: backend.prepare(dense(), precison="bf16"), "did you mean 'precision'"),
        (lambda: backend.prepare(dense(), target="dojo-d2"), "unknown target"),
        (lambda: backend.prepare(dense(), dims={"bacth": 1}), "did you mean 'batch'"),
        (lambda: backend.prepare(parse("g (float[n] x) => (y) { y = local.Odd(x) }")), "local.Odd"),
        (lambda: backend.run_model(dense(), []), "'x' is missing"),
        (lambda: backend.run_model(dense(), [normal(1, 6)] * 2), "2 inputs were given, but it takes 1: x"),
        (lambda: backend.run_model(dense(), {"X": normal(1, 6)}), "did you mean 'x'"),
        (lambda: backend.run_model(dense(), [normal(1, 7)]), "'x' cannot have the shape 1x7.*batchx6"),
        (lambda: backend.run_model(dense(), [normal(1, 6)], dims={"batch": 2}), "'batch' is already 2"),
        (lambda: backend.run_model(dense(), [np.ones((1, 6), int)]), "'x' has the type int64"),
        (lambda: backend.run_model(dense(), [normal(1, 6)], weights=False), "no-weights"),
        (lambda: backend.run_node(helper.make_node("Neg", ["x"], ["y"]), []), "'x'"),
        (lambda: backend.run_node(helper.make_node("Identity", ["x"], ["y"]), [np.array(["a"])]), "string"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(DojocError, match=words):
        call()


@pytest.mark.parametrize("rows", ["2", "batch"])
def test_constants_fix_an_input_and_it_is_no_longer_fed(rows):
    model = parse(f"g (float[3] scale, float[{rows}, 3] x) => (y) {{ y = Mul(x, scale) }}")
    prepared, x = backend.prepare(model, constants={"scale": [1, 2, 3]}, **SMALL), normal(2, 3)
    np.testing.assert_allclose(prepared.run([x]).y, x * [1, 2, 3], 1e-6)
    with pytest.raises(DojocError, match="'scale' was fixed by constants="):
        prepared.run({"x": x, "scale": normal(3)})


@pytest.mark.parametrize("entry", [backend.prepare, dojoc.compile])
def test_an_expert_load_that_would_have_no_effect_is_refused(entry):
    with pytest.raises(DojocError, match=r"expert.load"):
        entry(dense(), dims={"batch": 2}, expert_load=2)


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_divisor_of_zero_is_refused(operator):
    prepared = backend.prepare(parse(f"g (int32[5] a, int32[5] b) => (y) {{ y = {operator}(a, b) }}"), **SMALL)
    a = np.arange(10, 15, dtype=np.int32)
    assert prepared.run([a, a - 9]).y.tolist() == (a // (a - 9) if operator == "Div" else a % (a - 9)).tolist()
    with pytest.raises(DojocError, match="divided by zero"):
        prepared.run([a, a - 14])
