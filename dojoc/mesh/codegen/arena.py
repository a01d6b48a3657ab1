"""A core's SRAM over time. Once every buffer has an address, one may live longer wherever it finds room to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from dojoc.analysis.allocation import Lifetime
from dojort.dtypes import Array

_NEVER = 2**40  # A shortfall that no extension can make up


class Arena:
    """Buffers are known by their serial numbers. Those in one of the `ties` always share their address.

    Buffers in DRAM only have their lifetimes kept here. They are given addresses afterwards.
    """

    def __init__(
        self,
        lifetimes: Mapping[int, Lifetime],
        sizes: Mapping[int, int],
        addresses: Mapping[int, int],
        capacity: int,
        ties: Iterable[Sequence[int]] = (),
    ) -> None:
        self.lifetimes, self.addresses = dict(lifetimes), dict(addresses)
        self._sizes, self._capacity = sizes, capacity
        self._ties = {member: tuple(tie) for tie in ties for member in tie}
        passing = [buffer for buffer in addresses if lifetimes[buffer][0] >= 0]
        self._base = sum(sizes[buffer] for buffer in addresses if lifetimes[buffer][0] < 0)
        self._row = {buffer: row for row, buffer in enumerate(passing)}
        rows = [(*lifetimes[buffer], addresses[buffer], addresses[buffer] + sizes[buffer]) for buffer in passing]
        self._table = np.array(rows, np.int64).reshape(-1, 4).T.copy()

    def extend(self, wanted: Mapping[int, Lifetime]) -> int:
        """Lets those buffers live so long, as nearly as there is room. Gives the blocks by which they fall short."""
        shortfall = 0
        for tie in dict.fromkeys(map(self._tie, wanted)):
            lifetimes = self._spanning(tie, wanted)
            if any(lifetimes[buffer] != self.lifetimes[buffer] for buffer in tie):
                address, short = self._roomiest(lifetimes)
                self._settle(lifetimes, address, short)
                shortfall = max(shortfall, short)
        return shortfall

    def merge(self, held: Mapping[int, int]) -> bool:
        """Keeps, for each of those buffers, an earlier one in its place, if there is room. They must be a whole tie."""
        twins, holders = tuple(held), self._tie(next(iter(held.values())))
        if self._tie(twins[0]) != twins or not set(held.values()).issubset(holders):
            return False
        lifetimes = self._spanning(holders, {holder: self.lifetimes[twin] for twin, holder in held.items()})
        rows = [self._row[twin] for twin in twins]
        before, self._table[:2, rows] = self._table[:2, rows], -1
        address, short = self._roomiest(lifetimes, is_all_or_nothing=True)
        if short:
            self._table[:2, rows] = before
            return False
        self._settle(lifetimes, address, 0)
        for twin in twins:
            del self.lifetimes[twin], self.addresses[twin]
        return True

    def _tie(self, buffer: int) -> tuple[int, ...]:
        return self._ties.get(buffer, (buffer,))

    def _spanning(self, tie: Sequence[int], wanted: Mapping[int, Lifetime]) -> dict[int, Lifetime]:
        both = {buffer: (self.lifetimes[buffer], wanted.get(buffer, self.lifetimes[buffer])) for buffer in tie}
        return {buffer: (min(old[0], new[0]), max(old[1], new[1])) for buffer, (old, new) in both.items()}

    def _roomiest(self, wanted: Mapping[int, Lifetime], is_all_or_nothing: bool = False) -> tuple[int | None, int]:
        """The address at which a tie falls short by the fewest blocks, and by how many."""
        leader, spans = next(iter(wanted)), list(wanted.values())
        least = max([0, *(early[1] + 1 - late[0] for early, late in pairwise(spans))])
        if leader not in self._row:
            return None, least
        costs, starts, ends = self._obstacles(wanted, least)
        size, address = self._sizes[leader], self.addresses[leader]
        own = costs[(starts < address + size) & (ends > address)].max(initial=least)
        if own == least:
            return address, least
        is_hard = costs >= (0 if is_all_or_nothing else own)
        places = np.append(self._base, ends)
        places = np.sort(places[_is_free(places, size, starts[is_hard], ends[is_hard], self._capacity)])
        if not places.size:
            return address, int(own)
        clashes = (starts[~is_hard] < places[:, None] + size) & (ends[~is_hard] > places[:, None])
        shortfalls = (clashes * costs[~is_hard]).max(axis=1, initial=least)
        return int(places[shortfalls.argmin()]), int(shortfalls.min())

    def _obstacles(self, wanted: Mapping[int, Lifetime], least: int) -> tuple[Array, Array, Array]:
        """The others in the way: the blocks that sharing an address with each would cost, and where it lies."""
        spans = wanted.values()
        is_near = (self._table[0] <= max(last for _, last in spans)) & (self._table[1] >= min(spans)[0])
        is_near[[self._row[buffer] for buffer in wanted]] = False
        firsts, lasts, starts, ends = self._table[:, is_near]
        costs = np.zeros_like(firsts)
        for buffer, (earliest, latest) in wanted.items():
            first, last = self.lifetimes[buffer]
            after = np.where(firsts > last, latest + 1 - firsts, _NEVER)
            costs = np.maximum(costs, np.where(lasts < first, lasts + 1 - earliest, after))
        matters = costs > least
        return costs[matters], starts[matters], ends[matters]

    def _settle(self, wanted: Mapping[int, Lifetime], address: int | None, shortfall: int) -> None:
        for buffer, (earliest, latest) in wanted.items():
            first, last = self.lifetimes[buffer]
            self.lifetimes[buffer] = min(first, earliest + shortfall), max(last, latest - shortfall)
            if address is not None:
                self.addresses[buffer] = address
                self._table[:, self._row[buffer]] = *self.lifetimes[buffer], address, address + self._sizes[buffer]


def _is_free(places: Array, size: int, starts: Array, ends: Array, capacity: int) -> Array:
    order = starts.argsort()
    reached = np.maximum.accumulate(np.append(0, ends[order]))
    return np.asarray((reached[starts[order].searchsorted(places + size)] <= places) & (places + size <= capacity))
