"""A multi-camera occupancy network: image features, attention from a voxel grid, and 3-D transposed convolutions.

It is a stand-in for Tesla's private network of that kind. Every size here is assumed.
"""

from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    cameras: int
    image: tuple[int, int]
    image_widths: tuple[int, ...]  # Each stage halves the image.
    heads: int
    grid: tuple[int, int, int]  # Of queries
    voxel_widths: tuple[int, ...]  # Each stage doubles the grid.
    classes: int


SIZES = {
    "tiny": Size(2, (8, 12), (4, 8), 2, (2, 3, 1), (6, 4), 3),
    "small": Size(4, (224, 320), (32, 64, 128, 256), 8, (12, 12, 2), (64, 32), 16),
    "full": Size(8, (960, 1280), (32, 64, 128, 256, 512), 8, (25, 25, 2), (256, 128, 64), 16),
}


def conv_norm(ins: int, outs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(ins, outs, 3, stride, 1, bias=False), nn.BatchNorm2d(outs))


class ImageStage(nn.Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.halve = conv_norm(ins, outs, 2)
        self.residual = nn.Sequential(conv_norm(outs, outs), nn.ReLU(), conv_norm(outs, outs))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.halve(x))
        return F.relu(x + self.residual(x))


class Lift(nn.Module):
    """Each cell of the grid attends to every camera's features."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.image_widths[-1]
        tokens = size.cameras * prod(ceil(side / 2 ** len(size.image_widths)) for side in size.image)
        self.heads = size.heads
        self.cells = nn.Parameter(torch.randn(prod(size.grid), width))
        self.places = nn.Parameter(torch.randn(tokens, width) * 0.02)
        self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(3))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, features: Tensor) -> Tensor:
        x = self.cells.expand(features.shape[0], -1, -1)
        parts = (x, self.key(features + self.places), self.value(features))
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.output(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Occupancy(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.grid = size.grid
        self.backbone = nn.Sequential(*(ImageStage(ins, outs) for ins, outs in pairwise([3, *size.image_widths])))
        self.lift = Lift(size)
        self.decoder = nn.Sequential()
        for ins, outs in pairwise([size.image_widths[-1], *size.voxel_widths]):
            self.decoder.extend([nn.ConvTranspose3d(ins, outs, 4, 2, 1, bias=False), nn.BatchNorm3d(outs), nn.ReLU()])
        self.head = nn.Conv3d(size.voxel_widths[-1], size.classes, 1)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """From (batch, camera, 3, row, column) to (batch, class, x, y, z)."""
        features = self.backbone(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        cells = self.lift(features.permute(0, 1, 3, 4, 2).flatten(1, 3))
        logits = self.head(self.decoder(cells.transpose(1, 2).unflatten(2, self.grid)))
        return logits if labels is None else F.cross_entropy(logits, labels)


def occupancy(
    size: str = "full", batch: int = 1, cameras: int | None = None, loss: bool = False, training: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Batch norm uses the batch's statistics with `loss` or `training`, and its running ones otherwise."""
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]._replace(cameras=cameras or SIZES[size].cameras)
    module, images = Occupancy(chosen).train(loss or training), torch.randn(batch, chosen.cameras, 3, *chosen.image)
    voxels = [side << len(chosen.voxel_widths) for side in chosen.grid]
    return module, (images, torch.randint(chosen.classes, (batch, *voxels))) if loss else (images,)
