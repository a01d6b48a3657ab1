"""The decisions for a PCU/PMU machine as JSON that users read, edit and pin. docs/rdu.md describes it."""

from __future__ import annotations

from math import prod
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op, Value
from dojoc.plan.file import Count, Fusion
from dojoc.rdu.ranks import Sharding, aligned_dim
from dojort.errors import OptionError
from dojort.messages import suggestion
from dojort.rdu.code import Nest, Space, block_of

Number = Annotated[int, Field(ge=0, strict=True)]

_OTHER_MODEL = "A plan fits only the model, shapes and options that it was saved for"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class KernelEntry(_Entry):
    layer: str = ""  # For the reader
    sizes: tuple[int, ...]
    shard: Number | None = None
    tile: tuple[Count, ...]
    loops: tuple[Number, ...]
    parts: tuple[Count, ...]
    first_site: Number
    sites: Count

    @property
    def nest(self) -> Nest:
        return Nest(self.sizes, self.tile, self.loops, self.shard)

    def fault(self, op: Op, ranks: int) -> str | None:
        if self.sizes != op.sizes:
            return f"has factors of the sizes {list(op.sizes)}, not {list(self.sizes)}. {_OTHER_MODEL}"
        if not len(self.tile) == len(self.parts) == len(op.sizes):
            return f"needs {len(op.sizes)} numbers in 'tile' and in 'parts', one for each of its factors"
        cut = [*self.loops, *(f for f, parts in enumerate(self.parts) if parts > 1), self.shard]
        allowed = [None, *(factor for factor, may in enumerate(Profile(op).splittable) if may)]
        if whole := [factor for factor in cut if factor not in allowed]:
            return f"cannot cut its factor {whole[0]}: the op needs all of it together, or has no such factor"
        is_reduced = [factor >= op.rank for factor in self.loops]
        if len(set(self.loops)) < len(self.loops) or is_reduced != sorted(is_reduced):
            return "must list each factor in 'loops' once, with the reduced ones last"
        block = block_of(op.sizes, self.shard, ranks)
        if missing := [f for f, tile in enumerate(self.tile) if tile < block[f] and f not in self.loops]:
            return f"has a tile that is shorter than its factor {missing[0]}, which 'loops' does not list"
        return f"has {prod(self.parts)} 'parts' on {self.sites} 'sites'" if prod(self.parts) > self.sites else None


class SectionEntry(_Entry):
    ops: dict[str, KernelEntry] = Field(min_length=1)


class RduPlan(_Entry):
    format: Literal[2] = 2
    kind: Literal["rdu"] = "rdu"
    fusion: Fusion
    sockets: Count
    copies: Count
    store_bytes: Number
    separated: tuple[str, ...]  # The ops whose reduction is a kernel of its own
    sharded: dict[str, Number]  # The dimension along which the ranks divide a tensor
    homes: dict[str, Space]  # DDR, for a tensor that is not listed
    sections: tuple[SectionEntry, ...]

    def sharding(self, graph: Graph) -> Sharding:
        """Or a refusal that says why this is no plan for `graph`."""
        ranks = self.sockets * self.copies
        entries = [item for section in self.sections for item in section.ops.items()]
        for op, (name, entry) in zip(graph.ops, entries):
            if name != op.result.name:
                raise OptionError(f"it has {name!r} where the op {op.result.name!r} ({op.label}) comes. {_OTHER_MODEL}")
            if fault := entry.fault(op, ranks):
                raise OptionError(f"the op {name!r} ({op.label}) {fault}")
        if len(entries) != len(graph.ops):
            raise OptionError(f"it has {len(entries)} ops, but the model has {len(graph.ops)}. {_OTHER_MODEL}")
        stored = (item.value for item in (*graph.constants, *(state.initial for state in graph.state)))
        values = {value.name: value for value in (*graph.inputs, *stored, *graph.producers)}
        if unknown := [name for name in (*self.sharded, *self.homes) if name not in values]:
            raise OptionError(f"the model has no tensor {unknown[0]!r}{suggestion(unknown[0], values)}")
        factors = {op.result: entry.shard for op, (_, entry) in zip(graph.ops, entries) if entry.shard is not None}
        sharding = Sharding(factors, {values[name]: dim for name, dim in self.sharded.items()})
        if (value := _misplaced(graph, sharding, ranks)) is not None:
            raise OptionError(f"'sharded' cuts {value.name!r} in another way than an op makes or reads it")
        return sharding


def _misplaced(graph: Graph, sharding: Sharding, ranks: int) -> Value | None:
    dims = sharding.dims
    wrong = [value for value, dim in dims.items() if dim >= len(value.shape)]
    wrong += [state.value for state in graph.state if dims.get(state.value) != dims.get(state.update)]
    for op in graph.ops:
        factor = sharding.factors.get(op.result)
        wrong += [op.result] * (dims.get(op.result) not in (None, factor))
        wrong += [
            operand.value
            for operand in op.operands
            if operand.value in dims
            and (factor is None or aligned_dim(op, operand, factor, ranks) != dims[operand.value])
        ]
    return wrong[0] if wrong else None
