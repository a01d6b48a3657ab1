"""Gives buffers their addresses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from dojoc.backend.lower import Block
from dojort.program.instructions import Buffer, Compute, Fetch, Loop, Shards, Store, View

T = TypeVar("T")
# The first and last block that each buffer is needed in. One that holds its address throughout starts at -1.
Lifetimes = Mapping[Buffer, tuple[int, int]]


def lifetimes_of(blocks: Sequence[Block], lasting: Collection[Buffer]) -> Lifetimes:
    lifetimes = dict.fromkeys(lasting, (-1, len(blocks)))
    for at, block in enumerate(blocks):
        for buffer in block.touched:
            first, last = lifetimes.get(buffer, (at, at))
            lifetimes[buffer] = (first, max(last, at))
    return lifetimes


def allocate(lifetimes: Lifetimes, capacity: int, growing: Collection[Buffer] = ()) -> tuple[dict[Buffer, int], int]:
    """Addresses in one memory, and the bytes that they span, which may be more than `capacity`.

    Buffers whose lifetimes are `growing` lie above the others if they can, where less is in their way. Otherwise,
    largest first packs most graphs best. Training's lifetimes nest like a stack, which longest first suits.
    """
    orders: list[Callable[[Buffer], Any]] = [
        lambda buffer: (buffer in growing, -buffer.bytes),
        lambda buffer: -buffer.bytes,
        lambda buffer: (lifetimes[buffer][0] - lifetimes[buffer][1], -buffer.bytes),
    ]
    packings = []
    for order in orders[not growing :]:
        packings.append(_best_fit(lifetimes, order))
        if packings[-1][1] <= capacity:
            break
    return min(packings, key=lambda packing: packing[1])


def _best_fit(lifetimes: Lifetimes, order: Callable[[Buffer], Any]) -> tuple[dict[Buffer, int], int]:
    """What lives from the start is stacked at the bottom. The rest take the tightest gap among their contemporaries."""
    addresses, base = {}, 0
    for buffer in (buffer for buffer, (first, _) in lifetimes.items() if first < 0):
        addresses[buffer], base = base, base + buffer.bytes
    passing = sorted((buffer for buffer in lifetimes if buffer not in addresses), key=order)
    firsts, lasts = np.array([lifetimes[buffer] for buffer in passing], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(passing)), np.int64)
    for at, buffer in enumerate(passing):
        beside = np.flatnonzero((firsts[:at] <= lasts[at]) & (lasts[:at] >= firsts[at]))
        beside = beside[np.argsort(starts[beside])]
        gap_starts = np.maximum.accumulate(np.append(base, ends[beside]))
        gaps = np.append(starts[beside] - gap_starts[:-1], np.iinfo(np.int64).max - 1)
        starts[at] = gap_starts[np.where(gaps >= buffer.bytes, gaps, np.iinfo(np.int64).max).argmin()]
        ends[at] = starts[at] + buffer.bytes
    return addresses | dict(zip(passing, starts.tolist())), int(ends.max(initial=base))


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
