"""The executor's checks without its data, so that no program with a missing transfer or wait is given a time.

It follows one replica of each stage through one run of each section, with every loop cut to a few trips, and every
repeat to its first two turns and its last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import count
from math import prod

from dojort.errors import DojocError, ProgramError
from dojort.mesh.code import Code, Stage
from dojort.mesh.execute.blocks import block_layout
from dojort.mesh.execute.memory import Extent, Memory
from dojort.mesh.execute.tape import Value, in_layer
from dojort.mesh.instructions import (
    Buffer,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Loop,
    Ready,
    Repeat,
    Semaphore,
    Shards,
    Statement,
    Store,
    Wait,
    idle_tags,
    landing,
    semaphore,
)
from dojort.mesh.split import Grid, Split
from dojort.mesh.turns import turn_of

_TRIPS = 3  # Enough to use both slots of a buffer, and the first again
_NO_DATA = Value()

_READY = 2  # In place of a semaphore's parity: it marks a buffer until its transfer starts, and no wait takes it.

Counters = tuple[int, ...]
_Write = tuple[Buffer, Grid, int]  # With the trip whose slot it takes


def rehearse(code: Code) -> None:
    alike = {tuple(map(id, stage.sections)): number for number, stage in reversed(list(enumerate(code.stages)))}
    for number in sorted(alike.values()):
        stage, region = code.stages[number], _Region(code, code.stages[number])
        arriving = {stage.inputs[link.name].buffer for link in code.links if link.target == number}
        fed = [home for name, home in stage.inputs.items() if name in code.inputs]
        region.put([*fed, *stage.images.values(), *stage.zeroed])
        region.run(stage.setup)
        region.put(fed)
        for section in dict.fromkeys(section for section, _ in stage.schedule):
            region.run(stage.sections[section])
            _check_exchanges(stage.exchanges[section], stage.runs[section], arriving)
        region.end_exchanges()
        region.get([*stage.state.values(), *(home for name, home in stage.outputs.items() if name in code.outputs)])


def _check_exchanges(exchanges: Sequence[Exchange], runs: int, arriving: Container[Buffer]) -> None:
    """Refuses the faults that one run of one stage does not show."""
    awaited = {each.home.buffer for each in exchanges if each.action == "await" and each.when == "every"}
    for each in exchanges:
        where = f"{each.home.buffer.space.upper()} {each.home.buffer.address:#x}"
        if each.action == "receive" and each.home.buffer not in arriving:
            raise ProgramError(f"it receives {where}, which no link leads to and so was never written")
        if each.action == "send" and each.when == "every" and runs > 1 and each.home.buffer not in awaited:
            raise ProgramError(f"it overwrites {where} while the send of the run before may be using it")


class _Region:
    def __init__(self, code: Code, stage: Stage) -> None:
        machine, self._layers = code.machine_of(stage.regions[0]), stage.layers
        self._memories = {"sram": Memory("SRAM", machine.core.sram), "dram": Memory("DRAM", machine.dram_addresses)}
        self._in_flight: dict[Semaphore, list[Extent]] = defaultdict(list)
        # By each buffer that an exchange uses: the extents that it holds, and its mark on them
        self._exchanging: dict[tuple[str, int], list[tuple[Extent, Semaphore]]] = defaultdict(list)
        self._marks = count()
        self._ready: dict[int, Buffer] = {}  # By tag
        self._filling: list[Extent] = []  # Tile by tile, in the running loop
        self._written: list[_Write] = []

    def put(self, homes: Iterable[Shards]) -> None:
        for home in homes:
            if 0 not in home.layout.sizes:
                self._memories[home.buffer.space].write(home.buffer, 0, home.layout.grid, _NO_DATA)

    def get(self, homes: Iterable[Shards]) -> None:
        for home in homes:
            if 0 not in home.layout.sizes:
                self._read(home.buffer, home.layout)

    def run(self, statements: Sequence[Statement]) -> None:
        for each in statements:
            if isinstance(each, Repeat):
                self._repeat(each)
            else:
                self._instructions([each])
        if tags := sorted({tag for tag, _ in self._in_flight}):
            raise ProgramError(f"the program ends without waiting for the transfers tagged {tags}")
        # The layer before may have left a tensor of the same shape where the missing transfer would have put one.
        repeats = (idle_tags([each]) for each in statements if isinstance(each, Repeat))
        if tags := sorted(idle_tags(statements).union(*repeats)):
            raise ProgramError(f"the program waits for transfers tagged {tags}, but starts none")

    def end_exchanges(self) -> None:
        for key in list(self._exchanging):
            self._await(key)

    def _repeat(self, repeat: Repeat) -> None:
        self._written.clear()
        self._instructions(repeat.body)
        written, last = list(dict.fromkeys(self._written[::-1]))[::-1], repeat.turns - 1
        for turn in range(1, repeat.turns) if last < _TRIPS else (1, last):
            if turn == last >= _TRIPS:
                self._skip(repeat, written)
            self._instructions(turn_of(repeat, turn))

    def _skip(self, repeat: Repeat, written: Sequence[_Write]) -> None:
        """Leaves in memory what the turns between the second and the last do, given what the first has `written`."""
        for awaited in list(self._in_flight):
            self._wait(awaited)
        if any(isinstance(each, Exchange) and each.action == "await" for each in repeat.body):
            self.end_exchanges()
        tables = dict(repeat.addresses)
        every = [(buffer, tables.get(buffer), grid, trip) for buffer, grid, trip in written]
        moving = [write for write in every if write[1]]
        for turn in range(2, repeat.turns - 1):
            for buffer, table, grid, trip in every if turn == repeat.turns - 2 else moving:
                moved = buffer.at(table[turn]) if table else buffer
                self._memories[buffer.space].write(moved, trip, grid, _NO_DATA, (trip,))

    def _instructions(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            try:
                self._follow(instruction, ())
            except DojocError as error:
                raise in_layer(error, self._layers[instruction.origin][0]) from None
            while self._filling:
                self._filling.pop().canvas = None

    def _follow(self, each: Instruction, counters: Counters) -> None:
        if self._ready and isinstance(each, Fetch | Store) and each.tag in self._ready:
            if self._ready.pop(each.tag) != landing(each) or each.indices:
                raise ProgramError(f"the ready signal tagged {each.tag} is not for the transfer that follows it")
            self._wait((each.tag, _READY))
        match each:
            case Ready():
                self._ready[each.tag] = each.buffer
                extent = self._memories[each.buffer.space].write(each.buffer, 0, each.split.grid, _NO_DATA)
                self._start((each.tag, _READY), extent, extent)
            case Loop():
                for counter in range(min(each.trips, _TRIPS)):
                    for inner in each.body:
                        self._follow(inner, (*counters, counter))
            case Wait():
                for parity in [_iteration(each.trips, counters)] if each.trips else (0, 1):
                    self._wait(semaphore(each.tag, parity))
            case Fetch():
                loops = _loops(each.buffer, each.split)
                trip = _iteration(loops, counters) + each.ahead
                if trip < prod(min(trips, _TRIPS) for trips in loops):
                    for view in each.indices:
                        self._read(view.buffer, each.split, counters)
                    source = self._read(each.source.buffer, each.source.layout)
                    self._start(semaphore(each.tag, trip), source, self._write(each.buffer, each.split, trip))
            case Store():
                source = self._read(each.buffer, each.split, counters)
                trip = _iteration(_loops(each.buffer, each.split), counters)
                target = self._updated(each, counters) if each.indices else self._fill(each.target, each.split)
                self._start(semaphore(each.tag, trip), source, target)
            case Compute():
                self._compute(each, counters)
            case Exchange():
                self._exchange(each)

    def _exchange(self, each: Exchange) -> None:
        home, target, mark = each.home, each.target, (-1, next(self._marks))
        if each.action == "await":
            self._await((home.buffer.space, home.buffer.address))
        elif each.action == "receive":
            self._write(home.buffer, home.layout, 0)
        elif each.action == "release":  # The next micro-batch may land at any time.
            self._write(home.buffer, home.layout, 0).arriving.add(mark)
        else:
            held = [self._read(home.buffer, home.layout)]
            held[0].leaving.add(mark)
            if each.is_collective:
                held += [self._write(target.buffer, target.layout, 0)] if each.result else []
                held[-1].arriving.add(mark)
            for buffer in (home.buffer, target.buffer):
                self._exchanging[buffer.space, buffer.address] += [(extent, mark) for extent in held]

    def _await(self, key: tuple[str, int]) -> None:
        for extent, mark in self._exchanging.pop(key, ()):
            extent.arriving.discard(mark)
            extent.leaving.discard(mark)

    def _compute(self, compute: Compute, counters: Counters) -> None:
        split, result = compute.split, compute.result.buffer
        for view in compute.operands:
            self._read(view.buffer, split, counters)
        if compute.scratch:
            self._write(compute.scratch, split, 0)
        if compute.accumulate and any(counters[result.depth :]):
            self._read(result, split, counters)
        if compute.result.whole:
            self._fill(Shards(result, block_layout(split, len(result.shape))), split)
        else:
            self._write(result, split, _iteration(_loops(result, split), counters))

    def _read(self, buffer: Buffer, split: Split, counters: Counters = ()) -> Extent:
        trip = _iteration(_loops(buffer, split), counters) if buffer.depth else 0
        extent = self._memories[buffer.space].read(buffer, trip, split.grid)
        if buffer.depth and extent.trip != (trip,):
            raise ProgramError(f"it reads a slot of the buffer at {buffer.address:#x} that holds another trip's tile")
        return extent

    def _write(self, buffer: Buffer, split: Split, trip: int) -> Extent:
        self._written.append((buffer, split.grid, trip))
        return self._memories[buffer.space].write(buffer, trip, split.grid, _NO_DATA, (trip,))

    def _fill(self, home: Shards, split: Split) -> Extent:
        """A loop writes a tensor tile by tile, and meanwhile may read the tiles that it has yet to write."""
        if all(factor >= len(home.buffer.shape) for factor, _ in split.loops):
            return self._write(home.buffer, home.layout, 0)
        extent = self._memories[home.buffer.space].find(home.buffer, 0, home.layout.grid)
        if extent is None or any(tag < 0 for tag, _ in extent.arriving | extent.leaving):  # No exchange may hold it.
            extent = self._write(home.buffer, home.layout, 0)
        self._written.append((home.buffer, home.layout.grid, 0))
        extent.canvas = _NO_DATA
        self._filling.append(extent)
        return extent

    def _updated(self, store: Store, counters: Counters) -> Extent:
        self._read(store.indices[0].buffer, store.split, counters)
        extent = self._memories[store.target.buffer.space].update(store.target.buffer, store.target.layout.grid)
        self._written.append((store.target.buffer, store.target.layout.grid, 0))
        extent.canvas = _NO_DATA
        self._filling.append(extent)
        return extent

    def _wait(self, awaited: Semaphore) -> None:
        for extent in self._in_flight.pop(awaited, ()):
            extent.arriving.discard(awaited)
            extent.leaving.discard(awaited)

    def _start(self, signalled: Semaphore, source: Extent, target: Extent) -> None:
        source.leaving.add(signalled)
        target.arriving.add(signalled)
        self._in_flight[signalled] += [source, target]


def _loops(buffer: Buffer, split: Split) -> list[int]:
    """The trips of those with which its contents change."""
    return [trips for _, trips in split.loops[: buffer.depth]]


def _iteration(loops: Sequence[int], counters: Counters) -> int:
    """Among those that are followed. A loop that has not begun counts as at its start."""
    number = 0
    for level, trips in enumerate(loops):
        number = number * min(trips, _TRIPS) + (counters[level] if level < len(counters) else 0)
    return number
