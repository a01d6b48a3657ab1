"""Follows instructions through a region's memories: refuses any fault, and writes down their NumPy calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import itemgetter

import numpy as np

from dojort.dtypes import Array, convert
from dojort.errors import DojocError, ProgramError
from dojort.kernel.evaluate import UFUNCS, evaluate
from dojort.kernel.views import look_up, put_at
from dojort.mesh.execute import blocks, joined
from dojort.mesh.execute.memory import Extent, Memories, Windows
from dojort.mesh.execute.tape import Tape, Value, in_layer
from dojort.mesh.execute.trips import Counters, Trips, updates_in_place
from dojort.mesh.instructions import (
    Buffer,
    Compute,
    Exchange,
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
from dojort.mesh.split import Grid, Split

_MISMATCH = "a fetch does not match the shape or type of its buffer"


class Recorder:
    """It sees no data: the memories hold values, which stand for the arrays of its tape."""

    def __init__(self, memories: Memories, layers: Sequence[Sequence[str]], replica: int) -> None:
        self.tape = Tape()
        self._memories, self._layers, self._replica = memories, layers, replica
        self._in_flight: dict[Semaphore, list[Extent]] = defaultdict(list)
        # Per looping fetch: what its source held, how that was read, and all its windows
        self._windows: dict[int, tuple[object, object, Windows]] = {}
        # These last for one outermost instruction.
        self._painting: list[tuple[Extent, Split]] = []
        self._cut: dict[Windows, Value] = {}
        self._joined: dict[int, Trips] = {}  # By the identity of an instruction
        self._is_in_place = False

    def run(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            self._is_in_place = isinstance(instruction, Loop) and updates_in_place(instruction)
            self.tape.layer = self._layers[instruction.origin][0]
            try:
                self._execute(instruction, ())
            except DojocError as error:
                raise in_layer(error, self.tape.layer) from None
            self._tidy()
        if self._in_flight:
            tags = sorted({tag for tag, _ in self._in_flight})
            raise ProgramError(f"the program ends without waiting for the transfers tagged {tags}")

    def read(self, buffer: Buffer, iteration: int, grid: Grid) -> Extent:
        extent = self._memories[buffer.space].read(buffer, iteration, grid)
        if extent.is_early:
            raise ProgramError("it reads a result before the last trip of its loop")
        return extent

    def tensor(self, extent: Extent, home: Shards) -> Value:
        """In its own type, or in its carrier."""
        return joined.tensor_of(extent, home) or self._assembled(self._data(extent), blocks.shared(home.layout))

    def _assembled(self, data: Value, layout: Split) -> Value:
        return self.tape.add(lambda data: blocks.crop(blocks.assemble(data, layout), layout.sizes), data)

    @cached_property
    def _scratch(self) -> Value:
        return self.tape.add(lambda: np.zeros(()))

    def _tidy(self) -> None:
        for extent, layout in self._painting:
            assert extent.canvas is not None
            tensor = self.tape.add(partial(blocks.crop, shape=layout.sizes), extent.canvas)
            extent.held, extent.canvas = Windows.blocks_of(tensor, extent.dtype, layout), None
        self._painting.clear()
        self._cut.clear()
        self._joined.clear()

    def _all_trips(self, held: Value | Windows) -> Value:
        if isinstance(held, Value):
            return held
        if held not in self._cut:
            self._cut[held] = self.tape.add(held.cut, held.tensor)
        return self._cut[held]

    def _at_once(
        self, each: Fetch | Compute | Store, read: Sequence[Extent], at: Counters, join: Callable[[], Windows | None]
    ) -> Trips | None:
        """On the first trip, `join` carries the instruction out for all trips and cores, if it can."""
        trips = self._joined.get(id(each))
        if trips is None or trips.are_done:
            if any(at) or self._is_in_place or (result := join()) is None:
                return None
            counts = tuple(count for _, count in each.split.loops[: len(at)])
            trips = self._joined[id(each)] = Trips(counts, read, result)
        trips.take(read, at)
        return trips

    def _write(self, trips: Trips, buffer: Buffer, grid: Grid, iteration: int, counters: Counters) -> Extent:
        memory, depth = self._memories[buffer.space], trips.result.depth
        if any(counters[depth:]):
            extent = trips.continued(memory.find(buffer, iteration, grid), counters)
        else:
            extent = memory.write(buffer, iteration, grid, trips.result, counters[:depth])
        extent.is_early = trips.is_early(counters)
        return extent

    def _data(self, extent: Extent) -> Value:
        trips = self._all_trips(extent.held)
        return self.tape.add(itemgetter((*extent.trip, ...)), trips) if extent.trip else trips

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
            case Exchange():
                self._exchange(instruction)
            case Wait():
                for awaited in instruction.semaphores(counters):
                    for extent in self._in_flight.pop(awaited, ()):
                        extent.arriving.discard(awaited)
                        extent.leaving.discard(awaited)

    def _exchange(self, exchange: Exchange) -> None:
        """Its data moves at once. The rehearsal has seen to it that nothing touches that before its await."""
        if exchange.action == "send" or exchange.is_collective:
            home, target = exchange.home, exchange.target
            result = self.tape.add(exchange, self.tensor(self.read(home.buffer, 0, home.layout.grid), home))
            if exchange.is_collective:
                self._put(target, result)

    def _put(self, home: Shards, tensor: Value) -> Extent:
        held = Windows.blocks_of(tensor, home.buffer.dtype, home.layout)
        return self._memories[home.buffer.space].write(home.buffer, 0, home.layout.grid, held)

    def _fetch(self, fetch: Fetch, counters: Counters) -> None:
        split, layout, buffer = blocks.shared(fetch.split), blocks.shared(fetch.source.layout), fetch.buffer
        iteration = iteration_number(split, counters, buffer.depth) + fetch.ahead
        if iteration == split.iterations(buffer.depth):
            return
        source = self.read(fetch.source.buffer, 0, layout.grid)
        held: Value | Windows
        trip: Counters
        if source.dtype != buffer.dtype or not (
            fetch.indices or blocks.window_shape(split, fetch.access) == buffer.shape
        ):
            raise ProgramError(_MISMATCH)
        if fetch.indices:
            held, trip = self._look_up(fetch, source, counters, _trip(split, buffer.depth, iteration))
        else:
            held, trip = self._all_windows(fetch, split, source, iteration), _trip(split, buffer.depth, iteration)
            if source.canvas is not None:
                window = self.tape.add(itemgetter(trip), self._all_trips(held))
                held, trip = self.tape.add(np.array, window), ()
        target = self._memories[buffer.space].write(buffer, iteration, split.grid, held, trip)
        self._start(semaphore(fetch.tag, iteration), source, target)

    def _all_windows(self, fetch: Fetch, split: Split, source: Extent, iteration: int) -> Windows:
        """The same object for all trips, while the source and the way it is read stay the same."""
        layout, access, depth = fetch.source.layout, blocks.shared(fetch.access), fetch.buffer.depth
        reading = (source.trip, layout, split, access, depth)
        held, earlier, windows = self._windows.pop(fetch.tag, (None, None, None))
        if windows is None or held is not source.held or earlier != reading or source.canvas is not None:
            windows = Windows(self.tensor(source, fetch.source), layout.sizes, source.dtype, split, access, depth)
        if iteration + 1 < split.iterations(depth):
            self._windows[fetch.tag] = (source.held, reading, windows)
        return windows

    def _look_up(
        self, fetch: Fetch, source: Extent, counters: Counters, trip: Counters
    ) -> tuple[Value | Windows, Counters]:
        """For that `trip`, which is a later one than the `counters` if it runs ahead."""
        split, access, shape = blocks.shared(fetch.split), fetch.access, fetch.buffer.shape
        indices = [self._operand(view, split, trip) for view in fetch.indices]
        join = partial(joined.looked_up, self.tape, fetch, source, indices, len(counters))
        if trips := self._at_once(fetch, [source, *indices], counters, join):
            return trips.result, counters
        frame = blocks.frame_of(split, blocks.tile_offsets(split, trip))

        def rows(tensor: Array, *buffers: Array) -> Array:
            found = {}
            for number, view, held in zip(access.lookups, fetch.indices, buffers):
                indices = blocks.into_frame(held, split, view.access, blocks.tile_offsets(split, trip * view.whole))
                found[number] = frame.mask(indices, sorted(view.access.factors), 0)
            values = look_up(tensor, access.indexes, frame.positions, found, access.fill, fetch.buffer.dtype.carrier)
            data: Array = blocks.out_of_frame(values, split, len(split.sizes))[(..., *map(slice, shape))]  # type: ignore[arg-type]
            if data.shape[len(split.axes) :] != shape:
                raise ProgramError(_MISMATCH)
            return data

        return self.tape.add(rows, self.tensor(source, fetch.source), *map(self._data, indices)), ()

    def _compute(self, compute: Compute, counters: Counters) -> None:
        split, buffer = blocks.shared(compute.split), compute.result.buffer
        sram, rank = self._memories["sram"], len(buffer.shape)
        operands = [self._operand(view, split, counters) for view in compute.operands]
        if compute.scratch:
            sram.write(compute.scratch, 0, split.grid, self._scratch)
        iteration = iteration_number(split, counters, buffer.depth)
        is_accumulating = compute.accumulate and any(counters[buffer.depth :])
        total = sram.read(buffer, iteration, split.grid) if is_accumulating else None
        join = partial(joined.computed, self.tape, compute, operands, len(counters), sram.microbatch, self._replica)
        if trips := self._at_once(compute, operands, counters, join):
            extent = self._write(trips, buffer, split.grid, iteration, counters)
        elif compute.result.whole:
            home, tiles = (
                Shards(buffer, blocks.block_layout(split, rank)),
                self._tiles(compute, operands, total, counters),
            )
            extent = self._paint(home, split, tiles, blocks.tile_offsets(split, counters))
        else:
            extent = sram.write(buffer, iteration, split.grid, self._tiles(compute, operands, total, counters))
        # Summing partial results inside the kernel spares making each core's. Only a combining store may read them.
        extent.merged = compute.body[-1].combine if any(axis.factor >= rank for axis in split.axes) else None

    def _tiles(self, compute: Compute, operands: Sequence[Extent], total: Extent | None, counters: Counters) -> Value:
        """Those of one trip."""
        split, buffer = blocks.shared(compute.split), compute.result.buffer
        offsets, rank = blocks.tile_offsets(split, counters), len(buffer.shape)
        frame = blocks.frame_of(split, offsets, self._memories["sram"].microbatch, self._replica)
        across, are_changing = blocks.reducing_axes(split, rank), [each.canvas is not None for each in operands]

        def read(data: Array, view: View, is_changing: bool) -> Array:
            operand = blocks.into_frame(data, split, view.access, offsets if view.whole else (0,) * len(offsets))
            return operand.copy() if is_changing else operand

        def computed(*arrays: Array) -> Array:
            values = evaluate(compute.body, list(map(read, arrays, compute.operands, are_changing)), frame, across)
            tiles = blocks.out_of_frame(values, split, rank)
            if compute.accumulate and total:
                with np.errstate(all="ignore"):
                    tiles = UFUNCS[compute.accumulate](arrays[-1], tiles)
            return convert(tiles, buffer.dtype)

        return self.tape.add(computed, *map(self._data, [*operands, total] if total else operands))

    def _store(self, store: Store, counters: Counters) -> None:
        split, target, rank = blocks.shared(store.split), store.target, len(store.buffer.shape)
        iteration = iteration_number(split, counters, store.buffer.depth)
        source = self.read(store.buffer, iteration, split.grid)
        reducing = tuple(at for at, axis in enumerate(split.grid_axes) if axis.factor >= rank)
        if store.combine != source.merged or bool(reducing) != bool(store.combine):
            raise ProgramError("a store does not combine the cores' partial results as their reduction requires")
        if trips := self._at_once(
            store, [source], counters, partial(joined.stored, self.tape, store, source, len(counters))
        ):
            written = self._write(trips, target.buffer, target.layout.grid, 0, counters)
        else:
            tile = self.tape.add(lambda data: convert(data.squeeze(reducing), target.buffer.dtype), self._data(source))
            offsets = blocks.tile_offsets(split, counters)
            written = (
                self._update(store, tile, counters) if store.indices else self._paint(target, split, tile, offsets)
            )
        self._start(semaphore(store.tag, iteration), source, written)

    def _update(self, store: Store, tile: Value, counters: Counters) -> Extent:
        split, layout, (view,) = blocks.shared(store.split), blocks.shared(store.target.layout), store.indices
        rank, offsets = len(layout.sizes), blocks.tile_offsets(split, counters)
        self._memories[store.target.buffer.space].update(store.target.buffer, layout.grid)
        extent = self._on_canvas(store.target, blocks.padded_shape(layout))
        frame, within = blocks.frame_of(split, offsets), blocks.tile_offsets(split, counters * view.whole)

        def put(canvas: Array, tiles: Array, held: Array) -> Array:
            indices = frame.mask(blocks.into_frame(held, split, view.access, within), range(rank), -1)
            rows = blocks.into_frame(tiles, split, blocks.plain_access(rank), (0,) * len(offsets))
            places = [*frame.positions[: store.dim], indices, *frame.positions[store.dim + 1 : rank]]
            return put_at(blocks.crop(canvas, layout.sizes), places, rows)

        assert extent.canvas is not None
        self.tape.add(put, extent.canvas, tile, self._data(self._operand(view, split, counters)))
        return extent

    def _paint(self, target: Shards, split: Split, tile: Value, offsets: Sequence[int]) -> Extent:
        """Writes one iteration's tiles into `target`, whose other elements stay as they are."""
        writer, shape = blocks.placing(split, blocks.shared(target.layout))
        rank = len(target.buffer.shape)
        if writer.tile == split.tile[:rank] and shape == blocks.padded_shape(writer):
            return self._put(target, self._assembled(tile, writer))
        extent = self._on_canvas(target, shape)
        assert extent.canvas is not None
        place = (..., *(slice(offset, offset + length) for offset, length in zip(offsets, split.tile[:rank])))
        self.tape.add(
            lambda canvas, tile: blocks.overwrite(blocks.as_blocks(canvas, writer), place, tile), extent.canvas, tile
        )
        return extent

    def _on_canvas(self, target: Shards, shape: Sequence[int]) -> Extent:
        """With all that it holds in a private array of that shape, which later calls may change."""
        buffer, layout = target.buffer, blocks.shared(target.layout)
        memory, tape = self._memories[buffer.space], self.tape
        extent = memory.find(buffer, 0, layout.grid)
        if extent is None or extent.canvas is None:
            canvas = tape.add(lambda: blocks.poison(shape, buffer.dtype))
            held = tape.add(lambda canvas: blocks.as_blocks(canvas, layout), canvas)
            if extent is not None:
                tape.add(lambda held, earlier: blocks.overwrite(held, ..., earlier), held, self._data(extent))
                extent.held, extent.trip = held, ()
            extent = extent or memory.write(buffer, 0, layout.grid, held)
            extent.canvas = canvas
            self._painting.append((extent, layout))
        return extent

    def _operand(self, view: View, split: Split, counters: Counters) -> Extent:
        extent = self.read(view.buffer, iteration_number(split, counters, view.buffer.depth), split.grid)
        if extent.merged:
            raise ProgramError("it reads a partial result that has not been combined across cores")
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
