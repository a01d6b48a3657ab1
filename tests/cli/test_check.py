from pathlib import Path

import numpy as np
import pytest

from dojoc.check.compare import compare
from dojoc.check.inputs import seeded_inputs
from dojoc.frontend.onnx import import_onnx
from dojort import Program
from tests.cli.support import SMALL, dense, dojoc, embedding, fields, model, refusal, saved
from tests.slow import slow

NETWORK = """
import torch
from torch import nn

def make(width=8, dropout=0.0):
    print("building")
    torch.manual_seed(0)
    layers = nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Tanh(), nn.Linear(width, 3)
    return nn.Sequential(*layers), (torch.randn(5, 6),)
"""


@pytest.fixture
def network():
    Path("net.py").write_text(NETWORK)
    return "net.py:make"


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-4), ("bf16", 1e-4, 5e-2)])
def test_agrees_with_onnxruntime(precision, least, most):
    result = fields("check", saved(dense()), *SMALL, "--precision", precision)
    assert result["passed"] and result["step_seconds"] > 0
    assert least <= result["errors"]["y"]["error"] <= most == result["tolerance"]


def test_a_wrong_result_fails(monkeypatch):
    run = Program.run
    monkeypatch.setattr(Program, "run", lambda self, feeds: {"y": run(self, feeds)["y"] * np.float32(1.0002)})
    assert fields("check", saved(dense()), *SMALL, status=1)["passed"] is False
    assert "DISAGREES" in dojoc("check", "model.onnx", *SMALL, status=1).stdout


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        ([100.0, 0.009], [100.0, 0.0], True),
        ([100.0, 0.011], [100.0, 0.0], False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([1.0, 1.0], [np.nan, 1.0], False),
        ([-np.inf], [np.inf], False),
        ([1e-9], [0.0], False),
        ([2**60 + 1], [2**60], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
    ],
)
def test_comparison(actual, expected, passed):
    assert compare("y", np.array(actual), np.array(expected), 1e-4).passed is passed


def test_seeded_inputs_follow_the_graph():
    text = """g (int64[4, 64] a, int64[4, 64] b, int64[4, 64] c) => (float[4, 64] y) {
        p = Gather(wide, a)  q = Gather(narrow, b)  kept = Cast<to = 1>(c)  s = Add(p, q)  y = Mul(s, kept) }"""
    feeds = next(seeded_inputs(import_onnx(model(text, wide=(1000,), narrow=(3,)))))
    assert feeds["a"].min() >= 0 and 900 < feeds["a"].max() < 1000
    assert set(feeds["b"].flat) == {0, 1, 2}
    assert set(feeds["c"].flat) == {0, 1} and feeds["c"][:, 0].all()


@pytest.mark.parametrize(
    "text",
    [
        "g (int64[99] i) => (float[99] y) { j = Add(i, two)  y = Gather(table, j) }",
        "g (float[9] x) => (float[9] y) { y = Log(x) }",
        "g (int32[9] a, int32[9] b) => (int32[9] y) { y = Div(a, b) }",
        "g (float16[9] x, bool s) => (bfloat16[9] y, bool t) { y = Cast<to = 16>(x)  t = Not(s) }",
    ],
)
def test_finds_valid_inputs(text):
    result = fields("check", saved(model(text, two=np.array(2), table=(8,))), *SMALL)
    assert result["passed"] and "NaN" not in result["errors"]["y"]["detail"]


def test_given_inputs_are_used():
    np.savez("in.npz", ids=np.full((2, 8), 11))
    assert "11 is out of range" in refusal("check", saved(embedding()), *SMALL, "--inputs", "in.npz")


def test_models_that_cannot_be_checked(network):
    assert "random" in refusal("check", saved(model("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")))
    assert "random" in refusal("check", network, "--arg", "dropout=0.5")
    future = dense()
    future.ir_version = 99
    assert "onnxruntime refuses" in refusal("check", saved(future))


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_onnx_training_compares_the_loss(loss):
    result = fields("check", saved(dense()), *SMALL, "--train", "sgd", "--loss", loss)
    assert result["passed"] and list(result["errors"]) == ["loss"]


def test_the_class_axis_reaches_the_program_and_the_reference():
    Path("tagger.py").write_text("import torch\ndef make(): return torch.nn.Conv1d(2, 4, 1), torch.randn(2, 2, 4)")
    command = ("check", "tagger.py:make", *SMALL, "--train", "sgd")
    assert "ambiguous" in refusal(*command, "--loss", "cross-entropy")
    dojoc(*command, "--loss", "mse", "--class-axis", "1", status=2)
    assert fields(*command, "--loss", "cross-entropy", "--class-axis", "1")["passed"]


def test_an_exported_graph_is_not_called_eager(network):
    import torch

    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "relu.pt2")
    assert fields("check", "relu.pt2", *SMALL)["reference"] == "the exported graph in PyTorch"
    assert fields("check", network, *SMALL)["reference"] == "eager PyTorch"


@pytest.mark.parametrize("machine", [SMALL, ("-t", "sn10")])
def test_the_summary_says_when_dropout_is_on(network, machine):
    for rate, is_noted in ((0.5, True), (0.0, False)):
        notes = fields("compile", network, *machine, "--arg", f"dropout={rate}", "--no-weights")["notes"]
        assert any("dropout" in note for note in notes) == is_noted


def test_pytorch_uses_its_examples_and_prints_elsewhere(network):
    result = fields("check", network, *SMALL, "--arg", "width=4")
    assert (result["passed"], result["inputs"], result["flops"]) == (True, "example", 2 * 5 * (6 * 4 + 4 * 3))


@pytest.mark.parametrize(
    "flags", ["--train adamw --loss cross-entropy", slow("--train sgd --loss mse --momentum 0.9 --weight-decay 0.1")]
)
def test_pytorch_training_compares_the_step(network, flags, monkeypatch):
    result = fields("check", network, *SMALL, *flags.split())
    assert result["passed"] and list(result["errors"]) == ["loss", "weights", "buffers"]

    run = Program.run
    monkeypatch.setattr(Program, "run", lambda self, feeds: run(self, {**feeds, "lr": feeds["lr"] * 1.01}))
    errors = fields("check", network, *SMALL, *flags.split(), status=1)["errors"]
    assert errors["loss"]["passed"] and not errors["weights"]["passed"]


def test_a_disagreement_after_rounding_in_pytorch_says_that_it_may_be_no_fault():
    Path("net.py").write_text("""
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return (x * 1000).round()
def make():
    return Net(), (torch.full((64,), 0.000501),)
""")
    assert "rounds to whole" not in dojoc("check", "net.py:make", *SMALL).stdout
    assert "rounds to whole numbers" in dojoc("check", "net.py:make", *SMALL, "--precision", "bf16", status=1).stdout
