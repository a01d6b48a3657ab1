"""Cuts AOTAutograd's joint graph into a forward and a backward one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Saves as few bytes as it cheaply can. Random numbers are always saved: the backward program would draw others."""
    for draw, node in enumerate(joint.graph.nodes):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["draw"] = draw
            for saved in (node, *(node.users if isinstance(node.meta["val"], Sequence) else ())):
                if "recompute" in saved.meta:
                    saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _save_draws(forward, backward, num_fwd_outputs)
    forward.meta["results"] = num_fwd_outputs
    return forward, backward


def _save_draws(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Under a memory budget, the partitioner recomputes even what must be saved."""
    drawn = {node.meta["draw"]: node for node in forward.graph.nodes if "draw" in node.meta}
    output = forward.graph.output_node()
    for again in [
        node for node in backward.graph.nodes if node.op == "call_function" and node.meta.get("draw") in drawn
    ]:
        is_list = isinstance(again.meta["val"], Sequence)
        for part in list(again.users) if is_list else [again]:
            saved = drawn[again.meta["draw"]]
            if is_list:
                with forward.graph.inserting_before(output):
                    saved = forward.graph.call_function(operator.getitem, (saved, part.args[1]))
                saved.meta = dict(part.meta)
            # Saved tensors follow the forward graph's results, and the sizes that the backward graph takes.
            output.args = ((*output.args[0][:results], saved, *output.args[0][results:]),)
            first = next(x for x in backward.graph.nodes if isinstance(x.meta.get("val"), torch.Tensor))
            with backward.graph.inserting_before(first):
                given = backward.graph.placeholder(f"{part.name}_saved")
            given.meta = {"val": part.meta["val"]}
            part.replace_all_uses_with(given)
    backward.graph.eliminate_dead_code(
        lambda node: node.op != "call_function" or ("draw" not in node.meta and node.is_impure())
    )
    forward.recompile()
    backward.recompile()
