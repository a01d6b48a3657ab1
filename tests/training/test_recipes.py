"""`torch.optim` objects, clipping and frozen weights, against PyTorch itself."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import dojoc
from tests.machines import small
from tests.slow import slow_among


class Stack(nn.Module):
    """Deep enough for its layers to become a loop."""

    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def by_rank(model):
    """The usual groups, in which biases do not decay."""
    weights, biases = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    return [{"params": weights}, {"params": biases, "weight_decay": 0, "lr": 0.03}]


def by_depth(model):
    """The first layer is in no group."""
    return [{"params": layer.parameters(), "lr": 0.01 * depth} for depth, layer in enumerate(model.layers) if depth]


OPTIMIZERS = {
    "groups": lambda m: AdamW(by_rank(m), lr=0.01, betas=(0.8, 0.9), eps=1e-2, weight_decay=0.5),
    "depth": lambda m: SGD(by_depth(m), momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda m: Adam(m.parameters(), lr=0.01, betas=(0.0, 0.5), weight_decay=0.3, amsgrad=True),
    "dampened": lambda m: SGD(m.parameters(), lr=0.01, momentum=0.9, dampening=0.5, maximize=True),
}


def eager_step(model, optimizer, x, max_grad_norm=None):
    model.zero_grad()
    model(x).backward()
    if max_grad_norm:
        assert nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm) > 2 * max_grad_norm
    optimizer.step()


def assert_same_steps(model, optimizer, max_grad_norm=None, **options):
    batches = torch.randn(3, 8, 8)
    program = dojoc.compile(model, (batches[0],), max_grad_norm=max_grad_norm, **{"train": optimizer} | options)
    for x in batches:
        program.run({"x": x})
        eager_step(model, optimizer, x, max_grad_norm)
    for key, weight in program.state_dict().items():
        np.testing.assert_allclose(weight, model.state_dict()[key], atol=2e-5, err_msg=key)


@pytest.mark.parametrize("name", slow_among(OPTIMIZERS, "dampened"))
def test_an_optimizer_object(name):
    model = Stack()
    assert_same_steps(model, OPTIMIZERS[name](model), overrides=small(1, 1))


@pytest.mark.parametrize("name", slow_among(OPTIMIZERS, "depth", "adam", "dampened"))
def test_an_optimizer_that_has_run_goes_on(name):
    model = Stack()
    optimizer = OPTIMIZERS[name](model)
    for x in torch.randn(2, 8, 8):
        eager_step(model, optimizer, x)
    assert_same_steps(model, optimizer, overrides=small(1, 1))


MACHINES = {
    "die": {"overrides": small(2, 2)},
    "replicas": {"overrides": small(2, 1, tile__rows=2), "replicas": 2, "microbatches": 2},
    "stages": {"overrides": small(2, 1, tile__rows=3), "stages": 3, "microbatches": 2},
    "rdu": {"target": "sn10"},
}


@pytest.mark.parametrize("machine", slow_among(MACHINES, "die", "replicas", "rdu"))
def test_clipping_by_the_global_norm(machine):
    model, settings = Stack(), {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-1}
    assert_same_steps(model, AdamW(model.parameters(), **settings), 0.5, train="adamw", **settings, **MACHINES[machine])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_frozen_weights_cost_no_gradient_or_state():
    def summary(model):
        options = {"weights": False, "precision": "bf16", "overrides": small(2, 1, core__sram=65536)}
        return dojoc.compile(model, (torch.ones(8, 256),), train="adamw", **options).summary()

    model = Stack(256)
    weights = sum(weight.numel() for weight in model.parameters())
    model.layers = nn.ModuleList(map(Adapted, model.layers))
    adapted = summary(model)
    assert adapted["flops"] < 2 * (2 * 8 * weights)  # The forward pass, and gradients of the activations alone
    assert adapted["dram_peak_bytes"] < 1.25 * 2 * weights


def test_refusals():
    model, x = Stack(), (torch.ones(1, 8),)
    for options, words in [
        ({"train": torch.optim.RMSprop(model.parameters())}, "SGD, Adam or AdamW, not RMSprop"),
        ({"train": SGD(Stack().parameters())}, "not the model's"),
        ({"train": SGD(model.parameters()), "lr": 0.1}, "leave out lr="),
        ({"train": "sgd", "betas": (0.9, 0.9)}, "only to --train adamw"),
        ({"train": "adamw", "betas": (0.9, 1)}, "betas"),
        ({"max_grad_norm": 1}, "applies to training only"),
    ]:
        with pytest.raises(dojoc.DojocError, match=words):
            dojoc.compile(model, x, **options)
