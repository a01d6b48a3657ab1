"""Division, remainders, signs and casts at the ends of each type, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import dojoc
from dojoc.check.ort import Session
from dojoc.frontend.onnx.files import open_model
from tests.frontend.onnx.models import parse, run, run_onnxruntime, single

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]


def extremes(name):
    if name in FLOATS:
        ends = np.finfo(name)
        plain = [0, -0.0, 1, -1, 0.5, -1.5, 2.5, 3, 127.9, -128.9, np.inf, -np.inf, np.nan]
        return np.array([ends.min, ends.max, ends.tiny, ends.smallest_subnormal, *plain], name)
    ends = np.iinfo(name)
    near = [ends.min, ends.min + 1, ends.max - 1, ends.max, ends.max // 2 + 1, 2**24 + 1, 2**53 + 1, *range(-3, 4)]
    return np.array([n for n in (range(-128, 256) if ends.bits == 8 else near) if ends.min <= n <= ends.max], name)


def code(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


@pytest.mark.parametrize("name", [*INTEGERS, *FLOATS])
def test_division_remainder_and_sign(name):
    a, b = (x.ravel() for x in np.meshgrid(extremes(name), extremes(name)))
    if name in INTEGERS:  # The processor traps on the others.
        defined = (b != 0) & ~((a == np.iinfo(name).min) & (b == -1) & (a.itemsize > 2))
        a, b = a[defined], b[defined]
    text = f"""g (float[{a.size}] a, float[{a.size}] b) => (quotient, rest, modulus, sign, third) {{
        quotient = Div(a, b)  rest = Mod <fmod = 1> (a, b)  modulus = Mod <fmod = {int(name in FLOATS)}> (a, b)
        third = Div(a, three)  sign = Sign(a) }}"""
    model, feeds = parse(text, three=np.array(3, name)), {"a": a, "b": b}
    for port in model.graph.input:
        port.type.tensor_type.elem_type = code(name)
    expected = run_onnxruntime(model, feeds)
    expected[3][a != a] = a[a != a]  # onnxruntime's sign of NaN is NaN in float32, but 0 in float16.
    results = dojoc.compile(model, overrides={"die.columns": 2, "die.rows": 1}).run(feeds)
    for got, want in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("source", [*INTEGERS, *FLOATS])
def test_casts(source):
    for target in [*INTEGERS, *FLOATS, "bool"]:
        x = extremes(source)
        if source in FLOATS and target in INTEGERS:  # Beyond the range, the result is undefined.
            x = x[(x.astype(float) > np.iinfo(target).min - 1) & (x.astype(float) < np.iinfo(target).max + 1)]
        model, feeds = single("Cast", 21, [x], to=code(target))
        np.testing.assert_array_equal(run(model, feeds)[0], run_onnxruntime(model, feeds)[0], target, strict=True)


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_casts_to_four_bits_round_to_nearest(name):
    x = np.array([0.4, 0.49999997, 0.5, 0.6, 1.5, 2.5, 6.7, -0.6, -1.5, -7.6], np.float32)
    model, feeds = single("Cast", 21, [x], to=code(getattr(ml_dtypes, name)))
    assert run(model, feeds)[0].tolist() == Session(open_model(model)).run(feeds)["y0"].tolist()


def test_check_hands_packed_integers_to_onnxruntime():
    x = np.array([[-8, 7, 1], [0, -1, 3], [2, 5, -4]], ml_dtypes.int4)
    model, feeds = single("DequantizeLinear", 21, [x, np.float32(0.5)])
    assert Session(open_model(model)).run(feeds)["y0"].tolist() == (x.astype(float) / 2).tolist()
