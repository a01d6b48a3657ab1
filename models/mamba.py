"""Mamba (Gu and Dao, 2023): a language model whose layers carry a state from token to token in place of attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-5
KERNEL = 4


class Size(NamedTuple):
    layers: int
    width: int
    state: int = 16  # For each channel
    vocabulary: int = 50280
    context: int = 2048


SIZES = {
    "tiny": Size(2, 8, state=3, vocabulary=37, context=6),
    "130M": Size(24, 768),
    "370M": Size(48, 1024),
    "790M": Size(48, 1536),
    "1.4B": Size(48, 2048),
    "2.8B": Size(64, 2560),
}


def scan(log_decay: Tensor, added: Tensor) -> Tensor:
    """Every `state[t] = exp(log_decay[t]) * state[t - 1] + added[t]`, along axis 1, from a state of zero.

    Pairs of steps are joined into single ones, so it takes 2 log2(tokens) rounds and about twice the work of a loop.
    """
    if (length := added.shape[1]) == 1:
        return added
    if length % 2:
        log_decay, added = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (log_decay, added))
    (even_decay, odd_decay), (even_added, odd_added) = (x.unflatten(1, (-1, 2)).unbind(2) for x in (log_decay, added))
    odd = scan(even_decay + odd_decay, odd_decay.exp() * even_added + odd_added)
    even = even_decay.exp() * F.pad(odd, (0, 0, 0, 0, 1, -1)) + even_added
    return torch.stack([even, odd], 2).flatten(1, 2)[:, :length]


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        channels, rank = 2 * size.width, -(-size.width // 16)
        self.parts = [rank, size.state, size.state]
        self.norm = nn.RMSNorm(size.width, EPSILON)
        self.widen = nn.Linear(size.width, 2 * channels, bias=False)
        self.conv = nn.Conv1d(channels, channels, KERNEL, groups=channels)
        self.select = nn.Linear(channels, sum(self.parts), bias=False)
        self.step = nn.Linear(rank, channels)
        self.log_rate = nn.Parameter(torch.arange(1.0, size.state + 1).log().repeat(channels, 1))
        self.skip = nn.Parameter(torch.ones(channels))
        self.narrow = nn.Linear(channels, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y, gate = self.widen(self.norm(x)).chunk(2, -1)
        y = F.silu(self.conv(F.pad(y.transpose(1, 2), (KERNEL - 1, 0)))).transpose(1, 2)
        step, write, read = self.select(y).split(self.parts, -1)
        step = F.softplus(self.step(step))[..., None]
        states = scan(-step * self.log_rate.exp(), step * y[..., None] * write[:, :, None])
        y = torch.einsum("btcs,bts->btc", states, read) + y * self.skip
        return x + self.narrow(y * F.silu(gate))


class Mamba(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.words = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.Sequential(*(Layer(size) for _ in range(size.layers)))
        self.norm = nn.RMSNorm(size.width, EPSILON)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = F.linear(self.norm(self.layers(self.words(input_ids))), self.words.weight)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def mamba(
    size: str = "130M", batch: int = 1, sequence: int | None = None, layers: int | None = None, loss: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]._replace(layers=layers or SIZES[size].layers, context=sequence or SIZES[size].context)
    ids, following = (torch.randint(chosen.vocabulary, (batch, chosen.context)) for _ in range(2))
    return Mamba(chosen).train(loss), (ids, following) if loss else (ids,)
