"""One step as a graph per pipeline stage, with the order in which their sections run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dojoc.ir.graph import Graph, Value

Run = tuple[int, int]  # (section, microbatch)


@dataclass(frozen=True)
class Link:
    """An output of the stage `source` that is the input of the same name of the stage `target`.

    It is sent each time that the section which makes it ends, from and to the running microbatch's slot. A section run
    that reads it waits for the send of its own microbatch, or for the only send if the making section runs once.
    """

    name: str
    source: int
    target: int


@dataclass(frozen=True)
class Total:
    """After the last run of a stage's section, the replicas all-reduce `value` in place. Later sections read it."""

    stage: int
    section: int
    value: Value
    combine: str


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
    schedule: tuple[tuple[Run, ...], ...]  # Per stage, in running order. A section that runs once has microbatch 0.
    links: tuple[Link, ...] = ()
    totals: tuple[Total, ...] = ()
    input_batch_dims: Mapping[str, int] = field(default_factory=dict)
    output_batch_dims: Mapping[str, int] = field(default_factory=dict)
    decisions: Mapping[str, Any] = field(default_factory=dict)  # Plain JSON, which `partition` takes back as `pinned`
    notes: tuple[str, ...] = ()  # Fallbacks to report
