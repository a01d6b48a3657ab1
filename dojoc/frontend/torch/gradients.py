"""What decides where gradients go in eager PyTorch, but leaves no record, or a false one, in an export."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from dojort.errors import ModelError


@contextmanager
def tracing_gradients(module: torch.nn.Module) -> Iterator[None]:
    """Refuses a model whose export would have other gradients. Hooks only warn, since many just log."""
    names = set()
    apply = inspect.getattr_static(torch.autograd.Function, "apply")  # A class method, in C from PyTorch 2.14 on

    def record(function: type, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction:
            return _without_checkpoint(*args)
        result = apply.__get__(None, function)(*args, **kwargs)
        if any(map(_is_differentiated, pytree.tree_leaves(result))) and not function.__module__.startswith("torch."):
            names.add(function.__name__)
        return result

    with (
        mock.patch.object(torch.autograd.Function, "apply", classmethod(record)),
        mock.patch.multiple(torch.inference_mode, __enter__=_enter_as_grad_mode, __exit__=_exit_as_grad_mode),
        _Watch() as watch,
    ):
        yield
    if names:
        raise ModelError(
            f"torch.export drops the custom backward of {', '.join(sorted(names))}: write it with tensor operations "
            'and detach(), or train with torch.compile(backend="dojoc")'
        )
    holders = [*module.modules(), *module.parameters()]
    if watch.saw_hook or any(x._backward_hooks or getattr(x, "_backward_pre_hooks", None) for x in holders):
        warnings.warn("the model has hooks on its gradients, which the compiled step does not run", stacklevel=1)


class _Watch(TorchFunctionMode):
    """Sees each call of `forward`, for changes to tensors that autograd and the exported graph take differently."""

    def __init__(self) -> None:
        self.saw_hook = False
        self._detached: set[torch.UntypedStorage] = set()  # Of activations

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_hook |= function is torch.Tensor.register_hook
        if not (args and isinstance(x := args[0], torch.Tensor) and torch._C._has_storage(x)):
            return function(*args, **kwargs or {})
        is_activation = (x if x._base is None else x._base).grad_fn is not None
        if is_activation and function in (torch.detach, torch.Tensor.detach):
            self._detached.add(x.untyped_storage())
        is_hidden = not torch.is_grad_enabled() if is_activation else x.untyped_storage() in self._detached
        version, was_trained = is_hidden and x._version, x.requires_grad
        result = function(*args, **kwargs or {})
        if is_hidden and x._version != version:
            raise ModelError(
                f"forward changes an activation in place with {function.__name__}, under no_grad() or through detach() "
                "or .data, which would give other gradients than PyTorch's: write x + (new - x).detach()"
            )
        if was_trained and not x.requires_grad:
            raise ModelError("forward turns requires_grad off, which torch.export ignores: do that before compiling")
        return result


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
