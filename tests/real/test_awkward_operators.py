"""Operators at the sizes and values of real models, through the whole compiler."""

import numpy as np
import pytest

import dojoc
from dojoc.analysis.op_classes import classes_of
from dojoc.frontend.onnx import import_onnx
from dojoc.passes.fuse import fuse
from dojoc.passes.simplify import simplify
from tests.frontend.onnx.models import normal, parse, single
from tests.slow import slow

SMALL_SRAM = {"core.sram": "64KiB"}


def outputs(model, feeds):
    return list(dojoc.compile(model, overrides=SMALL_SRAM).run(feeds).values())


def fused(model):
    return fuse(simplify(import_onnx(model)), cores=354, sram_bytes=2**20)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("k", [1, 700, slow(30011)])
def test_top_k_of_an_axis_that_no_core_can_hold(k, dtype, largest):
    x = (normal(30011, 3) * 20).astype(np.int32).astype(dtype)  # With many ties
    if dtype is np.float32:  # One column ties with the padding throughout.
        x[:, 1], x[[5, 30010], 2] = -np.inf if largest else np.nan, np.nan
    else:
        x[:, 1] = np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    values, positions = outputs(*single("TopK", 18, [x, [k]], outputs=2, axis=0, largest=largest))
    keys = np.nan_to_num(x.astype(np.float64), nan=1e30, neginf=-1e30)
    expected = np.argsort(-keys if largest else keys, 0, kind="stable")[:k]
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 0))


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize(("shape", "axis"), [((2, 40001), 1), ((40001, 2), 0), ((2200001,), 0)])
def test_cumsum_of_an_axis_that_no_core_can_hold(shape, axis, reverse):
    x = (normal(*shape) * 100).astype(np.int64)
    expected = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    np.testing.assert_array_equal(outputs(*single("CumSum", 18, [x, axis], reverse=reverse))[0], expected)


@pytest.mark.parametrize(("dtype", "most"), [("int32", 100), ("int32", 2**12), ("int32", 2**30), ("int64", 2**28)])
def test_integer_products_are_exact_and_wrap(dtype, most):
    a, b = np.random.default_rng(0).integers(most // 2, most, (2, 40, 40)).astype(dtype)
    np.testing.assert_array_equal(outputs(*single("MatMul", 18, [a, -b], fed=2))[0], a @ -b, strict=True)


@pytest.mark.parametrize(
    ("equation", "shape"), [("ii->i", (500, 500)), ("ibi->b", (200, 3, 200)), ("iii->i", (50, 50, 50))]
)
def test_the_diagonal_of_a_tensor_that_no_core_can_hold(equation, shape):
    x = normal(*shape)
    np.testing.assert_allclose(outputs(*single("Einsum", 18, [x], equation=equation))[0], np.einsum(equation, x), 1e-4)


def test_clamps_take_one_instruction_a_side_and_keep_nan():
    text = "g (float[5] x) => (float[5] y) { a = Relu(x)  y = Clip(a, low, high) }"
    model = parse(text, low=np.float32(1), high=np.float32(6))
    assert [step.fn for op in fused(model).ops for step in op.body if step.args] == ["max", "max", "min"]
    (y,) = outputs(model, {"x": np.float32([np.nan, -np.inf, 0.5, 3, np.inf])})
    np.testing.assert_array_equal(y, [np.nan, 1, 1, 3, 6])


def test_the_planner_decides_once_for_all_steps_of_a_recurrence():
    def kinds(steps):
        model, _ = single("GRU", 18, [normal(steps, 2, 8), normal(1, 48, 8), normal(1, 48, 16)], ["", "h"])
        return len(set(classes_of(fused(model), {0: 1}).values()))

    assert kinds(40) == kinds(10)
