"""What decides where gradients go in eager PyTorch, but leaves no record, or a false one, in an export."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch.autograd.graph import Node, get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from dojoc.frontend.torch.threads import patching
from dojort.errors import ModelError

USE_THE_BACKEND = 'or train with torch.compile(backend="dojoc")'


@contextmanager
def tracing_gradients(module: torch.nn.Module) -> Iterator[None]:
    """Refuses a model whose export would have other gradients."""
    with (
        refusing_hooks(module),
        module.register_forward_hook(lambda _module, _args, result: _inspect_backward(result)),
        patching(CheckpointFunction, "apply", _without_checkpoint),
        inference_as_grad_mode(),
        patching(torch.autograd, "grad", partial(_gradient, torch.autograd.grad)),
        patching(torch.autograd, "backward", _refuse_backward),
        _Watch(),
    ):
        yield


@contextmanager
def refusing_hooks(module: torch.nn.Module) -> Iterator[None]:
    """Those on its weights, on its layers and on saved tensors."""
    refuse_hooks_on_weights(dict(module.named_parameters()))
    for name, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:
            refuse_hook(f"the module {name or type(part).__name__} has a backward hook")
    enter_hooks = saved_tensors_hooks.__enter__

    def enter_only_pytorchs_hooks(hooks: saved_tensors_hooks) -> None:
        """Its own, for checkpoints and for saving on the CPU, give back what they got."""
        if not getattr(hooks.unpack_hook, "__module__", "").startswith("torch."):
            refuse_hook("forward sets a hook on the tensors that are saved for gradients (saved_tensors_hooks)")
        enter_hooks(hooks)

    with patching(saved_tensors_hooks, "__enter__", enter_only_pytorchs_hooks):
        yield


@contextmanager
def inference_as_grad_mode() -> Iterator[None]:
    """A trace records a change of the grad mode, but none of the inference mode."""
    with (
        patching(torch.inference_mode, "__enter__", _enter_as_grad_mode),
        patching(torch.inference_mode, "__exit__", _exit_as_grad_mode),
    ):
        yield


def refuse_hooks_on_weights(weights: dict[str, Any]) -> None:
    if torch.nn.modules.module._global_backward_hooks or torch.nn.modules.module._global_backward_pre_hooks:
        refuse_hook("a backward hook is registered for all modules")
    for name, x in weights.items():
        if _is_differentiated(x) and (
            x._backward_hooks or x._post_accumulate_grad_hooks or _has_hooks(_accumulator(x))
        ):
            refuse_hook(f"the parameter {name} has a hook on its gradient")


def refuse_hook(finding: str) -> NoReturn:
    raise ModelError(f"{finding}, which a compiled step would not run: remove the hook, {USE_THE_BACKEND}")


def refuse_custom_backward(name: str) -> NoReturn:
    raise ModelError(
        f"torch.export drops the custom backward of {name}, an autograd.Function: "
        f"write it with tensor operations and detach(), {USE_THE_BACKEND}"
    )


def _accumulator(weight: torch.Tensor) -> Node | None:
    with torch.inference_mode(False):
        return None if weight.is_inference() or weight.layout != torch.strided else get_gradient_edge(weight).node


def _has_hooks(node: Node | None) -> bool:
    """A node does not list its hooks, but the handle of one more leads to them."""
    if node is None:
        return False
    with node.register_hook(lambda *_: None) as after, node.register_prehook(lambda *_: None) as before:
        return len(after.hooks_dict_ref()) > 1 or len(before.hooks_dict_ref()) > 1


def _inspect_backward(result: Any) -> None:
    """Walks what autograd would run for the outputs."""
    pending = [x.grad_fn for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        function = getattr(node, "_forward_cls", None)
        if function and not function.__module__.startswith("torch."):
            refuse_custom_backward(function.__name__)
        if _has_hooks(node):
            refuse_hook(f"forward sets a hook on the gradient function {node.name()}")
        pending += [source for source, _ in node.next_functions]


class _Watch(TorchFunctionMode):
    """Sees each call of `forward`, for changes to tensors that autograd and the exported graph take differently."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
            refuse_hook(f"forward sets a hook on a gradient ({function.__name__})")
        was_trained = bool(args) and _is_differentiated(args[0])
        result = function(*args, **kwargs or {})
        if was_trained and not args[0].requires_grad:
            raise ModelError("forward turns requires_grad off, which torch.export ignores: do that before compiling")
        return result


def _gradient(grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Export records the operations of an inner gradient, but not whether they are differentiated in turn."""
    result = grad(*args, **kwargs)
    if inspect.signature(grad).bind(*args, **kwargs).arguments.get("create_graph"):
        return result
    return pytree.tree_map_only(torch.Tensor, torch.detach, result)


def _refuse_backward(*_: Any, **__: Any) -> NoReturn:
    raise ModelError("forward calls backward(), whose gradients a compiled step would drop: return the loss instead")


def _without_checkpoint(run: Any, _preserves_random_state: bool, *args: Any) -> Any:
    """A reentrant checkpoint runs under `no_grad`, yet has gradients if one of its arguments needs them."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(map(_is_differentiated, args))):
        return run(*args)


def _enter_as_grad_mode(region: Any) -> None:
    region.had_gradients = torch.is_grad_enabled()
    torch.set_grad_enabled(not region.mode)


def _exit_as_grad_mode(region: Any, *_: Any) -> None:
    torch.set_grad_enabled(region.had_gradients)


def _is_differentiated(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad
