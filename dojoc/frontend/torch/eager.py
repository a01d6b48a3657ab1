"""Runs a model in PyTorch itself, under the names that its graph has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.naming import input_names, named_outputs, parameter_names, program_input_names
from dojoc.frontend.torch.shapes import example_leaves
from dojoc.frontend.torch.tensors import cause, from_numpy, to_numpy
from dojort.dtypes import Array
from dojort.errors import InputError, ModelError


def run_eager(
    model: torch.nn.Module | ExportedProgram, example_inputs: tuple[Any, ...] | None, feeds: Mapping[str, Array]
) -> dict[str, Array]:
    """The outputs for `feeds`, which replace the example's tensors. The model's buffers stay as they were."""
    if isinstance(model, ExportedProgram):
        module, names, structure = model.module(), program_input_names(model), model.call_spec.in_spec
        nodes = module.graph.find_nodes(op="placeholder")
        examples = example_leaves(model, example_inputs) or [node.meta.get("val") for node in nodes]
    else:
        module = getattr(model, "_orig_mod", model)
        inputs = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs or ())
        names = input_names(parameter_names(module, inputs), inputs)
        examples, structure = pytree.tree_flatten((inputs, {}))
    if missing := [name for name, x in zip(names, examples) if isinstance(x, torch.Tensor) and name not in feeds]:
        raise InputError(f"no array is given for the input {missing[0]!r}")
    leaves = [from_numpy(feeds[n]).to(x.dtype) if isinstance(x, torch.Tensor) else x for n, x in zip(names, examples)]
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        with torch.no_grad():
            result = torch.func.functional_call(module, buffers, *structure.unflatten(leaves))
    except Exception as error:
        raise ModelError(f"the model fails in PyTorch itself: {cause(error)}") from error
    return {name: to_numpy(x).copy() for name, x in named_outputs(result, torch.Tensor).items()}
