"""Plots step time against each cost that a sweep varies, with the Pareto front."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import isclose
from pathlib import Path
from typing import Any

from dojoc.file_kinds import PLOT_TITLE
from dojoc.report.machine_fields import fields_of
from dojoc.report.text import area, dollars, printable
from dojoc.sweep.hardware import direction
from dojoc.sweep.points import Axis
from dojoc.sweep.run import Row
from dojort.dtypes import DType
from dojort.errors import DojocError
from dojort.files import replacing
from dojort.machine.units import format_seconds, format_si

_FORMATS = (".png", ".svg", ".pdf")
_MAX_PANELS = 4
_MAX_LABELS = 40
_MAX_SERIES = 10
_MARKERS = "osD^vPX<>p"


@dataclass(frozen=True)
class _Cost:
    label: str
    values: list[float]  # By row
    ticks: dict[float, str] | Callable[[float], str]
    direction: int = 1


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise DojocError(f"cannot draw {path}: its name must end in {', '.join(_FORMATS)}")


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The points than which no other is lower in one coordinate and no higher in the other, from the left."""
    front: list[int] = []
    for at in sorted(range(len(points)), key=points.__getitem__):
        if not front or points[at][1] < points[front[-1]][1] or points[at] == points[front[-1]]:
            front.append(at)
    return front


def write_plot(path: Path, title: str, axes: Sequence[Axis], rows: Sequence[Row], best: int | None = None) -> None:
    """Rows that failed are left out. `best` is a row's number."""
    import matplotlib
    from matplotlib.figure import Figure

    numbers = [number for number, row in enumerate(rows, 1) if row.summary]
    timed = [row for row in rows if row.summary]
    costs = _costs(axes, timed)
    # Colours tell apart the values of the other axes; failing that, those of the last.
    named = [axis.key for axis in axes if axis.key not in [cost.label for cost in costs]] or [
        a.key for a in axes[1:][-1:]
    ]
    series = [", ".join(f"{key}={printable(row.point.cells[key])}" for key in named) for row in timed]
    series = series if len(set(series)) <= _MAX_SERIES else [""] * len(timed)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(2.5 + 4.5 * len(costs), 5), layout="constrained")
        panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
        for panel, cost in zip(panels, costs):
            legend = _draw(panel, cost, timed, numbers, series)
            if best:
                spot = cost.values[numbers.index(best)], rows[best - 1].seconds
                legend["best"] = panel.scatter(*spot, s=420, marker="*", facecolor="none", edgecolor="black", zorder=4)
        panels[0].set_ylabel(f"{'time of a token' if rows[0].point.generates else 'step time'} (modelled)")
        _scale(panels[0].yaxis, panels[0].set_yscale, [row.seconds for row in timed], format_seconds)
        figure.suptitle(f"{printable(title)}: points are numbered by row")
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120, metadata={"Title": PLOT_TITLE})


def _costs(axes: Sequence[Axis], rows: Sequence[Row]) -> list[_Cost]:
    """The target's numeric fields that are varied, the machine's size if that differs, its area, and energy."""
    costs, fields = [], [fields_of(row.machine) for row in rows]
    for axis in axes:
        values: list[Any] = [each.get(axis.entry or "") for each in fields]
        if axis.keyword == "overrides" and all(type(value) in (int, float) for value in values) and len({*values}) > 1:
            ticks = {value: printable(row.point.cells[axis.key]) for value, row in zip(values, rows)}
            costs.append(_Cost(axis.key, values, ticks, direction(axis.entry or "")))
    cores = [row.summary["cores"] for row in rows]
    if len(set(cores)) > 1 and not any(len(set(zip(cores, c.values))) == len(set(c.values)) for c in costs):
        costs.append(_size(rows))
    if rows[0].point.generates:
        last = _serving_costs(rows)
        return [*costs[: _MAX_PANELS - len(last)], *last]
    energy = _Cost("energy of a step", [row.summary["energy_joules"] for row in rows], partial(format_si, unit="J"))
    areas = [row.summary["area_mm2"] for row in rows]
    is_a_design = None not in areas and len(set(areas)) > 1 and any(axis.keyword == "overrides" for axis in axes)
    last = [_Cost("area", areas, area), energy] if is_a_design else [energy]
    return [*costs[: _MAX_PANELS - len(last)], *last]


def _serving_costs(rows: Sequence[Row]) -> list[_Cost]:
    """What is traded against each user's speed: the rate of all users together, and the cost of a token."""
    rates, prices, joules = (
        [row.summary[key] for row in rows]
        for key in ("tokens_per_second", "dollars_per_million_tokens", "joules_per_token")
    )
    costs = [_Cost("tokens a second, for all users", rates, "{:,.0f}".format, -1)]
    costs += [] if None in prices else [_Cost("cost of a million tokens", prices, dollars)]
    return [*costs, _Cost("energy of a token", joules, partial(format_si, unit="J"))]


def _size(rows: Sequence[Row]) -> _Cost:
    """Counts of cores compare only where the cores are alike."""
    cores, peaks = [row.machine.cores for row in rows], [row.machine.peak_flops(DType.BF16) for row in rows]
    if all(isclose(peak / count, peaks[0] / cores[0]) for peak, count in zip(peaks, cores)):
        return _Cost("cores", [*cores], {count: f"{count:,}" for count in cores})
    return _Cost("peak in bf16", peaks, {peak: format_si(peak, "FLOP/s") for peak in peaks})


def _draw(
    panel: Any, cost: _Cost, rows: Sequence[Row], numbers: Sequence[int], series: Sequence[str]
) -> dict[str, Any]:
    """Gives the entries of the legend. Each workload has a front of its own, since less work is no gain."""
    legend, on_front = {}, set()
    for work in dict.fromkeys(row.point.work for row in rows):
        members = [at for at, row in enumerate(rows) if row.point.work == work and not row.breaks]
        front = [
            members[at] for at in pareto_front([(cost.values[m] * cost.direction, rows[m].seconds) for m in members])
        ]
        on_front.update(front)
        line = [cost.values[at] for at in front], [rows[at].seconds for at in front]
        style = {"marker": "o", "markersize": 12, "markerfacecolor": "none", "color": "0.35", "linewidth": 1}
        (legend["Pareto front"],) = panel.plot(*line, drawstyle="steps-post", **style)
    for order, name in enumerate(dict.fromkeys(series)):
        members = [at for at, each in enumerate(series) if each == name]
        spots = [cost.values[at] for at in members], [rows[at].seconds for at in members]
        drawn = panel.scatter(*spots, color=f"C{order}", marker=_MARKERS[order], zorder=3)
        legend |= {name: drawn} if name else {}
    if beyond := [(value, row.seconds) for value, row in zip(cost.values, rows) if row.breaks]:
        legend["breaks a limit"] = panel.scatter(*zip(*beyond), s=90, marker="x", color="0.2", linewidths=1, zorder=4)
    _scale(panel.xaxis, panel.set_xscale, cost.values, cost.ticks)
    panel.set_xlabel(printable(cost.label))
    panel.margins(0.18, 0.1)
    panel.grid(alpha=0.25)
    labelled = range(len(rows)) if len(rows) <= _MAX_LABELS else sorted(on_front)
    for (x, y), group in _gathered(cost.values, [row.seconds for row in rows], labelled).items():
        text = ",".join(str(numbers[at]) for at in group[:3]) + "..." * (len(group) > 3)
        panel.annotate(text, (x, y), xytext=(7, 5), textcoords="offset points", fontsize=8)
    return legend


def _gathered(xs: list[float], ys: list[float], chosen: Sequence[int]) -> dict[tuple[float, float], list[int]]:
    """Points so near that their labels would overlap share one."""
    groups: dict[tuple[float, float], list[int]] = {}
    for at in chosen:
        close = (spot for spot in groups if _near(xs, spot[0], xs[at], 0.06) and _near(ys, spot[1], ys[at], 0.035))
        groups.setdefault(next(close, (xs[at], ys[at])), []).append(at)
    return groups


def _near(values: Sequence[float], one: float, other: float, share: float) -> bool:
    """Whether two of `values` are drawn within that share of their axis."""
    low, high = min(values), max(values)
    if _is_wide(values):
        return max(one / other, other / one) <= (high / low) ** share
    return abs(one - other) <= (high - low) * share


def _is_wide(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) > 3 * min(values)


def _scale(
    axis: Any, set_scale: Any, values: Sequence[float], ticks: dict[float, str] | Callable[[float], str]
) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    if _is_wide(values):
        set_scale("log")
    axis.set_minor_locator(NullLocator())
    if isinstance(ticks, dict):
        shown = [min(ticks)]
        for value in sorted(ticks):
            shown += [] if _near(values, shown[-1], value, 0.15) else [value]
        axis.set_ticks(shown, [ticks[value] for value in shown])
        return
    steps = (1, 2, 5) if max(values) < 100 * min(values) else (1,)
    axis.set_major_locator(LogLocator(subs=steps) if _is_wide(values) else MaxNLocator(5))
    axis.set_major_formatter(lambda value, _position: ticks(value))
