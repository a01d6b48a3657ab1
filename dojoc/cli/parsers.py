"""The values of flags, as people type them. Each function raises ValueError for text that it cannot read."""

from __future__ import annotations

import ast
import re
import tomllib
from typing import Any

# As a config.json spells them. Taken for a string, `false` would count as true.
_JSON_WORDS = {"true": True, "false": False, "null": None}


def target_value(text: str) -> Any:
    """As in a target file, except that a string needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return python_value(text)


def python_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _JSON_WORDS.get(text, text)


def length(text: str) -> int:
    if not re.fullmatch(r"\s*\d+\s*", text):
        raise ValueError(f"{text!r} is not a whole number, zero or more")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    """`1x3x8`, `1,3,8`, `[1, 3, 8]` or `(8,)`; nothing for a scalar."""
    inner = text.strip("[]() ").removesuffix(",")
    return tuple(map(length, re.split(r"[xX,\N{MULTIPLICATION SIGN}]", inner))) if inner else ()


def core(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"[\s(\[]*(-?\d+)\s*,\s*(-?\d+)[\s)\]]*", text)):
        raise ValueError(f"write X,Y, such as 0,0, not {text!r}")
    return int(match[1]), int(match[2])


def rectangle(text: str) -> tuple[int, ...]:
    if len(sides := shape(text)) not in (2, 3):
        raise ValueError(f"write WxH, such as 2x1, or AxBxC on a torus of three axes, not {text!r}")
    return sides


def two_numbers(text: str) -> tuple[float, ...]:
    if len(parts := text.strip("[]() ").split(",")) != 2:
        raise ValueError(f"write A,B, such as 0.9,0.95, not {text!r}")
    return tuple(map(float, parts))
