"""Places each replica of each stage on a band of the machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dojoc.search.cpsat import deterministic_solver
from dojort.errors import OptionError
from dojort.machine.model import Machine

_WEIGHT_STEPS = 1000
_WORK_PER_EFFORT = 0.05


def whole_runs(machine: Machine) -> list[list[int]]:
    """The rows of dies that have no dead one, in stretches of neighbours."""
    stretches = groupby(enumerate(machine.whole_die_rows), lambda item: item[1] - item[0])
    return [[row for _, row in stretch] for _, stretch in stretches]


def band_starts(machine: Machine, rows: int, count: int) -> list[int]:
    """The first rows of the bands of that height that the machine has room for. None holds a dead die."""
    height = machine.die.rows
    whole = machine.whole_die_rows
    if rows < height:
        starts = [die * height + at for die in whole for at in range(0, height - rows + 1, rows)]
        starts = [start for start in starts if machine.band(start, rows).cores]
    else:
        dies = rows // height
        runs = whole_runs(machine)
        starts = [row * height for run in runs for row in run[: len(run) // dies * dies : dies] if rows % height == 0]
    if len(starts) < count:
        raise OptionError(
            f"{count} band(s) of {rows} row(s) of cores are needed, one for each replica of each stage, but "
            f"{machine.name} has room for {len(starts)}. A band is whole rows of dies, or a part of one."
        )
    return starts


@dataclass(frozen=True)
class Placement:
    """Put each item in a slot of its own, for the least sum of bytes x distance."""

    positions: Sequence[int]  # Per slot, ascending. Slow edges between slots count as distance.
    items: int
    flows: Sequence[tuple[Sequence[int], float]]  # The items that a transfer spans, and its bytes

    def cost(self, slots: Sequence[int]) -> float:
        assert len(set(slots)) == self.items
        return sum(size * np.ptp([self.positions[slots[item]] for item in items]) for items, size in self.flows)


def place(problem: Placement, starts: Sequence[Sequence[int]], effort: float) -> list[int]:
    """Each item's slot. It is no worse than any of `starts`."""
    from ortools.sat.python import cp_model

    best = list(min(starts, key=problem.cost))
    model = cp_model.CpModel()
    domain = cp_model.Domain.from_values(list(problem.positions))
    at = [model.new_int_var_from_domain(domain, f"item{item}") for item in range(problem.items)]
    model.add_all_different(at)
    nearest = min(np.diff(problem.positions), default=0)
    heaviest, spans = max((size for _, size in problem.flows), default=1), []
    for variable, slot in zip(at, best):
        model.add_hint(variable, problem.positions[slot])
    for items, size in problem.flows:
        north, south = (model.new_int_var_from_domain(domain, "") for _ in range(2))
        model.add_min_equality(north, [at[item] for item in items])
        model.add_max_equality(south, [at[item] for item in items])
        model.add(south - north >= int(nearest) * (len(items) - 1))
        spans.append(round(_WEIGHT_STEPS * size / heaviest + 0.5) * (south - north))
    model.minimize(sum(spans))
    solver = deterministic_solver(effort * _WORK_PER_EFFORT)
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return best
    return min(best, [problem.positions.index(solver.value(variable)) for variable in at], key=problem.cost)
