"""A core's SRAM over time. Once every buffer has an address, one may live longer wherever it finds room to."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dojoc.mesh.codegen.allocate import Lifetimes
from dojort.dtypes import Array
from dojort.mesh.instructions import Buffer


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
        address = self._free_address(held, first, wanted)
        if address is None:
            self._table[:2, row] = self.lifetimes[twin]
            return False
        self._settle(held, address, first, wanted)
        del self.lifetimes[twin], self.addresses[twin]
        return True

    def _beside(self, buffer: Buffer, earliest: int, latest: int) -> Array:
        """The others that are alive in any of those blocks."""
        beside = (self._table[0] <= latest) & (self._table[1] >= earliest)
        beside[self._row[buffer]] = False
        return self._table[:, beside]

    def _free_address(self, buffer: Buffer, earliest: int, latest: int) -> int | None:
        """Its own if that is free for all of those blocks, and otherwise the lowest that is."""
        starts, ends = self._beside(buffer, earliest, latest)[2:]
        address = self.addresses[buffer]
        if not ((starts < address + buffer.bytes) & (ends > address)).any():
            return address
        order = starts.argsort()
        gaps = np.maximum.accumulate(np.append(self._base, ends[order]))
        return next(map(int, gaps[np.append(starts[order], self._capacity) - gaps >= buffer.bytes]), None)

    def _roomiest(self, buffer: Buffer, earliest: int, latest: int) -> tuple[int | None, int, int]:
        """The address at which it can live for most of those blocks, and from which to which."""
        if buffer not in self._row:
            return None, earliest, latest
        if (free := self._free_address(buffer, earliest, latest)) is not None:
            return free, earliest, latest
        (first, last), size = self.lifetimes[buffer], buffer.bytes
        firsts, lasts, starts, ends = self._beside(buffer, earliest, latest)
        places = np.unique([self._base, self.addresses[buffer], *ends[ends + size <= self._capacity].tolist()])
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
