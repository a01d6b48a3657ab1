"""`check` on models that round: it excuses flipped roundings, and nothing else."""

import numpy as np
import onnx
import pytest

from dojoc.frontend.onnx.operators import quantization
from dojort import Program
from dojort.kernel import evaluate
from tests.cli.support import SMALL, fields, model, saved
from tests.frontend.onnx.models import single
from tests.onnx_backend.networks import quantized


@pytest.fixture
def flipping():
    """Sums that are all ties in exact arithmetic, so the order of their terms decides each rounding."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (40, 300))
    x[:, -1] += rng.integers(-9, 9, 40) + 0.5 - x.sum(axis=1)
    np.savez("in.npz", x=x.astype(np.float32))
    text = """g (float[40, 300] x) => (float[40, 3] y) {
        sum = MatMul(x, ones)  q = QuantizeLinear(sum, one, zero)
        d = DequantizeLinear(q, one, zero)  y = Mul(d, w) }"""
    weights = {"ones": np.ones((300, 1), np.float32), "one": np.float32(1), "zero": np.int8(0), "w": (3,)}
    onnx.save(model(text, **weights), "model.onnx", save_as_external_data=True)
    return "check", "model.onnx", "--inputs", "in.npz", *SMALL


def test_flipped_roundings_pass_with_their_measured_allowance(flipping):
    result = fields(*flipping)
    assert result["passed"] and 0.05 < result["errors"]["y"]["error"] <= result["tolerance"] < 0.3
    assert result["errors"]["between roundings"]["tolerance"] == 1e-4
    assert "rounds 1 tensors" in result["notes"][-1]


def test_a_fault_far_smaller_than_a_flip_fails(flipping, monkeypatch):
    centred = quantization._centred
    monkeypatch.setattr(quantization, "_centred", lambda *args: centred(*args) * 1.001)
    errors = fields(*flipping, status=1)["errors"]
    assert errors["between roundings"]["error"] == pytest.approx(1e-3, rel=0.01) and not errors["y"]["passed"]


def test_rounding_the_wrong_way_fails(flipping, monkeypatch):
    monkeypatch.setitem(evaluate._APPLIED, "round", np.floor)
    monkeypatch.setitem(evaluate._IN_PLACE, "round", np.floor)
    assert not fields(*flipping, status=1)["errors"]["between roundings"]["passed"]


def test_a_fault_in_the_program_that_gives_only_the_outputs_fails(flipping, monkeypatch):
    run = Program.run

    def faulty(self, feeds):
        outputs = run(self, feeds)
        return outputs if len(outputs) > 1 else {"y": outputs["y"] * 2}

    monkeypatch.setattr(Program, "run", faulty)
    errors = fields(*flipping, status=1)["errors"]
    assert errors["between roundings"]["passed"] and not errors["y"]["passed"]


@pytest.mark.parametrize("scheme", ["qdq", "operators", "dynamic"])
@pytest.mark.parametrize("steps", [1, 9])
def test_integer_results_may_be_one_step_off(scheme, steps, tmp_path, monkeypatch):
    """An operator that rounds within itself cannot be restarted there. One that only rounds must be exact."""
    quantized(scheme, tmp_path)
    exact = quantization.requantized
    if scheme == "operators":
        monkeypatch.setattr(quantization, "requantized", lambda *args: _lowered(exact(*args), steps))
    else:
        rounded = quantization._quantized
        monkeypatch.setattr(quantization, "_quantized", lambda x, *args: rounded(x - steps * (x.rank > 0), *args))
    is_excused = (scheme, steps) == ("operators", 1)
    result = fields("check", "quantized.onnx", *SMALL, "--strategy", "greedy", status=int(not is_excused))
    assert (
        result["errors"]["quantised results" if scheme == "operators" else "between roundings"]["passed"] is is_excused
    )


def _lowered(codes, steps):
    return codes.builder.apply("max", codes, steps) - steps


BYTES = np.random.default_rng(0).integers(0, 256, (2, 64, 64)).astype(np.uint8)
A, B, SCALE = BYTES[0], BYTES[1].view(np.int8), np.float32(0.01)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("MatMulInteger", [A, B]),
        ("MatMulInteger", [A, B, np.uint8(3), np.int8(-5)]),
        ("ConvInteger", [B.reshape(1, 64, 8, 8), A.reshape(16, 64, 2, 2)]),
        ("QLinearMatMul", [A, SCALE, np.uint8(3), B, SCALE, np.int8(0), np.float32(0.25), np.uint8(100)]),
        ("com.microsoft.QGemm", [A, SCALE, np.uint8(3), B, SCALE, np.int8(1)]),
        ("com.microsoft.MatMulIntegerToFloat", [A, B, SCALE, SCALE]),
        ("com.microsoft.DynamicQuantizeMatMul", [A.astype(np.float32), B, SCALE]),
    ],
)
def test_the_reference_does_not_saturate_products_of_mixed_sign(op, inputs):
    proto, feeds = single(op, 18, inputs)
    np.savez("in.npz", **feeds)
    assert fields("check", saved(proto), "--inputs", "in.npz", *SMALL)["max_error"] < 1e-6
