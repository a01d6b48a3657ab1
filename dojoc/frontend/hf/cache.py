"""Caches for transformers' interface whose shapes never change: one that a prompt fills, and one that a token extends.

Layers that keep a recurrent state use transformers' own classes, whose shapes are fixed already.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers import cache_utils

from dojort.errors import ModelError

_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention")
_RECURRENT = ("conv", "linear_attention")
_BOTH = ("hybrid", "hybrid_sliding")
ROW_AXIS = 2  # Of keys and values: (batch, heads, rows, depth)


class _Attention(cache_utils.CacheLayerMixin):
    """Position p has the row p, or within a window the row p % window. Attention does not mind their order."""

    def __init__(self, window: int | None, is_chunked: bool) -> None:
        super().__init__()
        self.window, self.is_chunked, self.is_sliding = window, is_chunked, window is not None
        self.position: torch.Tensor | None = None  # Of the one new token. None for a prompt
        self.mask_columns: int | None = None  # Only if the rows move up, so that the newest is the last

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self.position is None:
            self.keys, self.values = (x[:, :, -self.window :] if self.window else x for x in (keys, values))
            return keys, values
        self.keys, self.values = self._with_row(self.keys, keys), self._with_row(self.values, values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.position is None:
            return query_length, 0
        return self._rows, (self.mask_columns or self._rows) - self._rows

    def get_seq_length(self) -> Any:
        return 0 if self.position is None else self.position

    def get_max_length(self) -> int:
        return self.window or -1

    def last_visible_row(self) -> Any:
        """Masks take it for the query's position, and so hide just the rows that are empty or of an earlier chunk."""
        if self.mask_columns:
            return self.mask_columns - 1
        if self.position is None or self._rows != self.window:
            return self.get_seq_length()
        return self.position % self._rows if self.is_chunked else self.position.clamp(max=self._rows - 1)

    @property
    def _rows(self) -> int:
        return self.keys.shape[ROW_AXIS]

    def _with_row(self, rows: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        if self.mask_columns:
            return torch.cat([rows[:, :, 1:], new], ROW_AXIS)
        position = self.get_seq_length().reshape(1)
        return rows.index_copy(ROW_AXIS, position % self._rows if self._rows == self.window else position, new)


class _Both(cache_utils.LinearAttentionLayer, _Attention):
    def __init__(self, window: int | None, number_of_states: int) -> None:
        _Attention.__init__(self, window, False)
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states)

    get_seq_length, get_max_length = _Attention.get_seq_length, _Attention.get_max_length


class FixedCache(cache_utils.Cache):
    """Empty, until it is told to `resume`. Its tensors are named like `3.keys` and `4.recurrent_0`."""

    def __init__(self, config: Any) -> None:
        kinds, settings = cache_utils.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
        super().__init__(layers=[_layer(kind, **each) for kind, each in zip(kinds, settings)])
        self._position: Any = 0
        self.rows = 1  # Of its longest layer

    def resume(self, tensors: Mapping[str, torch.Tensor], position: torch.Tensor, shifts: bool) -> None:
        self._position = position
        self.rows = max((x.shape[ROW_AXIS] for name, x in tensors.items() if self.most_rows(name)), default=1)
        for layer in self.layers:
            layer.position, layer.mask_columns = position, self.rows if shifts else None
        for name, tensor in tensors.items():
            number, _, role = name.partition(".")
            layer, (kind, _, place) = self.layers[int(number)], role.partition("_")
            if not place:
                setattr(layer, kind, tensor)
                layer.is_initialized = True
                continue
            getattr(layer, f"{kind}_states")[int(place)] = tensor
            getattr(layer, f"is_{kind}_states_initialized")[int(place)] = layer.has_previous_state[int(place)] = True
            if kind == "conv":
                layer.conv_kernel_size[int(place)] = tensor.shape[-1]

    def tensors(self) -> dict[str, torch.Tensor]:
        found: dict[str, Any] = {}
        for number, layer in enumerate(self.layers):
            found |= {f"{number}.{kind}": getattr(layer, kind, None) for kind in ("keys", "values")}
            for kind in ("conv", "recurrent"):
                found |= {f"{number}.{kind}_{at}": x for at, x in getattr(layer, f"{kind}_states", {}).items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def most_rows(self, name: str) -> float | None:
        """How far a tensor grows along `ROW_AXIS`. None for a recurrent state."""
        number, _, role = name.partition(".")
        return (self.layers[int(number)].window or float("inf")) if role in ("keys", "values") else None

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._position

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        layer = self.layers[layer_idx]
        return layer.last_visible_row() if isinstance(layer, _Attention) else self._position


def _layer(kind: str, sliding_window: int | None = None, number_of_states: int = 1) -> Any:
    if kind in _ATTENTION:
        return _Attention(sliding_window, kind == "chunked_attention")
    if kind in _RECURRENT:
        return cache_utils.LinearAttentionLayer(number_of_states)
    if kind in _BOTH:
        return _Both(sliding_window, number_of_states)
    if kind == "dummy":
        return cache_utils.DummyLayer()
    raise ModelError(f"the model has layers of the kind {kind!r}, whose cache dojoc cannot keep")
