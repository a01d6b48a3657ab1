"""A published measurement beside the modelled figure, and tables of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mean, median

from benchmarks import pages


@dataclass(frozen=True)
class Row:
    case: str
    measured: float
    modelled: float
    others: Mapping[str, float | str] = field(default_factory=dict)  # By column. Numbers are other modelled figures.

    @property
    def error(self) -> float:
        return self.modelled / self.measured - 1


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return pages.table(header, rows).rstrip()


def table(rows: Sequence[Row], unit: str) -> str:
    others = list(dict.fromkeys(column for row in rows for column in row.others))

    def cells(row: Row) -> list[str]:
        extras = (row.others.get(column, "") for column in others)
        shown = (x if isinstance(x, str) else f"{_number(x)} ({x / row.measured - 1:+.0%})" for x in extras)
        return [row.case, _number(row.measured), _number(row.modelled), f"{row.error:+.1%}", *shown]

    return markdown(["Case", f"Measured, {unit}", f"Modelled, {unit}", "Error", *others], map(cells, rows))


SPREAD = ("Cases", "Median error", "Mean error", "Worst error")


def spread(rows: Sequence[Row]) -> list[str]:
    """The cells under `SPREAD`, of absolute errors."""
    errors = [abs(row.error) for row in rows]
    return [str(len(errors)), *(f"{figure(errors):.1%}" for figure in (median, mean, max))]


def _number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 1000 or float(figure).is_integer() else f"{figure:.1f}"
