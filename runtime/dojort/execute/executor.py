"""Runs instructions on the memories of all the cores of one band."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dojort.dtypes import Array, convert
from dojort.errors import DojocError, ProgramError
from dojort.execute import blocks
from dojort.execute.memory import Extent, Memory
from dojort.kernel.access import Access
from dojort.kernel.evaluate import UFUNCS, evaluate
from dojort.kernel.views import look_up
from dojort.machine.model import Machine
from dojort.program.instructions import (
    Buffer,
    Compute,
    Fetch,
    Instruction,
    Loop,
    Shards,
    Store,
    View,
    Wait,
    iteration_number,
)
from dojort.program.split import Grid, Split

Counters = tuple[int, ...]


class Executor:
    def __init__(self, machine: Machine, layers: Sequence[Sequence[str]], replica: int = 0) -> None:
        self._machine, self._layers, self._replica = machine, layers, replica
        self._memories = {"sram": Memory("SRAM", machine.core.sram), "dram": Memory("DRAM", machine.dram_addresses)}
        self._in_flight: dict[int, list[Extent]] = defaultdict(list)
        # Per looping fetch: the source data, how it was read, and all its windows
        self._windows: dict[int, tuple[Array, object, Array]] = {}
        self._painting: list[Extent] = []

    def copy(self) -> Executor:
        """Cheap, since data is shared."""
        twin = Executor(self._machine, self._layers, self._replica)
        twin._memories = {space: memory.copy() for space, memory in self._memories.items()}
        return twin

    def put(self, home: Shards, array: Array, microbatch: int = 0) -> None:
        """Writes a tensor from outside the band."""
        self._begin(microbatch)
        if array.size:
            layout, tensor = home.layout, convert(array, home.buffer.dtype)
            data = blocks.windows(tensor, layout, Access.plain(range(array.ndim)), 0)
            self._memories[home.buffer.space].write(home.buffer, 0, layout.grid, data)

    def get(self, home: Shards, microbatch: int = 0) -> Array:
        self._begin(microbatch)
        if 0 in home.layout.sizes:
            return np.zeros(home.layout.sizes, home.buffer.dtype.carrier)
        return _tensor(self._read(home.buffer, 0, home.layout.grid), home.layout)

    def run(self, instructions: Sequence[Instruction], microbatch: int = 0) -> None:
        self._begin(microbatch)
        for instruction in instructions:
            try:
                self._execute(instruction, ())
            except DojocError as error:
                layers = self._layers[instruction.origin]
                raise type(error)(f"in layer {layers[0]!r}: {error}") from None
            for extent in self._painting:
                extent.canvas = None
            self._painting.clear()
        if self._in_flight:
            raise ProgramError(f"the program ends without waiting for the transfers tagged {sorted(self._in_flight)}")

    def _begin(self, microbatch: int) -> None:
        for memory in self._memories.values():
            memory.microbatch = microbatch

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
                for extent in self._in_flight.pop(instruction.tag, ()):
                    extent.arriving.discard(instruction.tag)
                    extent.leaving.discard(instruction.tag)

    def _fetch(self, fetch: Fetch, counters: Counters) -> None:
        split, depth = fetch.split, fetch.buffer.depth
        iteration = iteration_number(split, counters, depth) + fetch.ahead
        if iteration == split.iterations(depth):
            self._windows.pop(fetch.tag, None)
            return
        source = self._read(fetch.source.buffer, 0, fetch.source.layout.grid)
        if fetch.indices:
            data = self._look_up(fetch, source, counters)
        else:
            reading = (fetch.source.layout, split, fetch.access, depth)
            cached, cached_reading, windows = self._windows.pop(fetch.tag, (None, None, source.data))
            if cached is not source.data or cached_reading != reading or source.canvas is not None:
                windows = blocks.windows(_tensor(source, fetch.source.layout), split, fetch.access, depth)
            if iteration + 1 < split.iterations(depth):
                self._windows[fetch.tag] = (source.data, reading, windows)
            data = np.asarray(windows[np.unravel_index(iteration, windows.shape[:depth]) if depth else ()])
        if data.shape[len(split.axes) :] != fetch.buffer.shape or source.dtype != fetch.buffer.dtype:
            raise ProgramError("a fetch does not match the shape or type of its buffer")
        if 0 in data.strides[: len(split.axes)]:  # Replicas that were filled by one multicast are still held once.
            data = data[tuple(slice(None if stride else 1) for stride in data.strides[: len(split.axes)])]
        data = data if source.canvas is None else data.copy()
        self._start(
            fetch.tag, source, self._memories[fetch.buffer.space].write(fetch.buffer, iteration, split.grid, data)
        )

    def _look_up(self, fetch: Fetch, source: Extent, counters: Counters) -> Array:
        split = fetch.split
        frame = blocks.frame_of(split, blocks.tile_offsets(split, counters[: fetch.buffer.depth]))
        found = {}
        for number, view in zip(fetch.access.lookups, fetch.indices):
            found[number] = frame.mask(self._operand(view, split, counters), sorted(view.access.factors), 0)
        tensor = _tensor(source, fetch.source.layout)
        values = look_up(tensor, fetch.access.indexes, frame.positions, found, fetch.access.fill)
        data = blocks.out_of_frame(values, split, len(split.sizes))
        return data[(..., *map(slice, fetch.buffer.shape))]  # type: ignore[arg-type]

    def _compute(self, compute: Compute, counters: Counters) -> None:
        split, buffer = compute.split, compute.result.buffer
        sram, rank = self._memories["sram"], len(buffer.shape)
        operands = [self._operand(view, split, counters) for view in compute.operands]
        offsets = blocks.tile_offsets(split, counters)
        frame = blocks.frame_of(split, offsets, sram.microbatch, self._replica)
        # Summing partial results inside the kernel spares making each core's. Only a combining store may read them.
        apart = blocks.reducing_axes(split, rank)
        merged = compute.body[-1].combine if apart else None
        tile = blocks.out_of_frame(evaluate(compute.body, operands, frame, apart), split, rank)
        if compute.scratch:
            sram.write(compute.scratch, 0, split.grid, np.zeros(()))
        iteration = iteration_number(split, counters, buffer.depth)
        if compute.accumulate and any(counters[buffer.depth :]):
            with np.errstate(all="ignore"):
                tile = UFUNCS[compute.accumulate](self._read(buffer, iteration, split.grid).data, tile)
        tile = convert(tile, buffer.dtype)
        if compute.result.whole:
            layout = Split(split.sizes[:rank], split.block[:rank], split.axes)
            self._paint(Shards(buffer, layout), split, tile, offsets)
        else:
            sram.write(buffer, iteration, split.grid, tile).merged = merged

    def _store(self, store: Store, counters: Counters) -> None:
        split, target, rank = store.split, store.target, len(store.buffer.shape)
        source = self._read(store.buffer, iteration_number(split, counters, store.buffer.depth), split.grid)
        partial = tuple(at for at, axis in enumerate(split.grid_axes) if axis.factor >= rank)
        if store.combine != source.merged or bool(partial) != bool(store.combine):
            raise ProgramError("a store does not combine the cores' partial results as their reduction requires")
        tile = source.data.squeeze(partial)
        tile = convert(tile, target.buffer.dtype)
        offsets = blocks.tile_offsets(split, counters)
        self._start(store.tag, source, self._paint(target, split, tile, offsets))

    def _paint(self, target: Shards, split: Split, tile: Array, offsets: Sequence[int]) -> Extent:
        """Writes one iteration's tiles into `target`, whose other elements stay as they are."""
        buffer, layout, rank = target.buffer, target.layout, len(target.buffer.shape)
        writer, shape = blocks.placing(split, layout)
        memory = self._memories[buffer.space]
        if writer.tile == split.tile[:rank] and shape == blocks.padded_shape(writer):
            return memory.write(buffer, 0, layout.grid, blocks.as_blocks(blocks.assemble(tile, writer), layout))
        extent = memory.find(buffer, 0, layout.grid)
        if extent is None or extent.canvas is None:
            canvas = blocks.poison(shape, buffer.dtype)
            if extent is not None:
                blocks.as_blocks(canvas, layout)[...] = extent.data
                extent.data = blocks.as_blocks(canvas, layout)
            extent = extent or memory.write(buffer, 0, layout.grid, blocks.as_blocks(canvas, layout))
            extent.canvas = canvas
            self._painting.append(extent)
        assert extent.canvas is not None
        place = (..., *(slice(offset, offset + length) for offset, length in zip(offsets, split.tile[:rank])))
        blocks.as_blocks(extent.canvas, writer)[place] = tile  # type: ignore[index]
        return extent

    def _operand(self, view: View, split: Split, counters: Counters) -> Array:
        extent = self._read(view.buffer, iteration_number(split, counters, view.buffer.depth), split.grid)
        if extent.merged:
            raise ProgramError("it reads a partial result that has not been combined across cores")
        operand = blocks.into_frame(extent.data, split, view.access, blocks.tile_offsets(split, counters * view.whole))
        return operand if extent.canvas is None else operand.copy()

    def _read(self, buffer: Buffer, iteration: int, grid: Grid) -> Extent:
        return self._memories[buffer.space].read(buffer, iteration, grid)

    def _start(self, tag: int, source: Extent, target: Extent) -> None:
        source.leaving.add(tag)
        target.arriving.add(tag)
        self._in_flight[tag] += [source, target]


def _tensor(extent: Extent, layout: Split) -> Array:
    return blocks.crop(blocks.assemble(extent.data, layout), layout.sizes)
