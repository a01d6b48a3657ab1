"""A whole program's decisions as JSON that users read, edit and pin. docs/plans.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dojoc.plan.matching import Traits
from dojoc.plan.mesh import Home, Residence
from dojoc.plan.names import parts_of
from dojoc.schedules import PLAINEST, SCHEDULES
from dojort.errors import DoesNotFitError, OptionError
from dojort.files import replacing, require_content
from dojort.messages import field_faults
from dojort.rdu.code import Space

VERSION = 2

ShardState = Literal["none", "optimizer", "all"]
Count = Annotated[int, Field(ge=1, strict=True)]
Number = Annotated[int, Field(ge=0, strict=True)]
P = TypeVar("P", bound="PlanFile")


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)  # Few are ever read on their own.


class Fusion(_Table):
    """What fusion was told of the machine. It decides which ops there are, so a plan keeps it on another machine."""

    cores: Count
    sram_bytes: Count
    local_dram: bool = False
    kernels: bool = False


class OpEntry(_Table):
    """What every entry says of its op, so that it is not taken for another that has come to have its name."""

    layer: str = ""
    form: str | None = None
    sizes: tuple[int, ...] | None = None

    def traits(self, name: str) -> Traits:
        layer, role, _ = parts_of(name) or (self.layer or None, None, None)
        return Traits(layer, role, self.sizes, self.form)


class MeshEntry(OpEntry):
    output: bool = False
    y: tuple[Count, ...]
    x: tuple[Count, ...]
    trips: tuple[Count, ...]
    outer: tuple[Number, ...] = ()
    home: Home
    weights: tuple[Residence | None, ...]

    def traits(self, name: str) -> Traits:
        traits = super().traits(name)
        if self.form is not None:
            return traits._replace(is_output=self.output)
        # Without a role or a form, as in format 1, only the weights show that an op was fused differently.
        return traits if traits.role else traits._replace(weights=tuple(each is not None for each in self.weights))


class StageEntry(_Table):
    columns: Count | None = None  # Of cores, in each replica's region. If left out, the machine's whole width
    rows: Count
    first_columns: tuple[int, ...] | None = None  # Per replica. If left out, 0
    first_rows: tuple[int, ...] = Field(min_length=1)
    mesh: tuple[Count, Count] | None = None
    sram_inputs: tuple[str, ...] = ()
    ops: dict[str, MeshEntry] | None = None  # If left out, the stage is planned afresh


class PartitionEntry(_Table):
    """The first three are chosen afresh if they are left out."""

    cuts: list[str] | None = None  # The op that each stage after the first starts with
    redone: list[str] | None = None
    fused_size: int | None = None
    interleave: Count = 1
    schedule: Literal[*SCHEDULES] = PLAINEST  # type: ignore[valid-type]
    shard_state: ShardState = "none"
    side_by_side: bool = False  # Whether the cuts take the forward pass branch by branch


class PlanFile(_Table):
    format: Literal[2] = 2
    fusion: Fusion


class MeshPlanFile(PlanFile):
    kind: Literal["mesh"] = "mesh"
    microbatches: Count
    partition: PartitionEntry
    stages: tuple[StageEntry, ...] = Field(min_length=1)


class KernelEntry(OpEntry):
    shard: Number | None = None
    tile: tuple[Count, ...]
    loops: tuple[Number, ...]
    parts: tuple[Count, ...]
    first_site: Number
    sites: Count


class SectionEntry(_Table):
    ops: dict[str, KernelEntry]


class RduPlanFile(PlanFile):
    kind: Literal["rdu"] = "rdu"
    sockets: Count
    pipeline_stages: Count = 1
    copies: Count
    store_bytes: Number
    gathers_weights: bool = False  # Whether each reader of a weight has a kernel that gathers it from the ranks
    separated: tuple[str, ...]  # The ops whose reduction is a kernel of its own
    sharded: dict[str, Number]  # The dimension along which the ranks divide a tensor
    homes: dict[str, Space]  # DDR, for a tensor that is not listed
    sections: tuple[SectionEntry, ...]


@contextmanager
def blaming(source: Path | dict[str, Any] | None) -> Iterator[None]:
    """Names the plan in a refusal."""
    try:
        yield
    except (OptionError, DoesNotFitError) as error:
        name = f" {source}" if isinstance(source, Path) else ""
        raise OptionError(f"the plan{name} is refused: {error}") from None


def read_plan(source: Path | dict[str, Any], model: type[P]) -> P:
    if isinstance(source, Path):
        require_content(source, OptionError)
    try:
        fields = json.loads(source.read_bytes()) if isinstance(source, Path) else source
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > VERSION:
            raise OptionError(f"it has format {fields['format']!r}, but this dojoc reads {VERSION}. Upgrade dojoc")
        if isinstance(fields, dict) and ("sections" if model is MeshPlanFile else "stages") in fields:
            raise OptionError("plans for meshes and for PCU/PMU machines differ, and this one is for the other kind")
        return model.model_validate(_with_regions(_migrated(fields)))
    except ValidationError as error:
        raise OptionError(field_faults(error)) from None
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"it cannot be read as JSON: {error}") from None


def _migrated(fields: Any) -> Any:
    """Format 1 names each op by its result. Such an entry is matched by its `layer`, its `sizes` and its order."""
    if not isinstance(fields, dict) or fields.get("format", 1) != 1:
        return fields
    fields = deepcopy(fields) | {"format": 2}
    with suppress(AttributeError, KeyError, TypeError):  # Validation names what is malformed.
        for group in fields.get("stages") or fields["sections"]:
            for name, entry in (group.get("ops") or {}).items():
                if entry.get("layer") == name:  # It had no layer.
                    entry["layer"] = ""
                if entry.get("sizes") == [] and entry.get("y"):  # Only the op of a scalar has no factors.
                    del entry["sizes"]
    return fields


def _with_regions(fields: Any) -> Any:
    """`band_rows` gave all stages one height."""
    with suppress(AttributeError, KeyError, TypeError):  # Validation names what is malformed.
        stages = [stage | {"rows": fields["band_rows"]} for stage in fields["stages"]]
        return {key: value for key, value in fields.items() if key != "band_rows"} | {"stages": stages}
    return fields


def write_plan(path: Path, plan: dict[str, Any]) -> None:
    """Writes JSON with one op to a line."""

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
