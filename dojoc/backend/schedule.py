"""Orders the blocks' instructions, spending spare SRAM on reuse and on overlap between ops."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from dojoc.backend.lower import Block
from dojort.program.instructions import Buffer, Fetch, Instruction, Queue, Store, buffers, walk

# The queue that a fetch moves to when it starts early, and by how many ops it may
_EARLY: dict[Queue, tuple[Queue, int]] = {"load": ("preload", 12), "fetch": ("prefetch", 2)}


@dataclass(frozen=True)
class Schedule:
    sections: tuple[tuple[Instruction, ...], ...]
    lifetimes: dict[Buffer, tuple[int, int]]  # The first and last block that each is needed in
    aliases: dict[Buffer, Buffer]  # Buffers that were never fetched, since the other one already held the same


def schedule(blocks: Sequence[Block], cuts: Sequence[int], lasting: Collection[Buffer], sram_bytes: float) -> Schedule:
    """Nothing moves across the `cuts` between sections, and no moment that grows is let past `sram_bytes`.

    `lasting` buffers hold their addresses throughout.
    """
    sections = list(pairwise([0, *cuts, len(blocks)]))
    boundaries = {0, *cuts, len(blocks)}
    memory = _Occupancy(blocks, lasting, sram_bytes)
    starts: list[list[Instruction]] = [[] for _ in blocks]
    early: list[list[Instruction]] = [[] for _ in blocks]
    ends: list[list[Instruction]] = [[] for _ in blocks]
    aliases: dict[Buffer, Buffer] = {}
    fetched: dict[Hashable, Buffer] = {}
    latest = dict.fromkeys(_EARLY, 0)  # Early fetches stay in the order in which they are needed.
    ready: dict[Buffer, int] = {}  # The first block in which each written buffer may be read

    for at, block in enumerate(blocks):
        if at in boundaries:
            fetched, latest = {}, dict.fromkeys(_EARLY, at)
        for fetch in block.first:
            contents = None if fetch.buffer.depth else (_contents(fetch), ready.get(fetch.source.buffer))
            if contents in fetched and memory.merge(fetched[contents], fetch.buffer):
                aliases[fetch.buffer] = fetched[contents]
                continue
            if contents:
                fetched[contents] = fetch.buffer
            queue, reach = _EARLY[fetch.queue]
            start = memory.start_early(
                fetch.buffer, max(at - reach, latest[fetch.queue], ready.get(fetch.source.buffer, 0))
            )
            if start < at:
                early[start].append(replace(fetch, queue=queue))
                latest[fetch.queue] = start
            else:
                starts[at].append(fetch)
        end = at
        if block.last:
            store = next(each for each in walk(block.main) if isinstance(each, Store))
            is_needed_next = at + 1 in boundaries or store.target.buffer in memory.touched[at + 1]
            end += not is_needed_next and memory.end_late([store.buffer, store.target.buffer], at + 1)
            ends[end].append(block.last)
        ready |= dict.fromkeys(_written(block), end + 1)
    ordered = [(*starts[at], *early[at], *block.main, *ends[at]) for at, block in enumerate(blocks)]
    return Schedule(tuple(tuple(chain(*ordered[first:end])) for first, end in sections), memory.lifetimes, aliases)


def _contents(fetch: Fetch) -> Hashable:
    """Equal for fetches that leave the same bytes on the same cores, however their factors are numbered."""
    split = fetch.split

    def part(factor: int) -> Hashable:
        return split.tile[factor], tuple((axis.side, axis.stride) for axis in split.axes_of(factor))

    indexes = tuple((i.dims, i.offset, tuple((c, part(f)) for f, c in i.terms)) for i in fetch.access.indexes)
    return fetch.source, split.grid, indexes, fetch.access.fill


def _written(block: Block) -> list[Buffer]:
    targets = (getattr(each, "target", None) or getattr(each, "result", None) for each in walk(block.main))
    return [target.buffer for target in targets if target]


class _Occupancy:
    """The SRAM in use during each block."""

    def __init__(self, blocks: Sequence[Block], lasting: Collection[Buffer], limit: float) -> None:
        self.touched = [dict.fromkeys(b for each in walk((*k.first, *k.main)) for b in buffers(each)) for k in blocks]
        self.lifetimes = dict.fromkeys(lasting, (-1, len(blocks)))
        for at, touched in enumerate(self.touched):
            for buffer in touched:
                first, last = self.lifetimes.get(buffer, (at, at))
                self.lifetimes[buffer] = (first, max(last, at))
        self._free = np.full(len(blocks), limit, float)
        for buffer, (first, last) in self.lifetimes.items():
            self._free[max(first, 0) : last + 1] -= _sram_bytes(buffer)

    def merge(self, held: Buffer, twin: Buffer) -> bool:
        """Keeps `held` until `twin` is needed, in its place, if there is room."""
        (first, last), (at, _) = self.lifetimes[held], self.lifetimes[twin]
        if (self._free[last + 1 : at] < held.bytes).any():
            return False
        self._free[last + 1 : at] -= held.bytes
        self.lifetimes[held] = (first, at)
        del self.lifetimes[twin]
        return True

    def start_early(self, buffer: Buffer, earliest: int) -> int:
        first, last = self.lifetimes[buffer]
        while first > earliest and self._free[first - 1] >= buffer.bytes:
            first -= 1
            self._free[first] -= buffer.bytes
        self.lifetimes[buffer] = (first, last)
        return first

    def end_late(self, held: Sequence[Buffer], at: int) -> bool:
        ending: Mapping[Buffer, int] = {b: self.lifetimes[b][0] for b in held if self.lifetimes[b][1] < at}
        needed = sum(map(_sram_bytes, ending))
        if needed > self._free[at]:
            return False
        self._free[at] -= needed
        self.lifetimes |= {buffer: (first, at) for buffer, first in ending.items()}
        return True


def _sram_bytes(buffer: Buffer) -> int:
    return buffer.bytes if buffer.space == "sram" else 0
