"""Programs side by side, as tables that the terminal and the page both show. The first program is the baseline."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum
from typing import Any

from dojoc.report.describe import describe
from dojoc.report.layer_table import seconds_by
from dojoc.report.machine_fields import differing_fields, field_text
from dojoc.report.sentences import Summary
from dojoc.report.text import dimensions, quantity, table
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.mesh.program import MeshProgram
from dojort.rdu.program import RduProgram

OUTSIDE = "(outside ops)"
_LAYERS_SHOWN = 10
# (title, key, unit, whether less is better)
_FIGURES = [
    ("Step (modelled)", "step_seconds", "s", True),
    ("At the cautious ends", "cautious_seconds", "s", True),
    ("Share of peak", "utilization", "%", False),
    ("Peak", "peak_flops", "FLOP/s", False),
    ("Energy of a step", "energy_joules", "J", True),
    ("Power", "watts", "W", False),
    ("Area", "area_mm2", "mm2", False),
    ("Price", "price_dollars", "$", False),
    ("Cost of a million steps", "dollars_per_million", "$", True),
    ("Time of the run", "run_seconds", "duration", True),
    ("Cost of the run", "run_dollars", "$", True),
]


@dataclass(frozen=True)
class Entry:
    """One program. Seconds are means over its stages, so that with the time outside ops they add up to its step."""

    name: str
    summary: Summary
    machine: Machine | Rdu
    shapes: str  # Of its inputs
    by_layer: Mapping[str, float]  # An op that fuses several layers counts for the first.
    by_kind: Mapping[str, float]

    @staticmethod
    def of(name: str, program: MeshProgram | RduProgram) -> Entry:
        description, code = describe(program), program.code

        def mean_seconds(key: Callable[[Any], str]) -> dict[str, float]:
            return {word: each / len(description.lanes) for word, each in seconds_by(description.layers, key).items()}

        shapes = ", ".join(dimensions(port.shape) for port in code.inputs.values() if port.default is None)
        by_layer, by_kind = mean_seconds(lambda layer: layer.names[0]), mean_seconds(lambda layer: layer.kind)
        return Entry(name, description.summary, code.machine, shapes, by_layer, by_kind)

    @property
    def work(self) -> str:
        return f"{quantity(self.summary['flops'], 'FLOP')} on {self.shapes or 'no input'}"

    @property
    def outside_seconds(self) -> float:
        """Launches, reconfigurations, bubbles and transfers between stages or replicas."""
        rest: float = self.summary["step_seconds"] - sum(self.by_layer.values())
        return rest if rest > 1e-9 * self.summary["step_seconds"] else 0.0


@dataclass(frozen=True)
class Row:
    name: str
    texts: Sequence[str]  # One for each program
    seconds: Sequence[float] = ()  # Where it is a part of the step
    best: int | None = None


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    rows: Sequence[Row]


class Comparison:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.layers = _aligned(entry.by_layer for entry in entries)
        self.kinds = _aligned(entry.by_kind for entry in entries)
        self.limits = _aligned(entry.summary["seconds_by_limit"] for entry in entries)
        self.fields = differing_fields([entry.machine for entry in entries])

    def as_json(self) -> dict[str, Any]:
        parts = {"layers": self.layers, "kinds": self.kinds, "limits": self.limits}
        return {
            "programs": [{**entry.summary, "program": entry.name} for entry in self.entries],
            **{key: [{"name": name, "seconds": row} for name, row in rows.items()] for key, rows in parts.items()},
            "outside_seconds": [entry.outside_seconds for entry in self.entries],
            "fields": [{"name": name, "values": values} for name, values in self.fields.items()],
        }

    def verdict(self) -> list[str]:
        first = self.entries[0]
        lines = [self._against_first(at) for at in range(1, len(self.entries))]
        for entry in self.entries[1:]:
            flops = [each.summary["flops"] for each in (first, entry)]
            if entry.shapes != first.shapes or max(flops) > 1.02 * min(flops):
                work = " and ".join(f"{each.name} does {each.work}" for each in (first, entry))
                lines.append(f"Their steps are not the same work: {work}.")
        return lines

    def tables(self) -> list[Table]:
        outside = [entry.outside_seconds for entry in self.entries]
        rest = {OUTSIDE: outside} if any(outside) else {}
        phases = [entry.summary["seconds_by_phase"] for entry in self.entries]
        by_phase = _aligned(phases) if all(phases) and any(each["backward"] for each in phases) else {}
        # `energy.core_idle` is the sum of the section `idle`.
        fields_shown = [item for item in self.fields.items() if not item[0].startswith("idle.")]
        fields = [Row(key, [field_text(key, value) for value in values]) for key, values in fields_shown]
        tables = [
            Table("figures", "Speed, energy and cost", self._figures()),
            Table("limits", "What the step waits on", time_rows(self.limits)),
            Table("phases", "Phases", time_rows(by_phase)),
            Table("kinds", "Kinds of op", time_rows(self.kinds | rest)),
            Table("layers", "Layers that differ most", time_rows(_abridged(_stacked(self.layers)) | rest, False)),
            Table("fields", "Fields that differ", fields),
        ]
        return [each for each in tables if each.rows]

    def lines(self) -> list[str]:
        rows: list[Sequence[str]] = []
        blank = [""] * len(self.entries)
        for each in self.tables():
            rows += [["", *blank], [each.title, *(blank if rows else (entry.name for entry in self.entries))]]
            rows += [[f"  {row.name}", *row.texts] for row in each.rows]
        return [*self.verdict(), *table(rows), *[""] * bool(self.notes()), *self.notes()]

    def notes(self) -> list[str]:
        notes = [f"{entry.name}: {note}" for entry in self.entries for note in entry.summary["notes"]]
        caveats = {entry.machine.name: entry.machine.caveat for entry in self.entries if entry.machine.caveat}
        return [*notes, *(f"{target}: {caveat}" for target, caveat in caveats.items())]

    def _against_first(self, at: int) -> str:
        first, entry = self.entries[0], self.entries[at]
        before, after = first.summary["step_seconds"], entry.summary["step_seconds"]
        if abs(after - before) <= 0.005 * before:
            return f"{entry.name} is as fast as {first.name}."
        ratio = f"{max(before, after) / min(before, after):,.2f} times as " if min(before, after) else ""
        speed = f"is {ratio}fast as" if after < before else f"takes {ratio}long as"

        def most(parts: Mapping[str, Sequence[float]]) -> str:
            name = max(parts, key=lambda name: (parts[name][at] - parts[name][0]) / (after - before))
            return f"{name} ({_change(parts[name][at] - parts[name][0])})"

        kinds = self.kinds | {"time outside ops": [each.outside_seconds for each in self.entries]}
        causes = f"The largest change is in {most(self.limits)} by limit, and in {most(kinds)} by kind."
        if (entry if after < before else first).summary["cautious_seconds"] > max(before, after):
            causes += " The gap is within what the faster one loses at its target's cautious ends."
        return f"{entry.name} {speed if ratio else 'differs from'} {first.name} ({_change(after - before)}). {causes}"

    def _figures(self) -> list[Row]:
        summaries = [dict(entry.summary) for entry in self.entries]
        for summary in summaries:
            summary["dollars_per_million"] = summary["dollars_per_step"] and 1e6 * summary["dollars_per_step"]
        plans = [summary["plan"] for summary in summaries]
        rows = [
            Row("Target", [summary["target"] for summary in summaries]),
            Row("Cores that compute", [f"{summary['cores_used']:,} of {summary['cores']:,}" for summary in summaries]),
            Row("Replicas x stages", [f"{plan['replicas']} x {plan['stages']}" for plan in plans]),
        ]
        for title, key, unit, is_goal in _FIGURES:
            if any(key in summary for summary in summaries):
                values: list[Any] = [summary.get(key) for summary in summaries]
                ratios = [f" (x{v / values[0]:,.2f})" if at and v and values[0] else "" for at, v in enumerate(values)]
                texts = [quantity(value, unit) + ratio for value, ratio in zip(values, ratios)]
                is_decided = is_goal and None not in values and values.count(min(values)) == 1
                rows.append(Row(title, texts, best=values.index(min(values)) if is_decided else None))
        return rows


def time_rows(parts: Mapping[str, Sequence[float]], is_sorted: bool = True) -> list[Row]:
    """A row for each part: its times, and their differences from the first program's."""
    rows = []
    for name in sorted(parts, key=lambda name: -_spread(parts[name])) if is_sorted else parts:
        first, *others = seconds = parts[name]
        texts = [quantity(each, "s") + f" ({_change(each - first)})" * (each != first) for each in others]
        rows += [Row(name, [quantity(first, "s"), *texts], seconds)] * any(seconds)
    return rows


def _aligned(columns: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    """What differs most comes first."""
    columns = list(columns)
    rows = {name: [column.get(name, 0.0) for column in columns] for column in columns for name in column}
    return dict(sorted(rows.items(), key=lambda item: (-_spread(item[1]), -item[1][0])))


def _stacked(layers: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    """`layers.0.mlp`, `layers.1.mlp`... as one `layers.*.mlp`."""
    patterns = {name: re.sub(r"(?<=[./])\d+(?=[./]|$)", "*", name, count=1) for name in layers}
    counts, groups = Counter(patterns.values()), defaultdict(list)
    for name, pattern in patterns.items():
        groups[pattern if counts[pattern] > 1 else name].append(layers[name])
    return {name: list(map(sum, zip(*rows))) for name, rows in groups.items()}


def _abridged(parts: Mapping[str, list[float]]) -> dict[str, list[float]]:
    names = sorted(parts, key=lambda name: (-_spread(parts[name]), -parts[name][0]))
    shown, rest = (names, []) if len(names) <= _LAYERS_SHOWN + 1 else (names[:_LAYERS_SHOWN], names[_LAYERS_SHOWN:])
    others = {f"({len(rest):,} others)": list(map(fsum, zip(*map(parts.__getitem__, rest))))} if rest else {}
    return {name: parts[name] for name in shown} | others


def _spread(seconds: Sequence[float]) -> float:
    return max(seconds) - min(seconds)


def _change(seconds: float) -> str:
    return f"{'-' if seconds < 0 else '+'}{quantity(abs(seconds), 's')}"
