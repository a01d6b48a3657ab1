"""A model's call as a graph of ATen operators, whoever traced it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from dojort.errors import ModelError

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


@dataclass(frozen=True)
class Trace:
    """Its graph may write in place. The placeholders that are not `held` are the leaves of the inputs, in order."""

    module: torch.nn.Module  # Has the `graph`, and what that reads with `get_attr`
    held: Mapping[fx.Node, str]  # The names of parameters, buffers and constants
    tensors: Mapping[str, Any]  # By those names
    structure: pytree.TreeSpec  # Of what is returned
    returned: list[int]  # Places among the graph's results
    # A graph that is functional already lists its writes among its results: the placeholder that each replaces.
    writes: Mapping[int, fx.Node] = field(default_factory=dict)

    @staticmethod
    def of(program: ExportedProgram) -> Trace:
        signature, tensors = program.graph_signature, {**program.constants, **program.state_dict}
        placeholders = dict(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        held = {node: spec.target for node, spec in placeholders.items() if spec.kind is not InputKind.USER_INPUT}
        for node, name in held.items():
            if not isinstance(tensors.get(name), torch.Tensor):
                kind = placeholders[node].kind.name.lower()
                raise ModelError(f"the exported program holds {node.name}, a {kind} and not a tensor")
        inputs, stored = {node.name: node for node in placeholders}, {name: node for node, name in held.items()}
        outputs = list(enumerate(signature.output_specs))
        writes = {
            at: (inputs if spec.kind is OutputKind.USER_INPUT_MUTATION else stored)[spec.target]
            for at, spec in outputs
            if spec.kind in _MUTATIONS
        }
        returned = [at for at, spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
        return Trace(program.graph_module, held, tensors, program.call_spec.out_spec, returned, writes)

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in self.graph.find_nodes(op="placeholder") if node not in self.held]


def add_call(
    graph: fx.Graph, name: str, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> fx.Node:
    """`create_node` would spend most of its time searching the arguments for symbols."""
    node = graph.create_node("call_function", op, name=name)
    node._update_args_kwargs(tuple(args), dict(kwargs))
    return node
