"""Walks a section's instructions and keeps their time.

The cores run one stream on equal tiles, and a wait ends when the whole transfer has arrived, so one clock (that of the
slowest core) serves them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import isclose

from dojort.machine.mesh import Fabric, Mesh
from dojort.machine.model import Machine
from dojort.program.instructions import Compute, Fetch, Instruction, Loop, Store, Wait, iteration_number
from dojort.timing.compute import ComputeCost, compute_cost
from dojort.timing.network import Demand, Network, demand_of

# A loop that has not settled by now is extrapolated from its latest iteration.
_MOST_ITERATIONS = 24


@dataclass(frozen=True)
class SectionTime:
    seconds: float
    dram_bytes: float
    noc_bytes: float
    joules: float
    spent: dict[tuple[int, str], float]  # Seconds by (origin, the resource that limited it)


# Seconds by limit, and the counts
Tally = dict[str, float]
_COUNTS = ("dram_bytes", "noc_bytes", "joules")


def _add(total: Tally, part: Tally, times: int = 1) -> None:
    for key, amount in part.items():
        total[key] = total.get(key, 0.0) + float(amount) * times


def _seconds(tally: Tally) -> float:
    return sum(amount for key, amount in tally.items() if key not in _COUNTS)


class Clock:
    """Of one band."""

    def __init__(self, machine: Machine, mesh: Mesh) -> None:
        self._fabric = Fabric(machine, mesh)
        self._network = Network()
        self._costs: dict[int, ComputeCost] = {}
        self._demands: dict[Hashable, Demand] = {}

    def time(self, section: Sequence[Instruction]) -> SectionTime:
        self._costs.clear()
        spent: dict[tuple[int, str], float] = defaultdict(float)
        counts: dict[str, float] = dict.fromkeys(_COUNTS, 0.0)
        for instruction in section:
            for key, amount in self._run(instruction, ()).items():
                if key in counts:
                    counts[key] += float(amount)
                else:
                    spent[instruction.origin, key] += float(amount)
        return SectionTime(sum(spent.values()), spent=dict(spent), **counts)

    def _run(self, instruction: Instruction, counters: tuple[int, ...]) -> Tally:
        match instruction:
            case Loop():
                return self._loop(instruction, counters)
            case Compute():
                if id(instruction) not in self._costs:
                    self._costs[id(instruction)] = compute_cost(instruction, self._fabric.machine)
                cost = self._costs[id(instruction)]
                self._network.advance(cost.seconds)
                return {cost.limit: cost.seconds, "joules": cost.joules}
            case Wait():
                tally: Tally = {}
                for limit, seconds in self._network.wait(instruction.tag):
                    _add(tally, {limit: seconds})
                return tally
            case Fetch(ahead=True, split=split, buffer=buffer):
                if iteration_number(split, counters, buffer.depth) + 1 == split.iterations(buffer.depth):
                    return {}
        demand = self._demand(instruction)
        self._network.start(demand, instruction.queue, instruction.tag)
        return {count: getattr(demand, count) for count in _COUNTS}

    def _loop(self, loop: Loop, counters: tuple[int, ...]) -> Tally:
        """Runs iterations until two in a row are alike, counts the second for the rest, and runs the final one."""
        total: Tally = {}
        counter, before = 0, (-1.0, -1.0)
        while counter < loop.trips:
            iteration: Tally = {}
            for instruction in loop.body:
                _add(iteration, self._run(instruction, (*counters, counter)))
            seconds, backlog = _seconds(iteration), self._network.backlog()
            steady = isclose(seconds, before[0], rel_tol=1e-4) and abs(backlog - before[1]) <= 1e-4 * seconds
            times = max(loop.trips - 1 - counter, 1) if steady or counter >= _MOST_ITERATIONS else 1
            _add(total, iteration, times)
            counter, before = counter + times, (seconds, backlog)
        return total

    def _demand(self, transfer: Fetch | Store) -> Demand:
        """Identical layers differ only in addresses, so they share one."""
        if isinstance(transfer, Fetch):
            home, detail = transfer.source, (transfer.access, *(view.access for view in transfer.indices))
        else:
            home, detail = transfer.target, (transfer.combine,)  # type: ignore[assignment]
        key = (home.layout, home.buffer.space, home.buffer.dtype, transfer.buffer.dtype, transfer.split, detail)
        if key not in self._demands:
            self._demands[key] = demand_of(transfer, self._fabric)
        return self._demands[key]
