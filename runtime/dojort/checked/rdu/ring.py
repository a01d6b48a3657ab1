"""A buffer: bytes that tiles pass through in order, from one node to another."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf

import numpy as np

from dojort.checked.memory import FaultError
from dojort.checked.rdu.boxes import Box, Tile, common, lengths, volume, within
from dojort.checked.rdu.events import Signal
from dojort.dtypes import Array, DType

# For each node that reads what the section overwrites, how many of its firings are certain to have ended
Known = dict[int, int]


def learn(known: Known, more: Known) -> None:
    known.update({node: ended for node, ended in more.items() if ended > known.get(node, 0)})


@dataclass(frozen=True)
class Stream:
    """What passes through one rank's buffer."""

    dtype: DType
    tiles: Sequence[Sequence[Tile]]  # Each is one box or, if it is gathered, one from each rank.
    windows: Sequence[Tile]  # Per firing of the reader
    wanted: Sequence[Sequence[int]]  # Likewise: the tiles that it waits for and reads, in order


class Ring:
    def __init__(self, stream: Stream, capacity: int, has_values: bool) -> None:
        self.stream, self.capacity, self.signal = stream, capacity, Signal()
        self._missing = [sum(map(volume, boxes)) for boxes in stream.tiles]
        self._starts = [0, *accumulate(self._missing)]  # In elements, before they wrap round
        self._slots = min(max(capacity, 0) // stream.dtype.bytes, self._starts[-1])
        self._elements = np.zeros(self._slots, stream.dtype.numpy) if has_values else None
        firsts = [wanted[0] if wanted else len(stream.tiles) for wanted in stream.wanted]
        self._oldest = list(accumulate([len(stream.tiles), *firsts[::-1]], min))[::-1]
        self._consumed_at = [-inf]  # When the reader had ended 0, 1, ... firings
        self._arrived = 0  # Tiles
        self._known: dict[int, Known] = {}
        self.is_open = False  # Whether its rank has been configured for this section

    def has_room(self, tile: int) -> bool:
        return self.is_open and self._fits(tile, self._consumed)

    def room_since(self, tile: int) -> float:
        """When the reader made the room that it now has."""
        return self._consumed_at[bisect_left(range(self._consumed), True, key=lambda ended: self._fits(tile, ended))]

    def has_data(self, firing: int) -> bool:
        wanted = self.stream.wanted[firing]
        return not wanted or wanted[-1] < self._arrived

    def known(self, firing: int) -> Known:
        wanted = self.stream.wanted[firing]
        return self._known[wanted[-1]] if wanted else {}

    def put(self, tile: int, offset: int, count: int, data: Array | None, known: Known | None) -> None:
        """So many elements of a tile. What is `known` comes with the part from the buffer's own rank."""
        if self._elements is not None and data is not None and count and tile >= self._oldest[self._consumed]:
            first = (self._starts[tile] + offset) % self._slots
            head = min(count, self._slots - first)
            flat = data.ravel()
            self._elements[first : first + head], self._elements[: count - head] = flat[:head], flat[head:]
        self._missing[tile] -= count
        if known is not None:
            self._known[tile] = known
        while self._arrived in self._known and not self._missing[self._arrived]:
            self._arrived += 1

    def read(self, firing: int) -> Array | None:
        if (box := self.stream.windows[firing]) is None:
            return None
        data, found = None if self._elements is None else np.zeros(lengths(box), self.stream.dtype.carrier), 0
        for tile in self.stream.wanted[firing]:
            start = self._starts[tile]
            for piece in self.stream.tiles[tile]:
                found += volume(part := common(piece, box))
                if data is not None and piece is not None and part is not None:
                    data[within(part, box)] = self._held(start, piece)[within(part, piece)]
                start += volume(piece)
        if found < volume(box):
            shown = ", ".join(f"{each.start}:{each.stop}" for each in box)
            raise FaultError("read of unwritten memory", f"its buffer is never sent all of [{shown}]")
        return data

    def piece(self, tile: int, number: int) -> Array | None:
        boxes = self.stream.tiles[tile]
        if self._elements is None or (box := boxes[number]) is None:
            return None
        return self._held(self._starts[tile] + sum(map(volume, boxes[:number])), box)

    def consume(self, now: float) -> None:
        self._consumed_at.append(now)

    @property
    def _consumed(self) -> int:
        return len(self._consumed_at) - 1

    def _fits(self, tile: int, consumed: int) -> bool:
        return self._starts[tile + 1] - self._starts[min(self._oldest[consumed], tile)] <= self._slots

    def _held(self, start: int, box: Box) -> Array:
        assert self._elements is not None
        first = start % self._slots
        head = self._elements[first : first + volume(box)]
        rest = self._elements[: volume(box) - len(head)]
        return (np.concatenate([head, rest]) if len(rest) else head).reshape(lengths(box))
