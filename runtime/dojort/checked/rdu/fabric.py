"""The links, ports and memories of all ranks as numbered resources, and the paths that data takes through them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from dojort.checked.rdu.boxes import Tile, volume
from dojort.checked.rdu.sharing import Job
from dojort.dtypes import Array
from dojort.rdu.code import Kernel, RduCode, Tensor
from dojort.rdu.sites import Sites


class Units(NamedTuple):
    """The PCUs or the PMUs of a run of sites, or the address units of the tiles in which those lie."""

    kind: Literal["pcu", "pmu", "address"]
    first: int
    sites: int
    used: int = 0  # If only so many, which lie evenly among them


class Path(NamedTuple):
    resources: Array
    seconds: Array  # That a byte takes of each
    latency: float


def pcus_of(kernel: Kernel) -> Units:
    return Units("pcu", kernel.first_site, kernel.sites, kernel.pcus)


def pmus_of(kernel: Kernel) -> Units:
    return Units("pmu", kernel.first_site, kernel.sites)


def job_of(order: tuple[int, int], legs: Iterable[tuple[Path, float]], seconds: float, is_queued: bool) -> Job:
    """Each leg is a path with the bytes that take it."""
    used = [(path.resources, path.seconds * size) for path, size in legs if size]
    if not used:
        return Job(order, np.zeros(0, int), np.zeros(0), seconds)
    resources, each = np.unique(np.concatenate([resources for resources, _ in used]), return_inverse=True)
    return Job(order, resources, np.bincount(each, np.concatenate([times for _, times in used])), seconds, is_queued)


def joined(*paths: Path) -> Path:
    resources, seconds, latencies = zip(*paths)
    return Path(np.concatenate(resources), np.concatenate(seconds), sum(latencies))


class Fabric:
    """Each unit has a link in each direction and, if it is a PMU, a port. The ranks of a socket share its devices."""

    def __init__(self, code: RduCode) -> None:
        self._machine, self._copies, self._ranks = code.machine, code.copies, code.ranks
        self.sites = Sites(code.machine, code.copies, code.stages)
        self._cells = self.sites.height * self.sites.width
        self._devices: dict[tuple[str, int], int] = {}
        self._route = cache(self._find_route)

    def place(self, rank: int, kernel: Kernel, kind: Literal["pcu", "pmu"]) -> str:
        """The first such unit of a kernel, as `dojoc dis` takes it."""
        sites = self.sites
        cells = sites.pcus if kind == "pcu" else sites.pmus
        y, x = divmod(int(cells[min(max(kernel.first_site, 0), sites.sites - 1)]), sites.width)
        down, across = divmod(rank % self._copies, sites.copies_across)
        return f"the {kind.upper()} at ({across * sites.width + x},{down * sites.height + y})"

    def socket(self, rank: int, units: Units) -> int:
        return rank // self._copies * self.sites.stages + units.first // self.sites.stage_sites

    def route(self, rank: int, source: Units, target: Units, y_first: bool = False) -> Path:
        if (here := self.socket(rank, source)) != (there := self.socket(rank, target)):
            out, into = source._replace(kind="address"), target._replace(kind="address")
            link = self._link("socket", here, there, self._machine.socket.bandwidth, self._machine.socket.latency)
            return joined(self.route(rank, source, out, y_first), link, self.route(rank, into, target, y_first))
        path = self._route(source, target, y_first)
        return path._replace(resources=path.resources + rank * 5 * self._cells)

    def ports(self, rank: int, pmus: Units) -> Path:
        cells, shares = self._spread(pmus)
        return Path(cells + (rank * 5 + 4) * self._cells, shares / self._machine.pmu.bandwidth, 0.0)

    def memory(self, rank: int, tensor: Tensor, is_random: bool = False, tiles: Iterable[Tile] = ()) -> Path:
        """Each stretch of addresses in the largest of the `tiles` takes at least a burst."""
        if tensor.space == "pmu":
            return self.ports(rank, self.doors(tensor))
        memory = self._machine.memories[tensor.space]
        rate = memory.bandwidth * memory.efficiency * (memory.random_share if is_random else 1)
        if largest := max(tiles, key=volume, default=None):
            together = tensor.dtype.bytes
            for positions, size in zip(largest[::-1], tensor.shape[::-1]):
                together *= len(positions)
                if len(positions) < size:
                    break
            rate *= min(max(together, 1) / memory.burst, 1)
        return self._device(tensor.space, self.socket(rank, self.doors(tensor)), rate, memory.latency)

    def doors(self, tensor: Tensor, kernel: Kernel | None = None) -> Units:
        """Where data enters or leaves a tensor's memory. A kernel on the same socket uses those of its own tiles."""
        each = self.sites.stage_sites
        is_near = kernel is not None and tensor.space != "pmu" and kernel.first_site // each == tensor.stage
        units = pmus_of(kernel) if kernel and is_near else Units("pmu", tensor.stage * each, each)
        return units if tensor.space == "pmu" else units._replace(kind="address")

    def between(self, source: int, target: int, doors: Units) -> Path:
        """From these address units of one rank to those of another."""
        machine, here, there = self._machine, self.socket(source, doors), self.socket(target, doors)
        if here == there:
            return self._link("edge", source, target, machine.die.edge_bandwidth, machine.die.edge_latency)
        return self._link("socket", here, there, machine.socket.bandwidth, machine.socket.latency)

    def _link(self, name: str, source: int, target: int, rate: float, latency: float) -> Path:
        return joined(self._device(f"{name} out", source, rate, latency), self._device(f"{name} in", target, rate, 0))

    def _device(self, name: str, number: int, rate: float, latency: float) -> Path:
        resource = self._devices.setdefault((name, number), self._ranks * 5 * self._cells + len(self._devices))
        return Path(np.array([resource]), np.array([1 / rate]), latency)

    def _spread(self, units: Units) -> tuple[Array, Array]:
        """The units' cells, and the share of each in their traffic."""
        sites, die = self.sites, self._machine.die
        cells = (sites.pcus if units.kind == "pcu" else sites.pmus)[units.first : units.first + units.sites]
        if units.used:
            cells = cells[np.arange(units.used) * units.sites // units.used]
        if units.kind == "address":  # A unit's data is striped over both ends of every row of its tile.
            y, x = np.divmod(cells, sites.width)
            corners = (y - y % die.rows) * sites.width + x - x % die.columns
            ends = np.add.outer(np.arange(die.rows) * sites.width, [0, die.columns - 1])
            cells = np.add.outer(corners, ends).ravel()
        cells, counts = np.unique(cells, return_counts=True)
        return cells, counts / counts.sum()

    def _find_route(self, source: Units, target: Units, y_first: bool) -> Path:
        """Every source sends to every target. A tile has arrived once the two that are furthest apart are done."""
        machine, die, sites = self._machine, self._machine.die, self.sites
        (starts, sent), (ends, received) = self._spread(source), self._spread(target)
        # The two coordinates, in the order of travel, as (stride, length, a tile's length, the links in its edge)
        axes = [(1, sites.width, die.columns, die.rows), (sites.width, sites.height, die.rows, die.columns)]
        seconds, latency = np.zeros((2, 2, self._cells)), np.zeros((len(starts), len(ends)))
        for leg, axis in enumerate((1, 0) if y_first else (0, 1)):
            (stride, length, side, edge), (other, others, _, _) = axes[axis], axes[1 - axis]
            origin, goal = starts[:, None] // stride % length, ends // stride % length
            line = (ends if leg else starts[:, None]) // other % others
            trips = np.bincount(
                ((line * length + origin) * length + goal).ravel(), np.outer(sent, received).ravel(), others * length**2
            ).reshape(others, length, length)
            for at in range(length - 1):
                rate = min(machine.noc.link_rate, np.inf if (at + 1) % side else die.edge_bandwidth / edge)
                cells, near, far = np.arange(others) * other + at * stride, slice(at + 1), slice(at + 1, None)
                seconds[axis, 0, cells] = trips[:, near, far].sum(axis=(1, 2)) / rate
                seconds[axis, 1, cells] = trips[:, far, near].sum(axis=(1, 2)) / rate
            edges = abs(origin // side - goal // side)
            latency += (abs(origin - goal) - edges) * machine.noc.hop_cycles / machine.core.clock
            latency += edges * die.edge_latency
        links = np.flatnonzero(seconds)
        return Path(links, seconds.ravel()[links], float(latency.max()))
