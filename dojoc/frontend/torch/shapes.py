"""Chooses the one shape for which each input is compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.naming import program_input_names
from dojort.errors import ModelError
from dojort.messages import cause


def example_leaves(program: ExportedProgram, example_inputs: tuple[Any, ...] | None) -> list[Any] | None:
    """The flattened example inputs: those given, or else those that the program holds, if any."""
    examples = program.example_inputs if example_inputs is None else example_inputs
    if examples is None:
        return None
    leaves, wanted = pytree.tree_leaves(examples), program.call_spec.in_spec.num_leaves
    if len(leaves) != wanted:
        raise ModelError(f"the exported program takes {wanted} input(s), but the example has {len(leaves)}")
    return leaves


def _symbol_names(shape_env: Any, symbol: Any) -> list[str]:
    """Export's own name for a dimension and, until the program is saved, that of the user's `Dim`."""
    given = (
        shape_env.source_name_to_debug_name.get(source.name) for source in shape_env.var_to_sources.get(symbol, ())
    )
    return [str(symbol), *filter(None, given)]


def _described(tensors: Mapping[str, torch.Tensor]) -> str:
    return ", ".join(f"{name}{list(value.shape)}" for name, value in tensors.items())


def require_known(
    tensors: Mapping[str, torch.Tensor], symbols: Mapping[str, Any], dims: Mapping[str, int], shapes: Mapping[str, Any]
) -> None:
    for kind, given, known in (("dimension", dims, symbols), ("input", shapes, tensors)):
        if unknown := sorted(given.keys() - known.keys()):
            raise ModelError(f"the model has no {kind} named {unknown[0]!r}; its inputs are {_described(tensors)}")


def resized(
    names: Sequence[str], examples: tuple[Any, ...], dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> tuple[Any, ...]:
    """A module can be traced for any shapes that it accepts, but has no named dimensions."""
    leaves, structure = pytree.tree_flatten(examples)
    tensors = {name: x for name, x in zip(names, leaves) if isinstance(x, torch.Tensor)}
    tensors |= {name: tensors[name].new_zeros(tuple(shape)) for name, shape in shapes.items() if name in tensors}
    require_known(tensors, {}, dims, shapes)
    return structure.unflatten([tensors.get(name, x) for name, x in zip(names, leaves)])


def concrete_inputs(
    program: ExportedProgram,
    example_inputs: tuple[Any, ...] | None,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
) -> list[Any]:
    """A meta tensor or plain value for each user input. `shapes` overrides `dims`, which overrides the examples."""
    from torch._export.utils import _check_input_constraints_for_graph

    names = program_input_names(program)
    specs = program.graph_signature.input_specs
    nodes = program.graph.find_nodes(op="placeholder")
    nodes = [node for node, spec in zip(nodes, specs) if spec.kind.name == "USER_INPUT"]
    traced = [node.meta.get("val") for node in nodes]
    tensors = {name: value for name, value in zip(names, traced) if isinstance(value, torch.Tensor)}
    symbols = {
        name: symbol
        for value in tensors.values()
        for length in value.shape
        if isinstance(length, torch.SymInt)
        for symbol in length.node.expr.free_symbols
        for name in _symbol_names(length.node.shape_env, symbol)
    }
    require_known(tensors, symbols, dims, shapes)

    def length_of(name: str, length: int | torch.SymInt, example: int | None) -> int:
        if isinstance(length, torch.SymInt):
            bound = length.node.expr.subs({symbols[symbol]: value for symbol, value in dims.items()})
            example = int(bound) if bound.is_number else example
        elif example is None:
            example = length
        if example is None:
            raise ModelError(f"the input {name} has the dynamic dimension {length}: give --dim {length}=N or --shape")
        return example

    inputs = []
    for name, value, example in zip(names, traced, example_leaves(program, example_inputs) or traced):
        if name not in tensors:
            inputs.append(example)
            continue
        if not isinstance(example, torch.Tensor) or len(shapes.get(name, example.shape)) != value.dim():
            raise ModelError(f"the input {name} must be a tensor like {name}{list(value.shape)}")
        hints = [None] * value.dim() if example is value else example.shape
        shape = shapes.get(name) or [length_of(name, *pair) for pair in zip(value.shape, hints)]
        inputs.append(torch.empty(tuple(shape), dtype=value.dtype, device="meta"))
    try:
        paths = [((pytree.SequenceKey(0), pytree.MappingKey(name)), x) for name, x in zip(names, inputs)]
        _check_input_constraints_for_graph(nodes, paths, program.range_constraints)
    except RuntimeError as error:
        raise ModelError(f"the model was exported for {_described(tensors)}. {cause(error)}") from None
    return inputs
