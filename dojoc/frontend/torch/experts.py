"""The experts of transformers, traced as GShard writes them (Lepikhin et al., 2020), but with no token dropped.

    tokens (pool, token, width)  ->  blocks (pool, expert, row, width)  ->  tokens

Transformers sorts the tokens of the whole batch by expert, which joins its samples. Here every lookup stays within a
pool. So the batch can be split, and between a layout by pool and one by expert lies a plain all-to-all.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import gcd
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.frontend.torch.threads import patching
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import grouped, routing
from dojoc.ir.ops.capacity import Room, room_for

# These are only ever traced, so they have shapes and rules but no kernels.
_LIBRARY = torch.library.Library("dojoc_ir", "DEF")
_SHAPES: dict[str, Callable[..., Any]] = {
    "route(Tensor chosen, int experts, int blocks, int length, bool is_whole) -> (Tensor, Tensor, Tensor)": (
        lambda x, _, blocks, length, __: tuple(map(x.new_empty, (x.shape, (len(x), blocks, length), (len(x), blocks))))
    ),
    "take_rows(Tensor x, Tensor places) -> Tensor": lambda x, places: x.new_empty(*places.shape, x.shape[-1]),
    "mix_rows(Tensor x, Tensor places, Tensor shares) -> Tensor": (
        lambda x, places, _: x.new_empty(*places.shape[:2], x.shape[-1])
    ),
    "block_matmul(Tensor x, Tensor matrices, Tensor? owners, float useful) -> Tensor": (
        lambda x, matrices, *_: x.new_empty(*x.shape[:-1], matrices.shape[-1])
    ),
}
for _schema, _shape in _SHAPES.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _shape, "Meta")
_OPS = torch.ops.dojoc_ir


@rule("dojoc_ir.route")
def route(_: Call, chosen: Tensor, experts: int, blocks: int, length: int, is_whole: bool) -> Results:
    return routing.route(chosen, experts, Room(chosen.shape[0], blocks, length, is_whole))


@rule("dojoc_ir.take_rows")
def take_rows(_: Call, x: Tensor, places: Tensor) -> Tensor:
    return routing.take_rows(x, places)


@rule("dojoc_ir.mix_rows")
def mix_rows(call: Call, x: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    """In training the rows are kept, or the shares' gradient would fetch them from their experts a second time."""
    if not call.context.for_training:
        return routing.mix_rows(x, places, shares)
    weighted = call.wide(routing.take_rows(x, places)) * ops.reshape(call.wide(shares), (*shares.shape, 1))
    return ops.reduce(weighted, "add", [2])


@rule("dojoc_ir.block_matmul")
def block_matmul(call: Call, x: Tensor, matrices: Tensor, owners: Tensor | None, useful: float) -> Tensor:
    return grouped.block_matmul(x, call.tensor(matrices), owners, useful)


@contextmanager
def routing_in_pools(inputs: tuple[Any, ...]) -> Iterator[None]:
    """While a model is traced with these inputs, the first of which has the samples along its first dimension."""
    samples = next((len(x) for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.dim()), 1)
    with ExitStack() as stack:
        if moe := sys.modules.get("transformers.integrations.moe"):
            stack.enter_context(patching(moe.ExpertsInterface, "get_interface", lambda *_: partial(_forward, samples)))
        yield


def _forward(
    samples: int, experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    count, (tokens, choices) = len(experts.down_proj), top_k_index.shape
    room = room_for(tokens * choices, count, gcd(samples, tokens))
    x, chosen, shares = (each.unflatten(0, (room.pools, -1)) for each in (hidden_states, top_k_index, top_k_weights))
    places, sources, owners = _OPS.route(chosen, count, *room[1:])
    is_sorted = room.is_whole or room.length > 1  # Or else each choice is a block.
    rows = _OPS.take_rows(x, sources) if is_sorted else x.repeat_interleave(choices, 1).unsqueeze(2)
    results = _through(experts, rows, None if room.is_whole else owners, tokens * choices / sources.numel())
    if getattr(experts, "has_post_expert_norm", False):
        owner_of_row = owners.unsqueeze(-1).expand_as(sources).flatten()
        results = experts._apply_post_expert_norm(results.flatten(0, 2), owner_of_row).reshape(results.shape)
    if is_sorted:
        return _OPS.mix_rows(results, places, shares).flatten(0, 1).to(x.dtype)
    return (results.reshape(tokens, choices, -1) * top_k_weights.unsqueeze(-1)).sum(1).to(x.dtype)


def _through(experts: Any, rows: torch.Tensor, owners: torch.Tensor | None, useful: float) -> torch.Tensor:
    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        matrices = getattr(experts, name) if experts.is_transposed else getattr(experts, name).mT
        y = _OPS.block_matmul(x, matrices, owners, useful)
        if not experts.has_bias:
            return y
        biases = getattr(experts, f"{name}_bias")
        return y + (biases if owners is None else biases[owners]).unsqueeze(-2)

    if experts.has_gate:
        return linear(experts._apply_gate(linear(rows, "gate_up_proj")), "down_proj")
    return linear(experts.act_fn(linear(rows, "up_proj")), "down_proj")
