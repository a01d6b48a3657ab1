"""What is due to happen in a replay."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import count
from math import inf


class Agenda:
    """Times are in cycles. Actions that are due together happen in the order in which they were added."""

    def __init__(self) -> None:
        self.now = 0.0
        self._actions: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._serial = count()

    @property
    def due(self) -> float:
        return self._actions[0][0] if self._actions else inf

    def at(self, cycle: float, action: Callable[..., None], *arguments: object) -> None:
        # Rounding keeps ties as ties, whichever way each time was summed.
        heapq.heappush(self._actions, ((cycle * 2**20 + 0.5) // 1 / 2**20, next(self._serial), action, arguments))

    def do_next(self) -> None:
        self.now, _, action, arguments = heapq.heappop(self._actions)
        action(*arguments)
