"""`--where`, `--minimize` and `--maximize`: tests and rankings of a sweep's columns."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dojort.errors import OptionError
from dojort.machine.units import parse_quantity
from dojort.messages import suggestion

Columns = Mapping[str, Any]

# The summary's numbers, by the kind of quantity that may be written for them
STEP_FIGURES = {
    **dict.fromkeys(["step_seconds", "bound_seconds", "cautious_seconds", "stall_seconds", "run_seconds"], "time"),
    **dict.fromkeys(["sram_peak_bytes", "sram_bytes", "dram_peak_bytes", "dram_bytes", "noc_bytes"], "size"),
    **dict.fromkeys(["cores", "cores_used", "flops", "peak_flops", "utilization", "flops_per_watt"], ""),
    **dict.fromkeys(["area_mm2", "price_dollars", "dollars_per_step", "run_dollars"], ""),
    **{"own_step_seconds": "time", "energy_joules": "energy", "watts": "power"},
}
GENERATION_FIGURES = {
    **dict.fromkeys(["first_token_seconds", "token_seconds", "request_seconds"], "time"),
    **dict.fromkeys(["tokens_per_second_per_user", "tokens_per_second", "largest_batch"], ""),
    **{"weight_bytes": "size", "cache_bytes": "size", "joules_per_token": "energy", "dollars_per_million_tokens": ""},
}
MACHINE_FIGURES = ("cores", "peak_flops", "sram_bytes", "area_mm2", "price_dollars")  # Which both kinds of sweep have
FIGURES = STEP_FIGURES | GENERATION_FIGURES
_KINDS = ("size", "rate", "frequency", "time", "energy", "power")
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    **{"<=": operator.le, ">=": operator.ge, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, ">": operator.gt, "=": operator.eq},
    **{"\N{LESS-THAN OR EQUAL TO}": operator.le, "\N{GREATER-THAN OR EQUAL TO}": operator.ge},
}
_LIMIT = re.compile(rf"(.+?)({'|'.join(_TESTS)})([^<>=]+)", re.DOTALL)


def number_of(cell: Any, kinds: Sequence[str] = _KINDS) -> float | None:
    """A cell's value, which may be written with a unit."""
    with suppress(TypeError, ValueError):
        return value if math.isfinite(value := float(cell)) else None
    for kind in filter(None, kinds):
        with suppress(ValueError):
            return parse_quantity(cell, kind)
    return None


@dataclass(frozen=True)
class Limit:
    text: str
    key: str
    sign: str
    value: float | str

    @staticmethod
    def parse(text: str, varied: Collection[str]) -> Limit:
        if not (match := _LIMIT.fullmatch(text)):
            raise OptionError(f"--where {text!r}: write KEY<=VALUE, in quotes for the shell, or >=, <, >, == or !=")
        key, sign, written = _known_key(match[1].strip(), varied, ["bottleneck"]), match[2], match[3].strip()
        plain = re.sub(r"^\$|,(?=\d{3}(\D|$))|\s*mm[2\N{SUPERSCRIPT TWO}]$", "", written)
        value = number_of(plain.removesuffix("%"), [FIGURES[key]] if key in FIGURES else _KINDS)
        if value is None and (key in FIGURES or _TESTS[sign] not in (operator.eq, operator.ne)):
            raise OptionError(f"--where {text!r}: {written!r} is not a number in a unit that suits {key}")
        return Limit(text.strip(), key, sign, written if value is None else value / (100 if "%" in plain else 1))

    def excess(self, columns: Columns) -> float | None:
        """None if the limit is met, and else by what share it is missed. What is unknown meets none."""
        cell = columns.get(self.key)
        found = cell if isinstance(self.value, str) else number_of(cell)
        if found is None:
            return 1.0
        if _TESTS[self.sign](found, self.value):
            return None
        return 1.0 if isinstance(self.value, str) else abs(found - self.value) / (abs(found) + abs(self.value) or 1)

    def complaint(self, columns: Columns) -> str:
        cell = columns.get(self.key)
        return f"{self.text} (it is {'unknown' if cell is None else f'{cell:.6g}' if type(cell) is float else cell})"


@dataclass(frozen=True)
class Goal:
    key: str
    is_maximum: bool

    @staticmethod
    def parse(minimize: str | None, maximize: str | None, varied: Collection[str]) -> Goal | None:
        if minimize is not None and maximize is not None:
            raise OptionError("give --minimize or --maximize, not both; hold the other to a limit with --where")
        key = maximize if minimize is None else minimize
        return None if key is None else Goal(_known_key(key.strip(), varied), minimize is None)

    def cost(self, columns: Columns) -> float | None:
        """Less is better."""
        value = number_of(columns.get(self.key))
        return -value if value is not None and self.is_maximum else value

    def __str__(self) -> str:
        return f"the {'most' if self.is_maximum else 'least'} {self.key}"


def column_of(varied_key: str) -> str:
    """A dimension or an argument may be named like another column."""
    others = ("bottleneck", "notes", "breaks", "borrowed", "error")
    return f"varied.{varied_key}" if varied_key in FIGURES or varied_key in others else varied_key


def check_figures(keys: Collection[str], generates: bool) -> None:
    for key in keys:
        if key in GENERATION_FIGURES and not generates:
            raise OptionError(f"{key} is a figure of generation; add --prompt-tokens N and --new-tokens N")
        if key in STEP_FIGURES and key not in MACHINE_FIGURES and generates:
            listed = ", ".join([*GENERATION_FIGURES, *MACHINE_FIGURES])
            raise OptionError(f"a sweep of generation has no column {key!r}. It has {listed}")


def _known_key(key: str, varied: Collection[str], others: Sequence[str] = ()) -> str:
    keys = [*map(column_of, varied), *FIGURES, *others]
    if key not in keys:
        raise OptionError(
            f"the results have no column {key!r} to test{suggestion(key, keys)}. They have {', '.join(keys)}"
        )
    return key
