"""Files written at format version 1 must keep opening whole. Never write them again: add a migration instead."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import dojoc
import dojort
from benchmarks import real_models
from dojort.mesh.instructions import Compute, walk
from models import MODELS
from tests.paths import ROOT

FILES = Path(__file__).parent / "version_1"
CNN = ROOT / "examples" / "tiny_cnn.onnx"
# Between them they meet most rules of the frontends and the passes, which decide the ops that a plan names.
PLANNED = {
    "minilm": (None, {"dims": real_models.dims("minilm")}),
    "resnet": (lambda: MODELS["resnet"](size="tiny"), {}),
    "decode": (lambda: MODELS["llama-decode"](size="tiny", layers=1), {}),
    "gpt": (lambda: MODELS["gpt"](size="tiny", layers=1, batch=2, loss=True), {"train": "adamw"}),
}


def compiled(name, **options):
    build, keywords = PLANNED[name]
    source = build() if build else [real_models.onnx_file(name)]
    return dojoc.compile(*source, precision="bf16", weights=False, **keywords, **options)


def decision(entry):
    return repr([entry[key] for key in ("layer", "sizes", "y", "x", "trips", "home", "weights")])


def test_a_program_in_mid_training_resumes():
    """Two replicas of two stages with two micro-batches, after one AdamW step. The losses are the next two steps'."""
    program = dojort.load(FILES / "step.dojo")
    with np.load(FILES / "step.npz") as arrays:
        feeds = {"input": arrays["input"], "labels": arrays["labels"]}
        np.testing.assert_array_equal(program.state_dict()["0.weight"], arrays["weight"])
        assert [program.run(feeds)["loss"] for _ in range(2)] == pytest.approx(arrays["losses"], rel=1e-5)
    assert program.summary()["plan"].items() >= {"replicas": 2, "stages": 2, "microbatches": 2}.items()


def test_a_target_and_a_plan_are_accepted():
    summary = dojoc.compile(CNN, target=FILES / "target.toml", plan=FILES / "plan.json").summary()
    assert (summary["cores"], summary["solver"]["status"]) == (11, "pinned")


@pytest.mark.parametrize("name", PLANNED)
@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_plan_still_pins_its_model(name, is_renamed):
    """The passes may come to fuse a few ops otherwise, but every matmul keeps its cuts."""
    plan = json.loads((FILES / f"{name}_plan.json").read_bytes())
    (stage,) = plan["stages"]
    if is_renamed:
        stage["ops"] = {f"#{number}": entry for number, entry in enumerate(stage["ops"].values())}
    before = Counter(map(decision, stage["ops"].values()))
    after = compiled(name, plan=plan).code.plan["stages"][0]["ops"].values()
    assert (before & Counter(map(decision, after))).total() > 0.8 * before.total()
    assert all(decision(entry) in before for entry in after if "dot" in entry["form"])


def test_outer_factors_and_nested_loops_keep_their_meaning():
    feeds = dict(np.load(CNN.with_name("tiny_cnn_inputs.npz")))
    pinned = dojoc.compile(CNN, target=FILES / "target.toml", plan=FILES / "loops.json")
    loaded = dojort.load(FILES / "loops.dojo")
    splits = [
        {each.split for each in walk(p.code.stages[0].instructions) if isinstance(each, Compute)}
        for p in (pinned, loaded)
    ]
    assert splits[0] == splits[1]
    for name, expected in dojoc.compile(CNN).run(feeds).items():
        np.testing.assert_allclose(loaded.run(feeds)[name], expected, rtol=1e-4, atol=1e-6)


def test_an_rdu_program_in_mid_training_resumes():
    """The same step, on two sockets."""
    program = dojort.load(FILES / "rdu_step.dojo")
    with np.load(FILES / "step.npz") as arrays:
        feeds = {"input": arrays["input"], "labels": arrays["labels"]}
        np.testing.assert_allclose(program.state_dict()["0.weight"], arrays["weight"], rtol=1e-5)
        assert [program.run(feeds)["loss"] for _ in range(2)] == pytest.approx(arrays["losses"], rel=1e-5)
    assert program.summary()["plan"]["replicas"] == 2


def test_an_rdu_target_and_plan_are_accepted():
    summary = dojoc.compile(CNN, target=FILES / "rdu_target.toml", plan=FILES / "rdu_plan.json").summary()
    assert (summary["cores"], summary["solver"]["status"]) == (24, "pinned")
