"""Finds, extends, overrides and validates target files."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from dojort.errors import TargetError
from dojort.files import read_text
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.messages import field_faults, suggestion

M = TypeVar("M", Machine, Rdu)

_BUILT_IN = files(__package__) / "targets"
_CAUTIOUS = "cautious."


def target_names() -> list[str]:
    return sorted(entry.name.removesuffix(".toml") for entry in _BUILT_IN.iterdir() if entry.name.endswith(".toml"))


def target_text(name: str) -> str:
    """The TOML of a built-in target."""
    if name not in target_names():
        raise TargetError(
            f"unknown target {name!r}{suggestion(name, target_names())}. "
            f"The built-in targets are {', '.join(target_names())}; the path of a TOML file works too."
        )
    return (_BUILT_IN / f"{name}.toml").read_text("utf-8")


def load_machine(target: str | Path, overrides: Mapping[str, Any] | None = None) -> Machine | Rdu:
    """`target` is a built-in name or a file, and `overrides` maps dotted keys such as `core.sram` to values."""
    fields = _changed(_read_fields(str(target)), overrides or {})
    if fields.get("kind", "rdu") != "rdu":
        raise TargetError(f'target {target}: kind must be "rdu", or be left out for a mesh or a torus')
    model = Rdu if "kind" in fields else Machine
    ends = [(key.removeprefix(_CAUTIOUS), fields.pop(key)) for key in list(fields) if key.startswith(_CAUTIOUS)]
    for key in fields:
        if key not in _field_names(model):
            near = suggestion(key, [*_field_names(model), "extends"])
            if key == "extends":
                near = " to set; only a target file can extend another"
            if key in _field_names(Machine if model is Rdu else Rdu):
                near = f" on {'a PCU/PMU machine' if model is Rdu else 'a mesh or a torus'}"
            raise TargetError(f"target {target}: there is no field {key!r}{near}")
    nested: dict[str, Any] = {"cautious": ends} if ends else {}
    for key, value in fields.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    follows_parts = "idle" in nested and "energy.core_idle" not in fields
    if follows_parts:
        nested.setdefault("energy", {})["core_idle"] = 0
    try:
        machine = model.model_validate(nested)
    except ValidationError as error:
        is_partial = any(fault["type"] == "missing" and len(fault["loc"]) < 3 for fault in error.errors())
        hint = '. A file that begins with extends = "dojo-d1" needs only the fields that differ.' * is_partial
        raise TargetError(f"target {target}: {field_faults(error)}{hint}") from None
    if follows_parts and machine.idle:
        energy = machine.energy.model_copy(update={"core_idle": machine.idle.total(machine.parts) / machine.cores})
        return machine.model_copy(update={"energy": energy})
    return machine


def using_devices(machine: Machine | Rdu, count: int) -> dict[str, Any]:
    """The overrides that leave so many sockets, or live dies in the squarest slice. DRAM at the edge favours rows."""
    if isinstance(machine, Rdu):
        return {"sockets": count}
    if machine.is_network:
        return _using_network(machine, count)
    live = np.ones((machine.die_rows, machine.die_columns), int)
    for x, y in machine.dead_dies:
        live[y, x] = 0
    held = live.cumsum(axis=0).cumsum(axis=1)
    if not (shapes := (np.argwhere(held == count) + 1).tolist()):
        near = [*np.unique(held[(held < count) & (held > 0)])[-1:], *np.unique(held[held > count])[:1]]
        raise TargetError(
            f"no rectangle of {machine.name}'s {machine.die_columns}x{machine.die_rows} dies holds {count:,} live "
            f"ones. Use --devices {' or '.join(map(str, near))}, or another target"
        )
    rows, columns = min(shapes, key=lambda shape: (sum(shape), shape[1]))
    return {"system.slice": (columns, rows)}


def _using_network(machine: Machine, count: int) -> dict[str, Any]:
    """As few tiles as can be, and in each the box that is nearest to a cube, or that wraps."""
    tile, is_open = machine.tile, machine.system.topology == "switch"
    sides = np.indices((tile.columns, tile.rows, tile.layers)).reshape(3, -1).T + 1
    held = sides.prod(axis=1)
    tiles = -(-count // int(held[-1])) if is_open else 1
    if not (shapes := sides[held * tiles == count].tolist()):
        counts = np.union1d(held * tiles, held[-1] * (tiles - 1))
        near = [*counts[(counts < count) & (counts > 0)][-1:], *counts[counts > count][:1]]
        raise TargetError(
            f"{count:,} devices fill no equal boxes of {machine.name}'s tiles of {held[-1]:,}. "
            f"Use --devices {' or '.join(map(str, near))}"
        )
    best = min(shapes, key=lambda shape: (any(side % (tile.block or 1) for side in shape), sum(shape), shape[::-1]))
    changes = {"system.slice": None if count == tiles * held[-1] else tuple(best[: 2 + (tile.layers > 1)])}
    return changes | {"system.columns": tiles} if is_open else changes


def doubled(machine: M, keys: Iterable[str]) -> M:
    """The machine with twice as much in each of these dotted fields that it has."""
    for key in keys:
        name, field = key.split(".")
        if (section := getattr(machine, name)) and (value := getattr(section, field)):
            machine = machine.model_copy(update={name: section.model_copy(update={field: 2 * value})})
    return machine


def _read_fields(target: str, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = (extended_by[-1].parent if extended_by else Path()) / target
    is_file = target not in target_names() and (path.suffix or os.path.isfile(path))
    if is_file and path.resolve() in map(Path.resolve, extended_by):
        raise TargetError(f"target {path} extends itself")
    text = read_text(path, TargetError) if is_file else target_text(target)
    try:
        fields = _flatten(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        hint = _syntax_hint(text, error) if isinstance(error, tomllib.TOMLDecodeError) else ""
        raise TargetError(f"cannot read the target file {path} as TOML: {error}.{hint}") from None
    if isinstance(version := fields.get("format"), int) and version > 1:
        raise TargetError(f"target {target} has format {version}, but this dojoc reads 1. Upgrade dojoc.")
    if "extends" in fields:
        base = _read_fields(str(fields.pop("extends")), (*extended_by, path))
        fields = _changed(base, {"name": path.stem, "description": "", **fields})
    return {"name": path.stem, **fields}


def _syntax_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Quotes the line, with escapes for what only looks like a space or a quotation mark."""
    number = re.search(r"at line (\d+)", str(error))
    line = (text.split("\n")[int(number[1]) - 1] if number else text.rstrip().split("\n")[-1]).partition("#")[0]
    if not line.isascii():
        return f" The line is {line!a:.120}; type its spaces and quotation marks as plain ASCII."
    needs_quotes = "=" in line and '"' not in line
    return f" The line is {line!r:.120}." + ' Text and units need quotes, as in sram = "1.25MiB".' * needs_quotes


def _changed(fields: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changes = _flatten(changes)
    # Whoever states a field no longer assumes it, so its cautious end goes.
    kept = {key: value for key, value in fields.items() if key.removeprefix(_CAUTIOUS) not in changes or key in changes}
    merged = {**kept, **changes}
    if "die.dead" not in changes and changes.keys() & {"die.columns", "die.rows"}:
        # Shrinking the die takes the dead cores beyond its new edge with it. Validation names any malformed field.
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            columns, rows = int(merged["die.columns"]), int(merged["die.rows"])
            merged["die.dead"] = [[x, y] for x, y in fields["die.dead"] if x < columns and y < rows]
    return merged


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


@cache
def _field_names(model: type[BaseModel]) -> list[str]:
    names = []
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))  # A section may be optional.
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        names += [f"{name}.{key}" for key in sections[0].model_fields] if sections else [name]
    return names
