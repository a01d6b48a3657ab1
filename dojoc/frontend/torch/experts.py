"""The experts of transformers, traced as GShard writes them (Lepikhin et al., 2020), but with no token dropped.

    tokens (pool, token, width)  ->  blocks (pool, expert, row, width)  ->  tokens

Transformers sorts the tokens of the whole batch by expert, which joins its samples. Here every lookup stays within a
pool. So the batch can be split, and between a layout by pool and one by expert lies a plain all-to-all.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import gcd, prod
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.registry import Call, rule
from dojoc.frontend.torch.threads import replacing
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import grouped
from dojoc.ir.ops.capacity import Room, room_for

# These are only ever traced, so they have shapes and rules but no kernels.
_LIBRARY = torch.library.Library("dojoc_ir", "DEF")
_LIBRARY.define("take_rows(Tensor x, Tensor places) -> Tensor")
_LIBRARY.define("block_matmul(Tensor x, Tensor matrices, Tensor? owners, float useful) -> Tensor")
_LIBRARY.impl("take_rows", lambda x, places: x.new_empty(*places.shape, x.shape[-1]), "Meta")
_LIBRARY.impl("block_matmul", lambda x, matrices, *_: x.new_empty(*x.shape[:-1], matrices.shape[-1]), "Meta")


@rule("dojoc_ir.take_rows")
def take_rows(_: Call, x: Tensor, places: Tensor) -> Tensor:
    return grouped.take_rows(x, places)


@rule("dojoc_ir.block_matmul")
def block_matmul(call: Call, x: Tensor, matrices: Tensor, owners: Tensor | None, useful: float) -> Tensor:
    return grouped.block_matmul(x, call.tensor(matrices), owners, useful)


@contextmanager
def routing_in_pools(inputs: tuple[Any, ...]) -> Iterator[None]:
    """While a model is traced with these inputs, the first of which has the samples along its first dimension."""
    samples = next((len(x) for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.dim()), 1)
    with ExitStack() as stack:
        if moe := sys.modules.get("transformers.integrations.moe"):
            stack.enter_context(replacing(moe.ExpertsInterface, "get_interface", lambda *_: partial(_forward, samples)))
        yield


def _forward(
    samples: int, experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    count, (tokens, choices) = len(experts.down_proj), top_k_index.shape
    room = room_for(tokens * choices, count, gcd(samples, tokens))
    x, chosen, shares = (each.unflatten(0, (room.pools, -1)) for each in (hidden_states, top_k_index, top_k_weights))
    if room.length == 1 and not room.is_whole:  # Each choice is a block.
        rows = x.repeat_interleave(choices, 1).unsqueeze(2)
        results = _through(experts, rows, chosen.flatten(1), 1.0).reshape(*chosen.shape, -1)
    else:
        places, owners = _places(chosen, count, room)
        rows = torch.ops.dojoc_ir.take_rows(x, _sources(places, room))
        results = _through(experts, rows, owners, tokens * choices / prod(rows.shape[:3]))
        results = torch.ops.dojoc_ir.take_rows(results, places)
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results.flatten(0, 2), chosen.flatten()).reshape(results.shape)
    return (results * shares.unsqueeze(-1)).sum(2).flatten(0, 1).to(hidden_states.dtype)


def _through(experts: Any, rows: torch.Tensor, owners: torch.Tensor | None, useful: float) -> torch.Tensor:
    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        matrices = getattr(experts, name) if experts.is_transposed else getattr(experts, name).mT
        y = torch.ops.dojoc_ir.block_matmul(x, matrices, owners, useful)
        if not experts.has_bias:
            return y
        biases = getattr(experts, f"{name}_bias")
        return y + (biases if owners is None else biases[owners]).unsqueeze(-2)

    if experts.has_gate:
        return linear(experts._apply_gate(linear(rows, "gate_up_proj")), "down_proj")
    return linear(experts.act_fn(linear(rows, "up_proj")), "down_proj")


def _places(chosen: torch.Tensor, count: int, room: Room) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The row of each choice among the blocks of its pool, and the expert of each block unless that is fixed."""

    def up_to(length: int) -> torch.Tensor:
        return torch.arange(length, device=chosen.device)

    seen = (chosen.unsqueeze(-1) == up_to(count)).sum(2, dtype=torch.int32).cumsum(1, dtype=torch.int32)
    choice = up_to(chosen.shape[2])  # A token may choose one expert twice.
    repeats = ((chosen.unsqueeze(-1) == chosen.unsqueeze(-2)) & (choice >= choice.unsqueeze(-1))).sum(-1)
    turns = seen.gather(2, chosen) - repeats
    if room.is_whole:
        return chosen * room.length + turns, None
    taken = (seen[:, -1] + (room.length - 1)) // room.length
    ends = taken.cumsum(1)
    owners = (up_to(room.blocks).unsqueeze(-1) >= ends.unsqueeze(1)).sum(-1).clamp(max=count - 1)
    firsts = (ends - taken).gather(1, chosen.flatten(1)).reshape(chosen.shape)
    return firsts * room.length + turns, owners


def _sources(places: torch.Tensor, room: Room) -> torch.Tensor:
    """The token in each row of each block. Padding repeats the first, and nothing reads what comes of it."""
    tokens = torch.arange(places.shape[1], device=places.device).unsqueeze(-1).expand(places.shape)
    empty = places.new_zeros(room.pools, room.blocks * room.length)
    return empty.scatter_add(1, places.flatten(1), tokens.flatten(1)).unflatten(1, (room.blocks, room.length))
