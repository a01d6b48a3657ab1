"""Small pieces of plain text."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Control characters as escapes, so that a name can neither drive a terminal nor start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or share == 0 else f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def layer_name(names: Sequence[str]) -> str:
    """An op may fuse many of the user's layers."""
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} fused with it"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns aligned to the left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
