"""Eager PyTorch and `torch.optim` as the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dojoc.api import Source
from dojoc.check.compare import Comparison, Tolerance, compare, largest, worst_of
from dojoc.check.reference import Arrays
from dojoc.frontend.torch.eager import Eager
from dojoc.frontend.torch.naming import named_outputs
from dojoc.frontend.torch.tensors import from_numpy, to_numpy
from dojoc.options import Options
from dojoc.passes.losses import class_axis_of
from dojort.dtypes import Array
from dojort.errors import ModelError
from dojort.messages import cause


class TorchReference(Eager):
    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source.model, source.example_inputs)
        self._options = options
        # Whatever an export has lost of its module, it has lost in PyTorch too.
        self.name = "eager PyTorch" if isinstance(source.model, torch.nn.Module) else "the exported graph in PyTorch"

    def compare_step(
        self, feeds: Arrays, loss: Array, state: Callable[[], Arrays], tolerance: Tolerance
    ) -> tuple[list[Comparison], list[str]]:
        """Leaves gradients and new running statistics in the model."""
        try:
            expected = self._loss(feeds)
            self.module.zero_grad()
            expected.backward()
        except Exception as error:
            raise ModelError(f"the training step fails in PyTorch itself: {cause(error)}") from error
        actual = state()
        weights, notes = self._compare_weights(actual, float(feeds["lr"]), tolerance.updates)
        comparisons = [compare("loss", _doubles(loss), _doubles(to_numpy(expected)), tolerance.outputs), weights]
        buffers = {
            key: _doubles(to_numpy(buffer))
            for key, buffer in self.module.named_buffers()
            if key in actual and buffer.is_floating_point()
        }
        if buffers:
            scale = max(map(largest, buffers.values()))
            each = [compare(key, _doubles(actual[key]), buffers[key], tolerance.outputs, scale) for key in buffers]
            comparisons.append(worst_of("buffers", each))
        return comparisons, notes

    def _loss(self, feeds: Arrays) -> Any:
        args, kwargs = self.arguments(feeds)
        first = _widened(next(iter(named_outputs(self.module(*args, **kwargs), torch.Tensor).values())))
        if self._options.loss == "mse":
            return functional.mse_loss(first, _widened(from_numpy(feeds["labels"])))
        if self._options.loss:
            logits = first.movedim(class_axis_of(tuple(first.shape), self._options.class_axis), -1)
            return functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), from_numpy(feeds["labels"]).ravel())
        return first.reshape(())

    def _compare_weights(self, actual: Arrays, lr: float, tolerance: float) -> tuple[Comparison, list[str]]:
        """Errors count against the size of the step. Against the weights' own size, any small step would pass."""
        weights = {key: weight for key, weight in self.module.named_parameters() if key in actual}
        masters = {key: _widened(weight.detach()).clone() for key, weight in weights.items()}
        gradients = {key: _widened(weight.grad) for key, weight in weights.items() if weight.grad is not None}
        for key, gradient in gradients.items():
            masters[key].grad = gradient
        optimizer = torch.optim.SGD if self._options.train == "sgd" else torch.optim.AdamW
        settings = self._options.model_dump(include={"momentum", "weight_decay", "betas", "eps"}, exclude_none=True)
        if self._options.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(masters.values(), self._options.max_grad_norm)
        optimizer(masters.values(), lr, **settings).step()

        step = max(largest(to_numpy(masters[key] - weights[key])) for key in weights)
        noise = tolerance * max((largest(to_numpy(gradient)) for gradient in gradients.values()), default=0)
        each, undecided = [], 0
        for key, master in masters.items():
            expected = to_numpy(master)
            ours = actual[key].astype(expected.dtype)
            slack = 2 * np.spacing(np.abs(expected))  # A step can be finer than the weight's own rounding.
            if self._options.train == "adamw" and key in gradients:
                # Its first step is lr times the gradient's sign, which rounding decides where the gradient is tiny.
                is_tiny = np.abs(to_numpy(gradients[key])) < noise
                slack, undecided = slack + 2 * lr * is_tiny, undecided + int(is_tiny.sum())
            beyond = ours - np.clip(ours - expected, -slack, slack)
            each.append(compare(key, np.asarray(beyond, expected.dtype), expected, tolerance, step))
        total = sum(master.numel() for master in masters.values())
        note = (
            f"{undecided:,} of {total:,} weights have a gradient within the tolerance of zero, "
            "so AdamW may step either way for them."
        )
        return worst_of("weights", each), [note] * bool(undecided)


def _widened(tensor: Any) -> Any:
    """Losses and master weights are at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _doubles(array: Array) -> Array:
    return array.astype(np.float64)
