"""Which of two machines is more hardware. It knows machines by their dotted fields, so it serves every kind."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from dojoc.report.machine_fields import fields_of

_IGNORED = re.compile(r"name|description|caveat|cautious|(energy|replay|area|idle|price)\..*|.*\.dead")
_LESS_IS_MORE = re.compile(r".*(latency|cycles|seconds|packet|reconfiguration|skew|remote_share|burst)")

Amounts = Mapping[str, Any]


def changed(machine: Any, changes: Mapping[str, Any]) -> Any:
    table = machine.model_dump()
    for key, value in changes.items():
        *sections, name = key.split(".")
        inner = table
        for section in sections:
            inner = inner[section]
        inner[name] = value
    return type(machine).model_validate(table)


def direction(key: str) -> int:
    """1 if a larger value of the field is more hardware, and -1 for a delay."""
    return -1 if _LESS_IS_MORE.fullmatch(key) else 1


def amounts_of(machine: Any) -> Amounts:
    """Numbers that grow with the hardware, and other fields that must be equal. Dead cores count through `cores`."""
    amounts: dict[str, Any] = {"kind": type(machine).__name__, "cores": machine.cores}
    for key, value in fields_of(machine).items():
        if key.rpartition(".")[2] == "slice":
            amounts |= zip((f"{key}.width", f"{key}.height", f"{key}.depth"), (*value, 1) if value else (math.inf,) * 3)
        elif value is not None and not _IGNORED.fullmatch(key):
            amounts[key] = value * direction(key) if isinstance(value, int | float) else value
    return amounts


def is_less(smaller: Amounts, larger: Amounts) -> bool:
    """Whether `larger` has all that `smaller` has, and something more."""
    return smaller != larger and all(
        key in larger and (amount <= larger[key] if isinstance(amount, int | float) else amount == larger[key])
        for key, amount in smaller.items()
    )
