"""The table of layers, as the page and the CSV both give it."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dojoc.report.cells import inert
from dojoc.report.description import Description, Layer, Run
from dojoc.report.text import printable
from dojort.program.facts import PHASES


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    unit: str  # Or "text"


COLUMNS = (
    Column("layer", "Layer", "text"),
    Column("phase", "Phase", "text"),
    Column("kind", "Kind", "text"),
    Column("where", "Where", "text"),
    Column("work", "Work", "text"),
    Column("seconds", "Time", "s"),
    Column("share_of_step", "Share", "%"),
    Column("limit", "Limit", "text"),
    Column("flops", "FLOPs", "FLOP"),
    Column("dram_bytes", "DRAM", "B"),
    Column("noc_bytes", "Network", "B"),
    Column("energy_joules", "Energy", "J"),
    Column("layout", "Layout", "text"),
)


def layer_columns(description: Description) -> dict[str, list[Any]]:
    """By the keys of COLUMNS, with the layers in the program's order."""
    layers, step = description.layers, description.summary["step_seconds"]
    derived: dict[str, list[Any]] = {
        "layer": [", ".join(layer.names) for layer in layers],
        "share_of_step": [layer.seconds / step if step else 0.0 for layer in layers],
    }
    columns = {}
    for column in COLUMNS:
        cells = derived[column.key] if column.key in derived else [getattr(layer, column.key) for layer in layers]
        columns[column.key] = list(map(printable if column.unit == "text" else float, cells))
    return columns


def seconds_by(layers: Iterable[Layer], key: Callable[[Layer], str]) -> dict[str, float]:
    """The largest first."""
    totals: dict[str, float] = defaultdict(float)
    for layer in layers:
        totals[key(layer)] += layer.seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def shares_by_kind(layers: Iterable[Layer]) -> dict[str, float]:
    totals = seconds_by(layers, lambda layer: layer.kind)
    return {kind: seconds / sum(totals.values()) for kind, seconds in totals.items() if seconds}


def run_of_section(start: float, seconds: float, number: int, layers: Iterable[Layer], detail: int) -> Run:
    """Named for the phases of its `layers`."""
    totals = seconds_by(layers, lambda layer: layer.phase)
    phases = [phase for phase in PHASES if phase in totals]
    main = next((phase for phase in phases if totals[phase] >= 0.9 * sum(totals.values())), "")
    return Run(start, seconds, f"section {number}" + f": {', '.join(phases)}" * bool(phases), detail, phase=main)


def layers_csv(description: Description) -> str:
    columns, text = layer_columns(description), io.StringIO()
    # Quoted text stays one cell even where a spreadsheet splits at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([list(columns), *(map(inert, row) for row in zip(*columns.values()))])
    return text.getvalue()
