import pytest
import torch
from torch import nn

import dojoc
from dojoc.report.describe import describe
from dojoc.report.kinds import work_in_a_word
from dojort.dtypes import DType
from dojort.kernel.body import Step
from models.llama import prefill
from tests.report.examples import described

TINY = {"overrides": {"die.columns": 2, "die.rows": 2}, "strategy": "greedy", "weights": False}


def flops_by_kind(module, inputs):
    layers = describe(dojoc.compile(module, inputs, **TINY)).layers
    return {kind: sum(each.flops for each in layers if each.kind == kind) for kind in {each.kind for each in layers}}


def test_attention_is_told_from_the_projections_in_its_own_module():
    found = flops_by_kind(nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True), (torch.randn(2, 5, 16),))
    assert (found["attention"], found["norm"]) == (2 * 2 * (2 * 5 * 5 * 16), 0)
    assert (found["attention projection"], found["linear"]) == (4 * (2 * 10 * 16 * 16), 2 * (2 * 10 * 16 * 24))


def test_a_llama_has_the_kinds_of_a_transformer():
    assert set(flops_by_kind(*prefill("tiny"))) >= {"attention", "attention projection", "linear", "norm"}


def test_convolutions_pools_and_experts():
    parts = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 6, 1), nn.Flatten())
    parts.add_module("experts", nn.Sequential(nn.Linear(54, 5)))
    found = flops_by_kind(parts, (torch.randn(1, 3, 8, 8),))
    assert (found["convolution"], found["expert"]) == (2 * 36 * 27 * 4 + 2 * 9 * 4 * 6, 2 * 54 * 5)


@pytest.mark.parametrize("name", ["transformer", "three stages", "rdu transformer"])
def test_the_phases_add_up_to_the_step_and_hold_the_right_matmuls(name):
    program, description = described(name)
    summary = program.summary()
    assert sum(summary["seconds_by_phase"].values()) == pytest.approx(summary["step_seconds"], rel=1e-9, abs=0)
    dense = [each for each in description.layers if each.names[0] == "/encoder/layer.0/dense"]
    flops = {phase: sum(each.flops for each in dense if each.phase == phase) for phase in summary["seconds_by_phase"]}
    assert flops == {"forward": 2 * 24 * 64, "backward": 4 * 24 * 64, "update": 0}


def test_inference_is_all_forward_and_a_released_training_step_does_not_say():
    summary = described("hostile")[0].summary()
    assert summary["seconds_by_phase"] == {"forward": summary["step_seconds"], "backward": 0, "update": 0}
    program, description = described("training")
    assert program.summary()["seconds_by_phase"] is None and {layer.phase for layer in description.layers} == {""}


@pytest.mark.parametrize(
    ("functions", "word"),
    [
        ("load", "copy"),
        ("load exp", "elementwise"),
        ("load reduce_max dot", "product"),
        ("load scatter_add", "scatter"),
        ("load call", "user-defined"),
    ],
)
def test_an_op_is_named_after_its_work(functions, word):
    assert work_in_a_word([Step(function, DType.F32) for function in functions.split()]) == word
