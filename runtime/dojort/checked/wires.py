"""The physical machine as links: between routers, at the rim, and at each core."""

from __future__ import annotations

from collections.abc import Hashable

from dojort.checked.network import SUMS, WIRE, Link
from dojort.errors import ProgramError
from dojort.machine.model import Machine

Place = tuple[int, int]  # A router's (x, y). Past the machine's sides lies the next lap of a torus.
Path = tuple[Link, ...]


class Wires:
    """Links are made when first used, and every band shares them."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.size = (machine.die_columns * machine.die.columns, machine.die_rows * machine.die.rows)
        self._hop_seconds = machine.noc.hop_cycles / machine.core.clock
        self._dead_dies = machine.dead_dies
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

    def across_bands(self, start: Place, end: Place) -> Path:
        """Down or up the column of `start`, the shorter way on a torus and round dead dies, and then along a row."""
        last = self.nearest_lap(start[1], end[1])
        (x, y), sign = start, 1 if last > start[1] else -1
        path: Path = ()
        while y != last:
            column = self._open_column(x, y, y + sign)
            path += self.route((x, y), (column, y + sign))
            x, y = column, y + sign
        return path + self.route((x, y), (end[0], y))

    def nearest_lap(self, start: int, end: int) -> int:
        """The row `end`, on the lap of a torus that is nearest to the row `start`."""
        laps = (0, -self.size[1], self.size[1]) if self.machine.wraps[0] else (0,)
        return min((end + lap for lap in laps), key=lambda y: abs(y - start))

    def _open_column(self, x: int, y: int, next_y: int) -> int:
        """The nearest column to `x` by which a packet can go on from row `y`."""

        def is_dead(column: int, row: int) -> bool:
            return (column // self.machine.die.columns, row % self.size[1] // self.machine.die.rows) in self._dead_dies

        if not is_dead(x, next_y):
            return x
        for column in sorted(range(self.size[0]), key=lambda column: abs(column - x)):
            between = range(min(x, column), max(x, column) + 1)
            if not is_dead(column, next_y) and not any(is_dead(each, y) for each in between):
                return column
        raise ProgramError(f"dead dies (system.dead) block the way from row {y} to row {next_y}")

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
