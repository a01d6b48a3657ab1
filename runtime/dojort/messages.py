"""Phrases that refusals share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from pydantic import ValidationError


def field_faults(error: ValidationError) -> str:
    """Each fault with its dotted field."""
    faults: list[tuple[str, str]] = []
    for fault in error.errors():
        field, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if message.startswith("Input should") and isinstance(fault["input"], str | int | float | None):
            message += f", not {fault['input']!a:.60}"
        if not any(earlier.startswith(f"{field}.") for earlier, _ in faults):  # A bad item also leaves a list short.
            faults.append((field, message))
    return "; ".join(f"{field}: {message}" if field else message for field, message in faults[:8])


def cause(error: BaseException) -> str:
    """An exception in one line. PyTorch follows the cause with pages of advice for its own developers."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def suggestion(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word.lower(), list(known), 1, 0.5)
    return f" (did you mean {near[0]!r}?)" if near else ""


def abridged(names: Sequence[str], shown: int = 8) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
