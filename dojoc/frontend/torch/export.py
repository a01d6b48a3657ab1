"""Turns a module into an exported program, and that into one without mutation or nested regions."""

from __future__ import annotations

import copy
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
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.decompose import mutates
from dojoc.frontend.torch.gradients import tracing_gradients
from dojoc.frontend.torch.meta import has_meta, meta_as_cpu
from dojoc.frontend.torch.naming import named_outputs, parameter_names
from dojoc.frontend.torch.python_state import trace_steadily
from dojoc.frontend.torch.registry import named_arguments
from dojoc.frontend.torch.tensors import cause
from dojoc.frontend.torch.threads import holding_stderr, replacing, tracing_alone
from dojoc.frontend.torch.unknowns import refusing_chance
from dojort.errors import ModelError

_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_NOT_THE_MODEL = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


@tracing_alone()
def export(module: torch.nn.Module, example_inputs: tuple[Any, ...], for_training: bool) -> ExportedProgram:
    """A program that returns the dict of `named_outputs`. Other objects, such as a Hugging Face cache, are left out."""
    _refuse_scripts(module)
    parameter_names(module, example_inputs)
    # Export takes one tensor given twice, such as tokens that are also the labels, for a single input.
    inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), example_inputs)
    with (
        module.register_forward_hook(lambda _module, _args, result: named_outputs(result, torch.Tensor)),
        replacing(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal),
        replacing(_BatchNorm, "forward", partial(_batch_norm, _BatchNorm.forward)),
        replacing(torch.nn.SyncBatchNorm, "forward", partial(_batch_norm, torch.nn.SyncBatchNorm.forward)),
        # Export cannot follow a read of `.data`, and ignores an assignment.
        mock.patch.object(FakeTensor, "data", property(lambda tensor: tensor.detach(), _refuse_assignment)),
        meta_as_cpu() if has_meta([*module.parameters(), *module.buffers(), inputs]) else nullcontext(),
    ):
        return trace_steadily(module, partial(_trace, module, inputs, for_training), for_training)


def _trace(module: torch.nn.Module, inputs: tuple[Any, ...], for_training: bool) -> ExportedProgram:
    with (
        tracing_gradients(module) if for_training else nullcontext(),
        refusing_chance(),
        _refusing(f"torch.export cannot trace {type(module).__name__}"),
    ):
        program = torch.export.export(module, inputs)
    if any(isinstance(constant, torch.Generator) for constant in program.constants.values()):
        raise ModelError("forward draws from its own torch.Generator, which a program cannot follow: leave it out")
    return program


def _refuse_scripts(module: torch.nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ModelError(
                f"{f'the layer {name}' if name else 'the model'} is a TorchScript ScriptModule, which torch.export "
                "cannot trace: give the nn.Module that it was made from, or export it to ONNX"
            )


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


@tracing_alone()
def functionalize(program: ExportedProgram) -> ExportedProgram:
    """Keeps composite operators whole, and returns the new contents of each mutated buffer."""
    nodes = program.graph.nodes
    if not any(mutates(node) or _is_nested(node) or _updates_statistics(node) for node in nodes):
        return program  # Tracing it again would take longer than all the rest.
    # Left whole, instance norm would hide that it updates its running statistics.
    instance_norm = torch.ops.aten.instance_norm.default
    table = {instance_norm: partial(instance_norm._op_dk, torch.DispatchKey.CompositeImplicitAutograd)}
    # Weights go to the device that they were traced on, which a user's own export may have left as meta.
    traced = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    with (
        meta_as_cpu() if has_meta([program.state_dict, program.constants]) and not has_meta(traced) else nullcontext(),
        _refusing("the exported program cannot be made functional"),
    ):
        functional = _detach_no_grad(program).run_decompositions(table)
    functional.example_inputs = program.example_inputs
    return functional


def _is_nested(node: fx.Node) -> bool:
    """A region with a subgraph, or the start of a `vmap`."""
    return node.op == "get_attr" or getattr(node.target, "__name__", None) == "_vmap_increment_nesting"


def _updates_statistics(node: fx.Node) -> bool:
    """The norms do not declare that they write to their running statistics."""
    if not isinstance(node.target, torch._ops.OpOverload) or "_functional" in node.target.name():
        return False
    given = named_arguments(node.target, node.args, node.kwargs)
    return given.get("running_mean") is not None and bool(given.get("training") or given.get("use_input_stats"))


def _detach_no_grad(program: ExportedProgram) -> ExportedProgram:
    """Detaches what `no_grad` regions return, since they are about to be inlined without a trace."""
    if not any(_no_grad_regions(program.graph_module)):
        return program
    module = copy.deepcopy(program.graph_module)
    for original, copied in zip(program.graph.nodes, module.graph.nodes):
        copied.name = original.name  # Copying renames those that Python has as builtins, such as `input`.
    for region in list(_no_grad_regions(module)):
        output = region.graph.output_node()
        for result in output.all_input_nodes:
            if isinstance(result.meta.get("val"), torch.Tensor) and not _is_outer_tensor(result):
                with region.graph.inserting_before(output):
                    detached = region.graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                output.replace_input_with(result, detached)
        region.recompile()
    return program._update(module, program.graph_signature)


def _no_grad_regions(root: fx.GraphModule) -> Iterator[fx.GraphModule]:
    for module in root.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.target is _GRAD_MODE and not node.args[0]:
                yield module.get_submodule(node.args[1].target)


def _is_outer_tensor(node: fx.Node) -> bool:
    """Whether a region's node is a tensor from outside, at most changed in place: that keeps its gradient."""
    while mutates(node):
        node = node.args[0]
    return node.op == "placeholder"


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
