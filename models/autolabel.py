"""An auto-labelling network, which segments every frame of a clip with the help of all its other frames.

It is a stand-in for Tesla's private network of that kind. Every size here is assumed.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    frames: int
    image: tuple[int, int]
    widths: tuple[int, ...]  # Each stage halves the image.
    layers: int  # Of attention over time
    heads: int
    classes: int


SIZES = {
    "tiny": Size(3, (8, 12), (4, 8), 1, 2, 3),
    "small": Size(8, (224, 320), (32, 64, 128, 256), 2, 4, 32),
    "full": Size(16, (480, 640), (64, 128, 256, 512, 1024), 6, 16, 32),
}
SPACE, TIME = (1, 3, 3), (3, 1, 1)


def conv_norm(ins: int, outs: int, taps: tuple[int, int, int], stride: int = 1) -> nn.Sequential:
    padding = (taps[0] // 2, taps[1] // 2, taps[2] // 2)
    return nn.Sequential(nn.Conv3d(ins, outs, taps, (1, stride, stride), padding, bias=False), nn.BatchNorm3d(outs))


class Stage(nn.Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.halve = conv_norm(ins, outs, SPACE, 2)
        self.residual = nn.Sequential(conv_norm(outs, outs, SPACE), nn.ReLU(), conv_norm(outs, outs, TIME))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.halve(x))
        return F.relu(x + self.residual(x))


class TimeAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        """`x` is (batch, row, column, frame, channel)."""
        y = self.norm(x)
        q, k, v = (
            part(y).unflatten(4, (self.heads, -1)).transpose(3, 4) for part in (self.query, self.key, self.value)
        )
        x = x + self.output(F.scaled_dot_product_attention(q, k, v).transpose(3, 4).flatten(4))
        return x + self.mlp(x)


class AutoLabeller(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.stages = nn.ModuleList(Stage(ins, outs) for ins, outs in pairwise([3, *size.widths]))
        self.attention = nn.Sequential(*(TimeAttention(size.widths[-1], size.heads) for _ in range(size.layers)))
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose3d(ins, outs, (1, 2, 2), (1, 2, 2)) for ins, outs in pairwise(size.widths[::-1])
        )
        self.head = nn.Conv3d(size.widths[0], size.classes, 1)

    def forward(self, video: Tensor, labels: Tensor | None = None) -> Tensor:
        """From (batch, 3, frame, row, column) to (batch, class, frame, row / 2, column / 2)."""
        skips = [video]
        for stage in self.stages:
            skips.append(stage(skips[-1]))
        x = self.attention(skips.pop().permute(0, 3, 4, 2, 1)).permute(0, 4, 3, 1, 2)
        for enlarge in self.enlarge:
            x = F.relu(enlarge(x) + skips.pop())
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits, labels)


def autolabel(
    size: str = "full", batch: int = 1, frames: int | None = None, loss: bool = False, training: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Batch norm uses the batch's statistics with `loss` or `training`, and its running ones otherwise."""
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]
    frames, (rows, columns) = frames or chosen.frames, chosen.image
    module, video = AutoLabeller(chosen).train(loss or training), torch.randn(batch, 3, frames, rows, columns)
    inputs = (video, torch.randint(chosen.classes, (batch, frames, rows // 2, columns // 2))) if loss else (video,)
    return module, inputs
