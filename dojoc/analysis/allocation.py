"""Gives addresses in one memory to buffers whose lifetimes are known."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)

# The first and last moment at which a buffer is needed. One that holds its address throughout starts at -1.
Lifetime = tuple[int, int]

_LATER = 2**60  # Than any address


def allocate(
    lifetimes: Mapping[K, Lifetime],
    sizes: Mapping[K, int],
    capacity: int,
    growing: Collection[K] = (),
    ties: Iterable[Sequence[K]] = (),
) -> tuple[dict[K, int], int]:
    """The addresses, and the bytes that they span, which may be more than `capacity`.

    Buffers whose lifetimes are `growing` lie above the others if they can, where less is in their way. Those in one of
    the `ties` have one size, never live together, and get one address.
    """
    leaders = {member: tie[0] for tie in ties for member in tie}
    layered = _stacked(lifetimes, sizes, leaders, growing)
    return layered if layered[1] <= capacity or not growing else _stacked(lifetimes, sizes, leaders, ())


def _stacked(
    lifetimes: Mapping[K, Lifetime], sizes: Mapping[K, int], leaders: Mapping[K, K], on_top: Collection[K]
) -> tuple[dict[K, int], int]:
    """Fills memory from the bottom: next comes the buffer that can lie lowest, and of those the most bytes x time."""
    addresses, base = {}, 0
    groups: dict[K, list[K]] = {}
    for buffer, (first, _) in lifetimes.items():
        if first < 0:
            addresses[buffer], base = base, base + sizes[buffer]
        else:
            groups.setdefault(leaders.get(buffer, buffer), []).append(buffer)
    order = sorted(groups.values(), key=lambda g: sum((lifetimes[b][0] - lifetimes[b][1] - 1) * sizes[b] for b in g))
    rows = [(number, *lifetimes[buffer]) for number, group in enumerate(order) for buffer in group]
    owners, firsts, lasts = np.array(rows, np.int64).reshape(-1, 3).T.copy()
    floors = np.full(len(order), base)
    delays = np.array([_LATER * (group[0] in on_top) for group in order], np.int64)
    for _ in order:
        at = (floors + delays).argmin()
        address, delays[at] = int(floors[at]), 2 * _LATER
        for buffer in order[at]:
            addresses[buffer], (first, last) = address, lifetimes[buffer]
            beside = owners[(firsts <= last) & (lasts >= first)]
            floors[beside] = np.maximum(floors[beside], address + sizes[buffer])
    return addresses, max((address + sizes[buffer] for buffer, address in addresses.items()), default=0)
