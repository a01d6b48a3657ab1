"""The two steps of generation as graphs. Each gives `next_token`, the likeliest one for every user."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dojoc.frontend.hf.cache import ROW_AXIS, FixedCache
from dojoc.frontend.hf.latent import absorbing_latents
from dojoc.frontend.hf.wrapper import Wrapper
from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.tensors import torch_dtype
from dojoc.ir.graph import Graph, State, Value
from dojort.dtypes import Array
from dojort.errors import ModelError

CACHE = "cache."
NEXT_TOKEN = "next_token"
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")


class _Step(Wrapper):
    def next_token(self, input_ids: torch.Tensor, cache: FixedCache, **further: torch.Tensor) -> torch.Tensor:
        if not (name := next((name for name in _CACHE_PARAMETERS if name in self.accepted), None)):
            raise _keeps_no_cache(self.model_itself)
        result = self.call({"use_cache": True, "logits_to_keep": 1, **further}, input_ids=input_ids, **{name: cache})
        return result.logits[:, -1].argmax(-1, keepdim=True)


class Prefill(_Step):
    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        cache = FixedCache(self.model_itself.config)
        token = self.next_token(input_ids, cache)
        if not cache.tensors():
            raise _keeps_no_cache(self.model_itself)
        return {NEXT_TOKEN: token, **{CACHE + name: tensor for name, tensor in cache.tensors().items()}}


class Decode(_Step):
    """With `spells_out` it gives the model its mask and positions. With `shifts` too, its cache is padded in front."""

    def __init__(self, model: Any, cache: Mapping[str, Value], spells_out: bool = False, shifts: bool = False) -> None:
        super().__init__(model)
        self.spells_out, self.shifts = spells_out, shifts
        self.cache = torch.nn.ModuleDict()
        for name, value in cache.items():
            number, _, role = name.partition(".")
            if number not in self.cache:
                self.cache[number] = torch.nn.Module()
            empty = torch.empty(value.shape, dtype=torch_dtype(value.dtype), device="meta")
            self.cache[number].register_buffer(role, empty)

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor) -> dict[str, torch.Tensor]:
        cache, buffers = FixedCache(self.model_itself.config), dict(self.cache.named_buffers())
        cache.resume(buffers, position, self.shifts)
        further = {}
        if self.spells_out:
            ages = torch.arange(cache.rows - 1, -1, -1).expand(len(input_ids), -1)
            further["attention_mask"] = (ages <= position).long() if self.shifts else torch.ones_like(ages)
            further["position_ids"] = position.expand_as(input_ids)
        with absorbing_latents(self.model_itself):
            token = self.next_token(input_ids, cache, **further)
        for name, tensor in cache.tensors().items():
            buffers[name].copy_(tensor)
        return {NEXT_TOKEN: token}


def prefill_graph(model: Any, batch: int, tokens: int) -> Graph:
    """Takes `input_ids`, and also gives the tensors of the cache."""
    return import_torch(Prefill(model), (torch.zeros(batch, tokens, dtype=torch.int64),))


def decode_graph(model: Any, batch: int, cache: Mapping[str, Value]) -> Graph:
    """For timing. It takes `input_ids` and their `position`, and its state is the cache."""
    try:
        return _import_decode(Decode(model, cache), batch)
    except ModelError:  # Left to itself, a model such as OPT makes a mask whose length is the position.
        return _import_decode(Decode(model, cache, spells_out=True), batch)


def resumed_decode_graph(
    model: Any, batch: int, cache: Mapping[str, Value], prefilled: Callable[[str], Array], prompt_tokens: int
) -> Graph:
    """Its cache starts from the prefill's outputs, which are read only on demand.

    A model that is not declared fit for a static cache may, like GPT-Neo, take the last row for its own token's.
    Such a one gets rows that move up with each token, as if its prompt were padded on the left.
    """
    layers = FixedCache(model.config)
    shifts = not model._can_compile_fullgraph and any(map(layers.most_rows, cache))
    graph = _import_decode(Decode(model, cache, True, True), batch) if shifts else decode_graph(model, batch, cache)

    def read(value: Value) -> Array:
        rows = prefilled(value.name)
        if not layers.most_rows(value.name.removeprefix(CACHE)):
            return rows
        count, room = rows.shape[ROW_AXIS], value.shape[ROW_AXIS]
        padded = np.pad(rows, [(0, whole - part) for whole, part in zip(value.shape, rows.shape)])
        return np.roll(padded, (room if shifts else prompt_tokens) - count, ROW_AXIS)

    def resumed(state: State) -> State:
        return replace(state, initial=replace(state.initial, read=partial(read, state.value)))

    return replace(graph, state=tuple(resumed(s) if s.value.name.startswith(CACHE) else s for s in graph.state))


def _import_decode(step: Decode, batch: int) -> Graph:
    return import_torch(step, (torch.zeros(batch, 1, dtype=torch.int64), torch.zeros((), dtype=torch.int64)))


def _keeps_no_cache(model: Any) -> ModelError:
    return ModelError(
        f"a {type(model).__name__} does not use transformers' cache interface, which `generate` needs. "
        "`dojoc compile` times one call of it"
    )
