"""Places each replica of each stage on a region of the machine, near its memory and the regions that it talks to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import gcd

import numpy as np

from dojoc.search import tuning
from dojoc.search.solvers import LinearProgram
from dojort.dtypes import Array
from dojort.machine.mesh import borders_of, hop_seconds
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle, fault_of
from dojort.machine.topology import boxes

Size = tuple[int, int]  # Columns and rows of cores

_WEIGHT_STEPS = 1000  # CP-SAT takes whole numbers.


def room_for(machine: Machine, size: Size) -> int:
    """How many regions of that size the machine holds."""
    die = machine.die
    if axes := machine.setting.axes:
        return boxes(axes[1], size[0]) * boxes(axes[0], size[1])
    whole = max(size[0], die.columns), max(size[1], die.rows)
    count = (machine.width // whole[0]) * (machine.height // whole[1])
    if machine.dead_dies:
        count = max(len(list(_first_fits(machine, [whole] * count, order))) for order in range(3))
    return count * (whole[0] // size[0]) * (whole[1] // size[1])


def packed(machine: Machine, sizes: Sequence[Size]) -> list[Rectangle] | None:
    """Regions of these sizes: as near to DRAM as they can lie, or as near to each other if each die has its own."""
    by_area = sorted(range(len(sizes)), key=lambda at: -sizes[at][0] * sizes[at][1])
    for order in range(3):
        if len(found := list(_first_fits(machine, [sizes[at] for at in by_area], order))) == len(sizes):
            return [area for _, area in sorted(zip(by_area, found))]
    return None


def places_for(machine: Machine, size: Size, sizes: Sequence[Size], order: int = 0) -> Iterator[Rectangle]:
    """Wherever it may start among regions of all these `sizes`: best first (0), by rows (1) or by columns (2)."""
    starts = []
    for axis, (side, whole) in enumerate([(machine.die.columns, machine.width), (machine.die.rows, machine.height)]):
        within = np.arange(0, max(side - size[axis], 0) + 1, gcd(*(each[axis] for each in sizes)))
        starts.append(np.add.outer(np.arange(0, whole - max(size[axis], side) + 1, side), within).ravel())
    x, y = (each.ravel() for each in np.meshgrid(*starts))
    if machine.is_network:  # One tile fills before the next.
        best: tuple[Array, ...] = (y, x)
    elif machine.dram.is_local:
        best = (x, y, np.maximum(x // machine.die.columns, y // machine.die.rows))
    else:
        gaps = np.take([x, machine.width - size[0] - x], machine.setting.dram_ends, axis=0)
        best = (y, gaps.argmin(axis=0), gaps.min(axis=0))
    ranks = np.lexsort([best, (x, y), (y, x)][order])
    return (Rectangle(*corner, *size) for corner in zip(x[ranks].tolist(), y[ranks].tolist()))


def _first_fits(machine: Machine, sizes: Sequence[Size], order: int) -> Iterator[Rectangle]:
    """The first free place for each size, until one finds no room."""
    taken, distinct = np.zeros((machine.height, machine.width), bool), list(set(sizes))
    places = {size: places_for(machine, size, distinct, order) for size in distinct}
    for size in sizes:
        free = (area for area in places[size] if not (taken[area.y, area.x] or taken[area.cells].any()))
        if (area := next((area for area in free if not fault_of(machine, area)), None)) is None:
            return
        taken[area.cells] = True
        yield area


@dataclass(frozen=True)
class Placement:
    """Give each item one of its places, so that none overlap, for the least sum of bytes x distance."""

    machine: Machine
    places: Sequence[Sequence[Rectangle]]  # Per item
    flows: Sequence[tuple[Sequence[int], float]]  # The items that a transfer spans, and its bytes
    dram_bytes: Sequence[float]  # Per item

    @staticmethod
    def around(
        machine: Machine,
        start: Sequence[Rectangle],
        flows: Sequence[tuple[Sequence[int], float]],
        dram: Sequence[float],
    ) -> Placement:
        """Among the places that the `start` takes, and the best of the others."""
        sizes = [(area.columns, area.rows) for area in start]
        places = {}
        for size in set(sizes):
            sound = (area for area in places_for(machine, size, sizes) if not fault_of(machine, area))
            own = [area for area, its in zip(start, sizes) if its == size]
            places[size] = list(dict.fromkeys([*own, *islice(sound, tuning.PLACES_PER_REGION * len(start))]))
        return Placement(machine, [places[size] for size in sizes], flows, dram)

    @cached_property
    def _positions(self) -> list[Array]:
        """The position of each x and each y in cycles, so that slow edges count as distance. The last is a lap."""
        cycles = np.maximum(np.rint(hop_seconds(self.machine) * self.machine.core.clock), 1).astype(int)
        return [np.cumsum([0, *np.roll(cycles[borders], -1)]) for borders in borders_of(self.machine)[::-1]]

    def _lap(self, axis: int) -> int:
        return int(self._positions[axis][-1]) * self.machine.wraps[1 - axis]

    def _to_dram(self, area: Rectangle) -> int:
        across = self._positions[0]
        gaps = across[area.x], across[-2] - across[area.x + area.columns - 1]
        return 0 if self.machine.dram.is_local else int(min(gaps[end] for end in self.machine.setting.dram_ends))

    def cost(self, areas: Sequence[Rectangle]) -> float:
        total = sum(size * self._to_dram(area) for size, area in zip(self.dram_bytes, areas))
        for axis, positions in enumerate(self._positions):
            for items, size in self.flows:
                at = np.sort(positions[[areas[item].middle[axis] for item in items]])
                round_the_back = self._lap(axis) - np.diff(at).max() if self._lap(axis) else np.inf
                total += size * min(at[-1] - at[0], round_the_back)
        return float(total)

    def solved(self, start: Sequence[Rectangle], effort: float) -> list[Rectangle]:
        """No worse than the `start`."""
        lp = LinearProgram()
        heaviest = max([*self.dram_bytes, *(size for _, size in self.flows), 1])
        chosen = [lp.one_of(len(places)) for places in self.places]
        # Two regions overlap just if one holds a point whose x and y are each those of some region's corner.
        xs, ys = (np.unique([getattr(a, side) for places in self.places for a in places]) for side in "xy")
        points = lp.constraints(len(xs), len(ys), high=1)
        for variables, places, size, taken in zip(chosen, self.places, self.dram_bytes, start):
            for variable, a in zip(variables, places):
                across, down = np.searchsorted(xs, [a.x, a.x + a.columns]), np.searchsorted(ys, [a.y, a.y + a.rows])
                lp.add(points[slice(*across), slice(*down)], variable)
            lp.cost(variables, [round(_WEIGHT_STEPS * size / heaviest) * self._to_dram(area) for area in places])
            lp.hint(variables, [area == taken for area in places])
        for axis, positions in enumerate(self._positions):
            middles = [positions[[area.middle[axis] for area in places]] for places in self.places]
            for items, size in self.flows:
                first, last = ends = lp.variables(2, high=2 * positions[-1], integral=True)
                lp.cost(ends, np.array([-1, 1]) * max(round(_WEIGHT_STEPS * size / heaviest), 1))
                for item in items:  # Round a ring, it may be counted on the next lap.
                    later = lp.variables(high=bool(self._lap(axis)), integral=True)
                    for end, sign in ((first, 1), (last, -1)):
                        lp.add(within := lp.constraints(low=0), chosen[item], sign * middles[item])
                        lp.add(within, [later, end], [sign * self._lap(axis), -sign])
        if (values := lp.search(effort * tuning.PLACEMENT_WORK).values) is None:
            return list(start)
        found = [places[int(values[variables].argmax())] for variables, places in zip(chosen, self.places)]
        return min(list(start), found, key=self.cost)
