"""The part of a socket that one rank has: its units, their order, and the links under any stream."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dojort.dtypes import Array
from dojort.machine.rdu import Rdu
from dojort.rdu.code import Kernel, RduCode, Space, Tensor
from dojort.rdu.sites import Sites


class Floor(Sites):
    """Sets of units are given as shares that add up to 1 over the grid."""

    def __init__(self, machine: Rdu, sockets: int, copies: int, stages: int = 1) -> None:
        super().__init__(machine, copies, stages)
        self.machine, self.sockets, self.copies, self.ranks = machine, sockets, copies, sockets * copies // stages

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

    def senders(self, kernel: Kernel) -> Array:
        """Its PCUs that compute."""
        return self._evenly(self.pcus[kernel.computing_sites])

    def holders(self, kernel: Kernel) -> Array:
        """Its PMUs."""
        return self._evenly(self.pmus[kernel.first_site :][: kernel.sites])

    def _evenly(self, units: Array) -> Array:
        shares = np.zeros(self.kinds.size, np.float32)
        shares[units] = 1 / len(units)
        return shares.reshape(self.kinds.shape)

    def stage_of(self, units: Array) -> int:
        return int(units.argmax()) % self.width // self.stage_width if self.stages > 1 else 0

    def entrances(self, tensor: Tensor, patch: Array | None = None) -> Array:
        """Where a tensor's memory is reached from a patch, or from anywhere."""
        pmus = self._stores[tensor.stage]
        if tensor.space == "pmu":
            return pmus
        return self.address_units(patch if patch is not None and self.stage_of(patch) == tensor.stage else pmus)

    @cached_property
    def _stores(self) -> list[Array]:
        return list(map(self._evenly, self.pmus.reshape(self.stages, -1)))

    def legs(self, source: Array, target: Array) -> list[tuple[Array, Array]]:
        """Between stages, a stream leaves one socket by its address units and enters the other by its own."""
        if self.stage_of(source) == self.stage_of(target):
            return [(source, target)]
        return [(source, self.address_units(source)), (self.address_units(target), target)]

    def address_units(self, patch: Array) -> Array:
        """Those that serve it. Each tile has them along its west and its east edge."""
        die = self.machine.die
        by_tile = patch.reshape(-1, die.rows, self.width // die.columns, die.columns).sum(axis=(1, 3))
        return (by_tile[:, None, :, None] * self._address_units[:, None]).reshape(patch.shape)

    @cached_property
    def _address_units(self) -> Array:
        edges = np.zeros((self.machine.die.rows, self.machine.die.columns), np.float32)
        edges[:, [0, -1]] = 1
        return edges / edges.sum()

    def link_shares(self, source: Array, target: Array, y_first: bool = False) -> Array:
        """(east, west, south, north; y; x): the share of a stream on the link after each unit, east or south of it."""
        if y_first:
            return self.link_shares(source.T, target.T)[[2, 3, 0, 1]].swapaxes(1, 2)
        west_of, north_of = source.cumsum(axis=1), target.cumsum(axis=0)
        bound_west, from_north = target.sum(axis=0).cumsum(), source.sum(axis=1).cumsum()[:, None]
        shares = [
            west_of * (1 - bound_west),
            (west_of[:, -1:] - west_of) * bound_west,
            from_north * (north_of[-1] - north_of),
            (1 - from_north) * north_of,
        ]
        return np.maximum(np.array(shares), 0)

    @cached_property
    def link_rates(self) -> Array:
        die, rate = self.machine.die, self.machine.noc.link_rate
        rates = np.full((4, self.height, self.width), rate)
        rates[:2, :, die.columns - 1 :: die.columns] = min(rate, die.edge_bandwidth / die.rows)
        rates[2:, die.rows - 1 :: die.rows] = min(rate, die.edge_bandwidth / die.columns)
        return rates

    def latency(self, source: Array, target: Array) -> float:
        """Of the longest route between them, since a tile is not there until all of it is."""
        ahead, behind = (self._diagonals[:, units.ravel() > 0].max(axis=1) for units in (source, target))
        return float((ahead + behind[::-1]).max())

    @cached_property
    def _diagonals(self) -> Array:
        """How far each unit lies towards each corner, in seconds. Opposite corners are at opposite ends."""
        machine, (y, x) = self.machine, np.indices(self.kinds.shape).reshape(2, -1)
        hop = machine.noc.hop_cycles / machine.core.clock
        east, south = (
            at * hop + at // side * (machine.die.edge_latency - hop)
            for at, side in [(x, machine.die.columns), (y, machine.die.rows)]
        )
        return np.array([east + south, east - south, south - east, -east - south])
