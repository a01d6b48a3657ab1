"""Independent branches run side by side, on regions of their own."""

import numpy as np
import pytest
import torch
from torch import nn

import dojoc
from dojort.checked import run_checked
from tests.training.eager import ADAMW, assert_follows_eager, feeds

MESH = {"overrides": {"die.columns": 4, "die.rows": 6, "dram.latency": "20ns"}}
TORUS = {"target": "tpu-v3", "overrides": {"tile.columns": 2, "tile.rows": 3}}


class Towers(nn.Module):
    def __init__(self, width, depths):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(width, width), nn.Tanh())))
            for depth in depths
        )
        self.head = nn.Linear(2 * width, 3)

    def forward(self, a, b):
        return self.head(torch.cat([self.left(a), self.right(b)], 1)).square().mean()


def towers(batch, width, depths=(4, 3)):
    torch.manual_seed(0)
    return Towers(width, depths), [(torch.randn(batch, width), torch.randn(batch, width)) for _ in range(2)]


@pytest.mark.parametrize(
    ("machine", "shape"),
    [(MESH, {"replicas": 2, "stages": 2, "microbatches": 2}), (TORUS, {"replicas": 1, "stages": 3, "microbatches": 1})],
)
def test_towers_side_by_side_train_as_in_eager(machine, shape):
    module, batches = towers(7, 12)
    options = ADAMW | machine | {"strategy": "greedy"}
    program = assert_follows_eager(module, batches, **options, **shape)
    assert program.code.plan["partition"]["side_by_side"]
    pinned = dojoc.compile(module, batches[0], **options, plan=program.code.plan)
    assert pinned.timing.seconds == program.timing.seconds


def test_the_search_finds_them_and_both_clocks_see_the_gain():
    module, (inputs, _) = towers(1, 16, (8, 8))
    program, serial = (dojoc.compile(module, inputs, **MESH, stages=stages) for stages in (None, 1))
    code = program.code
    assert {end.buffer.space for link in code.links for end in code.ends_of(link)} == {"sram"}
    checked = run_checked(code, program._array, [feeds(module, inputs)])
    np.testing.assert_allclose(*checked.outputs[0].values(), module(*inputs).item(), rtol=1e-5)
    assert max(program.timing.seconds, checked.summary["step_seconds"]) < 0.8 * serial.timing.seconds


def test_a_plan_without_the_key_keeps_its_cut_across_both_towers():
    module, (inputs, _) = towers(4, 12, (4, 4))
    plan = dojoc.compile(module, inputs, **MESH, replicas=1, stages=2, strategy="greedy").code.plan
    stages = [stage | {"ops": None, "sram_inputs": []} for stage in plan["stages"]]
    plan = plan | {"partition": {"cuts": ["left.4:forward:0"]}, "stages": stages}
    first = dojoc.compile(module, inputs, **MESH, strategy="greedy", plan=plan).code.plan["stages"][0]["ops"]
    assert {"left.2:forward:0", "right.2:forward:0"} <= first.keys()
