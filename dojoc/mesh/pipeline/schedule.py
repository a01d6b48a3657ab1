"""The order in which stages run their sections, and the ring sizes that this order needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from dojoc.mesh.pipeline.phases import Turn
from dojoc.plan.crossing import SectionRun
from dojoc.schedules import PLAINEST, SCHEDULES

Section = tuple[int, int]  # (stage, its section)


@dataclass(frozen=True)
class Pipeline:
    """The model is cut into `stages * interleave` chunks, which are dealt to the stages in turn."""

    stages: int = 1
    microbatches: int = 1
    interleave: int = 1
    schedule: str = PLAINEST

    @property
    def chunks(self) -> int:
        return self.stages * self.interleave

    @property
    def defers_weight_gradients(self) -> bool:
        return SCHEDULES[self.schedule].defers_weight_gradients

    def order(self, turns: Sequence[Turn]) -> tuple[SectionRun, ...]:
        """For one stage, whose sections have `turns`. Micro-batches take each chunk in groups of `stages`."""
        places = [
            microbatch + microbatch // self.stages * (self.chunks - self.stages)
            for microbatch in range(self.microbatches)
        ]
        keys = []
        for section, turn in enumerate(turns):
            phase, lap, lag = turn.phase, turn.sweep // 2, self._lag(turn)
            if turn.is_per_microbatch:
                keys += [(phase, lap, place + lag, section, at) for at, place in enumerate(places)]
            else:
                keys.append((phase, 0, 0, section, 0))
        return tuple(key[-2:] for key in sorted(keys))

    def in_flight(self, chunk: int) -> int:
        """The most micro-batches between a chunk's forward pass and its backward pass."""
        lag = self._lag(Turn(1, 1, self.defers_weight_gradients, chunk)) - self._lag(Turn(1, 0, False, chunk))
        groups, rest = divmod(lag, self.chunks)
        return min(groups * self.stages + min(rest + 1, self.stages), self.microbatches)

    def _lag(self, turn: Turn) -> int:
        visit, stage = divmod(turn.chunk, self.stages)
        visits_before = 2 * (self.interleave - 1) - visit if turn.is_backward else visit
        lag = SCHEDULES[self.schedule].lag(turn.is_backward, turn.is_deferred, stage, self.stages - 1 - stage)
        return visits_before * self.stages + lag


class Lockstep:
    """The step as it goes if every run takes one tick. Rings that suffice for it cannot deadlock at any other pace."""

    def __init__(self, schedule: Sequence[Sequence[SectionRun]], senders: Mapping[Section, Set[Section]]) -> None:
        self._ticks: dict[Section, list[int]] = defaultdict(list)
        self._rings: dict[tuple[Section, Section], int] = {}
        runs = np.zeros((len(schedule), 1 + max((s for own in schedule for s, _ in own), default=0)), int)
        for stage, own in enumerate(schedule):
            np.add.at(runs[stage], [section for section, _ in own], 1)
        awaited = {r: [(self._ticks[each], int(runs[each]) - 1) for each in own] for r, own in senders.items()}
        done, clocks = [0] * len(schedule), [0] * len(schedule)
        while waiting := [stage for stage, own in enumerate(schedule) if done[stage] < len(own)]:
            before = sum(done)
            for stage in waiting:
                for place in range(done[stage], len(schedule[stage])):
                    section, microbatch = schedule[stage][place]
                    sends = [(ticks, min(microbatch, last)) for ticks, last in awaited.get((stage, section), ())]
                    if any(len(ticks) <= at for ticks, at in sends):
                        break
                    clocks[stage] = max([clocks[stage], *(ticks[at] for ticks, at in sends)]) + 1
                    self._ticks[stage, section].append(clocks[stage])
                    done[stage] += 1
            assert sum(done) > before, "the schedule deadlocks"

    def ring(self, writer: Section, reader: Section) -> int:
        """The most micro-batches that are written and not yet read. Between stages, one lands while one is read."""
        if (writer, reader) not in self._rings:
            written = np.searchsorted(self._ticks[writer], self._ticks[reader], side="right")
            least = 1 if writer[0] == reader[0] else min(2, len(written))
            self._rings[writer, reader] = max(int((written - np.arange(len(written))).max()), least)
        return self._rings[writer, reader]
