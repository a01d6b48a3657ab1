"""Whole models of the kinds that the node suite has only in pieces, against onnxruntime."""

import numpy as np
import pytest

from dojoc import onnx_backend
from tests.frontend.onnx.models import normal, parse, run_onnxruntime, single
from tests.machines import small
from tests.onnx_backend.networks import attention_block, quantized


def assert_agrees(model, feeds, tolerance=1e-5):
    prepared = onnx_backend.prepare(model, overrides=small(4, 4, [[1, 2]]), strategy="greedy")
    for got, want in zip(prepared.run(feeds), run_onnxruntime(model, feeds), strict=True):
        assert np.ptp(want) > 0
        np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max(), strict=True)
    assert prepared.program.summary()["cores_used"] > 1


@pytest.mark.parametrize("scheme", ["qdq", "qdq per channel", "qdq 16-bit", "operators", "dynamic"])
def test_quantized_by_onnxruntime(scheme, tmp_path):
    model, feeds = quantized(scheme, tmp_path)
    assert any("Quantize" in node.op_type for node in model.graph.node)
    assert_agrees(model, feeds, 1e-4)


def test_half_precision():
    assert_agrees(*attention_block(np.float16), 3e-3)


def test_half_precision_softmax_over_more_classes_than_float16_can_count():
    model, feeds = single("Softmax", 18, [np.zeros((1, 70_000), np.float16)])
    assert (onnx_backend.run_model(model, feeds)[0] == np.float16(1 / 70_000)).all()


@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
def test_recurrent_in_both_directions_over_rows_of_unequal_length(op, gates, outputs):
    weights = [normal(2, gates * 7, 5) / 2, normal(2, gates * 7, 7) / 2, normal(2, gates * 14)]
    inputs = [normal(4, 3, 5), *weights, np.int32([4, 1, 3]), normal(2, 3, 7)]
    assert_agrees(*single(op, 18, inputs, outputs, hidden_size=7, direction="bidirectional"))


@pytest.mark.parametrize("rows", [3, 7])
def test_a_branch_on_a_shape_within_a_counted_loop(rows):
    text = """g (float[rows, 5] x) => (float[rows, 5] last, float[4, rows, 5] all) {
        n = Size(x)  many = Greater(n, twenty)
        last, all = Loop(count, "", x) <body = b (int64 i, bool go, float[rows, 5] h)
            => (bool on, float[rows, 5] next, float[rows, 5] kept) {
            on = Identity(go)  p = MatMul(h, w)  step = Cast <to = 1> (i)
            next = If(many) <then_branch = t () => (float[rows, 5] a) { a = Tanh(p) },
                             else_branch = e () => (float[rows, 5] b) { b = Sin(p) }>
            kept = Add(next, step)
        }>
    }"""
    assert_agrees(parse(text, w=normal(5, 5), count=np.array(4), twenty=np.array(20)), {"x": normal(rows, 5)})


def test_a_loop_that_a_computed_condition_ends():
    text = """g (float[7] x) => (float[7] y) {
        y = Loop(most, yes, x) <body = b (int64 i, bool go, float[7] h) => (bool on, float[7] next) {
            on = Less(i, two)  next = Add(h, h) }> }"""
    assert_agrees(parse(text, most=np.array(2**63 - 1), yes=np.array(True), two=np.array(2)), {"x": normal(7)})
