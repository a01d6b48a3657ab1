"""Small modules that return their loss, each with a different batch for every step."""

import torch
from torch import nn

from models import MODELS
from models.resnet import ResNet, Size


def tiny(name, steps, **keywords):
    torch.manual_seed(0)
    made = [MODELS[name](size="tiny", loss=True, **keywords) for _ in range(steps)]
    return made[0][0], [inputs for _, inputs in made]


def gpt(steps, **keywords):
    """Its embedding is tied to its head, and one layer is never used."""
    module, batches = tiny("gpt", steps, **{"batch": 4, "layers": 1} | keywords)
    module.unused = nn.Linear(3, 2)
    return module, batches


def resnet(steps, batch=8):
    """Its two convolutions share a weight, and one layer is never used."""
    torch.manual_seed(0)
    module = ResNet(Size((1,), False, width=4, classes=10))
    residual = module.blocks[0].residual
    residual[2][0].weight = residual[0][0].weight
    module.unused = nn.BatchNorm1d(3)
    return module, [(torch.randn(batch, 3, 12, 12), torch.randint(10, (batch,))) for _ in range(steps)]
