import pytest
import torch

from dojort.mesh.instructions import Loop
from models import MODELS
from tests.slow import slow, slow_among
from tests.training import workloads
from tests.training.eager import ADAMW, SGD, SMALL, assert_follows_eager, assert_matches_eager, train_eagerly


@pytest.mark.parametrize(
    ("build", "optimizer", "strategy"),
    [
        (workloads.gpt, SGD, "greedy"),
        slow(workloads.gpt, ADAMW, "auto"),
        (workloads.resnet, SGD, "auto"),
        (workloads.resnet, ADAMW, "greedy"),
    ],
)
def test_twenty_steps(build, optimizer, strategy):
    module, batches = build(20)
    state = assert_follows_eager(module, batches, overrides=SMALL, strategy=strategy, **optimizer).state_dict()
    assert (state["unused.weight"] == module.unused.weight.detach().numpy()).all()


@pytest.mark.parametrize(("build", "optimizer"), [(workloads.gpt, ADAMW), (workloads.resnet, SGD)])
def test_state_in_dram_and_ops_in_loops(build, optimizer):
    overrides = {"die.columns": 2, "die.rows": 2, "core.sram": "3KiB"}
    module, batches = build(3, batch=2)
    (stage,) = assert_follows_eager(module, batches, overrides=overrides, strategy="greedy", **optimizer).code.stages
    assert any(home.buffer.space == "dram" for home in stage.state.values())
    assert any(isinstance(instruction, Loop) for instruction in stage.instructions)


@pytest.mark.parametrize(("build", "strategy"), [(workloads.gpt, "greedy"), (workloads.resnet, "data")])
def test_across_dies(build, strategy):
    machine = {"target": "dojo-tile", "slice": (2, 2), "overrides": {"die.columns": 2, "die.rows": 1}}
    program = assert_follows_eager(*build(20), strategy=strategy, **machine, **SGD)
    assert program.summary()["cores_used"] > 4


@pytest.mark.parametrize(
    "name", slow_among([name for name in MODELS if name != "moe"], "autolabel", "occupancy", "resnet", "llama-prefill")
)
def test_every_model(name):
    shallow = {"layers": 1} if name in ("gpt", "bert", "llama-prefill", "llama-decode") else {}
    module, batches = workloads.tiny(name, 2, batch=3, **shallow)
    assert_follows_eager(module, batches, overrides=SMALL, strategy="greedy", train="sgd", lr=0.2)


@pytest.mark.parametrize("optimizer", [slow(SGD), ADAMW], ids=["sgd", "adamw"])
def test_the_learning_rate_changes_per_step(optimizer):
    assert_follows_eager(*workloads.tiny("mlp", 4), rates=[0.1, 0.0, 0.03, 0.2], overrides=SMALL, **optimizer)


@pytest.mark.parametrize("wrong", [{"momentum": 0.8}, {"lr": 0.021}, {"weight_decay": 0.0}])
def test_the_comparison_notices_a_slightly_wrong_optimizer(wrong):
    module, batches = workloads.tiny("mlp", 20)
    losses, state = train_eagerly(module, batches, torch.float32, **SGD | wrong)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_eager(losses, state, module, batches, **SGD)
