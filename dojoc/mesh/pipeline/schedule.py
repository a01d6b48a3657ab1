"""The order in which stages run their sections, and the ring sizes that this order needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from itertools import groupby

import numpy as np

from dojoc.mesh.pipeline.phases import Turn
from dojoc.mesh.pipeline.pipeline import Run
from dojort.dtypes import Array

Section = tuple[int, int]  # (stage, its section)


def running_order(turns: Sequence[Turn], stages_after: int, microbatches: int) -> tuple[Run, ...]:
    """For one stage, whose sections have `turns`. One forward, one backward (1F1B), once the pipeline is full."""
    runs: list[Run] = []
    for phase, group in groupby(range(len(turns)), key=lambda section: turns[section][0]):

        def moment(run: Run) -> tuple[int, int, int]:
            sweep = turns[run[0]][1]
            return sweep // 2, run[1] + stages_after * (sweep % 2), sweep

        count = microbatches if phase % 2 else 1
        runs += sorted(((section, microbatch) for section in group for microbatch in range(count)), key=moment)
    return tuple(runs)


class Precedence:
    """Which runs are sure to have ended when another starts, however fast each stage goes (vector clocks)."""

    def __init__(self, schedule: Sequence[Sequence[Run]], senders: Mapping[Section, Set[Section]]) -> None:
        self._places: dict[Section, list[int]] = {}
        for stage, runs in enumerate(schedule):
            for place, (section, _) in enumerate(runs):
                self._places.setdefault((stage, section), []).append(place)
        # Per stage and run: how many runs of each stage have ended once it has
        self._ended: list[Array] = [np.zeros((len(runs), len(schedule)), np.int32) for runs in schedule]
        self._rings: dict[tuple[Section, Section], int] = {}
        done = [0] * len(schedule)
        while waiting := [stage for stage, runs in enumerate(schedule) if done[stage] < len(runs)]:
            before = sum(done)
            for stage in waiting:
                for place in range(done[stage], len(schedule[stage])):
                    section, microbatch = schedule[stage][place]
                    sends = [self._send(sender, microbatch) for sender in senders.get((stage, section), ())]
                    if any(done[source] <= at for source, at in sends):
                        break
                    clock = self._ended[stage][place]
                    for source, at in [*sends, (stage, place - 1)] if place else sends:
                        np.maximum(clock, self._ended[source][at], out=clock)
                    clock[stage] = done[stage] = place + 1
            assert sum(done) > before, "the schedule deadlocks"

    def _send(self, sender: Section, microbatch: int) -> tuple[int, int]:
        places = self._places[sender]
        return sender[0], places[min(microbatch, len(places) - 1)]

    def ring(self, writer: Section, reader: Section) -> int:
        """The fewest slots with which no write can land on a microbatch that is still to be read."""
        if (writer, reader) not in self._rings:
            ended = self._ended[writer[0]][self._places[writer], reader[0]]
            first_safe = np.searchsorted(ended, self._places[reader], side="right")
            self._rings[writer, reader] = max(int((first_safe - np.arange(len(first_safe))).max()), 1)
        return self._rings[writer, reader]
