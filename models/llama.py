"""Llama 3.1: a whole prompt at once, or one token against a key-value cache that stays in the machine."""

from math import tau
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-5


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    hidden: int
    key_heads: int = 8
    vocabulary: int = 128256
    context: int = 8192  # The default length of a prompt or a cache


SIZES = {
    "tiny": Size(2, 16, 4, 24, key_heads=2, vocabulary=37, context=10),
    "8B": Size(32, 4096, 32, 14336),
    "70B": Size(80, 8192, 64, 28672),
    "405B": Size(126, 16384, 128, 53248),
}


def rotary_angles(positions: Tensor, head_size: int) -> Tensor:
    """Slow rotations, of less than one turn in 8,192 tokens, are slowed eight times; those over four are not."""
    frequencies = 500000.0 ** (torch.arange(0, head_size, 2, device=positions.device) / -head_size)
    fast = ((frequencies * (8192 / tau) - 1) / 3).clamp(0, 1)
    return positions[:, None, :, None] * (frequencies * (fast + (1 - fast) / 8))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Cache(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.rows = nn.Buffer(torch.zeros(shape))

    def forward(self, row: Tensor, is_new: Tensor) -> Tensor:
        rows = torch.where(is_new, row, self.rows)
        self.rows.copy_(rows.detach())
        return rows


class Layer(nn.Module):
    def __init__(self, size: Size, cached_sequences: int) -> None:
        super().__init__()
        width = size.width
        self.head_size = width // size.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, EPSILON), nn.RMSNorm(width, EPSILON)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, size.key_heads * self.head_size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, width, bias=False)
        if cached_sequences:
            shape = (cached_sequences, size.key_heads, size.context, self.head_size)
            self.keys, self.values = Cache(shape), Cache(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, ages: Tensor | None) -> Tensor:
        """`ages` says how many tokens ago each row of the cache was written, and is negative for rows to come."""
        y = self.attention_norm(x)
        parts = (self.query, self.key, self.value)
        q, k, v = (part(y).unflatten(2, (-1, self.head_size)).transpose(1, 2) for part in parts)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if ages is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            is_new, visible = ages[:, None, :, None] == 0, ages[:, None, None, :] >= 0
            k, v = self.keys(k, is_new), self.values(v, is_new)
            attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, size: Size, cached_sequences: int = 0) -> None:
        super().__init__()
        self.size = size
        self.words = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(Layer(size, cached_sequences) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, EPSILON)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def predict(self, input_ids: Tensor, positions: Tensor, ages: Tensor | None, labels: Tensor | None) -> Tensor:
        x = self.words(input_ids)
        angles = rotary_angles(positions, self.size.width // self.size.heads)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, ages)
        logits = self.head(self.norm(x))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Prefill(Llama):
    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.predict(input_ids, torch.arange(input_ids.shape[1], device=input_ids.device)[None], None, labels)


class Decode(Llama):
    def forward(self, input_ids: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        """Both are (batch, 1). A position is from 0 to the cache's length, exclusive."""
        ages = positions - torch.arange(self.size.context, device=positions.device)
        return self.predict(input_ids, positions, ages, labels)


def _chosen(size: str, sequence: int | None, layers: int | None) -> Size:
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    return SIZES[size]._replace(layers=layers or SIZES[size].layers, context=sequence or SIZES[size].context)


def prefill(
    size: str = "8B", batch: int = 1, sequence: int | None = None, layers: int | None = None, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    chosen = _chosen(size, sequence, layers)
    ids, following = (torch.randint(chosen.vocabulary, (batch, chosen.context)) for _ in range(2))
    return Prefill(chosen).train(loss), (ids, following) if loss else (ids,)


def decode(
    size: str = "8B", batch: int = 1, sequence: int | None = None, layers: int | None = None, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """`sequence` is the length of the cache, which starts as zeros."""
    chosen = _chosen(size, sequence, layers)
    ids, following = (torch.randint(chosen.vocabulary, (batch, 1)) for _ in range(2))
    inputs = (ids, torch.full((batch, 1), chosen.context - 1))
    return Decode(chosen, batch).train(loss), (*inputs, following) if loss else inputs
