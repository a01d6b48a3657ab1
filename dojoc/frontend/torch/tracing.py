"""Traces a module: by recording its operators where that can follow it, and otherwise with `torch.export`."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import dropwhile
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.assignments import writing_assignments
from dojoc.frontend.torch.experts import routing_in_pools
from dojoc.frontend.torch.fakes import Fakes
from dojoc.frontend.torch.gradients import refusing_hooks, tracing_gradients
from dojoc.frontend.torch.meta import has_meta, meta_as_cpu
from dojoc.frontend.torch.naming import named_outputs
from dojoc.frontend.torch.python_state import trace_steadily
from dojoc.frontend.torch.recorder import UnfollowedError, record
from dojoc.frontend.torch.storage import exact_copy
from dojoc.frontend.torch.threads import holding_stderr, patching, tracing_alone
from dojoc.frontend.torch.trace import Trace
from dojoc.frontend.torch.unknowns import refusing_chance
from dojoc.progress import progress
from dojort.errors import ModelError
from dojort.messages import cause

_NOT_THE_MODEL = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


@tracing_alone()
def trace_module(module: torch.nn.Module, example_inputs: tuple[Any, ...], fakes: Fakes, for_training: bool) -> Trace:
    """It returns the dict of `named_outputs`. Other objects, such as a Hugging Face cache, are left out."""
    with (
        module.register_forward_hook(lambda _module, _args, result: named_outputs(result, torch.Tensor)),
        writing_assignments(module),
        routing_in_pools(example_inputs),
        patching(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal),
        patching(_BatchNorm, "forward", partial(_batch_norm, _BatchNorm.forward)),
        patching(torch.nn.SyncBatchNorm, "forward", partial(_batch_norm, torch.nn.SyncBatchNorm.forward)),
        # Export cannot follow a read of `.data`, and ignores an assignment.
        mock.patch.object(FakeTensor, "data", property(lambda tensor: tensor.detach(), _refuse_assignment)),
    ):
        try:
            return trace_steadily(module, partial(_record, module, example_inputs, fakes, for_training), for_training)
        except UnfollowedError as reason:
            progress.info("tracing with torch.export, which is slower (%s)", reason)
        # Export takes one tensor given twice, such as tokens that are also the labels, for a single input.
        inputs = pytree.tree_map_only(torch.Tensor, exact_copy, example_inputs)
        with meta_as_cpu() if has_meta([*module.parameters(), *module.buffers(), inputs]) else nullcontext():
            return trace_steadily(module, partial(_export, module, inputs, for_training), for_training)


def _record(module: torch.nn.Module, inputs: tuple[Any, ...], fakes: Fakes, for_training: bool) -> Trace:
    with refusing_hooks(module) if for_training else nullcontext(), refusing_chance():
        return record(module, inputs, fakes, for_training)


def _export(module: torch.nn.Module, inputs: tuple[Any, ...], for_training: bool) -> Trace:
    with (
        tracing_gradients(module) if for_training else nullcontext(),
        refusing_chance(),
        _refusing(f"torch.export cannot trace {type(module).__name__}"),
    ):
        program = torch.export.export(module, inputs)
    if any(isinstance(constant, torch.Generator) for constant in program.constants.values()):
        raise ModelError("forward draws from its own torch.Generator, which a program cannot follow: leave it out")
    return Trace.of(program)


def _batch_norm(forward: Callable[..., torch.Tensor], norm: _BatchNorm, input: torch.Tensor) -> torch.Tensor:
    """Without a momentum it keeps a plain average, for which PyTorch's own reads the count of batches as a number."""
    if norm.momentum is not None or not (norm.training and norm.track_running_stats):
        return forward(norm, input)
    norm._check_input_dim(input)
    norm.num_batches_tracked.add_(1)
    batch = torch.var_mean(input.detach().to(norm.running_mean.dtype), [0, *range(2, input.dim())])
    for running, latest in zip((norm.running_var, norm.running_mean), batch):
        running.add_((latest - running) / norm.num_batches_tracked)
    return torch.nn.functional.batch_norm(input, None, None, norm.weight, norm.bias, True, 0.0, norm.eps)


def _refuse_assignment(_tensor: torch.Tensor, _data: torch.Tensor) -> None:
    raise ModelError("forward assigns to a tensor's .data, which torch.export ignores: use .data.copy_()")


def _is_declared_causal(_mask: torch.Tensor | None, is_causal: bool | None = None, _size: int | None = None) -> bool:
    """`nn.Transformer` would read its mask to find a faster kernel. Applying the mask gives the same values."""
    return is_causal is True


@contextmanager
def _refusing(problem: str) -> Iterator[None]:
    # Before it fails, PyTorch prints the graph so far.
    with warnings.catch_warnings(), torch.enable_grad(), holding_stderr() as printed:
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch warns about its own code,
        warnings.filterwarnings("ignore", "The tensor attribute")  # and of what `trace_steadily` judges.
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"{problem}: {cause(error)}{_place(error)}") from error
    sys.stderr.write(printed.getvalue())


def _place(error: Exception) -> str:
    """The model's own line that failed, which PyTorch's first line never names."""
    frames = traceback.extract_tb(error.__traceback__)
    inside = dropwhile(lambda frame: frame.name != "_call_impl", frames)
    own = [frame for frame in inside if not frame.filename.startswith((*_NOT_THE_MODEL, "<"))]
    return f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
