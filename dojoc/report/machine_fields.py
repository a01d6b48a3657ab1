"""A machine's dotted fields, as a target file has them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from dojoc.report.text import quantity

_NOT_HARDWARE = ("format", "name", "description", "caveat", "cautious")
_UNITS = {
    r"idle\..*|.*core_idle": "W",
    r"energy\..*": "J",
    r".*bandwidth": "B/s",
    r".*\.(sram|size|\w+_width|\w*packet)": "B",
    r".*clock": "Hz",
    r".*(latency|handshake|reconfiguration)": "s",
}


def fields_of(machine: BaseModel) -> dict[str, Any]:
    def flat(table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in table.items():
            found |= flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
        return found

    return flat(machine.model_dump(), "")


def differing_fields(machines: Sequence[BaseModel]) -> dict[str, list[Any]]:
    """With None for a machine that lacks one. Among several kinds of machine, only the fields that they share."""
    columns = [fields_of(machine) for machine in machines]
    rows = {
        key: [column.get(key) for column in columns] for column in columns for key in column if key not in _NOT_HARDWARE
    }
    is_one_kind = len(set(map(type, machines))) == 1
    return {
        key: values
        for key, values in rows.items()
        if any(value != values[0] for value in values) and (is_one_kind or None not in values)
    }


def field_text(key: str, value: Any) -> str:
    unit = next((unit for pattern, unit in _UNITS.items() if re.fullmatch(pattern, key)), "")
    if value is None or not unit or not isinstance(value, int | float):
        text = "-" if value is None else json.dumps(value, separators=(",", ":"))
        return f"{len(value)} entries" if isinstance(value, tuple) and len(text) > 24 else text
    return f"{value * 1e12:.4g} pJ" if unit == "J" else quantity(value, unit)
