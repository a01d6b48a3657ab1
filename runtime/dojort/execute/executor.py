"""Runs instructions on the memories of all the cores of one band."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dojort.dtypes import Array, convert
from dojort.errors import DojocError, ProgramError
from dojort.execute import blocks
from dojort.execute.blocks import Windows
from dojort.execute.memory import Extent, Memory
from dojort.execute.trips import Counters, Trips, updates_in_place
from dojort.kernel.views import look_up
from dojort.machine.model import Machine
from dojort.program.instructions import (
    Buffer,
    Compute,
    Fetch,
    Instruction,
    Loop,
    Semaphore,
    Shards,
    Store,
    View,
    Wait,
    iteration_number,
    semaphore,
)
from dojort.program.split import Grid, Split


class Executor:
    def __init__(self, machine: Machine, layers: Sequence[Sequence[str]], replica: int = 0) -> None:
        self._machine, self._layers, self._replica = machine, layers, replica
        self._memories = {"sram": Memory("SRAM", machine.core.sram), "dram": Memory("DRAM", machine.dram_addresses)}
        self._in_flight: dict[Semaphore, list[Extent]] = defaultdict(list)
        # Per looping fetch: what its source held, how that was read, and all its windows
        self._windows: dict[int, tuple[object, object, Windows]] = {}
        # These last for one outermost instruction.
        self._painting: list[Extent] = []
        self._cut: set[Windows] = set()
        self._computed: dict[int, Trips] = {}  # By the identity of a compute
        self._is_in_place = False

    def copy(self) -> Executor:
        """Cheap, since data is shared."""
        twin = Executor(self._machine, self._layers, self._replica)
        twin._memories = {space: memory.copy() for space, memory in self._memories.items()}
        return twin

    def put(self, home: Shards, array: Array, microbatch: int = 0) -> None:
        """Writes a tensor from outside the band."""
        self._begin(microbatch)
        if array.size:
            layout, dtype = blocks.shared(home.layout), home.buffer.dtype
            tensor = array if array.dtype == dtype.numpy else convert(array, dtype)
            held = Windows(tensor, dtype, layout, blocks.plain_access(array.ndim))
            self._memories[home.buffer.space].write(home.buffer, 0, layout.grid, held)

    def get(self, home: Shards, microbatch: int = 0) -> Array:
        self._begin(microbatch)
        if 0 in home.layout.sizes:
            return np.zeros(home.layout.sizes, home.buffer.dtype.carrier)
        return np.asarray(_tensor(self._read(home.buffer, 0, home.layout.grid), home.layout), home.buffer.dtype.carrier)

    def run(self, instructions: Sequence[Instruction], microbatch: int = 0) -> None:
        self._begin(microbatch)
        for instruction in instructions:
            self._is_in_place = isinstance(instruction, Loop) and updates_in_place(instruction)
            try:
                self._execute(instruction, ())
            except DojocError as error:
                layers = self._layers[instruction.origin]
                raise type(error)(f"in layer {layers[0]!r}: {error}") from None
            self._tidy()
        if self._in_flight:
            tags = sorted({tag for tag, _ in self._in_flight})
            raise ProgramError(f"the program ends without waiting for the transfers tagged {tags}")

    def _begin(self, microbatch: int) -> None:
        for memory in self._memories.values():
            memory.microbatch = microbatch

    def _tidy(self) -> None:
        while self._painting:
            self._painting.pop().canvas = None
        while self._cut:
            self._cut.pop().release()
        self._computed.clear()

    def _execute(self, instruction: Instruction, counters: Counters) -> None:
        match instruction:
            case Loop():
                for counter in range(instruction.trips):
                    for inner in instruction.body:
                        self._execute(inner, (*counters, counter))
            case Fetch():
                self._fetch(instruction, counters)
            case Compute():
                self._compute(instruction, counters)
            case Store():
                self._store(instruction, counters)
            case Wait():
                for awaited in instruction.semaphores(counters):
                    for extent in self._in_flight.pop(awaited, ()):
                        extent.arriving.discard(awaited)
                        extent.leaving.discard(awaited)

    def _fetch(self, fetch: Fetch, counters: Counters) -> None:
        split, layout, buffer = blocks.shared(fetch.split), blocks.shared(fetch.source.layout), fetch.buffer
        iteration = iteration_number(split, counters, buffer.depth) + fetch.ahead
        if iteration == split.iterations(buffer.depth):
            return
        source = self._read(fetch.source.buffer, 0, layout.grid)
        held: Array | Windows
        trip: Counters
        if fetch.indices:
            held, trip = self._look_up(fetch, source, counters), ()
            shape = held.shape[len(split.axes) :]
        else:
            held, trip = self._all_windows(fetch, split, source, iteration), _trip(split, buffer.depth, iteration)
            shape = blocks.window_shape(split, fetch.access)
            if source.canvas is not None:
                held, trip = np.array(held.cut()[trip]), ()
        if shape != buffer.shape or source.dtype != buffer.dtype:
            raise ProgramError("a fetch does not match the shape or type of its buffer")
        target = self._memories[buffer.space].write(buffer, iteration, split.grid, held, trip)
        self._start(semaphore(fetch.tag, iteration), source, target)

    def _all_windows(self, fetch: Fetch, split: Split, source: Extent, iteration: int) -> Windows:
        """The same object for all trips, while the source and the way it is read stay the same."""
        layout, depth = fetch.source.layout, fetch.buffer.depth
        reading = (source.trip, layout, split, fetch.access, depth)
        held, earlier, windows = self._windows.pop(fetch.tag, (None, None, None))
        if windows is None or held is not source.held or earlier != reading or source.canvas is not None:
            windows = Windows(_tensor(source, blocks.shared(layout)), source.dtype, split, fetch.access, depth)
        if iteration + 1 < split.iterations(depth):
            self._windows[fetch.tag] = (source.held, reading, windows)
        return windows

    def _look_up(self, fetch: Fetch, source: Extent, counters: Counters) -> Array:
        split = fetch.split
        frame = blocks.frame_of(split, blocks.tile_offsets(split, counters[: fetch.buffer.depth]))
        found = {}
        for number, view in zip(fetch.access.lookups, fetch.indices):
            offsets = blocks.tile_offsets(split, counters * view.whole)
            indices = blocks.into_frame(self._operand(view, split, counters).data, split, view.access, offsets)
            found[number] = frame.mask(indices, sorted(view.access.factors), 0)
        tensor = _tensor(source, fetch.source.layout)
        values = look_up(tensor, fetch.access.indexes, frame.positions, found, fetch.access.fill, source.dtype.carrier)
        data = blocks.out_of_frame(values, split, len(split.sizes))
        return data[(..., *map(slice, fetch.buffer.shape))]  # type: ignore[arg-type]

    def _compute(self, compute: Compute, counters: Counters) -> None:
        split, buffer = blocks.shared(compute.split), compute.result.buffer
        sram = self._memories["sram"]
        operands = [self._operand(view, split, counters) for view in compute.operands]
        if compute.scratch:
            sram.write(compute.scratch, 0, split.grid, np.zeros(()))
        iteration = iteration_number(split, counters, buffer.depth)
        is_accumulating = compute.accumulate and any(counters[buffer.depth :])
        total = sram.read(buffer, iteration, split.grid) if is_accumulating else None
        trips = self._computed.get(id(compute))
        if trips is None or trips.are_done:
            trips = self._computed[id(compute)] = Trips(compute, operands, counters, self._is_in_place)
            trips.evaluate(total, sram.microbatch, self._replica)
        trip = trips.take(operands, total, counters)
        if compute.result.whole:
            home = Shards(buffer, blocks.block_layout(split, len(buffer.shape)))
            self._paint(home, split, np.asarray(trips.tiles[trip]), blocks.tile_offsets(split, counters))
        else:
            extent = sram.write(buffer, iteration, split.grid, trips.tiles, trip)
            extent.merged, extent.is_early = trips.merged, trips.is_early(counters)

    def _store(self, store: Store, counters: Counters) -> None:
        split, target, rank = blocks.shared(store.split), store.target, len(store.buffer.shape)
        iteration = iteration_number(split, counters, store.buffer.depth)
        source = self._read(store.buffer, iteration, split.grid)
        partial = tuple(at for at, axis in enumerate(split.grid_axes) if axis.factor >= rank)
        if store.combine != source.merged or bool(partial) != bool(store.combine):
            raise ProgramError("a store does not combine the cores' partial results as their reduction requires")
        tile = source.data.squeeze(partial)
        tile = convert(tile, target.buffer.dtype)
        offsets = blocks.tile_offsets(split, counters)
        self._start(semaphore(store.tag, iteration), source, self._paint(target, split, tile, offsets))

    def _paint(self, target: Shards, split: Split, tile: Array, offsets: Sequence[int]) -> Extent:
        """Writes one iteration's tiles into `target`, whose other elements stay as they are."""
        buffer, layout, rank = target.buffer, blocks.shared(target.layout), len(target.buffer.shape)
        writer, shape = blocks.placing(split, layout)
        memory = self._memories[buffer.space]
        if writer.tile == split.tile[:rank] and shape == blocks.padded_shape(writer):
            return memory.write(buffer, 0, layout.grid, blocks.as_blocks(blocks.assemble(tile, writer), layout))
        extent = memory.find(buffer, 0, layout.grid)
        if extent is None or extent.canvas is None:
            canvas = blocks.poison(shape, buffer.dtype)
            if extent is not None:
                blocks.as_blocks(canvas, layout)[...] = extent.data
                extent.held, extent.trip = blocks.as_blocks(canvas, layout), ()
            extent = extent or memory.write(buffer, 0, layout.grid, blocks.as_blocks(canvas, layout))
            extent.canvas = canvas
            self._painting.append(extent)
        assert extent.canvas is not None
        place = (..., *(slice(offset, offset + length) for offset, length in zip(offsets, split.tile[:rank])))
        blocks.as_blocks(extent.canvas, writer)[place] = tile  # type: ignore[index]
        return extent

    def _operand(self, view: View, split: Split, counters: Counters) -> Extent:
        extent = self._read(view.buffer, iteration_number(split, counters, view.buffer.depth), split.grid)
        if extent.merged:
            raise ProgramError("it reads a partial result that has not been combined across cores")
        return extent

    def _read(self, buffer: Buffer, iteration: int, grid: Grid) -> Extent:
        extent = self._memories[buffer.space].read(buffer, iteration, grid)
        if extent.is_early:
            raise ProgramError("it reads a running total before the last trip of its loop")
        if isinstance(extent.held, Windows):
            self._cut.add(extent.held)
        return extent

    def _start(self, signalled: Semaphore, source: Extent, target: Extent) -> None:
        source.leaving.add(signalled)
        target.arriving.add(signalled)
        self._in_flight[signalled] += [source, target]


def _trip(split: Split, depth: int, iteration: int) -> Counters:
    """The inverse of `iteration_number`."""
    trip: Counters = ()
    for _, trips in reversed(split.loops[:depth]):
        iteration, counter = divmod(iteration, trips)
        trip = (counter, *trip)
    return trip


def _tensor(extent: Extent, layout: Split) -> Array:
    """In its own type, or in its carrier."""
    if isinstance(extent.held, Windows) and extent.held.are_blocks_of(layout):
        return extent.held.tensor
    return blocks.crop(blocks.assemble(extent.data, layout), layout.sizes)
