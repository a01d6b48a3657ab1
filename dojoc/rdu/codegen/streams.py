"""Sizes buffers, from a schedule in which every node takes one unit of time and fires at an even pace.

Any pipeline with these sizes can follow that schedule, so it cannot deadlock, and left to itself it is no slower.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dojoc.search import tuning
from dojort.rdu.tiles import Needs


class Dependence:
    """Of a reader on the tiles of one stream, between nodes that fire so many times."""

    def __init__(self, needs: Needs, element_bytes: int, source_firings: int, reader_firings: int) -> None:
        self._needs, self._reader_firings = needs, reader_firings
        tiles = len(needs.elements)
        self._filled = np.append(0, needs.elements.cumsum()) * element_bytes
        self._begun = np.arange(1, tiles + 1) / tiles - 1 / source_firings
        self.elements, self.bytes, self.is_one_tile = int(needs.elements.sum()), int(self._filled[-1]), tiles == 1
        # The share of the source's work before the reader can start and then keep going, and of the reader's after it
        self.lead = max(float(((needs.last + 1) / tiles - np.arange(reader_firings) / reader_firings).max()), 0.0)
        self.tail = 1 - int(np.searchsorted(needs.last, needs.last[-1])) / reader_firings
        # The reader needs most of the source before it starts, and so waits for all that holds the source back too.
        self.is_barrier = source_firings > 1 and bool(needs.last[0] + 1 > max(tuning.BARRIER_SHARE * tiles, tiles > 1))
        self.gap = self.lead + tuning.SLACK_TILES / max(source_firings, reader_firings)

    def room(self, gap: float) -> int:
        """The bytes that its buffer needs if the reader starts `gap` after the source."""
        if self.is_one_tile:
            return self.bytes
        ended = np.floor((self._begun - gap) * self._reader_firings).astype(int).clip(0, self._reader_firings)
        gone = np.minimum(self._needs.kept[ended], np.arange(len(ended)))
        return int((self._filled[1:] - self._filled[gone]).max())

    @cached_property
    def refills(self) -> float:
        """How often its least buffer is filled. A halo takes room, but is not under way."""
        firings = min(len(self._needs.elements), self._reader_firings)
        is_whole = self.least_room >= self.bytes
        return 1.0 if is_whole else max(self.bytes / max(self.least_room, 1), firings / tuning.TILES_UNDER_WAY)

    @cached_property
    def least_room(self) -> int:
        return self.room(self.gap)
