"""Has AOTAutograd split each of Dynamo's graphs into a forward and a backward one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext

from dojoc.frontend.torch.storage import exact_copy
from dojoc.torch_backend.aliases import AliasedGraph
from dojoc.torch_backend.compiled import CompiledGraph, reads_by_address
from dojoc.torch_backend.partition import partition
from dojoc.torch_backend.specialized import input_views
from dojoc.torch_backend.substitutes import substitute

# Otherwise Dynamo leaves recurrent layers to eager PyTorch without a word. It decides before it calls any backend.
# Assigning to the setting would change it for this thread only.
torch._dynamo.config._config["allow_rnn"].default = True


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Nothing is compiled until a graph is called, so refusals reach the user as they are, not wrapped by Dynamo."""
    keywords = {**(options or {}), **({"mode": mode} if mode else {})}
    substitute(module)
    for node, example in zip(module.graph.find_nodes(op="placeholder"), example_inputs):
        is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        node.meta["is_weight"] = bool(is_static) or isinstance(example, torch.nn.Parameter)
    return AliasedGraph(module, example_inputs, partial(_trace, keywords)).run


def _trace(
    keywords: Mapping[str, Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[Callable[..., Any], bool]:
    weights: set[str] = set()  # Placeholders keep their names from the forward graph to the backward one.
    forwards: list[fx.GraphModule] = []

    def compile_backward(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(CompiledGraph(graph, frozenset(weights), keywords).run)

    def compile_forward(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        forwards.append(graph)
        marked = [at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if node.meta.get("is_weight")]
        placeholders = graph.graph.find_nodes(op="placeholder")
        weights.update(placeholders[at].name for at in TracingContext.get().fw_metadata.static_input_indices or marked)
        weights.update(view.name for view, base in input_views(graph.graph).items() if base.name in weights)
        run, returned = CompiledGraph(graph, frozenset(weights), keywords).run, graph.graph.output_node().args[0]
        results = graph.meta.get("results", len(returned))
        saved = [at for at, node in enumerate(returned[results:], results) if node.name not in weights]
        return make_boxed_func(partial(_run_forward, run, results, saved))

    trace = aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward, partition_fn=partition)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # oneDNN's operators are opaque.
        return trace(module, inputs), any(map(reads_by_address, forwards))


def _run_forward(run: Callable[..., Any], results: int, saved: Sequence[int], *args: Any) -> list[Any]:
    """The backward program may save what eager PyTorch would not, so it gets copies of what the caller can change."""
    outputs = list(run(*args))
    shown = {x.untyped_storage() for x in (*args, *outputs[:results]) if isinstance(x, torch.Tensor)}
    for at in saved:
        if isinstance(x := outputs[at], torch.Tensor) and x.untyped_storage() in shown:
            outputs[at] = exact_copy(x)
    return outputs
