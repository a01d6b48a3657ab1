"""One ATen graph at one set of input shapes: its program, and how tensors get in and out."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx

from dojoc.capture import add_to_captures
from dojoc.compiler import compile_graph
from dojoc.frontend.torch.lowering import lower, unpacked
from dojoc.frontend.torch.registry import Context
from dojoc.frontend.torch.rules.complex_numbers import Complex
from dojoc.frontend.torch.specialize import trace_values
from dojoc.frontend.torch.storage import Layout, contains, empty
from dojoc.frontend.torch.tensors import from_numpy, ir_dtype, packed, to_numpy
from dojoc.ir.builder import Builder, Tensor
from dojoc.options import Options
from dojort.dtypes import Array, DType

_SEED = "seed"


def input_views(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The input whose memory each node shares, for the inputs themselves and for mere views of them."""
    bases = {node: node for node in graph.find_nodes(op="placeholder")}
    for node in graph.nodes:
        if (getattr(node.target, "is_view", False) or node.target is operator.getitem) and node.args[0] in bases:
            bases[node] = bases[node.args[0]]
    return bases


class Specialized:
    """Outputs that are inputs, sizes, or views of inputs or of other outputs bypass the program."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any], weights: frozenset[str], options: Options) -> None:
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._returned = module.graph.output_node().args[0]
        self._views = input_views(module.graph)
        self._traced = trace_values(module, args)
        builder = Builder()
        inputs = [
            _input(builder, node.name, x) if isinstance(x, torch.Tensor) else x
            for node, x in zip(self._placeholders, args, strict=True)
        ]
        context = Context(builder, lambda: builder.input(_SEED, (), DType.I64))
        built = lower(context, module, self._traced, inputs)
        computed = [
            node
            for node in module.graph.output_node().all_input_nodes
            if isinstance(built[node], Tensor | Complex) and self._traced[node].numel() and node not in self._views
        ]
        self._storages = _by_storage({node: self._traced[node] for node in computed})
        outputs = {
            node.name: x.pack() if isinstance(x := built[node], Complex) else x
            for storage in self._storages
            for node in storage.filled
        }
        graph = builder.finish(outputs)
        graph = replace(graph, weight_inputs=frozenset(value for value in graph.inputs if value.name in weights))
        self._is_random = context.seed is not None
        self._program = compile_graph(graph, options) if outputs else None

    def run(self, args: Sequence[Any]) -> Any:
        known = dict(zip(self._placeholders, args))
        if self._program is not None:
            feeds = {node.name: to_numpy(packed(x)) for node, x in known.items() if isinstance(x, torch.Tensor)}
            if self._is_random:
                feeds[_SEED] = np.asarray(torch.empty((), dtype=torch.int64).random_().item(), np.int64)
            add_to_captures(self._program)
            arrays = self._program.run(feeds)
            for storage in self._storages:
                known |= storage.tensors(arrays)

        def result(node: fx.Node) -> Any:
            if node in known:
                return known[node]
            if node in self._views:
                known[node] = node.target(*fx.node.map_arg(node.args, result), **fx.node.map_arg(node.kwargs, result))
            elif isinstance(traced := self._traced[node], torch.Tensor):
                known[node] = empty(Layout.of(traced))  # It has no elements.
            else:
                known[node] = traced
            return known[node]

        return fx.node.map_arg(self._returned, result)


def _input(builder: Builder, name: str, x: torch.Tensor) -> Tensor | Complex:
    return unpacked(builder.input(name, packed(x).shape, ir_dtype(packed(x).dtype)), x)


@dataclass(frozen=True)
class _Storage:
    """Outputs in one piece of memory. Code after a graph break and the backward graph rely on their layouts."""

    layouts: dict[fx.Node, Layout]
    filled: list[fx.Node]  # Those that the program writes. The others lie within one of them.

    def tensors(self, arrays: Mapping[str, Array]) -> dict[fx.Node, torch.Tensor]:
        size = max((layout.offset + layout.span) * layout.dtype.itemsize for layout in self.layouts.values())
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        tensors = {node: empty(layout, memory) for node, layout in self.layouts.items()}
        for node in self.filled:
            tensor, values = tensors[node], from_numpy(arrays[node.name])
            distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
            tensor[distinct] = (torch.view_as_complex(values) if tensor.is_complex() else values)[distinct]
        return tensors


def _by_storage(outputs: Mapping[fx.Node, torch.Tensor]) -> list[_Storage]:
    groups: dict[torch.UntypedStorage, dict[fx.Node, Layout]] = defaultdict(dict)
    for node, traced in outputs.items():
        groups[traced.untyped_storage()][node] = Layout.of(traced)
    storages = []
    for layouts in groups.values():
        filled: list[fx.Node] = []
        for node, layout in sorted(layouts.items(), key=lambda item: -item[1].span * item[1].dtype.itemsize):
            if not any(contains(layouts[other], layout) for other in filled):
                filled.append(node)
        storages.append(_Storage(layouts, filled))
    return storages
