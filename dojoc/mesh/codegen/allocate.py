"""Gives buffers their addresses."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dojoc.mesh.codegen.lower import Block
from dojort.mesh.instructions import Buffer, Compute, Fetch, Loop, Shards, Store, View

T = TypeVar("T")
# The first and last block that each buffer is needed in. One that holds its address throughout starts at -1.
Lifetimes = Mapping[Buffer, tuple[int, int]]

_LATER = 2**60  # Than any address


def lifetimes_of(blocks: Sequence[Block], lasting: Collection[Buffer]) -> Lifetimes:
    lifetimes = dict.fromkeys(lasting, (-1, len(blocks)))
    for at, block in enumerate(blocks):
        for buffer in block.touched:
            first, last = lifetimes.get(buffer, (at, at))
            lifetimes[buffer] = (first, max(last, at))
    return lifetimes


def allocate(lifetimes: Lifetimes, capacity: int, growing: Collection[Buffer] = ()) -> tuple[dict[Buffer, int], int]:
    """Addresses in one memory, and the bytes that they span, which may be more than `capacity`.

    Buffers whose lifetimes are `growing` lie above the others if they can, where less is in their way.
    """
    layered = _stacked(lifetimes, growing)
    return layered if layered[1] <= capacity or not growing else _stacked(lifetimes, ())


def _stacked(lifetimes: Lifetimes, on_top: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Fills memory from the bottom: next comes the buffer that can lie lowest, and of those the most bytes x time."""
    addresses, base = {}, 0
    for buffer in (buffer for buffer, (first, _) in lifetimes.items() if first < 0):
        addresses[buffer], base = base, base + buffer.bytes
    passing = [buffer for buffer in lifetimes if buffer not in addresses]
    passing.sort(key=lambda buffer: (lifetimes[buffer][0] - lifetimes[buffer][1] - 1) * buffer.bytes)
    firsts, lasts = np.array([lifetimes[buffer] for buffer in passing], np.int64).reshape(-1, 2).T
    floors = np.full(len(passing), base)
    delays = np.array([_LATER * (buffer in on_top) for buffer in passing], np.int64)
    for _ in passing:
        at = (floors + delays).argmin()
        addresses[passing[at]], delays[at] = int(floors[at]), 2 * _LATER
        beside = (firsts <= lasts[at]) & (lasts >= firsts[at])
        np.maximum(floors, floors[at] + passing[at].bytes, out=floors, where=beside)
    return addresses, max((address + buffer.bytes for buffer, address in addresses.items()), default=0)


_HOLDERS = {
    Shards: ("buffer",),
    View: ("buffer",),
    Fetch: ("source", "buffer", "indices"),
    Store: ("buffer", "target"),
    Compute: ("operands", "result", "scratch"),
    Loop: ("body",),
}


def relocate(item: T, placed: Mapping[Buffer, Buffer]) -> T:
    """`item` (an instruction, a part of one, or a tuple of either) with every buffer in it replaced."""
    if isinstance(item, Buffer):
        return placed[item]  # type: ignore[return-value]
    if isinstance(item, tuple):
        return tuple(relocate(each, placed) for each in item)  # type: ignore[return-value]
    changes = {name: relocate(getattr(item, name), placed) for name in _HOLDERS.get(type(item), ())}
    return replace(item, **changes) if changes else item  # type: ignore[type-var]
