"""Builds the graph of a whole PyTorch model, with its weights and the buffers that it updates."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.export import export, functionalize
from dojoc.frontend.torch.lowering import lower, returned, unpacked
from dojoc.frontend.torch.naming import named_outputs, program_input_names
from dojoc.frontend.torch.registry import Context
from dojoc.frontend.torch.rules.complex_numbers import Complex
from dojoc.frontend.torch.shapes import concrete_inputs
from dojoc.frontend.torch.specialize import trace_values
from dojoc.frontend.torch.tensors import ir_dtype, memory_key, packed, to_numpy
from dojoc.ir import ops
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Graph
from dojort.dtypes import Array, DType
from dojort.errors import ModelError

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def import_torch(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: tuple[Any, ...] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    for_training: bool = False,
) -> Graph:
    """The model as a graph, in the train or eval mode that it is in. Weights are read from it only on demand.

    Set `for_training` if the graph will be differentiated. Max pooling then pays to send each gradient to the first of
    equal maxima, as PyTorch does, and a model whose gradients an export cannot express is refused.
    """
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    if isinstance(model, torch.nn.Module):
        model = getattr(model, "_orig_mod", model)  # What torch.compile wraps
        if example_inputs is None:
            raise ModelError("a torch.nn.Module needs a tuple of example inputs")
        example_inputs = tuple(example_inputs)
        program = export(model, example_inputs, for_training)
        if shapes:
            program = export(model, _resized(program, example_inputs, shapes), for_training)
        example_inputs, state_dict = None, model.state_dict(keep_vars=True)
    elif isinstance(model, ExportedProgram):
        program, state_dict = model, model.state_dict
    else:
        raise ModelError(f"expected a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    examples = concrete_inputs(program, example_inputs, dims or {}, shapes or {})
    return _import(functionalize(program), program_input_names(program), examples, state_dict, for_training)


def _resized(program: ExportedProgram, examples: tuple[Any, ...], shapes: Mapping[str, Sequence[int]]) -> Any:
    """A module can be traced again for any shapes that it accepts."""
    leaves, structure = pytree.tree_flatten(examples)
    named = zip(program_input_names(program), leaves)
    return structure.unflatten(
        [x.new_zeros(tuple(shapes[name])) if name in shapes and isinstance(x, torch.Tensor) else x for name, x in named]
    )


def _import(
    program: ExportedProgram, names: list[str], examples: list[Any], state_dict: Mapping[str, Any], for_training: bool
) -> Graph:
    builder = Builder()
    signature = program.graph_signature
    feeds = [
        builder.input(name, x.shape, ir_dtype(x.dtype)) if isinstance(x, torch.Tensor) else x
        for name, x in zip(names, examples)
    ]
    tensors = {**program.constants, **program.state_dict, **state_dict}
    mutated = [spec.target for spec in signature.output_specs if spec.kind in _MUTATIONS]
    if for_training and (trained := [name for name in mutated if tensors[name].requires_grad]):
        raise ModelError(f"the model changes its parameter {trained[0]} in place, so a compiled step cannot train it")
    if for_training and any(x.is_complex() and x.requires_grad for x in program.state_dict.values()):
        raise ModelError("a compiled step cannot train complex parameters: store their real and imaginary parts")
    weights = _Weights(builder, {memory_key(tensors[name]) for name in mutated})
    kept = {name: weights.add(name, x).value for name, x in state_dict.items() if isinstance(x, torch.Tensor)}

    user_inputs = iter(zip(feeds, examples))
    pairs = []
    for spec in signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            pairs.append(next(user_inputs))
        elif isinstance(tensors.get(spec.target), torch.Tensor):
            tensor = tensors[spec.target]
            pairs.append((unpacked(weights.add(spec.target, tensor), tensor), tensor))
        else:
            raise ModelError(f"the exported program holds {spec.arg.name}, a {spec.kind.name.lower()} and not a tensor")
    traced = trace_values(program.graph_module, [example for _, example in pairs])
    context = Context(builder, lambda: _step_counter(builder), for_training)
    built = lower(context, program.graph_module, traced, [value for value, _ in pairs])

    results = []
    for spec, result in zip(signature.output_specs, returned(program.graph_module, built), strict=True):
        if isinstance(result, Complex):
            raise ModelError("the model returns or stores a complex tensor: pass it through torch.view_as_real")
        if spec.kind in _MUTATIONS:
            state = weights.add(spec.target, tensors[spec.target])
            builder.update(state, ops.broadcast_to(ops.cast(result, state.dtype), state.shape))
        elif spec.kind is OutputKind.USER_OUTPUT:
            results.append(result)
    outputs = named_outputs(program.call_spec.out_spec.unflatten(results), Tensor)
    return replace(builder.finish(outputs), state_dict=kept)


def _step_counter(builder: Builder) -> Tensor:
    counter = builder.state("random_counter", (), DType.I64, lambda: np.zeros((), np.int64))
    builder.update(counter, counter + 1)
    return counter


class _Weights:
    """One value for each distinct tensor, however many names it has."""

    def __init__(self, builder: Builder, mutated: set[Hashable]) -> None:
        self._builder, self._mutated = builder, mutated
        self._built: dict[Hashable, Tensor] = {}

    def add(self, name: str, tensor: torch.Tensor) -> Tensor:
        def read() -> Array:
            if tensor.is_meta:
                raise ModelError(f"{name} is on the meta device and has no values: compile with --no-weights")
            return to_numpy(packed(tensor))

        if tensor.layout != torch.strided:
            raise ModelError(f"{name} is a sparse tensor: store it with to_dense()")
        key = memory_key(tensor)
        if key not in self._built:
            shape, dtype = packed(tensor).shape, ir_dtype(packed(tensor).dtype)
            if key in self._mutated:
                self._built[key] = self._builder.state(name, shape, dtype, read)
            else:
                trainable = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
                self._built[key] = self._builder.weight(name, shape, dtype, read, trainable)
        return self._built[key]
