import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dojoc
import dojort
from tests.cli.support import model
from tests.slow import slow
from tests.training import workloads
from tests.training.eager import ADAMW, SGD, SMALL, assert_matches_eager, feeds, train_eagerly


def assert_same_state(program, other):
    np.testing.assert_equal(program.state_dict(), other.state_dict())


@pytest.mark.parametrize("precision", [slow("fp32"), "cfp8"])
def test_a_saved_program_resumes_bit_for_bit_with_dropout(tmp_path, precision):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 3))
    x = torch.randn(8, 6)
    batch = {"input": x.numpy(), "labels": np.arange(8) % 3}
    program = dojoc.compile(module, (x,), overrides=SMALL, loss="cross-entropy", precision=precision, **ADAMW)
    frozen = [program.run(batch | {"lr": 0.0})["loss"] for _ in range(2)]
    assert frozen[0] != frozen[1], "each step draws a new mask"
    path = tmp_path / "step.dojo"
    program.save(path)
    for _ in range(3):
        resumed = dojort.load(path)
        assert resumed.run(batch)["loss"] == program.run(batch)["loss"]
        assert_same_state(resumed, program)
        resumed.save(path)


@pytest.mark.parametrize("steps_before", [slow(0), 1])
def test_a_refused_step_changes_no_state(tmp_path, steps_before):
    module, [batch] = workloads.tiny("mlp", 1)
    good = feeds(module, batch)
    program = dojoc.compile(module, batch, overrides=SMALL, **ADAMW)
    for _ in range(steps_before):
        program.run(good)
    program.save(tmp_path / "step.dojo")
    untouched = dojort.load(tmp_path / "step.dojo")
    for bad in ({"labels": good["labels"] + 5}, {"x": good["x"][1:]}, {"rate": 0.1}):
        with pytest.raises(dojoc.DojocError):
            program.run(good | bad)
    for _ in range(2):  # The moments and the step count show only in later weights.
        assert_same_state(program, untouched)
        assert program.run(good)["loss"] == untouched.run(good)["loss"]


class Twin(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.w, self.b, self.v = (nn.Parameter(torch.randn(shape) / 2) for shape in [(6, 7), (7,), (7, 5)])
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(torch.tanh(x @ self.w + self.b) @ self.v, labels)


@pytest.mark.parametrize("loss", ["cross-entropy", "mse"])
def test_onnx_models_train(loss):
    torch.manual_seed(0)
    twin = Twin(F.mse_loss if loss == "mse" else F.cross_entropy)
    text = "g (float[9, 6] x) => (float[9, 5] y) { h = Gemm(x, w, b) t = Tanh(h) y = MatMul(t, v) }"
    proto = model(text, **{key: tensor.numpy() for key, tensor in twin.state_dict().items()})
    program = dojoc.compile(proto, overrides=SMALL, loss=loss, **SGD)
    batches = [(torch.randn(9, 6), torch.randn(9, 5) if loss == "mse" else torch.randint(5, (9,))) for _ in range(10)]
    losses = [program.run(feeds(twin, batch))["loss"] for batch in batches]
    assert_matches_eager(losses, program.state_dict(), twin, batches, **SGD)


@pytest.mark.parametrize("precision", ["bf16", slow("cfp8")])
def test_master_weights_keep_updates_that_a_narrow_weight_would_lose(precision):
    module, batches = workloads.tiny("mlp", 3, batch=32)
    program = dojoc.compile(module, batches[0], overrides=SMALL, precision=precision, train="sgd", lr=1e-4)
    losses = [program.run(feeds(module, batch))["loss"] for batch in batches]
    exact_losses, exact = train_eagerly(module, batches, torch.float64, train="sgd", lr=1e-4)
    assert 1e-6 < np.abs(losses - exact_losses).max() < 0.02
    for key, weight in program.state_dict().items():
        start = module.state_dict()[key].numpy()
        moved, expected = weight - start, exact[key] - start
        assert weight.dtype == np.float32
        assert np.abs(expected).max() < np.abs(start).max() / 2**10
        assert np.linalg.norm(moved - expected) < 0.3 * np.linalg.norm(expected)


def test_the_state_of_a_narrow_step_loads_into_its_module():
    module, x = nn.Sequential(nn.Linear(6, 16).requires_grad_(False), nn.Linear(16, 3)), torch.randn(8, 6)
    program = dojoc.compile(module, (x,), overrides=SMALL, loss="cross-entropy", precision="bf16", **SGD)
    state = {key: torch.from_numpy(array) for key, array in program.state_dict().items()}
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=2**-8, atol=0)


def test_a_step_has_three_times_the_forward_flops():
    module, [batch] = workloads.gpt(1)
    options = {"overrides": SMALL, "strategy": "greedy", "weights": False}
    forward = dojoc.compile(module, batch, **options).summary()["flops"]
    assert dojoc.compile(module, batch, train="sgd", **options).summary()["flops"] == 3 * forward > 0


@pytest.mark.parametrize(("name", "value"), [("train", "lion"), ("loss", "hinge"), ("lr", -1), ("momentum", np.inf)])
def test_a_bad_setting_is_refused_before_the_model_is_read(name, value):
    with pytest.raises(dojoc.DojocError, match=f"^{name}: Input should"):
        dojoc.compile("absent.onnx", **{"train": "sgd", name: value})
