"""BERT (Devlin et al., 2018) with its masked-language-model head, which shares the word embeddings."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-12


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int = 30522
    context: int = 512


SIZES = {"tiny": Size(2, 16, 2, vocabulary=37, context=10), "base": Size(12, 768, 12), "large": Size(24, 1024, 16)}


class Layer(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        width = size.width
        self.heads = size.heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, EPSILON), nn.LayerNorm(width, EPSILON)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (
            part(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, visible, self.dropout.p if self.training else 0.0)
        x = self.attention_norm(x + self.dropout(self.output(attended.transpose(1, 2).flatten(2))))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class BERT(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        width = size.width
        self.words, self.positions, self.segments = (nn.Embedding(n, width) for n in (size.vocabulary, size.context, 2))
        self.norm = nn.Sequential(nn.LayerNorm(width, EPSILON), nn.Dropout(dropout))
        self.layers = nn.ModuleList(Layer(size, dropout) for _ in range(size.layers))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, EPSILON))
        self.head = nn.Linear(width, size.vocabulary)
        self.head.weight = self.words.weight
        for embedding in (self.words, self.positions, self.segments):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """A label of -100 leaves its token out of the loss."""
        x = self.norm(
            self.words(input_ids) + self.segments(token_type_ids) + self.positions.weight[: input_ids.shape[1]]
        )
        visible = attention_mask[:, None, None, :] != 0
        for layer in self.layers:
            x = layer(x, visible)
        logits = self.head(self.transform(x))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def bert(
    size: str = "base",
    batch: int = 2,
    sequence: int | None = None,
    layers: int | None = None,
    dropout: float = 0.0,
    loss: bool = False,
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    chosen = SIZES[size]
    sequence = sequence or min(chosen.context, 128)
    chosen = chosen._replace(layers=layers or chosen.layers, context=max(chosen.context, sequence))
    ids, places = torch.randint(chosen.vocabulary, (batch, sequence)), torch.arange(sequence).expand(batch, -1)
    inputs = (ids, (places >= sequence // 2).long(), (places < sequence - sequence // 8).long())
    labels = torch.where(places % 7 == 0, torch.randint_like(ids, chosen.vocabulary), -100)
    return BERT(chosen, dropout).train(loss), (*inputs, labels) if loss else inputs
