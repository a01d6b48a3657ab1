"""A transformer's add and layer norm, to map in space, in time and as a hybrid. docs/rdu.md walks through it."""

import torch


class AddAndNorm(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self.norm(x + residual)


def build(rows: int = 256, width: int = 1024) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    return AddAndNorm(width), (torch.randn(rows, width), torch.randn(rows, width))
