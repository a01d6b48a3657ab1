"""A sweep's rows as a CSV file, and as a table for the terminal."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dojoc.report.cells import inert
from dojoc.report.machine_fields import fields_of
from dojoc.report.text import area, counted, dollars, percent, table
from dojoc.sweep.goals import FIGURES, GENERATION_FIGURES, Goal, column_of
from dojoc.sweep.run import Row
from dojort.files import replacing
from dojort.machine.units import format_seconds, format_si

_LAST_COLUMNS = ["bottleneck", "notes", "own_step_seconds", "borrowed", "error"]
# Even if no point has them
_FIRST_NUMBERS = ["cores", "cores_used", "step_seconds", "flops", "peak_flops", "utilization", "bound_seconds"]
_COSTS = ["area_mm2", "price_dollars", "dollars_per_step"]  # Empty where they are unknown
_WORTH_A_NOTE = 1.02
# In the terminal, by column: its title, and how it is written
_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "cores": ("cores", "{:,}".format),
    "peak_flops": ("peak", partial(format_si, unit="FLOP/s")),
    "step_seconds": ("step (modelled)", format_seconds),
    "utilization": ("of peak", percent),
    "energy_joules": ("energy", partial(format_si, unit="J")),
}
_SHOWN_OF_GENERATION: dict[str, tuple[str, Callable[[Any], str]]] = {
    "cores": _SHOWN["cores"],
    "first_token_seconds": ("first token", format_seconds),
    "token_seconds": ("each further (modelled)", format_seconds),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "joules_per_token": ("energy of a token", partial(format_si, unit="J")),
    "dollars_per_million_tokens": ("a million", dollars),
}
_SHOWN_IF_VARYING = {"area_mm2": ("area", area), "price_dollars": ("price", dollars)}


def write_csv(path: Path, rows: Sequence[Row], has_limits: bool = False) -> None:
    numbers = (name for row in rows for name, value in row.summary.items() if _is_number(value))
    first, costs = (GENERATION_FIGURES, _COSTS[:2]) if rows[0].point.generates else (_FIRST_NUMBERS, _COSTS)
    figures = list(dict.fromkeys([*first, *numbers, *costs]))
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        names = map(column_of, rows[0].point.cells)
        writer.writerow(map(inert, [*names, *figures, *["breaks"] * has_limits, *_LAST_COLUMNS]))
        for row in rows:
            varied = [
                text if re.fullmatch(r"-[\d.]+(e-?\d+)?", text) else inert(text) for text in row.point.cells.values()
            ]
            last = [row.summary.get("bottleneck"), _notes(row), row.own_seconds, _borrowed(row), _one_line(row.error)]
            last[:0] = ["; ".join(row.breaks)] * has_limits
            writer.writerow([*varied, *map(row.columns.get, figures), *map(inert, last)])


def row_files(folder: Path, number: int) -> tuple[Path, Path]:
    """The paths of a row's plan and its target."""
    return folder / f"row-{number}.json", folder / f"row-{number}.toml"


def write_plans(folder: Path, rows: Sequence[Row]) -> None:
    """For each row, the plan and the target with which `dojoc compile` makes its program."""
    from dojoc.plan.file import write_plan

    for number, row in enumerate(rows, 1):
        if row.summary:
            plan, target = row_files(folder, number)
            write_plan(plan, row.plan)
            fields = ((key, value) for key, value in fields_of(row.part).items() if value is not None)
            with replacing(target) as draft:
                lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields)
                draft.write_text("".join(lines), "utf-8")


def best_row(rows: Sequence[Row], goal: Goal) -> int | None:
    """Its number, among those that meet every limit. Of equals, the fastest."""
    costs = {at: goal.cost(row.columns) for at, row in enumerate(rows, 1) if row.summary and not row.breaks}
    return min(((cost, rows[at - 1].seconds, at) for at, cost in costs.items() if cost is not None), default=[None])[-1]


def best_in_words(rows: Sequence[Row], number: int, goal: Goal) -> str:
    row = rows[number - 1]
    cells, value = ", ".join(f"{key}={text}" for key, text in row.point.cells.items()), row.columns[goal.key]
    figure = f"{value:.6g}" if _is_number(value) else value
    time = f"A {'token' if row.point.generates else 'step'} takes {format_seconds(row.seconds)} (modelled)."
    return f"Best: row {number} ({cells}) has {goal}, {figure}. {time}"


def table_lines(rows: Sequence[Row], keys: Collection[str] = ()) -> list[str]:
    """`keys` are further columns to show. Points that a limit kept from being compiled are only counted."""
    shown = dict(_SHOWN_OF_GENERATION if rows[0].point.generates else _SHOWN)
    for key, column in _SHOWN_IF_VARYING.items():
        if key in keys or len({row.summary.get(key) for row in rows if row.summary}) > 1:
            shown[key] = column
    shown |= {key: (key, "{:.4g}".format) for key in keys if key in FIGURES and key not in shown}
    has_breaks = any(row.breaks and row.summary for row in rows)
    titles = [title for title, _ in shown.values()]
    cells = [["row", *rows[0].point.cells, *titles, "limited by", "borrowed", "breaks" * has_breaks]]
    notes, slower = [], "is slower" if rows[0].point.generates else "cannot run its plan as fast"
    for number, row in enumerate(rows, 1):
        if row.breaks and not row.summary:
            continue
        figures = ["failed" * (key in ("step_seconds", "token_seconds")) for key in shown]
        if row.summary:
            values = map(row.columns.get, shown)
            figures = ["unknown" if value is None else text(value) for value, (_, text) in zip(values, shown.values())]
        last = [row.summary.get("bottleneck", ""), _borrowed(row), "; ".join(row.breaks)]
        cells.append([str(number), *row.point.cells.values(), *figures, *last])
        if row.error:
            notes.append(f"Row {number} failed: {_one_line(row.error)}")
        if row.beaten_by and row.seconds > _WORTH_A_NOTE * rows[row.beaten_by - 1].seconds:
            notes.append(f"Row {number} has more hardware than row {row.beaten_by}, but {slower}.")
    if skipped := sum(bool(row.breaks and not row.summary) for row in rows):
        notes.append(f"Not compiled, for breaking a limit: {skipped:,} of {counted(len(rows), 'point')}.")
    return [*table(cells), *[""] * bool(notes), *notes]


def _borrowed(row: Row) -> str:
    if row.borrowed_from is None:
        return ""
    return f"plan of row {row.borrowed_from}{' on part of the machine' * (row.part != row.machine)}"


def _notes(row: Row) -> str:
    failed = [f"The search failed here: {row.own_error}"] if row.own_error and row.summary else []
    return _one_line(" ".join([*row.summary.get("notes", ()), *failed]))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _one_line(text: str) -> str:
    return " ".join(text.split())
