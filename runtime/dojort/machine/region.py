"""Regions: rectangles of cores that share out a machine, each with the memory that it reaches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.machine.fields import Section
from dojort.machine.model import Machine, Setting
from dojort.machine.topology import cut, is_box


@dataclass(frozen=True)
class Rectangle:
    """A rectangle of cores, counted from the north-west. Each side is whole dies, or a part of one."""

    x: int
    y: int
    columns: int
    rows: int

    @property
    def middle(self) -> tuple[int, int]:
        return self.x + self.columns // 2, self.y + self.rows // 2

    @property
    def cells(self) -> tuple[slice, slice]:
        """Its part of an array of the machine's cores."""
        return slice(self.y, self.y + self.rows), slice(self.x, self.x + self.columns)

    def dies(self, machine: Machine) -> tuple[range, range]:
        """The columns and the rows of dies that it touches."""
        across, down = machine.die.columns, machine.die.rows
        return (
            range(self.x // across, (self.x + self.columns - 1) // across + 1),
            range(self.y // down, (self.y + self.rows - 1) // down + 1),
        )


class Feed(NamedTuple):
    """How one row of a region's dies reaches the DRAM at an edge. All three rows are the same unless dies are dead."""

    end: int  # 0 west, 1 east
    row: int
    device_row: int
    via_row: int  # Along which it crosses the machine


class RegionMachine(Machine):
    """A region as a machine of its own. Regions that are alike give equal ones, wherever they lie."""

    lies: Setting

    @property
    def setting(self) -> Setting:
        return self.lies


def with_passing(own: Machine, duty: float) -> Machine:
    """The region, if those whose traffic crosses it use their DRAM for only that share of the time."""
    down, across = own.setting.passing
    lies = own.setting._replace(passing=(duty * down, duty * across))
    return own.model_copy(update={"lies": lies}) if down or across else own


def fault_of(machine: Machine, area: Rectangle) -> str | None:
    """Why it can be no region."""
    die = machine.die
    sides = (area.x, area.columns, die.columns, machine.width), (area.y, area.rows, die.rows, machine.height)
    for start, length, side, whole in sides:
        if not 0 <= start < start + length <= whole:
            return f"does not lie within the machine's {machine.width} columns and {machine.height} rows of cores"
        if start % side + length > side and (start % side or length % side):
            return f"has a side that is neither whole dies, of {die.columns} x {die.rows} cores, nor a part of one"
    if (axes := machine.setting.axes) and not is_box(axes[1], area.x, area.columns):
        return "is no box of the machine's tiles, layers and columns"
    if len(_dead_cores(machine, area)) == min(area.columns, die.columns) * min(area.rows, die.rows):
        return "has no live core"
    if not (dead := machine.dead_dies):
        return None
    columns, rows = area.dies(machine)
    if any(x in columns and y in rows for x, y in dead):
        return "holds a dead die"
    return None if machine.dram.is_local or feeds_of(machine, area) else "is cut off from DRAM by dead dies"


def faults_of(machine: Machine, areas: Iterable[Rectangle]) -> Iterator[str]:
    """Why they cannot be the regions of one program."""
    taken = np.zeros((machine.height, machine.width), bool)
    for area in areas:
        if fault := fault_of(machine, area) or ("overlaps another" if taken[area.cells].any() else None):
            yield f"the region of {area.columns} x {area.rows} cores at ({area.x},{area.y}) {fault}"
        taken[area.cells] = True


def feeds_of(machine: Machine, area: Rectangle) -> list[Feed]:
    """The ways to DRAM: from the nearer edge that has some, or both if as near. One round dead dies comes last."""
    (columns, rows), dead = area.dies(machine), machine.dead_dies
    gaps = area.x, machine.width - area.x - area.columns

    def is_open(xs: tuple[int, int], ys: tuple[int, int]) -> bool:
        return not any(min(xs) <= x <= max(xs) and min(ys) <= y <= max(ys) for x, y in dead)

    def feed(end: int, row: int) -> Feed | None:
        rim, own = (machine.die_columns - 1, columns[-1]) if end else (0, columns[0])
        for away in range(machine.die_rows):
            for via in (row - away, row + away)[:: (-1) ** own]:  # Neighbours go round on opposite sides.
                if 0 <= via < machine.die_rows and is_open((rim, own), (via, via)) and is_open((own, own), (via, row)):
                    return Feed(end, row, row if is_open((rim, rim), (via, row)) else via, via)
        return None

    ranked: dict[tuple[bool, int], list[Feed]] = {}
    for end in machine.setting.dram_ends:
        if len(feeds := [found for row in rows if (found := feed(end, row))]) == len(rows):
            ranked.setdefault((any(each.via_row != each.row for each in feeds), gaps[end]), []).extend(feeds)
    return ranked[min(ranked)] if ranked else []


class Floorplan:
    """The regions of one program.

    The DRAM at the end of a row is divided among the regions that use it, by their widths. One that lies further in
    reaches it through the others, whose links give up that share of the DRAM's rate while it is in use.
    """

    def __init__(self, machine: Machine, areas: Iterable[Rectangle]) -> None:
        self.machine = machine
        self._feeds = {area: [] if machine.dram.is_local else feeds_of(machine, area) for area in areas}
        self._machines: dict[Rectangle, Machine] = {}
        self._alike: dict[object, Machine] = {}

    def machine_of(self, area: Rectangle) -> Machine:
        if (area := Rectangle(area.x, area.y, area.columns, area.rows)) not in self._machines:
            machine, (columns, rows) = self.machine, area.dies(self.machine)
            whole, ends = machine.setting, tuple(sorted({feed.end for feed in self._feeds[area]}))
            setting = Setting(
                (whole.tile_edges[0][rows[0] : rows[-1]], whole.tile_edges[1][columns[0] : columns[-1]]),
                (whole.wraps[0] and area.rows == machine.height, whole.wraps[1] and area.columns == machine.width),
                ends or (0,),
                self._passing(area),
                self._dram_shares.get(area, 1.0),
                whole.axes and (cut(whole.axes[0], area.rows), cut(whole.axes[1], area.columns)),
            )
            key = setting, area.columns, area.rows, _dead_cores(machine, area), self._way_to_dram(area)
            self._machines[area] = self._alike.get(key) or self._alike.setdefault(key, _as_machine(machine, *key))
        return self._machines[area]

    def weakest(self, areas: Iterable[Rectangle]) -> Machine:
        """The one with the fewest cores, and then the least and the farthest DRAM."""
        machines = {id(own := self.machine_of(area)): own for area in areas}.values()
        return min(
            machines, key=lambda m: (m.cores, m.dram_rate, -sum(map(sum, m.setting.tile_edges)), -m.dram.latency)
        )

    def _lines(self, area: Rectangle, row: int) -> slice:
        """The region's rows of cores within a die, in that row of dies."""
        height = self.machine.die.rows
        return slice(first := row * height + area.y % height, first + min(area.rows, height))

    @cached_property
    def _dram_shares(self) -> dict[Rectangle, float]:
        """Tensors are striped evenly, so the most crowded of a region's devices decides."""
        claims = np.zeros((2, self.machine.height))
        widths = {area: area.columns / len({f.end for f in feeds}) for area, feeds in self._feeds.items() if feeds}
        used = {area: [(f.end, self._lines(area, f.device_row)) for f in self._feeds[area]] for area in widths}
        for area, ports in used.items():
            for port in ports:
                claims[port] += widths[area]
        return {area: float(widths[area] / max(claims[port].max() for port in used[area])) for area in widths}

    @cached_property
    def _crossings(self) -> Array | None:
        """(down or across, y, x): the shares of a row's DRAM that pass each core on their way to other regions."""
        machine, loads = self.machine, None
        for area, feeds in self._feeds.items():
            for end, row, device_row, via in feeds:
                beside = slice(area.x + area.columns, machine.width) if end else slice(0, area.x)
                if beside.start == beside.stop:
                    continue
                loads = np.zeros((2, machine.height, machine.width), np.float32) if loads is None else loads
                loads[1, self._lines(area, via), beside] += self._dram_shares[area]
                for x, y in ((-end, device_row), (area.x + end * (area.columns - 1), row)):
                    first, last = sorted((self._lines(area, y).start, self._lines(area, via).start))
                    loads[0, first : last + machine.die.rows * (y != via), x] += self._dram_shares[area]
        return loads

    def _passing(self, area: Rectangle) -> tuple[float, float]:
        if self._crossings is None:
            return 0.0, 0.0
        loads = self._crossings[:, *area.cells].max(axis=(1, 2))
        down, across = (round(float(load / max(load + self._dram_shares[area], 1)), 4) for load in loads)
        return down, across

    def _way_to_dram(self, area: Rectangle) -> tuple[int, int, int]:
        """The most hops within dies, between dies and between tiles, on the way to its own edge."""
        machine, (columns, _), ways = self.machine, area.dies(self.machine), [(0, 0, 0)]
        across = machine.setting.tile_edges[1]
        for end, row, device_row, via in self._feeds[area]:
            edges = across[columns[-1] :] if end else across[: columns[0]]
            aside = abs(via - row) + abs(via - device_row)
            hops = (machine.width - area.x - area.columns if end else area.x) + aside * machine.die.rows
            ways.append((hops - len(edges) - aside, len(edges) - sum(edges) + aside, sum(edges)))
        return max(ways)


@lru_cache(maxsize=16)
def floorplan_of(machine: Machine, areas: frozenset[Rectangle]) -> Floorplan:
    """Placements of the same regions, and all the plans that are tried on them, share one."""
    return Floorplan(machine, sorted(areas, key=lambda area: (area.y, area.x)))


def chained(areas: Sequence[Rectangle]) -> list[int]:
    """The order of a chain through them: to and fro along the rows, or along the columns if that is shorter."""
    middles = [area.middle for area in areas]

    def snake(axis: int) -> list[int]:
        ordered = sorted(range(len(areas)), key=lambda at: (middles[at][axis], middles[at]))
        lines = [list(line) for _, line in groupby(ordered, lambda at: middles[at][axis])]
        return [at for number, line in enumerate(lines) for at in line[:: (-1) ** number]]

    def length(order: list[int]) -> int:
        return sum(abs(a - b) for one, other in pairwise(order) for a, b in zip(middles[one], middles[other]))

    return min(snake(1), snake(0), key=length)


def _dead_cores(machine: Machine, area: Rectangle) -> tuple[tuple[int, int], ...]:
    """The dead cores in its part of a die, counted from that part's corner."""
    left, top = area.x % machine.die.columns, area.y % machine.die.rows
    moved = ((x - left, y - top) for x, y in machine.die.dead)
    return tuple(dict.fromkeys((x, y) for x, y in moved if 0 <= x < area.columns and 0 <= y < area.rows))


def _scaled(section: Section, share: float, *fields: str) -> Section:
    values = {field: getattr(section, field) for field in fields if getattr(section, field)}
    return section.model_copy(update={field: type(value)(value * share) for field, value in values.items()})


def _as_machine(
    machine: Machine, setting: Setting, columns: int, rows: int, dead: tuple[tuple[int, int], ...], way: tuple[int, ...]
) -> Machine:
    """A part of a die gets that share of the links along the die's side, and of the DRAM behind them."""
    die, tile, dram = machine.die, machine.tile, machine.dram
    across, down = min(columns / die.columns, 1), min(rows / die.rows, 1)
    edges = across if rows > die.rows else down  # Only the edges between its own dies matter.
    share = down * (across if dram.is_local else setting.dram_share)
    if any(way) or setting.dram_share < 1:  # Its share is then also one of the narrowest links on the way.
        hops = (die.rows * machine.noc.link_rate, die.edge_bandwidth, tile.edge_bandwidth)
        narrowest = min([hops[0], *(rate for rate, count in zip(hops, way) if count)]) / dram.devices
        seconds = np.dot(way, (machine.noc.hop_cycles / machine.core.clock, die.edge_latency, tile.edge_latency))
        further = {"link_bandwidth": min(dram.link_rate, narrowest), "latency": dram.latency + 2 * float(seconds)}
        dram = dram.model_copy(update=further)
    cores = {"columns": min(columns, die.columns), "rows": min(rows, die.rows), "dead": dead}
    dies = {"slice": (-(-columns // die.columns), -(-rows // die.rows)), "slice_row": 0, "dead": ()}
    dies |= {"columns": 1} if machine.is_network else {}  # Its slice counts the dies of all tiles.
    sections = {
        "die": _scaled(die, edges, "edge_bandwidth").model_copy(update=cores),
        "tile": _scaled(tile, edges, "edge_bandwidth"),
        "system": machine.system.model_copy(update=dies),
        "dram": _scaled(dram, share, "size", "bandwidth", "link_bandwidth"),
        "ethernet": machine.ethernet and _scaled(machine.ethernet, share, "bandwidth"),
    }
    return RegionMachine.model_construct(**{**dict(machine), **sections, "lies": setting})
