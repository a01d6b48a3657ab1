"""Traces only the first of a model's layers that are alike, and copies its ops for the others.

A later layer leaves one node in the trace, `repeated`. It says: these are the first layer's results, had it been given
those tensors instead. Layers are alike if they have the same parts and settings, take the same arguments but for the
first, and never compute with their own number.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.registry import Call, rule
from dojoc.ir.builder import Tensor
from dojoc.ir.graph import Graph, Op, Value

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "forward_" not in name} - {"training"} | {"_kernel_funcs"}
_NUMBER_NAMES = ("layer_idx", "layer_id", "layer_num", "layer_number")
_is_sharing = ContextVar("is_sharing", default=False)


class _NotAlikeError(Exception):
    """Found only when the ops are copied."""


def import_entry(entry: torch.nn.Module, inputs: tuple[Any, ...], for_training: bool = False) -> Graph:
    token = _is_sharing.set(True)
    try:
        return import_torch(entry, inputs, for_training=for_training)
    except _NotAlikeError:
        _is_sharing.set(False)
        return import_torch(entry, inputs, for_training=for_training)
    finally:
        _is_sharing.reset(token)


@contextmanager
def sharing_layers(model: torch.nn.Module) -> Iterator[None]:
    """Around a call of the model. It changes nothing outside `import_entry`."""
    traced: dict[Hashable, _Traced | None] = {}
    with ExitStack() as patches:
        for path, layer in _layers(model) if _is_sharing.get() else ():
            patches.enter_context(
                mock.patch.dict(vars(layer), forward=partial(_run, traced, path, layer, layer.forward))
            )
        yield


def _layers(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, GradientCheckpointingLayer) and name.isdigit():
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


@dataclass(frozen=True)
class _Traced:
    path: str
    arguments: Any  # Keeps their ids from being reused
    inputs: list[torch.Tensor]
    results: list[Any]  # The leaves of what it returned, and of what it left in its part of the cache
    structure: pytree.TreeSpec


def _run(
    traced: dict[Hashable, _Traced | None],
    path: str,
    layer: Any,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    number = int(path.rpartition(".")[2])
    arguments, structure = pytree.tree_flatten((args, kwargs))
    caches = [each for each in arguments if isinstance(each, Cache)]
    is_followed = all(isinstance(each, (torch.Tensor, Cache, *_PLAIN)) for each in arguments)
    if not (is_followed and args and torch.is_tensor(args[0]) and all(number < len(each) for each in caches)):
        return forward(*args, **kwargs)
    kept = vars(caches[0].layers[number]) if caches else {}
    own, own_structure = pytree.tree_flatten((args[0], [*layer.parameters(), *layer.buffers()], kept))
    inputs = [each for each in (*own, *arguments[1:]) if torch.is_tensor(each)]
    shared = [each if isinstance(each, _PLAIN) else id(each) for each in arguments[1:]]
    key = repr((_settings(layer), structure, shared, own_structure, list(map(_described, own))))
    if key not in traced:
        traced[key], result = _trace(path, layer, partial(forward, *args, **kwargs), arguments, inputs, caches, kept)
        return result
    if (first := traced[key]) is None:
        return forward(*args, **kwargs)
    outputs = [each for each in first.results if torch.is_tensor(each)]
    copies = iter(torch.ops.dojoc.repeated(outputs, first.inputs, inputs, first.path, path))
    result, left = first.structure.unflatten([next(copies) if torch.is_tensor(x) else x for x in first.results])
    kept.update(left)
    return result


def _trace(
    path: str,
    layer: torch.nn.Module,
    forward: Callable[[], Any],
    arguments: Sequence[Any],
    inputs: Sequence[torch.Tensor],
    caches: Sequence[Cache],
    kept: dict[str, Any],
) -> tuple[_Traced | None, Any]:
    """None if the layer does more than turn its inputs into its results. Clones are safe from later writes."""

    def others() -> list[Any]:
        parts = [vars(part) for cache in caches for part in cache.layers if vars(part) is not kept]
        written = [x._version for x in (*arguments, *layer.buffers(), *pytree.tree_leaves(parts)) if torch.is_tensor(x)]
        return [written, list(map(id, pytree.tree_leaves(parts))), _settings(layer)]

    before, given = others(), [x if isinstance(x, torch.nn.Parameter) else x.clone() for x in inputs]
    with _watching_numbers(layer) as uses:
        result = forward()
    results, structure = pytree.tree_flatten((result, kept))
    if uses or others() != before or not all(isinstance(each, (torch.Tensor, *_PLAIN)) for each in results):
        return None, result
    return _Traced(path, arguments, given, pytree.tree_map_only(torch.Tensor, torch.clone, results), structure), result


def _settings(layer: torch.nn.Module) -> list[Any]:
    return [
        (name, type(part), list(part._parameters), list(part._buffers), key, _described_setting(value, part))
        for name, part in layer.named_modules()
        for key, value in vars(part).items()
        if key not in _BOOKKEEPING and key not in _NUMBER_NAMES and (key, part) != ("forward", layer)
    ]


def _described_setting(value: Any, owner: torch.nn.Module) -> Any:
    if isinstance(value, partial):
        return _described_setting((value.func, value.args, value.keywords), owner)
    if isinstance(value, MethodType) and value.__self__ is owner:
        return value.__func__
    if isinstance(value, list | tuple):
        return [_described_setting(each, owner) for each in value]
    if isinstance(value, dict):
        return {key: _described_setting(each, owner) for key, each in value.items()}
    return value if isinstance(value, _PLAIN) else id(value)


def _described(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad) if torch.is_tensor(leaf) else leaf


class _Number:
    """A layer's number, which notes each use but that of finding the layer's part of the cache."""

    def __init__(self, value: int, uses: list[int]) -> None:
        self.value, self.uses = value, uses


def _noting(method: str) -> Callable[..., Any]:
    def noted(number: _Number, *others: Any) -> Any:
        if "cache" not in sys._getframe(1).f_globals["__name__"].rpartition(".")[2]:
            number.uses.append(number.value)
        return getattr(number.value, method)(*others)

    return noted


for _name in vars(int).keys() & {*vars(operator), "__int__", "__float__", "__bool__", "__hash__", "__format__"}:
    for _method in (_name, f"__r{_name[2:]}"):
        if _name != "__doc__" and hasattr(int, _method):
            setattr(_Number, _method, _noting(_method))


@contextmanager
def _watching_numbers(layer: torch.nn.Module) -> Iterator[list[int]]:
    uses: list[int] = []
    with ExitStack() as patches:
        for part in layer.modules():
            for name in _NUMBER_NAMES:
                if type(number := vars(part).get(name)) is int:
                    patches.enter_context(mock.patch.object(part, name, _Number(number, uses)))
        yield uses


_library = torch.library.Library("dojoc", "FRAGMENT")
_library.define("repeated(Tensor[] results, Tensor[] old, Tensor[] new, str old_path, str new_path) -> Tensor[]")
_library.impl("repeated", lambda results, *_: [torch.empty_like(x) for x in results], "Meta")


@rule("dojoc.repeated")
def _copy_ops(
    call: Call, results: list[Tensor], old: list[Tensor], new: list[Tensor], old_path: str, new_path: str
) -> list[Tensor]:
    builder, copies = call.builder, {before.value: after for before, after in zip(old, new)}
    for before, after in zip(old, new):
        was_looked_at = before.rank and before.value in call.context.literals and before.value != after.value
        if was_looked_at or copies[before.value].value != after.value:
            raise _NotAlikeError
    found: dict[Value, Op] = {}
    pending, start = [result.value for result in results], builder.serial(old[0].value)
    while pending:
        value = pending.pop()
        is_new = value not in copies and value not in found and builder.serial(value) > start
        if is_new and (op := builder.producer(value)):
            found[value] = op
            pending += [operand.value for operand in op.operands]
    for value in sorted(found, key=builder.serial):
        op = found[value]
        is_inside = f"{op.label}.".startswith(f"{old_path}.")
        if not is_inside and not any(each.value in copies for each in op.operands):
            continue
        with builder.layer(new_path + op.label.removeprefix(old_path) if is_inside else op.label):
            operands = [(copies.get(each.value) or Tensor(builder, each.value), each.access) for each in op.operands]
            if any(step.fn == "uniform" for step in op.body):  # Each layer draws numbers of its own.
                operands[0] = call.context.random_key(), operands[0][1]
            copies[value] = builder.emit(value.shape, value.dtype, operands, op.body, op.sizes[op.rank :], op.useful)
    return [copies.get(result.value, result) for result in results]
