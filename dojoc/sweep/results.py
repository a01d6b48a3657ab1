"""A sweep's rows as a CSV file, and as a table for the terminal."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dojoc.report.cells import inert
from dojoc.report.machine_fields import fields_of
from dojoc.report.text import percent, table
from dojoc.sweep.run import Row
from dojort.files import replacing
from dojort.machine.units import format_seconds, format_si

_LAST_COLUMNS = ["bottleneck", "notes", "own_step_seconds", "borrowed", "error"]
# Even if no point has them
_FIRST_NUMBERS = ["cores", "cores_used", "step_seconds", "flops", "peak_flops", "utilization", "bound_seconds"]
_WORTH_A_NOTE = 1.02


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    keys = list(rows[0].point.cells)
    numbers = (name for row in rows for name, value in row.summary.items() if _is_number(value))
    figures = list(dict.fromkeys([*_FIRST_NUMBERS, *numbers]))
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        # A dimension or an argument may be named like a figure.
        names = [f"varied.{key}" if key in (*figures, *_LAST_COLUMNS) else key for key in keys]
        writer.writerow(map(inert, [*names, *figures, *_LAST_COLUMNS]))
        for row in rows:
            varied = [
                text if re.fullmatch(r"-[\d.]+(e-?\d+)?", text) else inert(text) for text in row.point.cells.values()
            ]
            last = [row.summary.get("bottleneck"), _notes(row), row.own_seconds, _borrowed(row), _one_line(row.error)]
            writer.writerow([*varied, *map(row.summary.get, figures), *map(inert, last)])


def row_files(folder: Path, number: int) -> tuple[Path, Path]:
    """Of its plan and its target."""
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


def table_lines(rows: Sequence[Row]) -> list[str]:
    titles = ["cores", "peak", "step (modelled)", "of peak", "energy", "limited by", "borrowed"]
    cells = [["row", *rows[0].point.cells, *titles]]
    notes = []
    for number, row in enumerate(rows, 1):
        figures = ["", "", "failed", "", "", "", ""]
        if summary := row.summary:
            figures = [f"{summary['cores']:,}", format_si(summary["peak_flops"], "FLOP/s")]
            figures += [format_seconds(row.seconds), percent(summary["utilization"])]
            figures += [format_si(summary["energy_joules"], "J"), summary["bottleneck"], _borrowed(row)]
        cells.append([str(number), *row.point.cells.values(), *figures])
        if row.error:
            notes.append(f"Row {number} failed: {_one_line(row.error)}")
        if row.beaten_by and row.seconds > _WORTH_A_NOTE * rows[row.beaten_by - 1].seconds:
            notes.append(f"Row {number} has more hardware than row {row.beaten_by}, but cannot run its plan as fast.")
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
