"""Places each replica of each stage on a band of the machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dojoc.search.solvers import LinearProgram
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
    best, lp, positions = list(min(starts, key=problem.cost)), LinearProgram(), np.array(problem.positions)
    positions -= positions[0]
    chosen = np.array([lp.one_of(len(positions)) for _ in range(problem.items)])
    lp.add(lp.constraints(len(positions), high=1), chosen)
    at = lp.variables(problem.items, high=positions[-1], integral=True)
    lp.add(lp.constraints(problem.items, 1, low=0, high=0), np.column_stack([chosen, at]), [*positions, -1])
    lp.hint(chosen, np.equal.outer(best, range(len(positions))))
    lp.hint(at, positions[best])
    nearest, heaviest = min(np.diff(positions), default=0), max((size for _, size in problem.flows), default=1)
    for items, size in problem.flows:
        north, south = ends = lp.variables(2, high=positions[-1], integral=True)
        for end, sign in ((north, 1), (south, -1)):
            lp.add(within := lp.constraints(len(items), low=0), at[list(items)], sign)
            lp.add(within, end, -sign)
        lp.add(lp.constraints(low=nearest * (len(items) - 1)), ends, [-1, 1])
        lp.cost(ends, np.array([-1, 1]) * round(_WEIGHT_STEPS * size / heaviest + 0.5))
        lp.hint(ends, np.sort(positions[best][list(items)])[[0, -1]])
    if (values := lp.search(effort * _WORK_PER_EFFORT).values) is None:
        return best
    return min(best, values[chosen].argmax(axis=1).tolist(), key=problem.cost)
