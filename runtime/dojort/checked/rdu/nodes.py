"""What every node does: wait for data and room, occupy resources, and send. Loads and stores do little more."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from dojort.checked.memory import FaultError
from dojort.checked.rdu.boxes import Box, lengths, volume
from dojort.checked.rdu.events import Process, Signal
from dojort.checked.rdu.fabric import Path, job_of, joined, pmus_of
from dojort.checked.rdu.ring import Known, Ring, learn
from dojort.checked.rdu.section import Launch
from dojort.checked.rdu.sharing import Job
from dojort.dtypes import Array, convert
from dojort.errors import InputError
from dojort.rdu.code import Home, Load, Store, Tensor

Legs = Iterable[tuple[Path, float]]


class Running(ABC):
    """One node on one rank."""

    def __init__(self, launch: Launch, number: int, rank: int) -> None:
        self._launch, self._number, self._rank, self._who = launch, number, rank, (number, rank)
        self._world, self._fabric, self._events = launch.world, launch.world.fabric, launch.world.events
        self._known: Known = {}
        self._jobs: dict[Hashable, Job] = {}
        self._settled = 0.0  # When all that it has sent will have arrived

    def run(self) -> Process:
        try:
            yield from self._fire()
        except FaultError as fault:
            raise self._launch.blame(self._who, fault) from None
        except InputError as error:
            raise InputError(f"in {self._launch.name(self._number)}: {error}") from None
        yield max(self._settled - self._events.now, 0.0)
        self._launch.ended[self._who] = self._known
        self._events.wake(self._launch.progress)

    @abstractmethod
    def _fire(self) -> Process: ...

    def _job(self, key: Hashable, work: Callable[[], tuple[Legs, float]], is_queued: bool = False) -> Job:
        """`work` gives its traffic and its own seconds, which are the same for the same `key`."""
        if key not in self._jobs:
            legs, seconds = work()
            self._jobs[key] = job_of(self._who, legs, max(seconds, 1 / self._world.code.machine.core.clock), is_queued)
        return self._jobs[key]

    def _await_data(self, at: int, source: int, firing: int) -> Iterator[Signal]:
        launch, ring = self._launch, self._launch.rings[self._number, at][self._rank]

        def why() -> tuple[str, tuple[int, int]]:
            return f"data in buffer {self._number}.{at} at its tile {firing}", (source, self._rank)

        yield from launch.until(self._who, partial(ring.has_data, firing), ring.signal, why)
        learn(self._known, ring.known(firing))

    def _await_ends(self, nodes: Sequence[int]) -> Iterator[Signal]:
        launch = self._launch
        for node in nodes:
            has_ended = partial(launch.ended.__contains__, (node, self._rank))
            yield from launch.until(self._who, has_ended, launch.progress, partial(self._not_ended, node))
            learn(self._known, launch.ended[node, self._rank])

    def _not_ended(self, node: int) -> tuple[str, tuple[int, int]]:
        return f"the end of {self._launch.name(node)}", (node, self._rank)

    def _await_room(self, rank: int, tile: int, ways: Sequence[tuple[Ring, Path]], further: float = 0.0) -> Process:
        """A reader's credit comes back along the tile's way to each buffer, and then so many seconds `further`."""
        for (reader, at, _), (ring, path) in zip(self._launch.outputs[self._number], ways):
            why = partial(self._no_room, reader, at, rank, tile)
            yield from self._launch.until(self._who, partial(ring.has_room, tile), ring.signal, why)
            if (under_way := ring.room_since(tile) + path.latency + further - self._events.now) > 0:
                yield under_way

    def _no_room(self, reader: int, at: int, rank: int, tile: int) -> tuple[str, tuple[int, int]]:
        size, pmu = (
            self._launch.rings[reader, at][rank].capacity,
            self._fabric.place(rank, self._launch.holder(reader), "pmu"),
        )
        return f"room for its tile {tile} in the {size:,} B of buffer {reader}.{at} in {pmu}", (reader, rank)

    def _consume(self, at: int) -> None:
        ring = self._launch.rings[self._number, at][self._rank]
        ring.consume(self._events.now)
        self._events.wake(ring.signal)

    def _has_read(self, firings: int) -> None:
        if self._number in self._launch.watched:
            self._known[self._number] = firings

    def _send(self, latency: float, arrive: Callable[[], None]) -> None:
        self._world.messages += 1
        self._settled = max(self._settled, self._events.now + latency)
        self._events.after(latency, arrive)

    def _put(self, ring: Ring, tile: int, offset: int, count: int, data: Array | None, known: Known | None) -> None:
        ring.put(tile, offset, count, data, known)
        self._events.wake(ring.signal)


class Loading(Running):
    """An address unit asks for its next tile without waiting for the last to arrive. Those of one tile form a queue."""

    def _fire(self) -> Process:
        launch, fabric, rank = self._launch, self._fabric, self._rank
        load = launch.configuration.nodes[self._number]
        assert isinstance(load, Load)
        tensor, tiles = launch.configuration.tensors[load.tensor], launch.streams.made[self._number][rank]
        sources = [tensor, launch.homes[load.staging].tensor if load.staging is not None else tensor]
        memories = [fabric.memory(rank, tensor, tiles=tiles), fabric.memory(rank, sources[1])]
        ways = list(map(self._ways_from, sources))

        def work(count: int, source: int) -> tuple[Legs, float]:
            legs = [(path, count * ring.stream.dtype.bytes) for ring, path in ways[source]]
            return [(memories[source], count * sources[source].dtype.bytes), *legs], 0

        for tile, box in enumerate(tiles):
            count, row = volume(box), staging_row(launch, load, tile, len(tiles), volume(box))
            source = int(row is not None)
            yield from self._await_room(rank, tile, ways[source])
            if box is None:
                data = None
            elif row:
                data = self._world.memories[rank].read(*row)
                data = None if data is None else data.reshape(lengths(box))
            else:
                data = launch.read(rank, load.tensor, box)
            data = None if data is None else convert(data, load.dtype).copy()
            if not load.once:
                yield self._job((count, source), partial(work, count, source), is_queued=len(tiles) == 1)
            self._has_read(tile + 1)
            for ring, path in ways[source]:
                latency = 0.0 if load.once else memories[source].latency + path.latency
                own = None if data is None else convert(data, ring.stream.dtype)
                self._send(latency, partial(self._put, ring, tile, 0, count, own, dict(self._known)))

    def _ways_from(self, tensor: Tensor) -> list[tuple[Ring, Path]]:
        launch, fabric, rank, ways = self._launch, self._fabric, self._rank, []
        for reader, at, buffer in launch.outputs[self._number]:
            kernel = launch.holder(reader)
            route = fabric.route(rank, fabric.doors(tensor, kernel), pmus_of(kernel), buffer.y_first)
            ways.append((launch.rings[reader, at][rank], joined(route, fabric.ports(rank, pmus_of(kernel)))))
        return ways


class Prefetching(Running):
    """Copies some tiles of a later section's load into the store."""

    def _fire(self) -> Process:
        launch, fabric, rank = self._launch, self._fabric, self._rank
        load = launch.configuration.nodes[self._number]
        assert isinstance(load, Load)
        assert load.staging is not None
        tensor, staging = (launch.configuration.tensors[each] for each in (load.tensor, load.staging))
        tiles = launch.streams.made[self._number][rank]
        memory = fabric.memory(rank, tensor, tiles=tiles)
        path = joined(fabric.route(rank, fabric.doors(tensor), fabric.doors(staging)), fabric.memory(rank, staging))

        def work(count: int) -> tuple[Legs, float]:
            return [(memory, count * tensor.dtype.bytes), (path, count * load.dtype.bytes)], 0

        launch.require_alone(self._number)
        yield from self._await_ends(load.after)
        for tile, box in enumerate(tiles):
            if box is not None and (row := staging_row(launch, load, tile, len(tiles), count := volume(box))):
                data = launch.read(rank, load.tensor, box)
                self._world.memories[rank].write(*row, None if data is None else np.ravel(convert(data, load.dtype)))
                yield self._job(count, partial(work, count), is_queued=len(tiles) == 1)
                self._send(memory.latency + path.latency, lambda: None)


def staging_row(launch: Launch, load: Load, tile: int, tiles: int, count: int) -> tuple[Home, Box] | None:
    """Where that tile, of so many elements, is staged, if it is. A row goes to the first tile that reaches it."""
    if load.staging is None:
        return None
    home = launch.homes[load.staging]
    before, row = ((each * home.tensor.shape[0]) // tiles for each in (tile - 1, tile))
    return (home, (range(row, row + 1), range(count))) if row > before else None


class Storing(Running):
    """A tile's room is free once it has been read out. The section waits until the memory has it."""

    def _fire(self) -> Process:
        launch, fabric, rank = self._launch, self._fabric, self._rank
        store = launch.configuration.nodes[self._number]
        assert isinstance(store, Store)
        home, kernel, ring = (
            launch.homes[store.tensor],
            launch.holder(self._number),
            launch.rings[self._number, 0][rank],
        )
        route = fabric.route(rank, pmus_of(kernel), fabric.doors(home.tensor, kernel), store.buffer.y_first)
        path = joined(fabric.ports(rank, pmus_of(kernel)), route)
        tiles, memories = (box for boxes in ring.stream.tiles for box in boxes), self._world.memories[rank]
        memory = fabric.memory(rank, home.tensor, store.dim is not None, tiles=tiles)

        def work(count: int) -> tuple[Legs, float]:
            return [(path, count * kernel.dtype.bytes), (memory, count * home.tensor.dtype.bytes)], 0

        launch.require_alone(self._number)
        yield from self._await_ends(store.after)
        for tile, boxes in enumerate(ring.stream.tiles):
            yield from self._await_data(0, store.buffer.source, tile)
            for number, box in enumerate(boxes):
                if box is not None and store.dim is None:
                    launch.require_read(self._who, box, self._known)
                    memories.write(home, box, ring.piece(tile, number))
                elif box is not None and store.dim is not None:
                    launch.require_read(self._who, memories.own(home), self._known)
                    positions = launch.positions[store.buffer.source].get((rank, tile))
                    memories.write_rows(home, box, store.dim, positions, ring.piece(tile, number))
            count = sum(map(volume, boxes))
            yield self._job(count, partial(work, count))
            self._consume(0)
            self._send(path.latency + memory.latency, lambda: None)
