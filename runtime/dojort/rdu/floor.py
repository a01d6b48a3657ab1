"""The part of a socket that one rank has: its units, their order, and the links under any stream."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dojort.dtypes import Array
from dojort.machine.rdu import Rdu
from dojort.rdu.code import Kernel, RduCode, Space
from dojort.rdu.sites import Sites


class Floor(Sites):
    """Sets of units are given as shares that add up to 1 over the grid."""

    def __init__(self, machine: Rdu, sockets: int, copies: int) -> None:
        super().__init__(machine, copies)
        self.machine, self.sockets, self.copies, self.ranks = machine, sockets, copies, sockets * copies

    @staticmethod
    def of(code: RduCode) -> Floor:
        return Floor(code.machine, code.sockets, code.copies)

    @property
    def spaces(self) -> list[Space]:
        """Nearest first."""
        return ["pmu", *self.machine.memories]

    def capacity(self, space: Space, store_bytes: int) -> int:
        return store_bytes * self.sites if space == "pmu" else self.machine.memories[space].size // self.copies

    def memory_rate(self, space: Space) -> float:
        """The store is limited only by the links."""
        return np.inf if space == "pmu" else self.machine.memories[space].bandwidth / self.copies

    @property
    def peer_rate(self) -> float:
        machine = self.machine
        return machine.socket.bandwidth / self.copies if self.sockets > 1 else machine.die.edge_bandwidth

    @property
    def peer_latency(self) -> float:
        machine = self.machine
        return machine.socket.latency if self.sockets > 1 else machine.die.edge_latency

    def patch(self, first: int, count: int) -> Array:
        shares = np.zeros(self.kinds.size, np.float32)
        shares[self.pcus[first : first + count]] = shares[self.pmus[first : first + count]] = 0.5 / count
        return shares.reshape(self.kinds.shape)

    def width_of(self, kernel: Kernel) -> float:
        """How many links run side by side along its patch."""
        sites = slice(kernel.first_site, kernel.first_site + kernel.sites)
        rows, columns = np.divmod(np.concatenate([self.pcus[sites], self.pmus[sites]]), self.width)
        return max(2 * kernel.sites / (1 + int(max(np.ptp(rows), np.ptp(columns)))), 1)

    def entrances(self, space: Space, patch: Array) -> Array:
        """Where a patch meets a memory. Each tile has address units along its west and its east edge."""
        if space == "pmu":
            return self.patch(0, self.sites)
        die = self.machine.die
        by_tile = patch.reshape(-1, die.rows, self.width // die.columns, die.columns).sum(axis=(1, 3))
        edges = np.zeros((die.rows, die.columns), np.float32)
        edges[:, [0, -1]] = 1
        return (by_tile[:, None, :, None] * (edges / edges.sum())[:, None]).reshape(patch.shape)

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
        die, rate = self.machine.die, self.machine.noc.bandwidth
        rates = np.full((4, self.height, self.width), rate)
        rates[:2, :, die.columns - 1 :: die.columns] = min(rate, die.edge_bandwidth / die.rows)
        rates[2:, die.rows - 1 :: die.rows] = min(rate, die.edge_bandwidth / die.columns)
        return rates

    @cached_property
    def link_delays(self) -> Array:
        die = self.machine.die
        delays = np.full((4, self.height, self.width), self.machine.noc.hop_cycles / self.machine.core.clock)
        delays[:2, :, die.columns - 1 :: die.columns] = delays[2:, die.rows - 1 :: die.rows] = die.edge_latency
        return delays
