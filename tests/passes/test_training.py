from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify
from dojoc.passes.fuse import fuse
from dojoc.passes.precision import to_bf16
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from dojort.dtypes import DType, convert
from dojort.errors import InputError, ModelError, OptionError
from tests.ir.autodiff.gradients import normal

WEIGHTS = {"tied": normal(4, 4), "bias": normal(4), "frozen": normal(4, seed=3), "unused": normal(2)}


def model(shape, dtype=DType.F64, input_name="x", read=WEIGHTS.__getitem__):
    builder = Builder()
    x = builder.input(input_name, shape, dtype)
    w = {
        name: builder.weight(name, array.shape, dtype, lambda name=name: read(name), trainable=name != "frozen")
        for name, array in WEIGHTS.items()
    }
    calls = builder.state("calls", (), DType.I64, lambda: np.array(0))
    builder.update(calls, calls + 1)
    with builder.layer("hidden"):
        hidden = ops.apply("tanh", ops.matmul(x, w["tied"]) + w["bias"]) * w["frozen"]
    with builder.layer("head"):
        y = ops.matmul(hidden, ops.transpose(w["tied"], (1, 0)))
    keys = {name: tensor.value for name, tensor in w.items()}
    return replace(builder.finish({"y": y}), state_dict={**keys, "head": keys["tied"]})


def follow_eager(step, make_optimizer, eager_loss, x, labels, rates=(None,) * 5):
    verify(step)
    w = {name: torch.tensor(array, requires_grad=name != "frozen") for name, array in WEIGHTS.items()}
    optimizer, state = make_optimizer(list(w.values())), {}
    for rate in rates:
        feeds = {"x": x, "labels": labels}
        if rate is not None:
            feeds["lr"] = optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        y = (torch.tanh(torch.tensor(x) @ w["tied"] + w["bias"]) * w["frozen"]) @ w["tied"].T
        loss = eager_loss(y, torch.tensor(labels))
        loss.backward()
        optimizer.step()
        found = interpret(step, feeds, state)
        assert list(found) == ["loss"] and found["loss"].shape == ()
        assert found["loss"] == pytest.approx(loss.item(), rel=1e-6)
    for name in ("tied", "bias", "unused"):
        # Only the learning rate is float32.
        np.testing.assert_allclose(state[name] - WEIGHTS[name], w[name].detach().numpy() - WEIGHTS[name], rtol=1e-5)
    assert state["calls"] == len(rates) and "frozen" not in state


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
        ("adamw", {}),
        ("adamw", {"lr": 0.1, "weight_decay": 0.0}),
    ],
)
def test_optimizers_follow_pytorch(name, options):
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name]
    step = simplify(training_step(simplify(model((3, 4))), name, loss="mse", **options))
    follow_eager(step, lambda weights: optimizer(weights, **options), F.mse_loss, normal(3, 4), normal(3, 4, seed=5))


def test_the_learning_rate_changes_between_steps():
    step = training_step(model((3, 4)), "adamw", loss="mse")
    follow_eager(step, torch.optim.AdamW, F.mse_loss, normal(3, 4), normal(3, 4, seed=5), [0.1, 0.0, 0.03])


@pytest.mark.parametrize(("shape", "axis"), [((6, 4), 1), ((2, 5, 4), 2), ((2, 3, 5, 4), 1)])
def test_cross_entropy(shape, axis):
    labels = np.random.default_rng(0).integers(0, shape[axis], np.delete(shape, axis))
    labels.flat[1] = -100
    step = training_step(model(shape), "sgd", loss="cross-entropy")
    follow_eager(step, torch.optim.SGD, lambda y, to: F.cross_entropy(y.movedim(axis, 1), to), normal(*shape), labels)


@pytest.mark.parametrize(("shape", "axis"), [((2, 4, 4), 1), ((2, 4, 4), -1), ((2, 4, 4, 4), 3)])
def test_an_ambiguous_class_axis_must_be_given(shape, axis):
    with pytest.raises(OptionError, match="ambiguous: give --class-axis"):
        training_step(model(shape), "sgd", loss="cross-entropy")
    with pytest.raises(OptionError, match="--class-axis 4 is no axis"):
        training_step(model(shape), "sgd", loss="cross-entropy", class_axis=4)
    labels = np.random.default_rng(0).integers(0, 4, shape[:-1])
    step = training_step(model(shape), "sgd", loss="cross-entropy", class_axis=axis)
    follow_eager(step, torch.optim.SGD, lambda y, to: F.cross_entropy(y.movedim(axis, 1), to), normal(*shape), labels)


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_that_names_no_class_is_refused(label):
    step = simplify(training_step(model((2, 4)), "sgd", loss="cross-entropy"))
    with pytest.raises(InputError, match=f"{label} is out of range"):
        interpret(step, {"x": normal(2, 4), "labels": np.array([0, label])})


def test_narrow_weights_have_float32_masters():
    step = training_step(model((3, 4), DType.BF16), "sgd", lr=1e-5, loss="mse")
    verify(step)
    assert step.state_dict["head"] == step.state_dict["tied"] and step.state_dict["tied"].dtype == DType.F32
    assert step.state_dict["tied"] in [item.value for item in step.state]
    state = {}
    interpret(step, {"x": normal(3, 4), "labels": normal(3, 4, seed=5)}, state)
    start = convert(WEIGHTS["tied"], DType.BF16)
    assert (state["tied"] != start).all() and (convert(state["tied"], DType.BF16) == start).all()


def test_no_weight_is_read_and_no_needless_gradient_is_built():
    forward = model((3, 4), read=lambda name: pytest.fail(f"read {name}"))
    step = training_step(forward, "adamw", loss="mse")
    assert [op.layers for op in step.ops if op.has_dot] == [("hidden",), *[("head",)] * 3, ("hidden",)]
    assert not any(item.value.name.startswith("unused.") for item in step.state)


@pytest.mark.parametrize(
    ("input_name", "options", "error", "message"),
    [
        ("x", {}, ModelError, "--loss cross-entropy"),
        ("lr", {"loss": "mse"}, ModelError, "adds an input 'lr'"),
        ("labels", {"loss": "mse"}, ModelError, "leave out --loss"),
        ("x", {"loss": "mse", "momentum": 0.9}, OptionError, "only to --train sgd"),
    ],
)
def test_refusals(input_name, options, error, message):
    with pytest.raises(error, match=message):
        training_step(model((3, 4), input_name=input_name), "adamw", **options)


def test_a_models_own_loss():
    builder = Builder()
    weight = builder.weight("w", (1,), DType.F32, lambda: np.array([3.0]), trainable=True)
    state = {}
    found = interpret(training_step(builder.finish({"y": weight * weight}), "sgd", lr=0.25), {}, state)
    assert (found["loss"].tolist(), state["w"].tolist()) == (9, [1.5])
    with pytest.raises(ModelError, match="nothing to train"):
        training_step(builder.finish({"y": ops.detach(weight)}), "sgd")


def test_a_weight_is_updated_after_its_last_use_and_before_earlier_layers_gradients():
    builder = Builder()
    x = builder.input("x", (3, 4), DType.F32)
    for at in range(3):
        with builder.layer(f"layer{at}"):
            x = ops.matmul(x, builder.weight(f"w{at}", (4, 4), DType.F32, lambda: normal(4, 4), trainable=True))
    step = training_step(builder.finish({"y": x}), "adamw", loss="mse")
    names = [op.label for op in step.ops if op.has_dot or op.result in step.results]
    assert names[names.index("loss") + 1 :] == [
        *["layer2"] * 2 + ["w2"] * 3,
        *["layer1"] * 2 + ["w1"] * 3,
        *["layer0"] * 1 + ["w0"] * 3,
    ]


@pytest.mark.parametrize("window", [None, ops.Window(2, 2), ops.Window(3, 2, 1, 1, 1)])
def test_a_maximum_still_finds_its_element_after_fusion_and_rounding(window):
    builder = Builder()
    weight = builder.weight("x", (4, 12), DType.F32, lambda: normal(4, 12), trainable=True)
    x = weight * 1.5 + builder.input("shift", (4, 12), DType.F32)
    largest = ops.pool(x, "max", [window]) if window else ops.reduce(x, "max", [1], keepdims=True)
    step = training_step(simplify(builder.finish({"y": ops.reduce(largest, "add", [0, 1])})), "sgd", lr=1)
    state = {}
    interpret(to_bf16(fuse(simplify(step), 4, 1 << 20)), {"shift": normal(4, 12, seed=2)}, state)
    assert (normal(4, 12) - state["x"]).sum() == pytest.approx(1.5 * largest.size)
