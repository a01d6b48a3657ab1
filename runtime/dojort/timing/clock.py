"""Walks a section's instructions and keeps their time.

The cores run one stream on equal tiles, and a wait ends when the whole transfer has arrived, so one clock (that of the
slowest core) serves them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose

from dojort.program.instructions import Compute, Fetch, Instruction, Loop, Wait, iteration_number
from dojort.timing.compute import ComputeCost
from dojort.timing.costs import Costs
from dojort.timing.network import Demand, Network

# A loop that has not settled by now is extrapolated from its latest iteration.
_MOST_ITERATIONS = 24


@dataclass(frozen=True)
class SectionTime:
    seconds: float
    dram_bytes: float
    noc_bytes: float
    joules: dict[str, float]  # By unit
    spent: dict[tuple[int, str], float]  # Seconds by (origin, the resource that limited it)


# Seconds by limit, and how often each cost was paid
Tally = dict[str | ComputeCost | Demand, float]


def _add(total: Tally, part: Tally, times: int = 1) -> None:
    for key, amount in part.items():
        total[key] = total.get(key, 0.0) + amount * times


def seconds_of(tally: Tally) -> float:
    return sum(amount for key, amount in tally.items() if isinstance(key, str))


class Clock:
    """Of one band."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.network = Network()

    def time(self, section: Sequence[Instruction]) -> SectionTime:
        spent: dict[tuple[int, str], float] = defaultdict(float)
        joules: dict[str, float] = defaultdict(float)
        dram_bytes = noc_bytes = 0.0
        for instruction in section:
            for key, amount in self.run(instruction).items():
                if isinstance(key, str):
                    spent[instruction.origin, key] += float(amount)
                    continue
                for unit, each in key.joules.items():
                    joules[unit] += float(each) * amount
                if isinstance(key, Demand):
                    dram_bytes += float(key.dram_bytes) * amount
                    noc_bytes += float(key.noc_bytes) * amount
        return SectionTime(sum(spent.values()), dram_bytes, noc_bytes, dict(joules), dict(spent))

    def run(self, instruction: Instruction, counters: tuple[int, ...] = ()) -> Tally:
        match instruction:
            case Loop():
                return self._loop(instruction, counters)
            case Compute():
                cost = self.costs.compute(instruction)
                self.network.advance(cost.seconds)
                return {cost.limit: cost.seconds, cost: 1}
            case Wait():
                tally: Tally = {}
                for limit, seconds in self.network.wait(instruction.tag):
                    tally[limit] = tally.get(limit, 0.0) + seconds
                return tally
            case Fetch(ahead=True, split=split, buffer=buffer):
                if iteration_number(split, counters, buffer.depth) + 1 == split.iterations(buffer.depth):
                    return {}
        demand = self.costs.demand(instruction)
        self.network.start(demand, instruction.queue, instruction.tag)
        return {demand: 1}

    def _loop(self, loop: Loop, counters: tuple[int, ...]) -> Tally:
        """Runs iterations until two in a row are alike, counts the second for the rest, and runs the final one.

        Transfers from before the loop go on meanwhile, and the iteration in which one of them ends is run too.
        """
        total: Tally = {}
        counter, walked, before = 0, 0, (-1.0, -1.0)
        older = self.network.backlog()
        while counter < loop.trips:
            iteration = self._iteration(loop, (*counters, counter))
            seconds, left = seconds_of(iteration), self.network.backlog()
            progress = {job: had - left[job] for job, had in older.items() if job in left}
            backlog = sum(amount for job, amount in left.items() if job not in older)
            steady = isclose(seconds, before[0], rel_tol=1e-4) and abs(backlog - before[1]) <= 1e-4 * seconds
            times, walked = 1, walked + 1
            if len(progress) < len(older):
                walked = 0
            elif steady or walked > _MOST_ITERATIONS:
                lasts = (left[job] / step for job, step in progress.items() if step > 0)
                times = max(int(min([loop.trips - 1 - counter, *lasts])), 1)
            self._repeat(total, iteration, times)
            for job, step in progress.items():
                job.remaining -= (times - 1) * step
            older = {job: job.remaining for job in progress}
            counter, before = counter + times, (seconds, backlog)
        return total

    def _iteration(self, loop: Loop, counters: tuple[int, ...]) -> Tally:
        iteration: Tally = {}
        for instruction in loop.body:
            _add(iteration, self.run(instruction, counters))
        return iteration

    def _repeat(self, total: Tally, iteration: Tally, times: int) -> None:
        """The iteration that has just run stands for so many."""
        _add(total, iteration, times)
