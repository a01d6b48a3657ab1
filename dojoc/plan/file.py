"""A whole program's decisions as JSON that users read, edit and pin. docs/plans.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op
from dojoc.plan.mesh import Home, OpPlan, Plan, Residence, Tiling
from dojort.errors import DoesNotFitError, OptionError
from dojort.files import replacing, require_content
from dojort.machine.model import Machine
from dojort.messages import describe, suggestion

VERSION = 1

_REPLAN = "After changing the partition, replicas or micro-batches, delete the stages' 'ops' to plan them afresh"
_WHOLE = "a plan of one stage, one replica and one micro-batch"

Count = Annotated[int, Field(ge=1, strict=True)]
P = TypeVar("P", bound=BaseModel)


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class OpEntry(_Entry):
    layer: str = ""  # This and `sizes` are for the reader.
    sizes: tuple[int, ...] = ()
    y: tuple[Count, ...]
    x: tuple[Count, ...]
    trips: tuple[Count, ...]
    outer: tuple[Annotated[int, Field(ge=0, strict=True)], ...] = ()
    home: Home
    weights: tuple[Residence | None, ...]


class StageEntry(_Entry):
    first_rows: tuple[int, ...] = Field(min_length=1)  # Per replica
    mesh: tuple[Count, Count] | None = None
    sram_inputs: tuple[str, ...] = ()
    ops: dict[str, OpEntry] | None = None  # If left out, the stage is planned afresh

    @staticmethod
    def of(graph: Graph, plan: Plan, first_rows: tuple[int, ...]) -> StageEntry:
        def entry(op: Op, decided: OpPlan) -> OpEntry:
            cuts = vars(decided.tiling)
            return OpEntry(layer=op.label, sizes=op.sizes, home=decided.home, weights=decided.weights, **cuts)

        ops = {op.result.name: entry(op, plan.ops[op.result.name]) for op in graph.ops}
        return StageEntry(first_rows=first_rows, mesh=plan.mesh, sram_inputs=plan.sram_inputs, ops=ops)

    def checked(self, graph: Graph, band: Machine, is_whole: bool) -> Plan | None:
        """The plan for `graph`, if there is one, or a refusal that says what is wrong with it.

        If the stage `is_whole`, it runs once, with no other stage or replica.
        """
        if self.sram_inputs and (self.ops is None or not is_whole):
            raise OptionError(f"'sram_inputs' needs the stage's 'ops', and {_WHOLE}")
        if self.ops is None:
            return None
        if self.mesh is None:
            raise OptionError("a stage that lists its 'ops' needs a 'mesh'")
        if prod(self.mesh) > band.die.live:
            raise OptionError(
                f"the mesh {list(self.mesh)} takes more than the {band.die.live} live cores of a die's band"
            )
        names = {op.result.name: op for op in graph.ops}
        if missing := [name for name in names if name not in self.ops]:
            raise OptionError(
                f"it has no entry for the op {missing[0]!r} ({names[missing[0]].label}). A plan fits only the model, "
                f"shapes, options and kind of machine that it was saved for. {_REPLAN}"
            )
        if unknown := [name for name in self.ops if name not in names]:
            raise OptionError(f"its stage has no op {unknown[0]!r}{suggestion(unknown[0], names)}. {_REPLAN}")
        sides = (self.mesh[0] * band.die_rows, self.mesh[1] * band.die_columns)
        weights, outputs = weights_of(graph), set(graph.outputs.values())
        fed = [value.name for value in graph.inputs if value not in weights]
        if unknown := [name for name in self.sram_inputs if name not in fed]:
            raise OptionError(f"'sram_inputs' names {unknown[0]!r}, but the inputs that are not weights are {fed}")
        for name, op in names.items():
            is_weight = [operand.value in weights for operand in op.operands]
            if fault := _fault(self.ops[name], op, sides, is_weight, op.result in outputs and not is_whole):
                raise OptionError(f"the op {name!r} ({op.label}) {fault}")
            if "replicated" in self.ops[name].weights and not band.dram.is_local:
                raise OptionError(
                    f"the op {name!r} ({op.label}) has a 'replicated' weight, which needs DRAM on each die"
                )
        ops = {name: OpPlan(Tiling(e.y, e.x, e.trips, e.outer), e.home, e.weights) for name, e in self.ops.items()}
        return Plan(self.mesh, ops, self.sram_inputs)


def _fault(entry: OpEntry, op: Op, sides: tuple[int, int], is_weight: list[bool], is_output: bool) -> str | None:
    profile = Profile(op)
    if entry.sizes not in ((), op.sizes):
        sizes = f"{list(op.sizes)}, not {list(entry.sizes)}"
        return f"has factors of the sizes {sizes}: the plan is for other shapes. {_REPLAN}"
    for key, allowed in [("y", profile.splittable), ("x", profile.splittable), ("trips", profile.loopable)]:
        counts = getattr(entry, key)
        if len(counts) != len(op.sizes):
            return f"needs {len(op.sizes)} numbers in {key!r}, one for each of its factors {list(op.sizes)}"
        for factor, (count, size) in enumerate(zip(counts, op.sizes)):
            if count > 1 and not allowed[factor] and factor not in profile.idle_factors:
                return f"cannot cut its factor {factor} (of size {size}) in {key!r}: the op needs all of it together"
            if key == "trips" and count > size:
                return f"has {count} trips over its factor {factor}, which has only {size} positions"
    if max(entry.outer, default=-1) >= len(op.sizes):
        return f"names the factor {max(entry.outer)} in 'outer', but has only {len(op.sizes)}, numbered from 0"
    for key, length, word in zip("yx", sides, ("rows", "columns")):
        if (needed := prod(getattr(entry, key))) > length:
            return f"takes {needed} {word} in {key!r}, but the mesh has {length}"
    if is_output and entry.home != "dram":
        return f"gives an output, so its home must be 'dram': an output in SRAM needs {_WHOLE}"
    if [residence is not None for residence in entry.weights] != is_weight:
        return f"needs 'weights' like {json.dumps(['streamed' if each else None for each in is_weight])}"
    if any(
        residence in ("resident", "replicated") and o.access.lookups for residence, o in zip(entry.weights, op.operands)
    ):
        return "looks rows up in a table, which can be 'streamed' or 'sharded' but not 'resident' or 'replicated'"
    return None


class Fusion(_Entry):
    """What fusion was told of the machine. It decides which ops there are, so a plan keeps it on another machine."""

    cores: Count
    sram_bytes: Count
    local_dram: bool = False


@contextmanager
def blaming(source: Path | dict[str, Any] | None) -> Iterator[None]:
    """Names the plan in a refusal."""
    try:
        yield
    except (OptionError, DoesNotFitError) as error:
        name = f" {source}" if isinstance(source, Path) else ""
        raise OptionError(f"the plan{name} is refused: {error}") from None


class PlanFile(_Entry):
    format: Literal[1] = 1
    fusion: Fusion
    microbatches: Count
    band_rows: Count
    partition: dict[str, Any]
    stages: tuple[StageEntry, ...] = Field(min_length=1)

    @property
    def is_whole(self) -> bool:
        return len(self.stages) == len(self.stages[0].first_rows) == self.microbatches == 1

    @property
    def in_sram(self) -> set[str]:
        """The names of the inputs and results whose home it is."""
        ops = [item for stage in self.stages for item in (stage.ops or {}).items()]
        return {name for name, entry in ops if entry.home == "sram"}.union(*(s.sram_inputs for s in self.stages))


def read_plan(source: Path | dict[str, Any], model: type[P]) -> P:
    if isinstance(source, Path):
        require_content(source, OptionError)
    try:
        fields = json.loads(source.read_bytes()) if isinstance(source, Path) else source
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > VERSION:
            raise OptionError(f"it has format {fields['format']!r}, but this dojoc reads {VERSION}. Upgrade dojoc")
        if isinstance(fields, dict) and ("sections" if model is PlanFile else "stages") in fields:
            raise OptionError("plans for meshes and for PCU/PMU machines differ, and this one is for the other kind")
        return model.model_validate(fields)
    except ValidationError as error:
        raise OptionError(describe(error)) from None
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"it cannot be read as JSON: {error}") from None


def write_plan(path: Path, plan: dict[str, Any]) -> None:
    """As JSON with one op to a line."""

    def block(value: Any, depth: int) -> str:
        is_nested = isinstance(value, dict | list) and value and (depth < 2 or (depth < 4 and _holds_tables(value)))
        if not is_nested:
            return json.dumps(value)
        if isinstance(value, list):
            brackets, items = "[]", [block(item, depth + 1) for item in value]
        else:
            brackets, items = "{}", [f"{json.dumps(key)}: {block(item, depth + 1)}" for key, item in value.items()]
        lines = ",\n".join("  " * (depth + 1) + item for item in items)
        return f"{brackets[0]}\n{lines}\n{'  ' * depth}{brackets[1]}"

    with replacing(path) as draft:
        draft.write_text(block(plan, 0) + "\n", "utf-8")


def _holds_tables(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())
