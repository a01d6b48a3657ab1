"""The scores as users see them: tables and a plot in results/measured.md, and a sentence in each target's summaries."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

from benchmarks import pages
from benchmarks.comparison import markdown
from benchmarks.measured.rows import HERE, Modelled, Row
from dojort.files import replacing

TARGETS = HERE.parents[1] / "runtime" / "dojort" / "machine" / "targets"
_KINDS = {"gemm": "GEMMs", "collective": "collectives", "experts": "expert layers", "train": "training steps"}
_FAR_OFF = 0.3

Errors = Mapping[Row, float]


def kind_of(row: Row) -> str:
    if row.experts and row.is_whole:
        return "steps with experts"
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
    return f"Median errors against silicon (cases): {listed}. See accuracy.md."


def write(rows: Sequence[Row], results: Mapping[str, Modelled], auto: Mapping[str, Modelled]) -> None:
    errors = errors_of(rows, results)
    pages.replace_part("measured", "measured", _by_source(rows, errors))
    pages.replace_part("measured", "measured-worst", _worst(rows, errors, results))
    pages.replace_part("measured", "measured-auto", _gains(errors, errors_of(rows, auto), auto))
    _plot(errors)
    for target in {row.target for row in rows}:
        text = (path := TARGETS / f"{target}.toml").read_text("utf-8")
        with replacing(path) as draft:
            draft.write_text(re.sub(r"(?m)^caveat = .*", f'caveat = "{caveat(target, errors)}"', text), "utf-8")


def _groups(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.source, kind_of(row)), []).append(row)
    return groups


def _by_source(rows: Sequence[Row], errors: Errors) -> str:
    lines = []
    for names, listed in _groups(rows).items():
        if own := [errors[row] for row in listed if row in errors]:
            averages = (f"{average(map(abs, own)):.1%}" for average in (median, fmean))
            lines.append([*names, f"{len(own)} of {len(listed)}", *averages, f"{min(own):+.0%} to {max(own):+.0%}"])
    return markdown(["Source", "Of", "Rows scored", "Median error", "Mean error", "Range"], lines)


def _worst(rows: Sequence[Row], errors: Errors, results: Mapping[str, Modelled]) -> str:
    worst = sorted((row for row in errors if row.is_whole and abs(errors[row]) > _FAR_OFF), key=errors.__getitem__)
    lines = [[row.name, row.grade, f"{row.seconds:.3g}", f"{errors[row]:+.0%}"] for row in worst]
    lines += [
        [row.name, row.grade, f"{row.seconds:.3g}", f"Refused: {own.refusal.partition('. ')[0]}"]
        for row in rows
        if (own := results.get(row.name)) and own.refusal
    ]
    return markdown(["Whole workload", "Grade", "Measured, s", "Error"], lines)


def _gains(published: Errors, chosen: Errors, auto: Mapping[str, Modelled]) -> str:
    """Of the compiler's layout over the published one, both modelled."""
    lines = []
    for names, listed in _groups(row for row in published if row.has_layout).items():
        tried = [row for row in listed if row.name in auto]
        if gains := [(1 + published[row]) / (1 + chosen[row]) if row in chosen else 0 for row in tried]:
            figures = (f"{each(gains):.2f}" for each in (min, median, max))
            lines.append([*names, f"{len(tried)} of {len(listed)}", *figures])
    return markdown(["Source", "Of", "Rows tried", "Least gain", "Median gain", "Greatest gain"], lines)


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
