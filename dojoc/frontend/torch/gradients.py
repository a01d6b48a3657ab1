"""What decides where gradients go in eager PyTorch, but leaves no record, or a false one, in an export."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def tracing_gradients() -> Iterator[set[str]]:
    """Collects the `autograd.Function`s that gradients pass through, whose own backward is lost."""
    names = set()
    apply = torch.autograd.Function.apply.__func__

    def record(function: type, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction:
            return _without_checkpoint(*args)
        result = apply(function, *args, **kwargs)
        if any(map(_is_differentiated, pytree.tree_leaves(result))) and not function.__module__.startswith("torch."):
            names.add(function.__name__)
        return result

    with (
        mock.patch.object(torch.autograd.Function, "apply", classmethod(record)),
        mock.patch.multiple(torch.inference_mode, __enter__=_enter_as_grad_mode, __exit__=_exit_as_grad_mode),
    ):
        yield names


def _without_checkpoint(run: Any, _preserves_random_state: bool, *args: Any) -> Any:
    """A reentrant checkpoint runs under `no_grad`, yet has gradients if one of its arguments needs them."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(map(_is_differentiated, args))):
        return run(*args)


def _enter_as_grad_mode(region: Any) -> None:
    """Export records a change of the grad mode, but none of the inference mode."""
    region.had_gradients = torch.is_grad_enabled()
    torch.set_grad_enabled(not region.mode)


def _exit_as_grad_mode(region: Any, *_: Any) -> None:
    torch.set_grad_enabled(region.had_gradients)


def _is_differentiated(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad
