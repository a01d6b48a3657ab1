"""Loads the PyTorch models that a command line can name: `MODEL.pt2` and `FILE.py:FUNCTION`."""

from __future__ import annotations

import inspect
import logging
import zipfile
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from dojoc.frontend.torch.deferred import build_without_weights
from dojoc.frontend.torch.tensors import memory_key
from dojoc.frontend.torch.threads import tracing_alone
from dojoc.ir.small import is_looked_at
from dojoc.model_folders import loading_model
from dojoc.user_files import import_file
from dojort.errors import ModelError
from dojort.files import require_content
from dojort.messages import cause, suggestion

_META_ADVICE = (
    "\nWithout weights, the function runs on the meta device, where large tensors have no values. "
    "Leave out --no-weights, or in a gate's case write `weights = true`."
)


@tracing_alone()
def load_source(
    spec: str, args: Mapping[str, Any], weights: bool
) -> tuple[torch.nn.Module | ExportedProgram, tuple[Any, ...] | None]:
    """The model and its example inputs. `args` go to the function. Without `weights`, the model holds none."""
    if spec.lower().endswith(".pt2"):
        if args:
            raise ModelError(f"--arg applies only to FILE.py:FUNCTION, not to {spec}")
        return _load_program(_existing(spec), weights), None
    file, colon, name = spec.rpartition(":")
    if not (colon and file.endswith(".py") and name):
        raise ModelError(f"{spec} does not name a function: write FILE.py:FUNCTION")
    path = _existing(file)
    with loading_model(path):
        imported = _run(f"importing {path}", lambda: import_file(path))
        if not callable(function := getattr(imported, name, None)):
            functions = (key for key, value in vars(imported).items() if inspect.isfunction(value))
            raise ModelError(f"{path} has no function named {name!r}{suggestion(name, functions)}")
        build = partial(function, **args)
        result = _run(spec, build if weights else partial(build_without_weights, build), on_meta=not weights)
    match result:
        case (torch.nn.Module() as module, tuple() | list() as inputs):
            return module, tuple(inputs)
        case (torch.nn.Module() as module, torch.Tensor() as single):
            return module, (single,)
        case (torch.nn.Module(), Mapping()):
            raise ModelError(
                f"{spec} gives its inputs by name: give a tuple in the order of forward's parameters, "
                "with the defaults of those that it skips"
            )
    raise ModelError(f"{spec} must return (module, example_inputs_tuple), but returned a {type(result).__name__}")


def _existing(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.is_file():
        raise ModelError(f"{file}: no such file")
    require_content(path, ModelError)
    return path


def _run(what: str, action: Callable[[], Any], on_meta: bool = False) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:
        advice = _META_ADVICE if on_meta and "meta" in str(error) else ""
        raise ModelError(f"{what} raised {cause(error)}{advice}") from error


def _load_program(path: Path, weights: bool) -> ExportedProgram:
    problem = f"{path} is not a program saved by torch.export.save"
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{problem}, or is incomplete")
    logger = logging.getLogger("torch.export")
    logger.disabled, was_disabled = True, logger.disabled  # It logs a traceback before it raises.
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise ModelError(f"{problem} ({cause(error.__context__ or error)})") from error
    finally:
        logger.disabled = was_disabled
    if not weights:
        _release_parameters(program)
    return program


def _release_parameters(program: ExportedProgram) -> None:
    """PyTorch has no way to load a program without its weights, but they need not be kept."""
    empty: dict[Hashable, torch.Tensor] = {}
    for name, tensor in list(program.state_dict.items()):
        if isinstance(tensor, torch.nn.Parameter) and not is_looked_at(tensor.numel(), tensor.requires_grad):
            meta = torch.nn.Parameter(tensor.detach().to("meta"), tensor.requires_grad)
            program.state_dict[name] = empty.setdefault(memory_key(tensor), meta)
