"""A core's SRAM over time. Once every buffer has an address, one may live longer wherever it finds room to."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dojoc.backend.allocate import Lifetimes
from dojort.program.instructions import Buffer


class Arena:
    """Buffers in DRAM only have their lifetimes kept here. They are given addresses afterwards."""

    def __init__(self, lifetimes: Lifetimes, addresses: Mapping[Buffer, int], capacity: int) -> None:
        self.lifetimes, self.addresses, self._capacity = dict(lifetimes), dict(addresses), capacity
        passing = [buffer for buffer in addresses if lifetimes[buffer][0] >= 0]
        self._base = sum(buffer.bytes for buffer in addresses if lifetimes[buffer][0] < 0)
        self._row = {buffer: row for row, buffer in enumerate(passing)}
        rows = [(*lifetimes[buffer], addresses[buffer], addresses[buffer] + buffer.bytes) for buffer in passing]
        self._table = np.array(rows, np.int64).reshape(-1, 4).T.copy()

    def start_early(self, buffer: Buffer, earliest: int) -> int:
        """The block from which it now lives: `earliest`, or as near to that as there is room."""
        first, last = self.lifetimes[buffer]
        if earliest < first:
            self._settle(buffer, *self._roomiest(buffer, earliest, last))
        return self.lifetimes[buffer][0]

    def end_late(self, buffer: Buffer, latest: int) -> int:
        """The block until which it now lives."""
        first, last = self.lifetimes[buffer]
        if latest > last:
            self._settle(buffer, *self._roomiest(buffer, first, latest))
        return self.lifetimes[buffer][1]

    def merge(self, held: Buffer, twin: Buffer) -> bool:
        """Keeps `held` in the place of `twin`, which is needed later, if there is room."""
        row, (first, last) = self._row[twin], self.lifetimes[held]
        wanted, self._table[:2, row] = max(last, self.lifetimes[twin][1]), -1
        room = self._roomiest(held, first, wanted)
        if room[2] < wanted:
            self._table[:2, row] = self.lifetimes[twin]
            return False
        self._settle(held, *room)
        del self.lifetimes[twin], self.addresses[twin]
        return True

    def _roomiest(self, buffer: Buffer, earliest: int, latest: int) -> tuple[int | None, int, int]:
        """The address at which it can live for most of those blocks, and from which to which."""
        if buffer not in self._row:
            return None, earliest, latest
        (first, last), address, size = self.lifetimes[buffer], self.addresses[buffer], buffer.bytes
        beside = (self._table[0] <= latest) & (self._table[1] >= earliest)
        beside[self._row[buffer]] = False
        firsts, lasts, starts, ends = self._table[:, beside]
        if not ((starts < address + size) & (ends > address)).any():
            return address, earliest, latest
        places = np.unique([self._base, address, *ends[ends + size <= self._capacity].tolist()])
        clashes = (starts < places[:, None] + size) & (ends > places[:, None])
        since = np.where(clashes & (firsts <= last), lasts + 1, earliest).max(axis=1)
        until = np.where(clashes & (lasts >= first), firsts - 1, latest).min(axis=1)
        best = np.where((since <= first) & (until >= last), until - since, -1).argmax()
        return int(places[best]), int(since[best]), int(until[best])

    def _settle(self, buffer: Buffer, address: int | None, first: int, last: int) -> None:
        self.lifetimes[buffer] = (first, last)
        if address is not None:
            self.addresses[buffer] = address
            self._table[:, self._row[buffer]] = first, last, address, address + buffer.bytes
