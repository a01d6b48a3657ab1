"""U-Net (Ronneberger et al., 2015) with padded convolutions, for segmenting very large images."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    resolution: int
    width: int = 64
    halvings: int = 4
    classes: int = 2


SIZES = {"tiny": Size(12, width=4, halvings=2, classes=3), "512": Size(512), "4K": Size(4096), "50K": Size(50_000)}


def two_convolutions(ins: int, outs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(ins, outs, 3, padding=1), nn.ReLU(), nn.Conv2d(outs, outs, 3, padding=1), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        widths = [size.width << level for level in range(size.halvings + 1)]
        self.down = nn.ModuleList(two_convolutions(ins, outs) for ins, outs in pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(ins, outs, 2, 2) for ins, outs in pairwise(widths[::-1]))
        self.up = nn.ModuleList(two_convolutions(ins, outs) for ins, outs in pairwise(widths[::-1]))
        self.head = nn.Conv2d(size.width, size.classes, 1)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        skips = [self.down[0](images)]
        for down in self.down[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for enlarge, up in zip(self.enlarge, self.up):
            x = up(torch.cat([skips.pop(), enlarge(x)], 1))
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits, labels)


def unet(
    size: str | int = "512", batch: int = 1, resolution: int | None = None, width: int | None = None, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if str(size) not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[str(size)]
    side = resolution or chosen.resolution
    if side % 2**chosen.halvings:
        raise ValueError(f"the resolution must be a multiple of {2**chosen.halvings}, not {side}")
    module = UNet(chosen._replace(width=width or chosen.width)).train(loss)
    images = torch.randn(batch, 3, side, side)
    return module, (images, torch.randint(chosen.classes, (batch, side, side))) if loss else (images,)
