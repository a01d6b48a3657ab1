"""The page of `dojoc compare`, which needs no scripts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dojoc.report.comparison import Comparison, Row, time_rows
from dojoc.report.page.render import filled

_DEEPEST = 24

Tree = list[tuple[Row, "Tree"]]


def comparison_page(comparison: Comparison) -> str:
    paths = {tuple(re.findall(r"[./]*[^./]+|[./]+$", name)): seconds for name, seconds in comparison.layers.items()}
    return filled(
        "comparison.html",
        entries=comparison.entries,
        verdict=comparison.verdict(),
        limits=comparison.limits,
        tables=comparison.tables(),
        modules=_modules(paths, 0),
        notes=comparison.notes(),
        longest=max(entry.summary["step_seconds"] for entry in comparison.entries) or 1,
    )


def _modules(layers: Mapping[tuple[str, ...], Sequence[float]], depth: int, level: int = 0) -> Tree:
    """The tree of paths that agree in their first `depth` parts. A module with one child shares its row."""
    groups: dict[tuple[str, ...], dict[tuple[str, ...], Sequence[float]]] = defaultdict(dict)
    for path, seconds in layers.items():
        groups[path[: depth + 1] if level < _DEEPEST else path][path] = seconds
    totals, children = {}, {}
    for members in groups.values():
        shared = next((at for at, parts in enumerate(zip(*members)) if len(set(parts)) > 1), min(map(len, members)))
        name = "".join(next(iter(members))[:shared]) + " (its own ops)" * (shared == depth > 0)
        totals[name] = list(map(sum, zip(*members.values())))
        children[name] = _modules(members, shared, level + 1) if len(members) > 1 else []
    return [(row, children[row.name]) for row in time_rows(totals)]
