"""Runs a model in PyTorch itself, under the names that its graph has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.naming import input_names, named_outputs, parameter_names, program_input_names, uncompiled
from dojoc.frontend.torch.shapes import example_leaves
from dojoc.frontend.torch.specialize import is_symbolic
from dojoc.frontend.torch.storage import Layout, empty
from dojoc.frontend.torch.tensors import from_numpy, to_numpy
from dojoc.frontend.torch.threads import patching, tracing_alone
from dojort.dtypes import Array
from dojort.errors import InputError, ModelError
from dojort.messages import cause


class Eager:
    def __init__(self, model: torch.nn.Module | ExportedProgram, example_inputs: tuple[Any, ...] | None) -> None:
        if isinstance(model, ExportedProgram):
            self.module, names, self._structure = model.module(), program_input_names(model), model.call_spec.in_spec
            traced = [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]
            leaves = example_leaves(model, example_inputs) or traced
        else:
            self.module, inputs = uncompiled(model), example_inputs or ()
            names = input_names(parameter_names(self.module, inputs), inputs)
            leaves, self._structure = pytree.tree_flatten((inputs, {}))
        self._examples = dict(zip(names, leaves))

    def examples(self) -> dict[str, Array]:
        """A traced tensor, which is of a subclass, has no values."""
        return {name: to_numpy(x) for name, x in self._examples.items() if type(x) is torch.Tensor and not x.is_meta}

    def arguments(self, feeds: Mapping[str, Array]) -> tuple[Any, Any]:
        """The positional and the keyword ones, with `feeds` in place of the example's tensors."""
        tensors = {name: x for name, x in self._examples.items() if isinstance(x, torch.Tensor)}
        if missing := [name for name in tensors if name not in feeds]:
            raise InputError(f"no array is given for the input {missing[0]!r}")
        given = {name: _like(x, from_numpy(feeds[name]).to(x.dtype)) for name, x in tensors.items()}
        return self._structure.unflatten(list((self._examples | given).values()))

    @tracing_alone()  # It swaps the module's buffers.
    def outputs(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The model's buffers stay as they were."""
        args, kwargs = self.arguments(feeds)
        inputs = dict(zip(self._examples, pytree.tree_leaves((args, kwargs))))
        versions = {name: x._version for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        buffers = dict(self.module.named_buffers())  # Not copies, which would no longer share memory
        before = {name: buffer.clone() for name, buffer in buffers.items()}
        try:
            # The fast path of `nn.TransformerEncoder` gives zeros for padding, unlike its training and its export.
            with torch.no_grad(), patching(torch.backends.mha, "get_fastpath_enabled", lambda: False):
                result = torch.func.functional_call(self.module, dict(buffers), args, kwargs)
        except Exception as error:
            raise ModelError(f"the model fails in PyTorch itself: {cause(error)}") from error
        else:
            written = {name: inputs[name] for name, version in versions.items() if inputs[name]._version != version}
            return {name: to_numpy(x).copy() for name, x in named_outputs(result, torch.Tensor, written).items()}
        finally:
            for name, buffer in buffers.items():
                if not torch.equal(buffer, before[name]) and 0 not in buffer.stride():
                    buffer.detach().copy_(before[name])


def _like(example: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With the example's strides where they can hold the values, since strides decide whether `reshape` copies."""
    if is_symbolic(example) or example.shape != values.shape or 0 in example.stride():
        return values
    layout = Layout.of(example)
    return values if layout.overlaps_itself else empty(layout).copy_(values)
