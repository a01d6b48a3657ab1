"""What each op does for a step: the forward pass, the backward pass or the update."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from dojoc.ir.graph import Graph, Op, Value

# Only a partition adds recomputed ops. Their results are named like the originals, with this suffix.
Role = Literal["forward", "backward", "update", "recomputed"]
RECOMPUTED_SUFFIX = ".again"
WRITTEN_SUFFIX = "_updated"


def is_training_step(graph: Graph) -> bool:
    return list(graph.outputs) == ["loss", *written_inputs(graph)] and "lr" in graph.defaults


def written_inputs(graph: Graph) -> dict[str, Value]:
    """The outputs that hand back what the model wrote into its inputs."""
    names = {value.name + WRITTEN_SUFFIX for value in graph.inputs}
    return {name: value for name, value in graph.outputs.items() if name in names}


def roles_of(graph: Graph) -> dict[Value, Role]:
    """Each op's role in a whole step, by its result. A matmul that was fused into an update counts as backward."""
    if not is_training_step(graph):
        return dict.fromkeys(graph.producers, "forward")
    forward, updates = graph.ancestors(graph.outputs.values()), {state.update for state in graph.state}
    # The optimizer's ops carry the name of the weight that they update.
    optimizer_layers = {"optimizer", *(state.value.name for state in graph.state)}

    def role(op: Op) -> Role:
        if op.result in forward:
            return "forward"
        is_update = (op.result in updates or op.label in optimizer_layers) and not op.has_dot
        return "update" if is_update else "backward"

    return {op.result: role(op) for op in graph.ops}


def phases_by_part(graph: Graph, parts: Iterable[Iterable[Op]]) -> tuple[tuple[str, ...], ...]:
    """The phase of each op that a mapper made of a training step, found by its name. Empty for inference."""
    if not is_training_step(graph):
        return ()
    roles = {value.name: role for value, role in roles_of(graph).items()}

    def phase(name: str) -> str:
        while name and name not in roles:
            if name.endswith(RECOMPUTED_SUFFIX):
                return "backward"
            name = name.rpartition(".")[0]
        return roles.get(name, "forward")

    return tuple(tuple(phase(op.result.name) for op in ops) for ops in parts)
