"""Chooses the runs of ops that become sections."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from dojoc.rdu.solver import new_model, solved_gap
from dojort.dtypes import Array

Range = tuple[int, int]


def cheapest(rows: Sequence[Array]) -> tuple[list[Range], float]:
    """`rows[start][length - 1]` is a run's time. Covering all ops is then a shortest path."""
    best, came_from = np.append(0, np.full(len(rows), np.inf)), np.arange(-1, len(rows))
    for start, row in enumerate(rows):
        reached = best[start] + row[: len(rows) - start]
        stops = start + 1 + np.flatnonzero(reached < best[start + 1 : start + 1 + len(reached)])
        best[stops], came_from[stops] = reached[stops - start - 1], start
    cuts = [len(rows)]
    while cuts[-1]:
        cuts.append(int(came_from[cuts[-1]]))
    return list(pairwise(cuts[::-1])), float(best[-1])


def cover(seconds: Mapping[Range, float], count: int) -> list[Range] | None:
    """The ILP over runs that have been built and timed: as many sections end at each cut as begin there."""
    model, unit = new_model(), max(seconds.values())
    chosen = {run: model.BoolVar("") for run in seconds}
    balance = defaultdict(list)
    for (start, stop), variable in chosen.items():
        balance[start].append(variable)
        balance[stop].append(-variable)
    for cut, terms in balance.items():
        model.Add(model.Sum(terms) == (cut == 0) - (cut == count))
    model.Minimize(model.Sum([seconds[run] / unit * variable for run, variable in chosen.items()]))
    if solved_gap(model, 1) is None:
        return None
    return sorted(run for run, variable in chosen.items() if variable.solution_value() > 0.5)
