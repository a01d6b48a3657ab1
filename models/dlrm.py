"""DLRM (Naumov et al., 2019): embedding tables, their pairwise dot products, and two MLPs that predict a click."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    rows: int  # Per table
    tables: int = 26
    dense_features: int = 13
    bottom: tuple[int, ...] = (512, 256, 128)  # The last is also the width of a row.
    top: tuple[int, ...] = (1024, 1024, 512, 256)


# Named for the tables' bytes in float32
SIZES = {
    "tiny": Size(19, tables=3, dense_features=5, bottom=(12, 8), top=(16,)),
    "1GB": Size(75_200),
    "100GB": Size(7_520_000),
    "1TB": Size(75_200_000),
}


def perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for ins, outs in pairwise(widths) for layer in (nn.Linear(ins, outs), nn.ReLU())))


class DLRM(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, pairs = size.bottom[-1], size.tables * (size.tables + 1) // 2
        self.bottom = perceptron(size.dense_features, *size.bottom)
        self.tables = nn.ModuleList(nn.Embedding(size.rows, width) for _ in range(size.tables))
        self.top = perceptron(width + pairs, *size.top).append(nn.Linear(size.top[-1], 1))
        for table in self.tables:
            nn.init.normal_(table.weight, std=width**-0.5)

    def forward(self, dense: Tensor, sparse: Tensor, labels: Tensor | None = None) -> Tensor:
        """`sparse` is (batch, table, lookup). The result is a logit per example."""
        x = self.bottom(dense)
        features = torch.stack([x, *(table(sparse[:, at]).sum(1) for at, table in enumerate(self.tables))], 1)
        products = features @ features.transpose(1, 2)
        pairs = [products[:, row, :row] for row in range(1, features.shape[1])]
        logits = self.top(torch.cat([x, *pairs], 1)).squeeze(1)
        return logits if labels is None else F.binary_cross_entropy_with_logits(logits, labels)


def dlrm(
    size: str = "1GB", batch: int = 8, rows: int | None = None, lookups: int = 1, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Each example sums `lookups` rows of each table."""
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]._replace(rows=rows or SIZES[size].rows)
    inputs = (torch.randn(batch, chosen.dense_features), torch.randint(chosen.rows, (batch, chosen.tables, lookups)))
    return DLRM(chosen).train(loss), (*inputs, torch.randint(2, (batch,)).float()) if loss else inputs
