"""The routes of messages within a region.

A multicast runs along its owner's row of the logical mesh and forks into its readers' columns. A store climbs the
same tree from the leaves, and adds where branches meet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dojort.checked.network import STORED, Lane
from dojort.checked.trees import Branch, distances, forking, joined, merging, network_trees
from dojort.checked.wires import Path, Place, Wires
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan, feeds_of
from dojort.mesh.code import Region
from dojort.mesh.instructions import Space

Spot = tuple[int, int]  # (row, column) of the logical mesh


class Door(NamedTuple):
    """A way between a memory and the routers."""

    place: Place
    out: Path
    into: Path
    device: Hashable = None  # The DRAM device behind it, whose link is the one next to the memory


def overlapping(first: int, second: int) -> Iterator[tuple[int, int, float]]:
    """Pairs items of two counts, with shares that load all of the first equally and all of the second equally."""
    for one in range(first):
        for other in range(one * second // first, -(-(one + 1) * second // first)):
            width = min((one + 1) * second, (other + 1) * first) - max(one * second, other * first)
            yield one, other, width / (first * second)


def mesh_shape(region: Region, machine: Machine) -> Spot:
    columns, rows = region.dies(machine)
    return region.mesh.die_rows * len(rows), region.mesh.die_columns * len(columns)


class Routes:
    """A region's members are its cores, numbered row by row, and after them the DRAM at its edge."""

    def __init__(self, wires: Wires, floorplan: Floorplan, region: Region) -> None:
        self.wires, self.floorplan, self.region = wires, floorplan, region
        self.machine = machine = floorplan.machine_of(region)
        self.rows, self.columns = mesh_shape(region, wires.machine)
        self.edge = self.rows * self.columns
        mesh, die = region.mesh, machine.die
        self.places: list[Place] = []
        for member in range(self.edge):
            row, column = divmod(member, self.columns)
            (die_row, row), (die_column, column) = divmod(row, mesh.die_rows), divmod(column, mesh.die_columns)
            x, y = mesh.table[row * mesh.die_columns + column]
            self.places.append((region.x + die_column * die.columns + x, region.y + die_row * die.rows + y))
        # Where a die's columns all leave it by one link, a multicast takes one of them and forks within each die.
        self._strip = mesh.die_columns if die.shared_edges and die.rows == 1 else 1
        self._rings = machine.wraps
        self._doors: dict[tuple[int, Space], list[Door]] = {}
        self._spans: dict[tuple[Spot, int, int], tuple[Path, Path, Place]] = {}
        self._lanes: dict[Hashable, list[Lane]] = {}

    def doors(self, member: int, space: Space) -> list[Door]:
        if (member, space) not in self._doors:
            self._doors[member, space] = self._edge_doors() if member == self.edge else [self._door(member, space)]
        return self._doors[member, space]

    def lanes(self, owner: int, space: Space, workers: tuple[int, ...], is_store: bool) -> list[Lane]:
        """Between a home and the cores that read the same part of it, or that add up to that part."""
        key = (owner, space, workers, is_store)
        if key not in self._lanes:
            ways = [
                (self._trunk(door, root, tree), share, door.device)
                for door, root, share in self._starts(owner, space)
                for tree in self._trees(root, workers)
            ]
            total = sum(share for _, share, _ in ways)
            self._lanes[key] = [
                Lane(
                    merging(self.wires, trunk, (), owner) if is_store else [forking(trunk)],
                    share / total,
                    device,
                    tuple(distances(trunk)),
                )
                for trunk, share, device in ways
            ]
        return self._lanes[key]

    def _door(self, member: int, space: Space) -> Door:
        wires, place, machine = self.wires, self.places[member], self.machine
        if space == "sram":
            return Door(place, (wires.port(place, "out"),), (wires.port(place, "in"),))
        rate = min(machine.dram.rate, machine.dram.link_rate) / machine.die.live
        own = (wires.link(("dram", place), rate, machine.dram.latency, STORED),)
        die = ((place[0] - self.region.x) // machine.die.columns, (place[1] - self.region.y) // machine.die.rows)
        return Door(place, own, own, (self.region.middle, die))

    def _edge_doors(self) -> list[Door]:
        """The devices at one end of a row of dies share its ports, and are striped too finely to tell apart."""
        wires, region, doors = self.wires, self.region, []
        rate, height = self.machine.dram.devices * self.machine.dram.rate, wires.machine.die.rows
        for end, *rows in feeds_of(wires.machine, region):
            device = (region.middle, end, rows[0])
            dram = wires.link(("dram", device), rate, wires.machine.dram.latency, STORED)
            rim, own = end * (wires.size[0] - 1), region.x + end * (region.columns - 1)
            for within in range(region.y % height, region.y % height + self.machine.die.rows):
                y, at_device, via = (row * height + within for row in rows)
                legs = ((rim, at_device), (rim, via)), ((rim, via), (own, y))
                out = (dram, wires.rim(end, at_device, "in"), *wires.route(*legs[0]), *wires.route(*legs[1]))
                into = (*wires.retrace(*legs[1]), *wires.retrace(*legs[0]), wires.rim(end, at_device, "out"), dram)
                doors.append(Door((own, y), out, into, device))
        return doors

    def _starts(self, owner: int, space: Space) -> list[tuple[Door, Spot, float]]:
        """Where the owner's data enters the logical mesh, and the share that enters there."""
        doors = self.doors(owner, space)
        if owner != self.edge:
            return [(doors[0], divmod(owner, self.columns), 1.0)]
        # Device by device in turn, so that the first bursts of a message keep them all busy
        ports = sorted(overlapping(self.region.rows, self.rows), key=lambda way: way[0] % self.machine.die.rows)
        return [
            (doors[side * self.region.rows + port], (row, end * (self.columns - 1)), share)
            for port, row, share in ports
            for side, end in enumerate(self.machine.setting.dram_ends)
        ]

    def _trunk(self, door: Door, root: Spot, tree: Sequence[Branch]) -> Branch:
        wires, place = self.wires, self._place(root)
        out, back = door.out + wires.route(door.place, place), wires.retrace(door.place, place) + door.into
        return joined(out, back, place, tree)

    def _trees(self, root: Spot, workers: tuple[int, ...]) -> list[list[Branch]]:
        """Two if some worker lies just opposite on a ring, since either way round is as short."""
        if self.wires.axes:
            leaves = {self.places[worker]: [self._leaf(divmod(worker, self.columns))] for worker in workers}
            down, across = self.machine.setting.axes or ((), ())
            return network_trees(self.wires, (*across, *down), self._place(root), leaves, range(len(self.wires.axes)))
        spots = [divmod(worker, self.columns) for worker in workers]
        sides = [(axis, length) for axis, length in enumerate((self.rows, self.columns)) if self._rings[axis]]
        is_tied = any(2 * abs(spot[axis] - root[axis]) == length for axis, length in sides for spot in spots)
        return [self._tree(root, spots, tie) for tie in ((1, -1) if is_tied else (1,))]

    def _leaf(self, spot: Spot) -> Branch:
        place = self._place(spot)
        ports = (self.wires.port(place, "in"),), (self.wires.port(place, "out"),)
        return Branch(*ports, place, (), spot[0] * self.columns + spot[1])

    def _tree(self, root: Spot, workers: Sequence[Spot], tie: int) -> list[Branch]:
        strips: dict[int, dict[int, dict[int, list[Branch]]]] = defaultdict(lambda: defaultdict(dict))
        for row, column in workers:
            strips[column // self._strip][row][column] = [self._leaf((row, column))]
        trunks = {}
        for rows in strips.values():
            trunk = min((column for columns in rows.values() for column in columns), key=lambda c: abs(c - root[1]))
            stops = {row: self._line((row, trunk), 1, columns, tie) for row, columns in rows.items()}
            trunks[trunk] = self._line((root[0], trunk), 0, stops, tie)
        return self._line(root, 1, trunks, tie)

    def _line(self, start: Spot, axis: int, stops: Mapping[int, list[Branch]], tie: int) -> list[Branch]:
        """The branches that leave `start` to reach what hangs at the `stops` of its row or column."""
        length, branches = (self.rows, self.columns)[axis], list(stops.get(start[axis], ()))
        if branches and len(stops) == 1:
            return branches
        offsets = {stop - start[axis]: hanging for stop, hanging in stops.items()}
        if self._rings[axis]:
            offsets = {
                min(at, at - length, at + length, key=lambda way: (abs(way), -way * tie)): hanging
                for at, hanging in offsets.items()
            }
        for sign in (1, -1):
            ahead = sorted((offset for offset in offsets if offset * sign > 0), key=abs, reverse=True)
            beyond: list[Branch] = []
            for offset, before in zip(ahead, [*ahead[1:], 0]):
                at = (start[axis] + before) % length
                span = self._span((start[0], at) if axis else (at, start[1]), axis, offset - before)
                beyond = [joined(*span, [*offsets[offset], *beyond])]
            branches += beyond
        return branches

    def _span(self, start: Spot, axis: int, distance: int) -> tuple[Path, Path, Place]:
        """So many logical links in a line: the way there, the way back, and where they end."""
        if (start, axis, distance) not in self._spans:
            out: Path = ()
            back: Path = ()
            here, sign = start, 1 if distance > 0 else -1
            for _ in range(abs(distance)):
                there = (here[0], here[1] + sign) if axis else (here[0] + sign, here[1])
                ends = [self._place(spot) for spot in sorted([here, there])]
                ways = (self.wires.route(*ends), self.wires.retrace(*ends))[::sign]
                out, back, here = out + ways[0], ways[1] + back, there
            self._spans[start, axis, distance] = (out, back, self._place((here[0] % self.rows, here[1] % self.columns)))
        return self._spans[start, axis, distance]

    def _place(self, spot: Spot) -> Place:
        (laps_down, row), (laps_across, column) = divmod(spot[0], self.rows), divmod(spot[1], self.columns)
        x, y = self.places[row * self.columns + column]
        return x + laps_across * self.wires.size[0], y + laps_down * self.wires.size[1]
