"""What lies between two endpoints: a delay and random losses. Times are whole picoseconds, so that they add exactly."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, log, log1p
from random import Random

from dojort.ingest.constants import LATENCY_SECONDS, TIMEOUT_ROUND_TRIPS, WINDOW_PACKETS

TICKS_PER_SECOND = 10**12


@dataclass(frozen=True)
class Wire:
    slot: int  # From one packet that the host sends to the next
    latency: int = round(LATENCY_SECONDS * TICKS_PER_SECOND)
    window: int = WINDOW_PACKETS

    @property
    def round_trip(self) -> int:
        return self.slot + 2 * self.latency

    @property
    def timeout(self) -> int:
        return TIMEOUT_ROUND_TRIPS * self.round_trip


class Losses:
    """Drops each packet in one direction with the same chance. It draws the gaps, so a run costs one number."""

    def __init__(self, rate: float, seed: str) -> None:
        self._rate, self._random = rate, Random(seed)
        self.clear = self._gap()  # How many get through before the next loss

    def carries(self, packets: int = 1) -> bool:
        """Whether all of the next `packets` arrive."""
        self.clear -= packets
        arrived = self.clear >= 0
        while self.clear < 0:
            self.clear += 1 + self._gap()
        return arrived

    def _gap(self) -> int:
        gap = log(1 - self._random.random()) / log1p(-self._rate) if self._rate else inf
        return int(min(gap, 1e30))
