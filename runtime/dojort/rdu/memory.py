"""The contents of one rank's memories and buffers."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.kernel.views import put_at
from dojort.rdu.code import Home, Tensor, block_of


@dataclass(frozen=True)
class Piece:
    """A box of a tensor."""

    start: Sequence[int]
    data: Array

    @property
    def stop(self) -> list[int]:
        return [start + length for start, length in zip(self.start, self.data.shape)]

    def holds(self, start: Sequence[int], stop: Sequence[int]) -> bool:
        return all(own <= a and b <= own + n for own, n, a, b in zip(self.start, self.data.shape, start, stop))

    def view(self, start: Sequence[int], stop: Sequence[int]) -> Array:
        return self.data[(*(slice(a - own, b - own) for own, a, b in zip(self.start, start, stop)), ...)]  # type: ignore[arg-type]


def own_box(tensor: Tensor, rank: int, ranks: int) -> tuple[list[int], list[int]]:
    block = block_of(tensor.shape, tensor.shard, ranks)
    start = [min(rank * block[dim], size) * (dim == tensor.shard) for dim, size in enumerate(tensor.shape)]
    return start, [min(first + length, size) for first, length, size in zip(start, block, tensor.shape)]


@dataclass
class _Extent:
    tensor: Tensor
    end: int
    piece: Piece
    missing: int = 0  # Elements that are yet to be written
    is_private: bool = False  # Whether its data may be changed in place


class Memory:
    """A write destroys whatever other tensor it overlaps, and a read must find all of exactly what was written."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._extents: dict[tuple[tuple[str, int], int], _Extent] = {}
        self._keys: list[tuple[tuple[str, int], int]] = []

    def copy(self) -> Memory:
        """Cheap, since data is shared until it is written."""
        twin = Memory(self._rank, self._ranks)
        twin._extents = {key: replace(extent, is_private=False) for key, extent in self._extents.items()}
        twin._keys = list(self._keys)
        return twin

    def put(self, home: Home, whole: Array) -> None:
        """The host gives each rank its own part."""
        if whole.size:
            start, stop = own_box(home.tensor, self._rank, self._ranks)
            self._replace(home, Piece(start, Piece([0] * whole.ndim, whole).view(start, stop)))

    def reserve(self, home: Home) -> None:
        """As `put`, for a run without values."""
        if 0 not in home.tensor.shape:
            self._replace(home, Piece((), np.empty(0)))

    def own(self, home: Home) -> Piece:
        extent = self._extents.get((home.tensor.memory, home.address))
        if extent is None or extent.tensor != home.tensor or extent.missing > 0:
            raise ProgramError(f"it reads {_named(home)}, which was not all written or has been overwritten")
        return extent.piece

    def read(self, home: Home, start: Sequence[int], stop: Sequence[int]) -> Array:
        if not (piece := self.own(home)).holds(start, stop):
            raise ProgramError(f"rank {self._rank} reads a part of {_named(home)} that another rank holds")
        data = piece.view(start, stop)
        return data.copy() if self._extents[home.tensor.memory, home.address].is_private else data

    def begin_writing(self, home: Home, is_read: bool) -> None:
        """A tensor that the section also reads keeps its old elements until each is overwritten."""
        start, stop = own_box(home.tensor, self._rank, self._ranks)
        shape = [b - a for a, b in zip(start, stop)]
        data = self.own(home).data.copy() if is_read else np.empty(shape, home.tensor.dtype.carrier)
        extent = self._replace(home, Piece(start, data))
        extent.missing, extent.is_private = 0 if is_read else data.size, True

    def write(self, home: Home, piece: Piece) -> None:
        extent = self._extents.get((home.tensor.memory, home.address))
        if extent is None or extent.tensor != home.tensor:
            raise ProgramError(f"it writes {_named(home)}, which another tensor of the section overlaps")
        if not extent.piece.holds(piece.start, piece.stop):
            raise ProgramError(f"rank {self._rank} writes a part of {_named(home)} that another rank holds")
        extent.piece.view(piece.start, piece.stop)[...] = piece.data
        extent.missing -= piece.data.size

    def write_rows(self, home: Home, rows: Piece, dim: int, positions: Array) -> None:
        own = self.own(home)
        places: list[Array] = list(np.ix_(*map(np.arange, rows.start, rows.stop)))
        places[dim] = positions
        put_at(own.data, [at - corner for at, corner in zip(places, own.start)], rows.data)

    def end_writing(self, home: Home) -> None:
        if extent := self._extents.get((home.tensor.memory, home.address)):
            extent.is_private = False

    def _replace(self, home: Home, piece: Piece) -> _Extent:
        memory, start = key = home.tensor.memory, home.address
        end = start + home.tensor.bytes(self._ranks)
        first = last = bisect_left(self._keys, (memory, end))
        while first and self._keys[first - 1][0] == memory and self._extents[self._keys[first - 1]].end > start:
            first -= 1
            del self._extents[self._keys[first]]
        del self._keys[first:last]
        insort(self._keys, key)
        self._extents[key] = extent = _Extent(home.tensor, end, piece)
        return extent


def _named(home: Home) -> str:
    return f"{home.tensor.dtype}{list(home.tensor.shape)} at {home.tensor.space} {home.address:#x}"


@dataclass
class Ring:
    """The tiles in one buffer. It never holds more than its capacity, and gives only what it holds."""

    capacity: int
    element_bytes: int
    _tiles: deque[tuple[int, Piece]] = field(default_factory=deque)
    _bytes: int = 0
    _kept: int = 0
    _joined: Piece | None = None  # The last window that was made of several tiles

    def push(self, number: int, piece: Piece) -> None:
        if number >= self._kept:
            self._tiles.append((number, piece))
            self._bytes += piece.data.size * self.element_bytes
            if self._bytes > self.capacity:
                raise ProgramError(f"it overfills a buffer of {self.capacity:,} bytes")

    def release(self, kept: int) -> list[Piece]:
        """Takes out the tiles before that number."""
        self._kept, gone = kept, []
        while self._tiles and self._tiles[0][0] < kept:
            gone.append(self._tiles.popleft()[1])
            self._bytes -= gone[-1].data.size * self.element_bytes
            self._joined = None
        return gone

    def window(self, start: Sequence[int], stop: Sequence[int], last: int) -> Array:
        """The window's elements, from the tiles up to the number `last`."""
        if self._joined and self._joined.holds(start, stop):
            return self._joined.view(start, stop)
        overlaps = []
        for number, piece in self._tiles:
            if number > last:
                break
            low, high = list(map(max, start, piece.start)), list(map(min, stop, piece.stop))
            if low == start and high == stop:
                return piece.view(start, stop)
            if all(a < b for a, b in zip(low, high)):
                overlaps.append((low, high, piece.view(low, high)))
        shape = [b - a for a, b in zip(start, stop)]
        if sum(data.size for _, _, data in overlaps) < prod(shape):
            raise ProgramError(f"it reads {list(start)} to {list(stop)}, which its buffer does not hold")
        self._joined = Piece(start, np.empty(shape, overlaps[0][2].dtype))
        for low, high, data in overlaps:
            self._joined.view(low, high)[...] = data
        return self._joined.data
