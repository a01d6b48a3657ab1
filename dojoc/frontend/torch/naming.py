"""The names under which a PyTorch model's inputs are fed and its outputs returned."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dojoc.analysis.roles import WRITTEN_SUFFIX
from dojort.errors import ModelError


def uncompiled(model: Any) -> Any:
    """What `torch.compile` has wrapped, whose names lack the wrapper's prefix. Any other model is itself."""
    return getattr(model, "_orig_mod", model)


def parameter_names(module: torch.nn.Module, args: Sequence[Any]) -> list[str]:
    """The parameter of `forward` that takes each argument. Those that `*args` takes are `args_0`, `args_1`..."""
    try:
        bound = inspect.signature(module.forward).bind(*args)
    except TypeError as error:
        raise ModelError(f"{type(module).__name__}.forward does not take {len(args)} input(s): {error}") from None
    names = []
    for name, value in bound.arguments.items():
        is_variadic = bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{at}" for at in range(len(value))] if is_variadic else [name]
    return names


def input_names(parameters: Sequence[str], args: Sequence[Any]) -> list[str]:
    """A name for each leaf of the arguments. A list or dict adds its keys: `images_0`, `batch_mask`."""
    return [_joined(path) for path, _ in pytree.tree_leaves_with_path(dict(zip(parameters, args, strict=True)))]


def program_input_names(program: ExportedProgram) -> list[str]:
    """`input_names` of the call that was exported."""
    names = program.module_call_graph[0].signature.forward_arg_names
    spec = program.call_spec.in_spec
    args, kwargs = spec.unflatten([0] * spec.num_leaves)
    parameters = list(names or [f"input_{at}" for at in range(len(args))])[: len(args)]
    return input_names([*parameters, *kwargs], [*args, *kwargs.values()])


def named_outputs(result: Any, kind: type, written: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The leaves of `result` that are of `kind`: by key or field, else `output`, else `output_0`, `output_1`...

    The new contents of the inputs that were `written` follow, each as `NAME_updated`.
    """
    leaves = [(path, leaf) for path, leaf in pytree.tree_leaves_with_path(result) if isinstance(leaf, kind)]
    named = {}
    for at, (path, leaf) in enumerate(leaves):
        if all(isinstance(key, pytree.SequenceKey) for key in path):
            name = "output" if len(leaves) == 1 else f"output_{at}"
        else:
            name = f"output_{_joined(path)}" if isinstance(path[0], pytree.SequenceKey) else _joined(path)
        if name in named:
            raise ModelError(f"two outputs are named {name!r}")
        named[name] = leaf
    for input_name, contents in (written or {}).items():
        if (name := input_name + WRITTEN_SUFFIX) in named:
            raise ModelError(f"the model has an output {name!r}, which is also the name of what it writes to an input")
        named[name] = contents
    if not named and written is not None:
        raise ModelError("the model returns no tensor")
    return named


def _joined(path: pytree.KeyPath) -> str:
    return "_".join(str(part) for key in path for part in astuple(key))
