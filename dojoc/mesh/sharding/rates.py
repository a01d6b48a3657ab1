"""The bandwidths and latencies that the planner's estimates start from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojoc.mesh.sharding.reshard_distance import Travel
from dojort.dtypes import Array
from dojort.machine.mesh import EAST, SOUTH, Fabric, Mesh
from dojort.machine.model import Machine
from dojort.machine.topology import Axes, size_of, strides_of


def crossing_seconds(machine: Machine) -> float:
    """The latency of the die edges between opposite corners, which early ready signals hide. Kernels send none."""
    edges = machine.die_rows + machine.die_columns - 2
    return 0.0 if machine.core.runs_kernels else edges * machine.die.edge_latency


class Rates:
    """A machine as one logical mesh sees it."""

    def __init__(self, machine: Machine, shape: tuple[int, int]) -> None:
        fabric = Fabric(machine, Mesh.fit(machine, *shape))
        self.machine, self.shape = machine, shape
        self.sides = self.rows, self.columns = fabric.rows, fabric.columns
        self._setup: Array = np.array(machine.setup_seconds)
        self.port = machine.noc.port_rate
        self._gathering = [self._seconds_to_gather(axes) for axes in fabric.axes or ()]
        self.is_switched = [all(a.kind == "switch" or a.count == 1 for a in axes) for axes in fabric.axes or ()]
        if fabric.axes:
            self.y, self.x = (float(1 / seconds.max()) for seconds in self._gathering)
            self.shared_wires = 0.0
        else:
            self.y, self.x = (self._line_rate(fabric, [direction]) for direction in (SOUTH, EAST))
            # Logical columns that jog round dead cores share wires with the rows. The busiest of each seldom meet.
            both = 1 / self._line_rate(fabric, [SOUTH, EAST])
            self.shared_wires = (both - 1 / min(self.y, self.x)) * max(self.y, self.x) / 2
        self.own_dram = machine.dram_rate / machine.cores
        self.columns_per_link = fabric.columns_per_link
        # Nothing on a ring is more than half a lap away.
        self._from_corner = [
            arrivals if lap is None else np.minimum(arrivals, lap / 2)
            for arrivals, lap in zip(fabric.arrival_seconds, fabric.lap_seconds)
        ]
        # (side, position), padded to the longer side
        self.arrivals = np.array([np.resize(each, max(self.sides)) for each in fabric.arrival_seconds], np.float32)
        # By its length, the latency of the slowest stretch of a line
        self._slowest = [
            np.minimum([(at[hops:] - at[: len(at) - hops]).max() for hops in range(len(at))], nearest[-1])
            for at, nearest in zip(fabric.arrival_seconds, self._from_corner)
        ]

    def latency(self, rows: Array, columns: Array) -> Array:
        """The latency of a transfer within that corner of the mesh."""
        down, across = self._from_corner
        return self._round_trip(down[rows.astype(int) - 1] + across[columns.astype(int) - 1])

    def latency_within(self, hops: Array, extents: Array) -> Array:
        """The latency of transfers within blocks of so many hops, down and across, in a corner of those extents."""
        seconds: Array = np.zeros(())
        for far, extent, die, slowest, nearest in zip(hops, extents, self.shape, self._slowest, self._from_corner):
            anywhere = np.minimum(slowest[far], nearest[extent.astype(int) - 1])
            seconds = seconds + np.where(die % (far + 1) == 0, nearest[far], anywhere)
        return self._round_trip(seconds)

    def latency_of(self, way: Travel, hops_to_cross: Array, sharers: Array) -> Array:
        """Of fetches. Behind a switch all devices are equally near, and the `sharers` of a tile pass it on in turn."""
        seconds: Array = np.zeros(())
        for side, slowest in enumerate(self._slowest):
            least = slowest[:2][-1] * (way.hops[side] >= hops_to_cross[side])
            most = slowest[-1]
            if self.is_switched and self.is_switched[side]:
                most = slowest.take(np.maximum(sharers[side] - 1, 1).astype(int), mode="clip")
            seconds = seconds + np.minimum(np.maximum(way.seconds[side], least), most)
        return self._round_trip(seconds)

    def signal(self, latency: Array) -> Array:
        """The part of a transfer's latency that its ready signal takes."""
        return (latency - self._setup) / 2

    def early_signal(self, latency: Array) -> Array:
        """The part of a transfer's latency that is saved where its ready signal can be sent early."""
        return self.signal(latency) * (crossing_seconds(self.machine) > 0)

    def relief(self, side: int, span: Array) -> Array | float:
        """The share of its time that a collective over `span` cores takes, down (0) or across (1), against a long line.

        A ring carries it both ways, and within a die it avoids the shared links.
        """
        if self._gathering:
            return np.asarray(self._gathering[side].take(span.astype(int), mode="clip") * (self.y, self.x)[side])
        share: Array | float = 1.0
        if self.machine.wraps[side]:
            share = self.sides[side] / np.maximum(2 * span, self.sides[side])
        if side and self.columns_per_link > 1:
            share = np.where(span <= self.columns_per_link, self.x / self.machine.noc.link_rate, share)
        return share

    def _seconds_to_gather(self, axes: Axes) -> Array:
        """By its span along a side of a network: for each byte of an all-gather. The slower axes carry only a part."""
        spans, seconds = np.arange(size_of(axes) + 1).clip(2), [np.full(size_of(axes) + 1, 1 / self.port)]
        for axis, stride in zip(axes, strides_of(axes)):
            covered = np.ceil(spans / stride).clip(1, axis.count)
            ways = np.maximum(2 * covered / axis.count, 1) if axis.kind == "ring" else 1
            seconds.append((covered > 1) / stride / ways / self.machine.link_of(axis)[0])
        return np.asarray(np.max(seconds, axis=0))

    def _round_trip(self, route_seconds: Array) -> Array:
        """The receivers' ready signal crosses the route one way, and then the data the other."""
        return self._setup + 2 * route_seconds

    @staticmethod
    def _line_rate(fabric: Fabric, directions: Sequence[int]) -> float:
        """What each logical link gets when all that point those ways are busy."""
        busy = fabric.no_loads()
        for direction in directions:
            busy[direction, :, direction == EAST : -1] = 1
        worst = (fabric.routes @ busy.ravel() / fabric.link_rates).max()
        return 1 / worst if worst else fabric.machine.noc.link_rate
