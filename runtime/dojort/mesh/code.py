"""Everything in a program except its weights."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from pydantic import ConfigDict, with_config

from dojort.machine.mesh import Mesh
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, Rectangle, floorplan_of
from dojort.mesh.instructions import Exchange, Instruction, Shards, Statement
from dojort.mesh.sharded import Cut
from dojort.mesh.split import Split
from dojort.mesh.turns import exchanges_in, unrolled
from dojort.program.facts import Facts, Port


@dataclass(frozen=True)
class Region(Rectangle):
    """Where one replica of one stage runs."""

    mesh: Mesh


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline. Each replica runs the same instructions on a region of its own."""

    regions: tuple[Region, ...]
    setup: tuple[Instruction, ...]  # Loads what stays in SRAM; not part of a step's time
    sections: tuple[tuple[Statement, ...], ...]
    schedule: tuple[tuple[int, int], ...]  # One step: (section, micro-batch) in order
    inputs: dict[str, Shards]  # From the host, over a link, or from the other replicas
    outputs: dict[str, Shards]
    images: dict[str, Shards]  # Where each of the program's arrays is put in DRAM before the setup
    zeroed: tuple[Shards, ...]  # Likewise, for accumulators
    state: dict[str, Shards]  # Where the arrays that steps change live from then on
    layers: tuple[tuple[str, ...], ...]  # The user's names for what each origin computes

    @cached_property
    def runs(self) -> Counter[int]:
        """How often each section runs in a step."""
        return Counter(section for section, _ in self.schedule)

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(chain(*self.sections))

    @cached_property
    def unrolled(self) -> tuple[tuple[Instruction, ...], ...]:
        """The sections, with every turn of their repeats written out."""
        return tuple(map(unrolled, self.sections))

    @cached_property
    def exchanges(self) -> tuple[tuple[Exchange, ...], ...]:
        """By section."""
        return tuple(map(exchanges_in, self.sections))

    @cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(chain(*self.unrolled))


@dataclass(frozen=True)
class Link:
    """Joins the output `name` of the stage `source` to the input of that name of `target`, in each replica."""

    name: str
    source: int
    target: int


@with_config(ConfigDict(ser_json_inf_nan="constants", extra="forbid"))
@dataclass(frozen=True)
class Code:
    machine: Machine
    microbatches: int
    stages: tuple[Stage, ...]
    links: tuple[Link, ...]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    state_dict: dict[str, str]  # The user's keys for arrays
    facts: Facts
    plan: dict[str, Any]
    sharded: dict[str, Cut] = field(default_factory=dict)  # The arrays of which each replica holds a shard

    @property
    def replicas(self) -> int:
        return len(self.stages[0].regions)

    @cached_property
    def images(self) -> dict[str, Shards]:
        """One image of each of the program's arrays. That of a sharded one has the shape of the whole."""
        images = {name: image for stage in self.stages for name, image in stage.images.items()}
        for name, cut in self.sharded.items():
            images[name] = Shards(images[name].buffer, Split.whole(cut.whole_shape(images[name].layout.sizes)))
        return images

    def ends_of(self, link: Link) -> tuple[Shards, Shards]:
        return self.stages[link.source].outputs[link.name], self.stages[link.target].inputs[link.name]

    @cached_property
    def floorplan(self) -> Floorplan:
        areas = (Rectangle(r.x, r.y, r.columns, r.rows) for stage in self.stages for r in stage.regions)
        return floorplan_of(self.machine, frozenset(areas))

    def machine_of(self, region: Region) -> Machine:
        return self.floorplan.machine_of(region)
