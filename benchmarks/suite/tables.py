"""The stored results as tables, each figure against its goal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from benchmarks.pages import table
from benchmarks.suite.cases import CASES, Case

Row = dict[str, Any]
Results = Mapping[Case, Row]

MOST_ERROR = 1e-4

# The limits of a summary's `seconds_by_limit`, by what the step is doing. The rest is "Other".
_ACTIVITIES = {
    "Computing": ("matrix unit", "vector unit", "transpose unit", "tail unit", "SRAM ports"),
    "Latency": ("latency",),
    "Network": ("links", "network ports"),
    "Memory": ("DRAM", "HBM"),
}
_GOAL_HEADER = ("Figure", "Result", "Goal", "Met")
# The modelled steps of the release fd887a1 at batch 1 on a tile. Its ready signals crossed no route.
_RELEASED_SECONDS = {
    "real/resnet50/tile": 36.57e-6,
    "real/bert/tile": 94.77e-6,
    "real/distilgpt2/tile": 73.05e-6,
    "real/minilm/tile": 30.51e-6,
}


def results_text(stored: Mapping[str, Any]) -> str:
    rows = {case: stored["cases"].get(case.name, {"failure": "not run"}) for case in CASES}
    done = {case: row for case, row in rows.items() if "failure" not in row}
    executed = {case: row for case, row in done.items() if case.is_executed}
    missing = [(case.title, row["failure"]) for case, row in rows.items() if case not in done]
    sections = {
        "Goals for the generated code": table(_GOAL_HEADER, _code_goals(done)),
        "Goals for the tool": table(_GOAL_HEADER, _tool_goals(executed, stored.get("help"))),
        "Real weights, in fp32": _table(_COMPILED, executed),
        "Timing only, in bf16": _table(_COMPILED, {case: row for case, row in done.items() if case not in executed}),
        "Where the time goes": _table(_SPENT, done),
        "The executor": _table(_EXECUTED, executed),
        **({"Cases without results": table(("Case", "Why"), missing)} if missing else {}),
    }
    return "\n".join(f"### {title}\n\n{text}" for title, text in sections.items())


def _goal(title: str, value: float | None, goal: float, form: str, is_floor: bool = False) -> tuple[str, ...]:
    wanted = f"{form.format(goal)} or {'more' if is_floor else 'less'}"
    if value is None:
        return title, "no result", wanted, "-"
    return title, form.format(value), wanted, "yes" if (value >= goal if is_floor else value <= goal) else "**no**"


def _code_goals(done: Results) -> Iterator[Sequence[str]]:
    for case in CASES:
        if case.goal:
            share = done[case]["utilization"] if case in done else None
            yield _goal(f"Modelled share of peak: {case.title}", share, case.goal, "{:.1%}", True)
    ratios = [row["step_seconds"] / row["bound_seconds"] for row in done.values()]
    title = f"Modelled step over its bound, in {len(ratios)} cases: geometric mean"
    yield _goal(title, geometric_mean(ratios) if ratios else None, 1.4, "{:.2f}")
    steps = {case.name: row["step_seconds"] for case, row in done.items()}
    ratios = [steps[name] / seconds for name, seconds in _RELEASED_SECONDS.items() if name in steps]
    title = f"Modelled step over the release's, at batch 1 on a tile: geometric mean of {len(ratios)}"
    yield _goal(title, geometric_mean(ratios) if ratios else None, 1, "{:.2f}")


def _spent(row: Row, activity: str) -> float:
    return sum(row["seconds_by_limit"].get(limit, 0) for limit in _ACTIVITIES[activity])


def _tool_goals(executed: Results, help_costs: Row | None) -> Iterator[Sequence[str]]:
    for case in (case for case in CASES if case.name in ("real/resnet50/die", "real/bert/die")):
        row = executed.get(case)
        yield _goal(f"`dojoc compile`, wall time: {case.title}", row and row["compile"]["wall_seconds"], 10, "{:.1f} s")
        yield _goal(f"ILP gap: {case.title}", row and row["gap"], 0.02, "{:.1%}")
    for machine, run, goal, title in (
        ("die", "later_run", 1.7, "a later run over onnxruntime's"),
        ("die", "first_run", 4, "the first run over onnxruntime's first"),
        ("tile", "later_run", 12, "a later run over onnxruntime's"),
        ("tile", "first_run", 12, "the first run over onnxruntime's first"),
    ):
        ratios = [_ratio(row, run) for case, row in executed.items() if case.machine == machine]
        mean = geometric_mean(ratios) if ratios else None
        yield _goal(f"Executing on a {machine}, mean of {len(ratios)}: {title}", mean, goal, "{:.1f}x")
    peak = max((row["run_peak_bytes"] / 1e9 for case, row in executed.items() if case.machine == "tile"), default=None)
    yield _goal("Executing on a tile: peak memory", peak, 8, "{:.1f} GB")
    yield _goal("Largest error", max((row["error"] for row in executed.values()), default=None), MOST_ERROR, "{:.0e}")
    yield _goal("`dojoc --help`, wall time", help_costs["wall_seconds"] if help_costs else None, 0.3, "{:.2f} s")


def _ratio(row: Row, run: str) -> float:
    return row[run]["cpu_seconds"] / row[f"onnxruntime_{run}"]["cpu_seconds"]


def _share(activity: str) -> Callable[[Row], str]:
    return lambda row: f"{_spent(row, activity) / row['step_seconds']:.0%}"


def _times(key: str, digits: int) -> Callable[[Row], str]:
    return lambda row: f"{row[key]['cpu_seconds']:.{digits}f} / {row[key]['wall_seconds']:.{digits}f}"


def _table(columns: Mapping[str, Callable[[Row], str]], results: Results) -> str:
    rows = ([case.title, *(cell(row) for cell in columns.values())] for case, row in results.items())
    return table(["Case", *columns], rows)


_COMPILED: dict[str, Callable[[Row], str]] = {
    "Modelled step, µs": lambda row: f"{row['step_seconds'] * 1e6:,.0f}",
    "Cautious, µs": lambda row: f"{row['cautious_seconds'] * 1e6:,.0f}",
    "Share of peak": lambda row: f"{row['utilization']:.1%}",
    "Over bound": lambda row: f"{row['step_seconds'] / row['bound_seconds']:.2f}",
    "Limit": lambda row: row["bottleneck"],
    "ILP gap": lambda row: f"{row['gap']:.1%}",
    "Compile, CPU / wall s": _times("compile", 1),
    "Memory, GB": lambda row: f"{row['compile']['peak_bytes'] / 1e9:.1f}",
}
_SPENT = {
    **{activity: _share(activity) for activity in _ACTIVITIES},
    "Other": lambda row: f"{max(1 - sum(_spent(row, each) for each in _ACTIVITIES) / row['step_seconds'], 0):.0%}",
}
_EXECUTED: dict[str, Callable[[Row], str]] = {
    "Error": lambda row: f"{row['error']:.0e}",
    "First run, CPU / wall s": _times("first_run", 2),
    "onnxruntime's first": _times("onnxruntime_first_run", 2),
    "Later run": _times("later_run", 2),
    "onnxruntime's later": _times("onnxruntime_later_run", 3),
    "Ratio of later runs": lambda row: f"{_ratio(row, 'later_run'):.1f}",
    "Memory, GB": lambda row: f"{row['run_peak_bytes'] / 1e9:.1f}",
}
