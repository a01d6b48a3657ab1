"""`dojoc.compile`: any kind of model in, a program out."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from pydantic import Field

from dojoc.compiler import compile_graph
from dojoc.frontend.fixed_inputs import with_fixed_inputs
from dojoc.ir.graph import Graph
from dojoc.ir.ops.capacity import assuming_load
from dojoc.model_names import is_hugging_face, refuse_unprefixed_repository
from dojoc.options import OPTIMIZER_SETTINGS, Options
from dojoc.plan.file import MeshPlanFile, read_plan
from dojoc.progress import progress
from dojoc.recipes import Recipe
from dojort.errors import ModelError, OptionError
from dojort.program.program import Program

_TORCH_PATH = re.compile(r".*(\.pt2|\.py(:\w*)?)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Source:
    """A model as its own framework holds it: for ONNX, a path or a ModelProto."""

    model: Any
    is_torch: bool
    example_inputs: tuple[Any, ...] | None = None
    is_hugging_face: bool = False  # Then its examples have their shapes already.
    has_weights: bool = True  # False for a config alone


def compile(model: Any, example_inputs: tuple[Any, ...] | None = None, **options: Any) -> Program:
    """Compiles a model for a machine. docs/cli.md lists the options.

    `model` is the path of an `.onnx` or `.pt2` file, `"FILE.py:FUNCTION"`, `"hf:ORG/NAME"`, a folder with a
    config.json or such a file, a ModelProto, an ExportedProgram, or an `nn.Module` with its `example_inputs`.
    Every refusal is a `DojocError`.
    """
    torch = sys.modules.get("torch")
    has_optimizer = torch and isinstance(options.get("train"), torch.optim.Optimizer)
    checked = _with_optimizer(model, **options) if has_optimizer else Options.from_keywords(**options)
    return compile_source(open_source(model, checked, example_inputs), checked)


def compile_source(source: Source, options: Options) -> Program:
    return compile_graph(import_graph(source, options), options_for(source, options))


def options_for(source: Source, options: Options) -> Options:
    return options if source.has_weights else options.model_copy(update={"weights": False})


def open_source(
    model: Any, options: Options, example_inputs: tuple[Any, ...] | None = None, args: Mapping[str, Any] | None = None
) -> Source:
    """`args` are the keywords of a FUNCTION, or changes to a Hugging Face config."""
    begin_reading(model, options)
    is_path = isinstance(model, str | os.PathLike)
    if is_hugging_face(model):
        if example_inputs is not None:
            raise OptionError("a Hugging Face model takes no example inputs; bind its dimensions with dims= or shapes=")
        return _open_hugging_face(model, options, args or {})
    if is_path and _TORCH_PATH.fullmatch(os.fspath(model)):
        module, examples = _torch_frontend().load_source(os.fspath(model), args or {}, options.weights)
        return Source(module, True, examples if example_inputs is None else example_inputs)
    if args:
        raise OptionError("--arg applies only to FILE.py:FUNCTION and to Hugging Face models")
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        return Source(model, True, example_inputs)
    if not is_path and not (onnx and isinstance(model, onnx.ModelProto)):
        raise ModelError(
            f"cannot compile a {type(model).__name__}: give a path, a ModelProto, an ExportedProgram or an nn.Module"
        )
    if example_inputs is not None:
        raise OptionError("an ONNX model takes no example inputs; bind its dimensions with dims= or shapes=")
    return Source(model, False)


def begin_reading(model: Any, options: Options) -> None:
    """Refuses a mistyped target or name before a slow model, or its framework, is loaded."""
    options.machine()
    refuse_unprefixed_repository(model)
    progress.info("reading the model")


def import_graph(source: Source, options: Options) -> Graph:
    training, sizes = options.train is not None, options.model_dump(include={"dims", "shapes"})
    load = options_for(source, options).timed_load
    if not source.is_torch:
        from dojoc.frontend.onnx import import_onnx

        return import_onnx(
            source.model, **sizes, constants=options.constants, training=training, weights=options.weights
        )
    trace = partial(_torch_frontend().import_torch, source.model, source.example_inputs, for_training=training)
    with assuming_load(load, cache(partial(_pinned_parts, options))) as notes:
        graph = _traced_hugging_face(source.model, trace) if source.is_hugging_face else trace(**sizes)
    return with_fixed_inputs(replace(graph, notes=(*graph.notes, *notes)), options.constants)


def require_torch() -> None:
    if not find_spec("torch"):
        raise ModelError("PyTorch models need PyTorch: install dojoc with its extra, as dojoc[torch]")


def _pinned_parts(options: Options) -> int:
    """Of the batch."""
    if options.plan is not None:
        with suppress(OptionError):  # The mapper says what is wrong with it.
            plan = read_plan(options.plan, MeshPlanFile)
            return len(plan.stages[0].first_rows) * plan.microbatches
    return (options.replicas or 1) * (options.microbatches or 1)


def require_transformers() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ModelError("Hugging Face models need transformers: install dojoc with its extra, as dojoc[hf]")


class _GivenRecipe(Options):
    given: Any = Field(None, exclude=True)

    def recipe(self) -> Recipe:
        return self.given


def _with_optimizer(model: Any, train: Any, **keywords: Any) -> Options:
    from dojoc.frontend.torch.optimizer import optimizer_name, recipe_of

    options = Options.from_keywords(train=optimizer_name(train), **keywords)
    if twice := [name for name in OPTIMIZER_SETTINGS if getattr(options, name) is not None]:
        raise OptionError(f"the optimizer has its own settings, so leave out {twice[0]}=")
    return _GivenRecipe(**dict(options), given=recipe_of(train, model, options.max_grad_norm))


def _open_hugging_face(model: Any, options: Options, args: Mapping[str, Any]) -> Source:
    require_transformers()
    from dojoc.frontend.hf.architectures import load_model
    from dojoc.frontend.hf.forward import ForwardCall
    from dojoc.frontend.hf.repository import Repository

    repository = Repository.open(os.fspath(model), args)
    call = ForwardCall(load_model(repository, options), options)
    return Source(call, True, call.examples, is_hugging_face=True, has_weights=repository.has_weights)


def _traced_hugging_face(call: Any, trace: Callable[[], Graph]) -> Graph:
    from dojoc.frontend.hf.architectures import checking_length

    with checking_length(call.model_itself.config, call.tokens) as notes:
        graph = trace()
    return replace(graph, notes=(*graph.notes, *call.notes, *notes))


def _torch_frontend() -> Any:
    require_torch()
    from dojoc.frontend import torch as frontend

    return frontend
