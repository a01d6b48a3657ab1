"""A decoder whose feed-forward layers are mixtures of experts. `8x7B` has the sizes of Mixtral, but no positions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    experts: int
    chosen: int  # Of the experts, for each token
    vocabulary: int = 32000
    context: int = 2048


SIZES = {
    "tiny": Size(2, 16, 4, 2, 8, experts=4, chosen=2, vocabulary=37, context=6),
    "1B": Size(24, 1024, 16, 8, 512, experts=32, chosen=8),
    "8x7B": Size(32, 4096, 32, 8, 14336, experts=8, chosen=2),
}


class Experts(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.widen = nn.Parameter(torch.randn(size.experts, size.width, 2 * size.hidden) * size.width**-0.5)
        self.narrow = nn.Parameter(torch.randn(size.experts, size.hidden, size.width) * size.hidden**-0.5)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Sorts the tokens by expert, so that each expert multiplies one run of rows."""
        order = chosen.flatten().argsort(stable=True)
        ends = (chosen.reshape(-1, 1) <= torch.arange(len(self.widen), device=x.device)).sum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(x[order // chosen.shape[1]], self.widen, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * up, self.narrow, offs=ends)
        return (rows[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1)


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, keys = size, size.width // size.heads * size.key_heads
        self.attention_norm, self.experts_norm = nn.RMSNorm(size.width), nn.RMSNorm(size.width)
        self.query, self.output = (nn.Linear(size.width, size.width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(size.width, keys, bias=False) for _ in range(2))
        self.router = nn.Linear(size.width, size.experts, bias=False)
        self.experts = Experts(size)

    def forward(self, x: Tensor) -> Tensor:
        y, depth = self.attention_norm(x), self.size.width // self.size.heads
        q, k, v = (part(y).unflatten(2, (-1, depth)).transpose(1, 2) for part in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        tokens = self.experts_norm(x).flatten(0, 1)
        scores, chosen = self.router(tokens).topk(self.size.chosen)
        return x + self.experts(tokens, chosen, scores.softmax(-1)).view_as(x)


class MixtureOfExperts(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.words = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.Sequential(*(Layer(size) for _ in range(size.layers)))
        self.norm = nn.RMSNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = self.head(self.norm(self.layers(self.words(input_ids))))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def moe(
    size: str = "8x7B", batch: int = 1, sequence: int | None = None, layers: int | None = None, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]._replace(layers=layers or SIZES[size].layers, context=sequence or SIZES[size].context)
    ids, following = (torch.randint(chosen.vocabulary, (batch, chosen.context)) for _ in range(2))
    return MixtureOfExperts(chosen).train(loss), (ids, following) if loss else (ids,)
