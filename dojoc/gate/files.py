"""The gate's two files: the cases, which people write, and their baseline, which the gate writes."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dojoc.options import Options
from dojort.errors import OptionError
from dojort.files import read_text, replacing
from dojort.messages import field_faults

VERSION = 1

_MISPLACED = {
    "format": "put it at the top of the file, above every table",
    "tolerance": "put it at the top of the file, above every table",
    "ops": "give the file to the command, as --ops FILE.py",
    "set": "write `overrides`",
}
_TABLES = {"args", *Options.model_fields}

F = TypeVar("F", bound=BaseModel)


class Case(BaseModel):
    """One model to time. Its other keys are compile options."""

    model_config = ConfigDict(extra="allow")

    model: str
    args: dict[str, Any] = {}

    @property
    def options(self) -> Options:
        return Options.from_keywords(**{"weights": False, **(self.model_extra or {})})

    @model_validator(mode="before")
    @classmethod
    def _check_layout(cls, fields: Any) -> Any:
        """Slips that are valid TOML, which the options would take for misspellings."""
        if not isinstance(fields, dict):
            return fields
        for key, value in fields.items():
            if key in _MISPLACED:
                raise ValueError(f"{key!r} is not a key of a case; {_MISPLACED[key]}")
            if "model" not in fields and key not in _TABLES and isinstance(value, dict):
                raise ValueError('it has no model. A name with a dot needs quotes, as in [cases."gpt-1.5B"]')
        return fields

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        try:
            _ = self.options
        except OptionError as error:
            raise ValueError(str(error)) from None
        return self


class Cases(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.02
    cases: Annotated[dict[str, Case], Field(min_length=1)]


class _Baseline(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1]
    step_seconds: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]


def read_cases(path: Path) -> Cases:
    return _read(path, "the cases", tomllib.loads, Cases)


def read_baseline(path: Path) -> dict[str, float]:
    """Each case's modelled step."""
    return _read(path, "the baseline", json.loads, _Baseline).step_seconds


def write_baseline(path: Path, step_seconds: Mapping[str, float]) -> None:
    fields = {"format": VERSION, "step_seconds": step_seconds}
    with replacing(path) as draft:
        draft.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _read(path: Path, role: str, parse: Callable[[str], Any], schema: type[F]) -> F:
    try:
        fields = parse(read_text(path, OptionError))
        if isinstance(fields, dict) and isinstance(version := fields.get("format"), int) and version > VERSION:
            raise OptionError(f"{path} has format {version}, but this dojoc reads {VERSION}. Upgrade dojoc.")
        return schema.model_validate(fields)
    except (ValueError, RecursionError) as error:
        cause = field_faults(error) if isinstance(error, ValidationError) else error
        raise OptionError(f"cannot read {role} in {path}: {cause}") from None
