"""The bandwidths and latencies that the planner's estimates start from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojoc.mesh.sharding.reshard_distance import Travel
from dojort.dtypes import Array
from dojort.machine.mesh import EAST, SOUTH, Fabric, Mesh
from dojort.machine.model import Machine


class Rates:
    """A machine as one logical mesh sees it."""

    def __init__(self, machine: Machine, shape: tuple[int, int]) -> None:
        fabric = Fabric(machine, Mesh.fit(machine, *shape))
        self.machine, self.shape = machine, shape
        self.sides = self.rows, self.columns = fabric.rows, fabric.columns
        self._setup: Array = np.array(machine.noc.setup_cycles / machine.core.clock)
        self.port = machine.noc.port_rate
        self.y, self.x = (self._line_rate(fabric, [direction]) for direction in (SOUTH, EAST))
        # Where logical columns jog round dead cores, they share wires with the rows. The busiest of each seldom meet.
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
        """Of a transfer within that corner of the mesh."""
        down, across = self._from_corner
        return self._round_trip(down[rows.astype(int) - 1] + across[columns.astype(int) - 1])

    def latency_within(self, hops: Array, extents: Array) -> Array:
        """Of transfers within blocks of that many hops, down and across, which fill a corner of those extents."""
        seconds: Array = np.zeros(())
        for far, extent, die, slowest, nearest in zip(hops, extents, self.shape, self._slowest, self._from_corner):
            anywhere = np.minimum(slowest[far], nearest[extent.astype(int) - 1])
            seconds = seconds + np.where(die % (far + 1) == 0, nearest[far], anywhere)
        return self._round_trip(seconds)

    def latency_of(self, way: Travel, must_cross: Array) -> Array:
        """Of fetches, which along a side may be taken to cross a die's edge if they move at all."""
        seconds: Array = np.zeros(())
        for side, slowest in enumerate(self._slowest):
            least = slowest[np.minimum(way.hops[side], must_cross[side])]
            seconds = seconds + np.minimum(np.maximum(way.seconds[side], least), slowest[-1])
        return self._round_trip(seconds)

    def relief(self, side: int, span: Array) -> Array | float:
        """The share of its time that a collective over `span` cores takes, down (0) or across (1), against a long line.

        A ring carries it both ways, and within a die it avoids the shared links.
        """
        share: Array | float = 1.0
        if self.machine.wraps[side]:
            share = self.sides[side] / np.maximum(2 * span, self.sides[side])
        if side and self.columns_per_link > 1:
            share = np.where(span <= self.columns_per_link, self.x / self.machine.noc.link_rate, share)
        return share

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
