"""How much room a graph gives its experts: how many blocks of rows, how long, and in how many pools.

A *pool* is a run of samples whose tokens are routed together and with no others, so a batch can be split between pools.
A machine would skip the blocks that stay empty, so a graph that is only to be timed has just those of a stated load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import ceil
from typing import NamedTuple

_BALANCED_ROWS = 256  # Multiplying so many takes an accelerator about as long as reading the matrix.
_UNHIDDEN = 0.25  # Of the shorter of those two times
_WORTH_POOLS = 1.03  # The experts' time that a batch which can be split is worth, over that of one pool
_ASSUMED = ContextVar[tuple[float | None, Callable[[], int], list[str]]]("load")
_STATED_LOAD = "The expert load is taken to be {:g}: the busiest expert's tokens over the mean. --expert-load sets it."
_ANY_LOAD = (
    "The experts have room for any load, so that no token is dropped, which up to doubles their time. "
    "--no-weights times them at the load that --expert-load gives."
)


class Room(NamedTuple):
    pools: int
    blocks: int  # In each pool
    length: int
    is_whole: bool  # Whether each expert has one block in each pool, so that no matrix is looked up

    @property
    def cost(self) -> float:
        """In reads of a matrix. Longer blocks read fewer, and multiply more padding."""
        sharing = self.pools if self.is_whole else 1
        shorter, longer = sorted((1, sharing * self.length / _BALANCED_ROWS))
        return self.pools // sharing * self.blocks * (longer + _UNHIDDEN * shorter)


@contextmanager
def assuming_load(load: float | None, parts: Callable[[], int] = lambda: 1) -> Iterator[list[str]]:
    """`load` is the busiest expert's rows over the mean, or None for any. The batch must split into so many `parts`.

    Gives the notes that say what came of it.
    """
    token = _ASSUMED.set((load, parts, notes := list[str]()))
    try:
        yield notes
    finally:
        _ASSUMED.reset(token)


def room_for(rows: int, experts: int, samples: int = 1) -> Room:
    """With as many pools as cost next to nothing. A batch that its parts do not divide needs one for each sample."""
    load, parts, notes = _ASSUMED.get((None, lambda: 1, []))
    notes[:] = [_ANY_LOAD if load is None else _STATED_LOAD.format(load)]
    fewest = parts()
    counts = [count for count in range(fewest, samples, fewest) if samples % count == 0]
    rooms = [_room(count, rows // count, experts, load) for count in (samples, *reversed(counts))]
    least = min(room.cost for room in rooms)
    return next(room for room in rooms if room.cost <= _WORTH_POOLS * least)


def _room(pools: int, rows: int, experts: int, load: float | None) -> Room:
    def of_length(length: int) -> Room:
        return Room(pools, min(rows, (rows + experts * (length - 1)) // length), length, False)

    if load is None:
        rooms = [*(of_length(1 << power) for power in range(rows.bit_length())), Room(pools, experts, rows, True)]
        return min(rooms, key=lambda room: room.cost)
    return Room(pools, experts, min(ceil(load * rows / experts), rows), True) if rows >= experts else of_length(1)
