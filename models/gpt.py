"""GPT with tied embeddings, from GPT-2's shapes through GPT-3's to Megatron-LM's trillion parameters."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int = 2048
    vocabulary: int = 50257
    hidden: int | None = None  # Default: four times the width
    head: int | None = None  # Default: the width over the heads


SIZES = {
    "tiny": Size(2, 16, 2, context=10, vocabulary=37),
    "124M": Size(12, 768, 12, context=1024),
    "355M": Size(24, 1024, 16, context=1024),
    "774M": Size(36, 1280, 20, context=1024),
    "1.5B": Size(48, 1600, 25, context=1024),
    "6.7B": Size(32, 4096, 32),
    "13B": Size(40, 5120, 40),
    "175B": Size(96, 12288, 96),
    "530B": Size(105, 20480, 128),
    "1T": Size(128, 25600, 160),
}
SIZES |= {"medium": SIZES["355M"], "large": SIZES["774M"], "xl": SIZES["1.5B"]}


class Layer(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        width, hidden = size.width, size.hidden or 4 * size.width
        attending = size.heads * size.head if size.head else width
        self.heads = size.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, attending) for _ in range(3))
        self.output = nn.Linear(attending, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        y = self.attention_norm(x)
        q, k, v = (
            part(y).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        dropout = self.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.dropout(self.output(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(size.vocabulary, size.width), nn.Embedding(size.context, size.width)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.Sequential(*(Layer(size, dropout) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.head.weight = self.words.weight
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        """`labels` holds the token that follows each input."""
        x = self.dropout(self.words(input_ids) + self.positions.weight[: input_ids.shape[1]])
        logits = self.head(self.norm(self.layers(x)))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gpt(
    size: str = "124M",
    batch: int = 2,
    sequence: int | None = None,
    layers: int | None = None,
    dropout: float = 0.0,
    loss: bool = False,
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]
    sequence = sequence or chosen.context
    chosen = chosen._replace(layers=layers or chosen.layers, context=max(chosen.context, sequence))
    tokens = torch.randint(chosen.vocabulary, (batch, sequence + 1))
    ids, following = tokens[:, :-1].clone(), tokens[:, 1:].clone()
    return GPT(chosen, dropout).train(loss), (ids, following) if loss else (ids,)
