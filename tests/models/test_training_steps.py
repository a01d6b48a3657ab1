"""Whole training steps, through the graph passes and the interpreter, against eager PyTorch in float64."""

import copy

import numpy as np
import pytest
import torch

from dojoc.frontend.torch import import_torch
from dojoc.ir.interpret import interpret
from dojoc.passes.fuse import fuse
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from models import MODELS


@pytest.mark.parametrize("name", ["gpt", "resnet"])
def test_twenty_steps_follow_eager(name):
    torch.manual_seed(0)
    module, inputs = MODELS[name](size="tiny", batch=4, loss=True)
    forward = simplify(import_torch(module, inputs, for_training=True))
    settings = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}
    step = fuse(simplify(training_step(forward, "sgd", **settings)), 4, 1 << 20)
    feeds, state = {value.name: x.numpy() for value, x in zip(forward.inputs, inputs)}, {}

    eager = copy.deepcopy(module).double()
    optimizer = torch.optim.SGD(eager.parameters(), **settings)
    for _ in range(20):
        optimizer.zero_grad()
        loss = eager(*(x.double() if x.is_floating_point() else x for x in inputs))
        loss.backward()
        optimizer.step()
        assert interpret(step, feeds, state)["loss"] == pytest.approx(loss.item(), rel=1e-3)
    for key, expected in eager.state_dict().items():
        np.testing.assert_allclose(state[step.state_dict[key].name], expected, atol=1e-4, err_msg=key)
