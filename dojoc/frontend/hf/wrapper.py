"""Another `forward` for a model, under which its layers and weights keep their names."""

from __future__ import annotations

import inspect
from typing import Any

import torch


class Wrapper(torch.nn.Module):
    """Shares the model's tables instead of holding it as a child, which would add a prefix to every name."""

    def __init__(self, model: Any, is_trained: bool = False) -> None:
        super().__init__()
        self.__dict__.update(model_itself=model, _modules=dict(model._modules), training=model.training)
        self.__dict__.update(_parameters=model._parameters, _buffers=model._buffers)
        self._non_persistent_buffers_set = model._non_persistent_buffers_set
        self.is_trained = is_trained
        self.accepted = list(inspect.signature(model.forward).parameters)

    def call(self, optional: dict[str, Any], **arguments: Any) -> Any:
        """Those that are `optional` are given only to a model that lists them."""
        listed = {name: value for name, value in optional.items() if name in self.accepted}
        # With gradients on, experts ask autograd about tensors, which only the slower tracer can answer.
        with torch.set_grad_enabled(self.is_trained):
            return self.model_itself.forward(**arguments, **listed, return_dict=True)
