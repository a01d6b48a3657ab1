"""The part of a socket that one rank has: its units, their order, and the links under any stream."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from dojort.dtypes import Array
from dojort.machine.rdu import Rdu
from dojort.rdu.code import Kernel, RduCode, Space, Tensor
from dojort.rdu.sites import Sites


class Units:
    """The end of a stream: shares of its data that add up to 1 over the grid."""

    def __init__(self, shares: Array, floor: Floor) -> None:
        self.shares, self._floor, cells = shares, floor, np.flatnonzero(shares)
        self.stage = int(cells[0]) % floor.width // floor.stage_width
        self.reach = floor.diagonals[:, cells].max(axis=1)

    @cached_property
    def sent(self) -> Array:
        """As a source: the share that may use each link, if it is bound that way. Routes go along x and then y."""
        west_of, north_of = self.shares.cumsum(axis=1), self.shares.sum(axis=1).cumsum()[:, None]
        ways = np.broadcast_arrays(west_of, west_of[:, -1:] - west_of, north_of, north_of[-1] - north_of)
        return np.array(ways)

    @cached_property
    def received(self) -> Array:
        """As a target: the share that lies beyond each link."""
        west_of, north_of = self.shares.sum(axis=0).cumsum(), self.shares.cumsum(axis=0)
        return np.array(np.broadcast_arrays(west_of[-1] - west_of, west_of, north_of[-1] - north_of, north_of))

    @cached_property
    def address_units(self) -> Units:
        """Those that serve it. Each tile has them along its west and its east edge."""
        die, floor = self._floor.machine.die, self._floor
        by_tile = self.shares.reshape(-1, die.rows, floor.width // die.columns, die.columns).sum(axis=(1, 3))
        edges = np.zeros((die.rows, 1, die.columns), np.float32)
        edges[..., [0, -1]] = 1
        return Units((by_tile[:, None, :, None] * (edges / edges.sum())).reshape(self.shares.shape), floor)


def legs(source: Units, target: Units) -> list[tuple[Units, Units]]:
    """Between stages, a stream leaves one socket by its address units and enters the other by its own."""
    if source.stage == target.stage:
        return [(source, target)]
    return [(source, source.address_units), (target.address_units, target)]


def link_shares(source: Units, target: Units, y_first: bool = False) -> Array:
    """(east, west, south, north; y; x): the share of a stream on the link after each unit, east or south of it."""
    if y_first:  # The way back along x and then y takes the same links, in the other direction.
        return link_shares(target, source)[[1, 0, 3, 2]]
    return source.sent * target.received


def route_latency(source: Units, target: Units) -> float:
    """Of the longest route between them, since a tile is not there until all of it is."""
    return float((source.reach + target.reach[::-1]).max())


class Floor(Sites):
    def __init__(self, machine: Rdu, sockets: int, copies: int, stages: int = 1) -> None:
        super().__init__(machine, copies, stages)
        self.machine, self.sockets, self.copies, self.ranks = machine, sockets, copies, sockets * copies // stages
        self._evenly = lru_cache(maxsize=max(256 // stages, 8))(self._spread)

    @staticmethod
    def of(code: RduCode) -> Floor:
        return Floor(code.machine, code.sockets, code.copies, code.stages)

    @property
    def spaces(self) -> list[Space]:
        """Nearest first."""
        return ["pmu", *self.machine.memories]

    def capacity(self, space: Space, store_bytes: int) -> int:
        """In one stage."""
        return store_bytes * self.stage_sites if space == "pmu" else self.machine.memories[space].size // self.copies

    def memory_rate(self, space: Space) -> float:
        """The store is limited only by the links."""
        if space == "pmu":
            return np.inf
        memory = self.machine.memories[space]
        return memory.bandwidth * memory.efficiency / self.copies

    @property
    def peer_rate(self) -> float:
        """At which a rank sends to all others alike. Those in its own socket are behind a tile's edge."""
        machine, near = self.machine, (self.copies - 1) / max(self.ranks - 1, 1)
        if self.sockets == 1:
            return machine.die.edge_bandwidth
        return 1 / max((1 - near) * self.copies / machine.socket.bandwidth, near / machine.die.edge_bandwidth)

    @property
    def peer_latency(self) -> float:
        machine = self.machine
        return machine.socket.latency if self.sockets > 1 else machine.die.edge_latency

    def patch(self, first: int, count: int) -> Array:
        shares = np.zeros(self.kinds.size, np.float32)
        shares[self.pcus[first : first + count]] = shares[self.pmus[first : first + count]] = 0.5 / count
        return shares.reshape(self.kinds.shape)

    def senders(self, kernel: Kernel) -> Units:
        """Its PCUs that compute."""
        return self._evenly(True, tuple(kernel.computing_sites))

    def holders(self, kernel: Kernel) -> Units:
        """Its PMUs."""
        return self._evenly(False, range(kernel.first_site, kernel.first_site + kernel.sites))

    def entrances(self, tensor: Tensor, patch: Units | None = None) -> Units:
        """Where a tensor's memory is reached from a patch, or from anywhere."""
        pmus = self._evenly(False, range(tensor.stage * self.stage_sites, (tensor.stage + 1) * self.stage_sites))
        if tensor.space == "pmu":
            return pmus
        return (patch if patch and patch.stage == tensor.stage else pmus).address_units

    def _spread(self, are_pcus: bool, sites: Sequence[int]) -> Units:
        shares = np.zeros(self.kinds.size, np.float32)
        shares[(self.pcus if are_pcus else self.pmus)[list(sites)]] = 1 / len(sites)
        return Units(shares.reshape(self.kinds.shape), self)

    @cached_property
    def link_rates(self) -> Array:
        die, rate = self.machine.die, self.machine.noc.link_rate
        rates = np.full((4, self.height, self.width), rate)
        rates[:2, :, die.columns - 1 :: die.columns] = min(rate, die.edge_bandwidth / die.rows)
        rates[2:, die.rows - 1 :: die.rows] = min(rate, die.edge_bandwidth / die.columns)
        return rates

    @cached_property
    def diagonals(self) -> Array:
        """How far each unit lies towards each corner, in seconds. Opposite corners are at opposite ends."""
        machine, (y, x) = self.machine, np.indices(self.kinds.shape).reshape(2, -1)
        hop = machine.noc.hop_cycles / machine.core.clock
        east, south = (
            at * hop + at // side * (machine.die.edge_latency - hop)
            for at, side in [(x, machine.die.columns), (y, machine.die.rows)]
        )
        return np.array([east + south, east - south, south - east, -east - south])
