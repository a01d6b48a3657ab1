"""A multilayer perceptron that classifies vectors."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Features, width, hidden layers, classes
SIZES = {"tiny": (12, 16, 2, 5), "small": (784, 512, 2, 10), "large": (4096, 4096, 8, 1000)}


class MLP(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(ins, outs) for ins, outs in pairwise(widths))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        for layer in self.layers[:-1]:
            x = F.relu(layer(x))
        logits = self.layers[-1](x)
        return logits if labels is None else F.cross_entropy(logits, labels)


def mlp(
    size: str = "small", batch: int = 8, width: int | None = None, layers: int | None = None, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    features, usual_width, usual_layers, classes = SIZES[size]
    module = MLP([features, *[width or usual_width] * (layers or usual_layers), classes]).train(loss)
    x = torch.randn(batch, features)
    return module, (x, torch.randint(classes, (batch,))) if loss else (x,)
