"""What a pipeline asks of a stage's code: the tensors that it exchanges."""

from __future__ import annotations

from dataclasses import dataclass

from dojoc.ir.graph import Value
from dojort.mesh.instructions import Action, When

SectionRun = tuple[int, int]  # (section, microbatch)


@dataclass(frozen=True)
class Crossing:
    """A tensor's way into or out of a stage, or among its replicas. Codegen makes instructions of it.

    What comes in is an input of the stage's graph, unless it is all-reduced in place.
    """

    action: Action
    value: Value
    when: When
    result: Value | None = None  # Of a reduce-scatter or an all-gather
    combine: str | None = None
    dim: int = 0  # Along which the shards are cut
    is_brief: bool = False  # The whole tensor lasts only while it is needed, within one run of a section.

    @property
    def whole(self) -> Value:
        return self.result if self.result and self.action == "allgather" else self.value
