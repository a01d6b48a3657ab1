"""The two steps of generation as graphs. Each gives `next_token`, the likeliest one for every user."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dojoc.frontend.hf.cache import FixedCache
from dojoc.frontend.hf.entry import Entry
from dojoc.frontend.hf.layers import import_entry
from dojoc.frontend.torch.tensors import torch_dtype
from dojoc.ir.graph import Graph, Value
from dojort.dtypes import Array
from dojort.errors import ModelError

CACHE = "cache."
NEXT_TOKEN = "next_token"
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")


class _Step(Entry):
    def next_token(self, input_ids: torch.Tensor, cache: FixedCache, **further: torch.Tensor) -> torch.Tensor:
        if not (name := next((name for name in _CACHE_PARAMETERS if name in self.accepted), None)):
            raise _keeps_no_cache(self.model_itself)
        result = self.call({"use_cache": True, "logits_to_keep": 1}, input_ids=input_ids, **{name: cache}, **further)
        return result.logits[:, -1].argmax(-1, keepdim=True)


class Prefill(_Step):
    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        cache = FixedCache(self.model_itself.config)
        token = self.next_token(input_ids, cache)
        if not cache.tensors():
            raise _keeps_no_cache(self.model_itself)
        return {NEXT_TOKEN: token, **{CACHE + name: tensor for name, tensor in cache.tensors().items()}}


class Decode(_Step):
    def __init__(self, model: Any, cache: Mapping[str, Value], spells_out: bool) -> None:
        super().__init__(model)
        self.spells_out = spells_out
        self.cache = torch.nn.ModuleDict()
        for name, value in cache.items():
            number, _, role = name.partition(".")
            if number not in self.cache:
                self.cache[number] = torch.nn.Module()
            empty = torch.empty(value.shape, dtype=torch_dtype(value.dtype), device="meta")
            self.cache[number].register_buffer(role, empty)

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor) -> dict[str, torch.Tensor]:
        cache, buffers = FixedCache(self.model_itself.config), dict(self.cache.named_buffers())
        cache.resume(buffers, position)
        further = {}
        if self.spells_out:
            rows, _ = cache.get_mask_sizes(1, 0)
            further["attention_mask"] = input_ids.new_ones(len(input_ids), rows)
            further["position_ids"] = position.expand_as(input_ids)
        token = self.next_token(input_ids, cache, **further)
        for name, tensor in cache.tensors().items():
            buffers[name].copy_(tensor)
        return {NEXT_TOKEN: token}


def prefill_graph(model: Any, batch: int, tokens: int) -> Graph:
    """Takes `input_ids`, and also gives the tensors of the cache."""
    return import_entry(Prefill(model), (torch.zeros(batch, tokens, dtype=torch.int64),))


def decode_graph(model: Any, batch: int, cache: Mapping[str, Value], contents: Callable[[str], Array]) -> Graph:
    """Takes `input_ids` and their `position`. The cache is its state, whose `contents` are read only on demand."""
    inputs = torch.zeros(batch, 1, dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    step = Decode(model, cache, spells_out=False)
    try:
        graph = import_entry(step, inputs)
    except ModelError:
        if not {"attention_mask", "position_ids"} <= set(step.accepted):
            raise
        # Left to itself, a model such as OPT makes a mask whose length is the position.
        graph = import_entry(Decode(model, cache, spells_out=True), inputs)

    def padded(value: Value) -> Array:
        filled = contents(value.name.removeprefix(CACHE))
        return np.pad(filled, [(0, whole - part) for whole, part in zip(value.shape, filled.shape)])

    state = [
        replace(each, initial=replace(each.initial, read=lambda value=each.value: padded(value)))  # type: ignore[misc]
        if each.value.name.startswith(CACHE)
        else each
        for each in graph.state
    ]
    return replace(graph, state=tuple(state))


def _keeps_no_cache(model: Any) -> ModelError:
    return ModelError(
        f"a {type(model).__name__} does not use transformers' cache interface, which `generate` needs. "
        "`dojoc compile` times one call of it"
    )
