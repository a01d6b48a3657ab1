"""The physical machine as links: between routers, at the rim, and at each core."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import pairwise

from dojort.checked.network import SUMS, WIRE, Link
from dojort.errors import ProgramError
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle
from dojort.machine.topology import Axes, Axis

Place = tuple[int, int]  # A router's (x, y). Past the machine's sides lies the next lap of a torus.
Path = tuple[Link, ...]


def shortest(axis: Axis, offset: int, tie: int) -> int:
    """The signed distance to go. Half way round a ring, `tie` gives the sign."""
    if axis.kind == "switch":
        return offset % axis.count
    ways = (offset, offset - axis.count, offset + axis.count) if axis.kind == "ring" else (offset,)
    return min(ways, key=lambda way: (abs(way), -way * tie))


class Wires:
    """Links are made when first used, and every region shares them."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.size = (machine.width, machine.height)
        self._hop_seconds = machine.noc.hop_cycles / machine.core.clock
        self._dead_dies = machine.dead_dies
        down, across = machine.setting.axes or ((), ())
        self.axes: Axes = (*across, *down)  # Of a network
        self._links: dict[Hashable, Link] = {}
        self._straights: dict[tuple[Place, int, int], Path] = {}

    def link(self, name: Hashable, rate: float, latency: float = 0.0, measure: int = WIRE) -> Link:
        return self._links.get(name) or self._links.setdefault(name, Link(rate, latency, measure))

    def port(self, place: Place, way: str) -> Link:
        return self.link(("port", place, way), self.machine.noc.port_rate)

    def adder(self, place: Place) -> Link:
        core = self.machine.core
        return self.link(("adder", place), core.vector_lanes * core.clock, measure=SUMS)

    def rim(self, side: int, y: int, way: str) -> Link:
        """Between a DRAM device and the first router of a row."""
        dram = self.machine.dram
        return self._across_edge(("rim", side, way), 0, y, dram.devices * dram.link_rate, self._hop_seconds)

    def route(self, start: Place, end: Place) -> Path:
        """Along x and then y."""
        return self._straight(start, 0, end[0]) + self._straight((end[0], start[1]), 1, end[1])

    def retrace(self, start: Place, end: Place) -> Path:
        """From `end` back to `start`, through the routers of their `route`."""
        return self._straight(end, 1, start[1]) + self._straight((end[0], start[1]), 0, start[0])

    def between(self, start: Place, end: Place) -> Path:
        """Down or up the column of `start` and then along a row, the shorter way on a torus and round dead dies."""
        if self.axes:
            here, there, path = self.digits(start), self.digits(end), list[Link]()
            for at, each in enumerate(self.axes):
                path += self.along(here, at, shortest(each, there[at] - here[at], 1))
                here = (*there[: at + 1], *here[at + 1 :])
            return tuple(path)
        x, y = self.nearest(start, end)
        places = [start]
        for axis, last in ((1, y), (0, x)):
            while (here := places[-1])[axis] != last:
                step = here[axis] + (1 if last > here[axis] else -1)
                places.append((here[0], step) if axis else (step, here[1]))
        if any(map(self._is_dead, places)):
            places = self._detour(start, (x, y))
        return tuple(link for hop in pairwise(places) for link in self.route(*hop))

    def hops_to_leave(self, area: Rectangle, start: Place, end: Place) -> int:
        """How many of the links `between` a place in the area and one outside it lead out of the area."""
        if self.axes:
            return 1
        x, y = self.nearest(start, end)
        if not area.y <= y < area.y + area.rows:
            return start[1] - area.y + 1 if y < start[1] else area.y + area.rows - start[1]
        return abs(y - start[1]) + (start[0] - area.x + 1 if x < start[0] else area.x + area.columns - start[0])

    def digits(self, place: Place) -> tuple[int, ...]:
        """Where a device lies along each axis of a network."""
        number, digits = place[0] * self.size[1] + place[1], []
        for axis in reversed(self.axes):
            number, digit = divmod(number, axis.count)
            digits.append(digit)
        return tuple(reversed(digits))

    def place(self, digits: Sequence[int]) -> Place:
        number = 0
        for axis, digit in zip(self.axes, digits):
            number = number * axis.count + digit
        return divmod(number, self.size[1])

    def along(self, start: tuple[int, ...], at: int, distance: int) -> Path:
        """From a device to the one that is so much further along an axis."""
        axis, sign = self.axes[at], 1 if distance > 0 else -1
        rate, latency = self.machine.link_of(axis)

        def name(offset: int, way: Hashable) -> Hashable:
            return at, *start[:at], (start[at] + offset) % axis.count, *start[at + 1 :], way

        if axis.kind == "switch" and distance:
            return self.link(name(0, "up"), rate, latency), self.link(name(distance, "down"), rate)
        return tuple(self.link(name(offset, sign), rate, latency) for offset in range(0, distance, sign))

    def nearest(self, start: Place, end: Place) -> Place:
        """`end`, in the lap of a torus that is nearest to `start`."""
        return self._nearest_lap(0, start[0], end[0]), self._nearest_lap(1, start[1], end[1])

    def _nearest_lap(self, axis: int, start: int, end: int) -> int:
        laps = (0, -self.size[axis], self.size[axis]) if self.machine.wraps[1 - axis] else (0,)
        return min((end + lap for lap in laps), key=lambda at: abs(at - start))

    def _is_dead(self, place: Place) -> bool:
        die = self.machine.die
        return (place[0] % self.size[0] // die.columns, place[1] % self.size[1] // die.rows) in self._dead_dies

    def _detour(self, start: Place, end: Place) -> list[Place]:
        """A shortest way through live dies, at the same place within each."""
        die, came_from, queue = self.machine.die, {start: start}, deque([start])
        xs, ys = (range(-n, 2 * n) if ring else range(n) for n, ring in zip(self.size, self.machine.wraps[::-1]))
        while queue:
            x, y = here = queue.popleft()
            if (x // die.columns, y // die.rows) == (end[0] // die.columns, end[1] // die.rows):
                places = [end, here]
                while places[-1] != start:
                    places.append(came_from[places[-1]])
                return places[::-1]
            for there in ((x, y + die.rows), (x, y - die.rows), (x + die.columns, y), (x - die.columns, y)):
                if there not in came_from and there[0] in xs and there[1] in ys and not self._is_dead(there):
                    came_from[there] = here
                    queue.append(there)
        raise ProgramError(f"dead dies (system.dead) block the way from the core {start} to the core {end}")

    def _straight(self, start: Place, axis: int, end: int) -> Path:
        if (start, axis, end) not in self._straights:
            sign = 1 if end > start[axis] else -1
            steps = range(start[axis], end, sign)
            self._straights[start, axis, end] = tuple(
                self._hop(axis, max(at, at + sign) % self.size[axis], start[1 - axis] % self.size[1 - axis], sign)
                for at in steps
            )
        return self._straights[start, axis, end]

    def _hop(self, axis: int, border: int, line: int, sign: int) -> Link:
        """The link over the `border` before that coordinate, in the row or column numbered `line`."""
        machine, name = self.machine, ("hop", axis, border, sign)
        die, system = machine.die, machine.system
        dies, within = divmod(border, (die.columns, die.rows)[axis])
        if within:
            return self.link((name, line), machine.noc.link_rate, self._hop_seconds)
        if border == 0:
            leaves_tile = (system.columns, system.rows)[axis] > 1
        else:
            leaves_tile = (dies + axis * system.slice_row) % (machine.tile.columns, machine.tile.rows)[axis] == 0
        tier = machine.tile if leaves_tile else die
        return self._across_edge(name, axis, line, tier.edge_bandwidth, tier.edge_latency)

    def _across_edge(self, name: Hashable, axis: int, line: int, bandwidth: float, latency: float) -> Link:
        die = self.machine.die
        side = (die.rows, die.columns)[axis]
        line, bandwidth = (line // side, bandwidth) if die.shared_edges else (line, bandwidth / side)
        return self.link((name, line), min(bandwidth, self.machine.noc.link_rate), latency)
