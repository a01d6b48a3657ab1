"""One step as a graph per pipeline stage, with the order in which their sections run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dojoc.ir.graph import Graph
from dojoc.plan.crossing import Crossing, SectionRun
from dojort.mesh.code import Link
from dojort.mesh.sharded import Cut


@dataclass(frozen=True)
class Partition:
    """Every replica runs all the stages.

    The model's inputs and outputs that have a batch dimension are cut along it into replicas x microbatches parts,
    numbered `replica * microbatches + microbatch`. Other inputs go whole to every stage that lists them, and other
    outputs come from replica 0.
    """

    replicas: int
    microbatches: int
    stages: tuple[Graph, ...]
    schedule: tuple[tuple[SectionRun, ...], ...]  # Per stage. A section that runs once has microbatch 0.
    links: tuple[Link, ...] = ()
    crossings: Mapping[int, tuple[Crossing, ...]] = field(default_factory=dict)  # By stage
    sharded: Mapping[str, Cut] = field(default_factory=dict)  # The stored arrays of which each replica holds a part
    input_batch_dims: Mapping[str, int] = field(default_factory=dict)
    output_batch_dims: Mapping[str, int] = field(default_factory=dict)
    decisions: Mapping[str, Any] = field(default_factory=dict)  # Plain JSON, which `partition` takes back as `pinned`
    notes: tuple[str, ...] = ()  # Fallbacks to report
