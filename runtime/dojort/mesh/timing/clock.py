"""Walks a section's instructions and keeps their time.

The cores run one stream on equal tiles, and a wait ends when the whole transfer has arrived, so one clock (that of the
slowest core) serves them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from math import isclose, prod
from operator import mul

from dojort.mesh.instructions import (
    LAUNCH,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Loop,
    Ready,
    Repeat,
    Statement,
    Store,
    Wait,
)
from dojort.mesh.timing.compute import ComputeCost
from dojort.mesh.timing.costs import Costs
from dojort.mesh.timing.demand import Demand
from dojort.mesh.timing.network import Network, State
from dojort.mesh.timing.stalls import Stop, Stretch, stops_of
from dojort.mesh.turns import turn_of

# A loop that has not settled by now is extrapolated from its latest round.
_MOST_ROUNDS = 12
# Where a repeat reads another row in each turn, it is timed in so many stretches, each by its middle turn.
_ROWS_TIMED = 8


@dataclass(frozen=True)
class SectionTime:
    seconds: float
    dram_bytes: float
    noc_bytes: float
    joules: dict[str, float]  # By unit
    spent: dict[tuple[int, str], float]  # Seconds by (origin, the resource that limited it)
    stops: list[Stop]  # Its exchanges, and the transfers that a stall at one of them matters to
    busy: dict[str, float]  # By kind of resource: the most seconds for which its transfers keep one busy


# Seconds by limit, and how often each cost was paid
Tally = dict[str | ComputeCost | Demand, float]
# Runs an instruction at those counters of the loops around it, and adds to the tally.
Action = Callable[[tuple[int, ...], Tally], None]


def add(total: Tally, part: Tally, times: int = 1) -> None:
    for key, amount in part.items():
        total[key] = total.get(key, 0.0) + amount * times


def seconds_of(tally: Tally) -> float:
    return sum([amount for key, amount in tally.items() if isinstance(key, str)])


def _place_values(loops: Sequence[int]) -> list[int]:
    """For how many iterations of these nested loops a trip of each one counts."""
    return [prod(loops[level + 1 :]) for level in range(len(loops))]


def _alike_turns(repeat: Repeat) -> list[range]:
    """Addresses and constants cost nothing, but another row of a tensor may lie further away."""
    count = min(_ROWS_TIMED, repeat.turns) if repeat.accesses else 1
    return [range(*ends) for ends in pairwise(part * repeat.turns // count for part in range(count + 1))]


def as_timed(section: Sequence[Statement]) -> Iterator[Instruction]:
    """Unrolled, with each turn reading the rows by which the clock prices it."""
    for each in section:
        if isinstance(each, Repeat):
            for turns in _alike_turns(each):
                yield from chain(*(turn_of(each, turn, turns[len(turns) // 2]) for turn in turns))
        else:
            yield each


class Clock:
    """Walks one region's instructions, and gives their time."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        # The semaphores of a tag are 2 x tag, and the next for odd iterations.
        self.network = Network[int](sum(float(arrivals[-1]) for arrivals in costs.fabric.arrival_seconds))
        self._walked: dict[Hashable, tuple[Tally, State]] = {}

    def time(self, section: Sequence[Statement]) -> SectionTime:
        """If no exchange holds it up."""
        spent: dict[tuple[int, str], float] = defaultdict(float)
        paid: dict[ComputeCost | Demand, float] = defaultdict(float)
        stretches: list[Stretch] = []
        self.network.hold_edge()
        for statement in section:
            for tally, origins in self._tallies(statement, stretches):
                for key, amount in tally.items():
                    if not isinstance(key, str):
                        paid[key] += amount * len(origins)
                    elif amount:
                        for origin in origins:
                            spent[origin, key] += float(amount)
        joules: dict[str, float] = defaultdict(float)
        for cost, times in paid.items():
            for unit, each in cost.joules.items():
                joules[unit] += float(each) * times
        demands = [(cost, times) for cost, times in paid.items() if isinstance(cost, Demand)]
        dram_bytes = sum(float(demand.dram_bytes) * times for demand, times in demands)
        noc_bytes = sum(float(demand.noc_bytes) * times for demand, times in demands)
        busy: dict[str, float] = defaultdict(float)
        for demand, times in demands:
            for kind, seconds in {
                use.kind: use.longest for use in sorted(demand.uses, key=lambda u: u.longest)
            }.items():
                busy[kind] += seconds * times
        seconds = sum(spent.values())
        stops = stops_of(stretches, self.costs, seconds)
        return SectionTime(seconds, dram_bytes, noc_bytes, dict(joules), dict(spent), stops, dict(busy))

    def _tallies(self, statement: Statement, stretches: list[Stretch]) -> Iterator[tuple[Tally, Sequence[int]]]:
        """Each with the origins that it holds for. A repeat's turns are run until one is like the one before."""
        if not isinstance(statement, Repeat):
            yield (tally := self.run(statement)), (statement.origin,)
            stretches.append(([statement], [seconds_of(tally)], 1))
            return
        stride = statement.stride
        for turns in _alike_turns(statement):
            body, before = self.costs.body(statement, turns[len(turns) // 2]), -1.0
            for walked, turn in enumerate(turns):
                tallies = [self.run(instruction) for instruction in body]
                seconds = sum(durations := [*map(seconds_of, tallies)])
                is_steady = isclose(seconds, before, rel_tol=1e-9) or walked > _MOST_ROUNDS
                stop, before = turns.stop if is_steady else turn + 1, seconds
                for instruction, tally in zip(body, tallies):
                    yield tally, range(instruction.origin + turn * stride, instruction.origin + stop * stride, stride)
                stretches.append((body, durations, stop - turn))
                if is_steady:
                    break

    def run(self, instruction: Instruction) -> Tally:
        """Layers that are alike have loops that are alike. One that starts as another did is not walked again."""
        if not isinstance(instruction, Loop):
            return self._walk(instruction)
        numbers: dict[int, int] = {}
        key = self._form(instruction, numbers), self.network.state(numbers)
        if known := self._walked.get(key):
            self.network.restore(known[1], list(numbers))
        else:
            known = self._walked[key] = self._walk(instruction), self.network.state(numbers)
        return known[0]

    def _form(self, instruction: Instruction, numbers: dict[int, int]) -> Hashable:
        """All that its time depends on. Its semaphores are given the next `numbers`."""
        if isinstance(instruction, Loop):
            return instruction.trips, *[self._form(each, numbers) for each in instruction.body]
        if isinstance(instruction, Compute):
            return self.costs.compute(instruction)
        if isinstance(instruction, Exchange) or instruction.tag == LAUNCH:
            return instruction.kind
        number = numbers.setdefault(2 * instruction.tag, len(numbers))
        numbers.setdefault(2 * instruction.tag + 1, len(numbers))
        if isinstance(instruction, Wait):
            return instruction.kind, number, instruction.trips
        if isinstance(instruction, Ready):
            return instruction.kind, number
        is_ahead = isinstance(instruction, Fetch) and instruction.ahead
        return self.costs.demand(instruction), number, instruction.queue, instruction.buffer.depth, is_ahead

    def _walk(self, instruction: Instruction) -> Tally:
        tally: Tally = {}
        self._action(instruction)((), tally)
        return tally

    def _action(self, instruction: Instruction) -> Action:
        """What is the same in every iteration is looked up once."""
        network = self.network
        match instruction:
            case Wait(tag=tag) if tag != LAUNCH:
                return self._waiting(instruction)
            case Fetch() | Store():
                return self._starting(instruction)
            case Compute():
                cost = self.costs.compute(instruction)
                return self._spending(cost.seconds, {cost.limit: cost.seconds, cost: 1})
            case Loop():
                body = [self._action(each) for each in instruction.body]
                return lambda counters, tally: add(tally, self._loop(instruction.trips, body, counters))
            case Ready():
                return lambda *_: network.signal(2 * instruction.tag)
            case Exchange():  # The step's timeline plays these.
                return lambda *_: None
        core = self.costs.fabric.machine.core
        return self._spending(core.kernel_cycles / core.clock, {"latency": core.kernel_cycles / core.clock})

    def _spending(self, seconds: float, paid: Tally) -> Action:
        def spend(_counters: tuple[int, ...], tally: Tally) -> None:
            self.network.advance(seconds)
            add(tally, paid)

        return spend

    def _waiting(self, wait: Wait) -> Action:
        network, both, places = self.network, (2 * wait.tag, 2 * wait.tag + 1), _place_values(wait.trips)

        def block(counters: tuple[int, ...], tally: Tally) -> None:
            awaited = (both[sum(map(mul, places, counters)) % 2],) if places else both
            for limit, seconds in network.wait(awaited, both):
                tally[limit] = tally.get(limit, 0.0) + seconds

        return block

    def _starting(self, transfer: Fetch | Store) -> Action:
        network, demand = self.network, self.costs.demand(transfer)
        loops = [trips for _, trips in transfer.split.loops[: transfer.buffer.depth]]
        places, iterations, ahead = _place_values(loops), prod(loops), isinstance(transfer, Fetch) and transfer.ahead

        def start(counters: tuple[int, ...], tally: Tally) -> None:
            if (iteration := sum(map(mul, places, counters)) + ahead) != iterations:
                network.start(demand, transfer.queue, 2 * transfer.tag + iteration % 2)
                tally[demand] = tally.get(demand, 0.0) + 1
                if demand.copying:
                    network.advance(demand.copying)
                    tally["links"] = tally.get("links", 0.0) + demand.copying

        return start

    def _loop(self, count: int, body: Sequence[Action], counters: tuple[int, ...]) -> Tally:
        """Runs rounds until two in a row are alike, counts the second for the rest, and runs the final iteration.

        A round is an iteration in each slot, but for the first. Transfers from before the loop go on meanwhile, and the
        round in which one of them ends is run too.
        """
        total: Tally = {}
        counter, walked, before = 0, 0, (-1.0, -1.0)
        older = self.network.backlog()
        while counter < count:
            trips = range(counter, min(counter + 2, count) if counter else 1)
            tally = self._round(body, counters, trips)
            seconds, left = seconds_of(tally) / len(trips), self.network.backlog()
            progress = {job: had - left[job] for job, had in older.items() if job in left}
            backlog = sum([amount for job, amount in left.items() if job not in older])
            steady = isclose(seconds, before[0], rel_tol=1e-4) and abs(backlog - before[1]) <= 1e-4 * seconds
            times, walked = 1, walked + 1
            if len(progress) < len(older):
                walked = 0
            elif steady or walked > _MOST_ROUNDS:
                lasts = (left[job] / step for job, step in progress.items() if step > 0)
                times = max(int(min([(count - 1 - counter) // 2, *lasts])), 1)
            self._repeat(total, tally, times)
            for job, step in progress.items():
                job.remaining -= (times - 1) * step
            older = {job: job.remaining for job in progress}
            counter, before = counter + times * len(trips), (seconds, backlog)
        return total

    def _round(self, body: Sequence[Action], counters: tuple[int, ...], trips: range) -> Tally:
        tally: Tally = {}
        for counter in trips:
            inner = (*counters, counter)
            for action in body:
                action(inner, tally)
        return tally

    def _repeat(self, total: Tally, tally: Tally, times: int) -> None:
        """The round that has just run stands for so many."""
        add(total, tally, times)
