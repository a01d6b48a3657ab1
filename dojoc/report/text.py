"""Small pieces of plain text."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dojort.machine.units import format_bytes, format_seconds, format_si


def printable(text: str) -> str:
    """Control characters as escapes, so that a name can neither drive a terminal nor start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or share == 0 else f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def area(mm2: float | None) -> str:
    return "unknown" if mm2 is None else f"{_figure(mm2)} mm2"


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:.2f}" if 0.1 <= amount < 100 else f"${_figure(amount)}"


def duration(seconds: float) -> str:
    units = [("days", 86_400), ("hours", 3_600), ("minutes", 60)]
    return next((f"{_figure(seconds / n)} {unit}" for unit, n in units if seconds >= 2 * n), format_seconds(seconds))


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    formats: dict[str, Callable[[float], str]]
    formats = {"s": format_seconds, "B": format_bytes, "%": percent, "$": dollars, "mm2": area, "duration": duration}
    return formats[unit](value) if unit in formats else format_si(value, unit) if unit else f"{value:,}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def op_label(names: Sequence[str]) -> str:
    """An op may fuse many of the user's layers."""
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} fused with it"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns aligned to the left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
