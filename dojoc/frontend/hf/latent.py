"""Latent attention for one new token, with its matrices absorbed (DeepSeek-V2, 2024, section 2.1.2).

Transformers expands every row of the cache to keys and values in each step. Here the query goes through the keys'
matrix instead, and the result through the values', so attention reads the cache as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers.modeling_utils import AttentionInterface

from dojoc.frontend.torch.threads import patching

Pair = tuple[torch.Tensor, torch.Tensor]


@contextmanager
def absorbing_latents(model: torch.nn.Module) -> Iterator[None]:
    """While the model is traced. The expansion is still traced, and is dropped once nothing reads it."""
    last: list[torch.Tensor] = []  # The latest keys and values, and the latents and rotated keys that gave them
    get_interface = AttentionInterface.get_interface

    def expand(original: Callable[..., Pair], layer: Any, latents: torch.Tensor, rotated: torch.Tensor) -> Pair:
        last[:] = *original(layer, latents, rotated), latents, rotated
        return last[0], last[1]

    def attend(original: Any, layer: Any, query: Any, keys: Any, values: Any, *more: Any, **settings: Any) -> Any:
        is_as_expanded = bool(last) and keys is last[0] and values is last[1]
        if not is_as_expanded or layer.kv_b_proj.bias is not None or settings.get("scaling") is None:
            return original(layer, query, keys, values, *more, **settings)
        (latents, rotated), heads, depth = last[2:], query.shape[1], layer.qk_nope_head_dim
        matrices = layer.kv_b_proj.weight.unflatten(0, (heads, -1))
        query = torch.cat(
            [torch.einsum("bhqd,hdl->bhql", query[..., :depth], matrices[:, :depth]), query[..., depth:]], -1
        )
        keys, values = (each.expand(-1, heads, -1, -1) for each in (torch.cat([latents, rotated], -1), latents))
        result, weights = original(layer, query, keys, values, *more, **settings)
        return torch.einsum("bqhl,hdl->bqhd", result, matrices[:, depth:]), weights

    def interface(*args: Any, **kwargs: Any) -> Any:
        return partial(attend, get_interface(*args, **kwargs))

    with ExitStack() as stack:
        if kinds := {type(each) for each in model.modules() if hasattr(each, "expand_kv")}:
            stack.enter_context(patching(AttentionInterface, "get_interface", interface))
        for kind in kinds:
            stack.enter_context(patching(kind, "expand_kv", partial(expand, kind.expand_kv)))
        yield
