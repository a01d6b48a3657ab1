"""Lookups that run a trip ahead of their compute."""

import numpy as np
import pytest
import torch

import dojoc
from dojort.checked.run import run_checked
from dojort.mesh.instructions import Fetch, walk
from models.moe import Experts, Size
from tests.machines import small


class Rows(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(50, 2048)

    def forward(self, ids):
        return self.words(ids).relu()


def matrices():
    inputs = {"x": torch.randn(3, 48), "chosen": torch.randint(32, (3, 2)), "shares": torch.rand(3, 2)}
    return Experts(Size(1, 48, 1, 1, 40, experts=32, chosen=2)), inputs


def rows():
    return Rows(), {"ids": torch.randint(50, (37,))}


GPUS = {"target": "dgx-h100", "devices": 2, "overrides": {"core.sram": "48KiB"}}


@pytest.mark.parametrize(
    ("case", "machine"), [(matrices, {"overrides": small(2, 2, core__sram=8192)}), (matrices, GPUS), (rows, GPUS)]
)
def test_they_give_the_values_of_eager(case, machine):
    torch.manual_seed(0)
    module, inputs = case()
    program = dojoc.compile(module, tuple(inputs.values()), replicas=1, stages=1, microbatches=1, **machine)
    fetches = [each for each in walk(program.code.stages[0].statements) if isinstance(each, Fetch)]
    assert any(each.ahead and each.indices for each in fetches)
    fed, expected = {name: x.numpy() for name, x in inputs.items()}, module(**inputs).detach()
    for outputs in (program.run(fed), *run_checked(program.code, program._array, [fed]).outputs):
        np.testing.assert_allclose(*outputs.values(), expected, atol=1e-4)
