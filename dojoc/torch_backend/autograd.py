"""Has AOTAutograd split each of Dynamo's graphs into a forward and a backward one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.utils.checkpoint import CheckpointPolicy

from dojoc.torch_backend.compiled import CompiledGraph
from dojoc.torch_backend.products import keep_batch_dimensions
from dojoc.torch_backend.specialized import input_views

# Otherwise Dynamo leaves recurrent layers to eager PyTorch without a word. It decides before it calls any backend.
torch._dynamo.config.allow_rnn = True


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Nothing is compiled until a graph is called, so refusals reach the user as they are, not wrapped by Dynamo."""
    keywords = {**(options or {}), **({"mode": mode} if mode else {})}
    weights: set[str] = set()  # Placeholders keep their names from the forward graph to the backward one.

    def compile_backward(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(CompiledGraph(graph, frozenset(weights), keywords).run)

    def compile_forward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        placeholders = graph.graph.find_nodes(op="placeholder")
        weights.update(placeholders[at].name for at in TracingContext.get().fw_metadata.static_input_indices)
        weights.update(view.name for view, base in input_views(graph.graph).items() if base.name in weights)
        return compile_backward(graph, inputs)

    keep_batch_dimensions(module)
    trace = aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward, partition_fn=_partition)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # oneDNN's operators are opaque.
        return trace(module, example_inputs)


def _partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Saves as few bytes as it cheaply can. Random numbers are always saved: a checkpoint would draw others."""
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "recompute" in node.meta:
            for saved in (node, *(node.users if isinstance(node.meta["val"], Sequence) else ())):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, inputs, **options)
