"""ResNet (He et al., 2015) in its usual v1.5 form, in which a bottleneck strides in its 3x3 convolution."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    blocks: tuple[int, ...]  # Per stage
    bottleneck: bool
    width: int = 64
    classes: int = 1000
    resolution: int = 224


SIZES = {
    "tiny": Size((1, 1), True, width=4, classes=10, resolution=20),
    "18": Size((2, 2, 2, 2), False),
    "34": Size((3, 4, 6, 3), False),
    "50": Size((3, 4, 6, 3), True),
    "101": Size((3, 4, 23, 3), True),
    "152": Size((3, 8, 36, 3), True),
}


def conv_norm(ins: int, outs: int, taps: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(ins, outs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outs))


class Block(nn.Module):
    def __init__(self, ins: int, width: int, outs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            layers = [conv_norm(ins, width, 1), nn.ReLU(), conv_norm(width, width, 3, stride)]
        else:
            layers = [conv_norm(ins, width, 3, stride)]
        self.residual = nn.Sequential(*layers, nn.ReLU(), conv_norm(width, outs, 1 if bottleneck else 3))
        self.shortcut = nn.Identity() if (ins, stride) == (outs, 1) else conv_norm(ins, outs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.residual(x) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_norm(3, size.width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential()
        ins = size.width
        for stage, count in enumerate(size.blocks):
            width = size.width << stage
            outs = 4 * width if size.bottleneck else width
            for block in range(count):
                self.blocks.append(Block(ins, width, outs, 2 if stage and not block else 1, size.bottleneck))
                ins = outs
        self.head = nn.Linear(ins, size.classes)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = self.head(self.blocks(self.stem(images)).mean((2, 3)))
        return logits if labels is None else F.cross_entropy(logits, labels)


def resnet(
    size: str | int = "50", batch: int = 2, resolution: int | None = None, loss: bool = False, training: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Batch norm uses the batch's statistics with `loss` or `training`, and its running ones otherwise."""
    if str(size) not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[str(size)]
    side = resolution or chosen.resolution
    module, images = ResNet(chosen).train(loss or training), torch.randn(batch, 3, side, side)
    return module, (images, torch.randint(chosen.classes, (batch,))) if loss else (images,)
