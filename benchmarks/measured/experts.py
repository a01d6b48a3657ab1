"""The rows with mixtures of experts. All have balanced routing."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import dojoc
from benchmarks.measured.rows import Row
from dojort.program.program import Program


def experts_config(row: Row) -> dict[str, Any]:
    """What differs from a dense model's."""
    sizes = {"num_experts": row.experts, "num_experts_per_tok": row.top_k, "moe_intermediate_size": row.ffn}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **sizes}


def replicas_of_experts(row: Row) -> int:
    """A source's replicas that share one copy of the experts are one region here, which splits their samples."""
    return row.replicas * row.tensor // max(row.tensor, row.expert_parallel)


class _Layer(torch.nn.Module):
    def __init__(self, row: Row) -> None:
        super().__init__()
        self.experts = Qwen3MoeExperts(Qwen3MoeConfig.from_dict(experts_config(row) | {"hidden_size": row.width}))

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return self.experts(x[0], chosen[0], shares[0])


def experts_program(row: Row, options: dict[str, Any]) -> Program:
    """One layer's experts, with the sorting of tokens to them and back but no router."""
    with torch.device("meta"):
        layer, choices = _Layer(row).bfloat16(), (1, row.sequence, row.top_k)
        x = torch.empty(1, row.sequence, row.width, dtype=torch.bfloat16)
        inputs = x, torch.empty(choices, dtype=torch.int64), torch.empty(choices)
    return dojoc.compile(layer, inputs, **options)
