"""The scores as users see them: tables and a plot in results/measured.md, and a sentence in each target's summaries."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks import pages
from benchmarks.comparison import markdown
from benchmarks.measured.rows import HERE, Modelled, Row
from dojort.files import replacing

TARGETS = HERE.parents[1] / "runtime" / "dojort" / "machine" / "targets"
_KINDS = {"gemm": "GEMMs", "collective": "collectives", "train": "training steps"}
_WORST = 6

Errors = Mapping[Row, float]


def kind_of(row: Row) -> str:
    return _KINDS.get(row.task, "generation times")


def errors_of(rows: Sequence[Row], results: Mapping[str, Modelled]) -> dict[Row, float]:
    return {row: own.seconds / row.seconds - 1 for row in rows if (own := results.get(row.name)) and own.seconds}


def caveat(target: str, errors: Errors) -> str:
    kinds: dict[str, list[float]] = {}
    for row, error in errors.items():
        if row.target == target:
            kinds.setdefault(kind_of(row), []).append(abs(error))
    if not kinds:
        return "Times rest on published specifications and are not validated on silicon."
    listed = ", ".join(f"{kind} {median(own):.0%} ({len(own)})" for kind, own in kinds.items())
    return f"Median errors against silicon (cases): {listed}. Models may be cut to a few layers: accuracy.md."


def write(rows: Sequence[Row], results: Mapping[str, Modelled]) -> None:
    errors = errors_of(rows, results)
    pages.replace_part("measured", "measured", _by_source(rows, errors))
    pages.replace_part("measured", "measured-worst", _worst(rows, errors, results))
    _plot(errors)
    for target in {row.target for row in rows}:
        text = (path := TARGETS / f"{target}.toml").read_text("utf-8")
        with replacing(path) as draft:
            draft.write_text(re.sub(r"(?m)^caveat = .*", f'caveat = "{caveat(target, errors)}"', text), "utf-8")


def _by_source(rows: Sequence[Row], errors: Errors) -> str:
    lines = []
    for source in dict.fromkeys(row.source for row in rows):
        listed = [row for row in rows if row.source == source]
        own = [errors[row] for row in listed if row in errors]
        figures = [f"{median(map(abs, own)):.0%}", f"{min(own):+.0%} to {max(own):+.0%}"] if own else ["", ""]
        lines.append([source, kind_of(listed[0]), f"{len(own)} of {len(listed)}", *figures])
    return markdown(["Source", "Of", "Rows scored", "Median error", "Range"], lines)


def _worst(rows: Sequence[Row], errors: Errors, results: Mapping[str, Modelled]) -> str:
    whole = sorted((row for row in errors if row.layers), key=lambda row: -abs(errors[row]))[:_WORST]
    lines = [[row.name, f"{row.seconds:.3g}", f"{errors[row]:+.0%}"] for row in whole]
    lines += [[row.name, f"{row.seconds:.3g}", "refused"] for row in rows if row.name in results and row not in errors]
    return markdown(["Whole workload", "Measured, s", "Error"], lines)


def _plot(errors: Errors) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure((5.5, 4.5), layout="constrained")).subplots()
    for kind in dict.fromkeys(map(kind_of, errors)):
        points = [(row.seconds, row.seconds * (1 + error)) for row, error in errors.items() if kind_of(row) == kind]
        axes.loglog(*zip(*points), ".", label=kind)
    axes.axline((1, 1), (10, 10), color="grey", linewidth=0.5)
    axes.set(xlabel="Measured, s", ylabel="Modelled, s")
    axes.legend()
    figure.savefig(pages.RESULTS / "measured.png", dpi=100)
