"""A kernel on one rank: it reads its buffers and tables, computes, and sends its tiles to its own and other ranks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from math import ceil, log2, prod

import numpy as np

from dojort.checked.rdu.boxes import Box, Tile, lengths, piece_of, volume, window
from dojort.checked.rdu.cycles import Pcus
from dojort.checked.rdu.events import Process, Signal
from dojort.checked.rdu.fabric import Path, joined, pcus_of, pmus_of
from dojort.checked.rdu.nodes import Legs, Running
from dojort.checked.rdu.ring import Known, Ring
from dojort.checked.rdu.section import Launch
from dojort.checked.rdu.streams import combines, gathers
from dojort.checked.rdu.values import computed, operand
from dojort.dtypes import Array, convert
from dojort.kernel.evaluate import UFUNCS
from dojort.rdu.code import Store, Table, buffers_of


class Computing(Running):
    """Rows that it looks up, and results that it sends, stream while it computes.

    Where the ranks combine a tile, each adds up one slice and sends that to all. No memory is set aside for the others'
    partial sums, so they are added as they arrive, and all ranks must come to the tile before any begins it.
    """

    def __init__(self, launch: Launch, number: int, rank: int, twins: list[Computing]) -> None:
        """`twins` are the same kernel on every rank."""
        super().__init__(launch, number, rank)
        self._twins = twins
        self._come_to = -1  # The last tile to combine for which it has had data and room
        self._unsummed: dict[int, Known] = {}  # By tile, until its slice is added up
        self._parts: dict[int, dict[int, Array | None]] = {}  # By tile and sender
        self._kernel = kernel = launch.configuration.kernels[number]
        fabric, code = self._fabric, self._world.code
        self._shapes = [launch.streams.shape(each.feed) for each in kernel.inputs]
        self._pcus = Pcus(kernel, code.machine, self._shapes)
        self._within = fabric.route(rank, pmus_of(kernel), pcus_of(kernel))
        self._ranks = list(range(code.ranks)) if gathers(kernel) or combines(kernel) else [rank]
        self._tables: list[tuple[int, int, Path]] = []  # The input, an element's bytes, and their way
        for at, each in enumerate(kernel.inputs):
            if isinstance(each.feed, Table):
                table = launch.configuration.tensors[each.feed.tensor]
                route = fabric.route(rank, fabric.doors(table, kernel), pcus_of(kernel))
                self._tables.append(
                    (at, table.dtype.bytes, joined(fabric.memory(rank, table, each.access.looks_up_rows), route))
                )
        self._delay = max((path.latency for _, _, path in self._tables), default=0.0)
        summing = ceil(log2(prod(kernel.parts[kernel.rank :]))) * code.machine.pcu.sum_cycles
        self._delay += summing / code.machine.core.clock  # From a firing until its tile leaves
        doors, pcus = pmus_of(kernel)._replace(kind="address"), pcus_of(kernel)
        leaving = fabric.route(rank, pcus, doors)
        self._peers = {
            peer: joined(leaving, fabric.between(rank, peer, doors), fabric.route(peer, doors, pcus))
            for peer in self._ranks
            if peer != rank
        }
        self._ways = {peer: list(self._ways_on(peer)) for peer in self._ranks}

    def _ways_on(self, rank: int) -> Iterator[tuple[Ring, Path]]:
        """From a rank's PCUs to the buffers that they fill. A store's is in the PMUs beside them."""
        launch, fabric = self._launch, self._fabric
        for reader, at, buffer in launch.outputs[self._number]:
            pmus = pmus_of(launch.holder(reader))
            path = fabric.ports(rank, pmus)
            if not isinstance(launch.configuration.nodes[reader], Store):
                path = joined(fabric.route(rank, pcus_of(self._kernel), pmus, buffer.y_first), path)
            yield launch.rings[reader, at][rank], path

    def _fire(self) -> Process:
        kernel, streams, rank = self._kernel, self._launch.streams, self._rank
        firings, made = streams.counted[self._number][rank], streams.made[self._number]
        sums: Array | None = None
        for firing, box in enumerate(firings):
            tile, turn = divmod(firing, len(firings) // len(made[rank]))
            is_last = turn == len(firings) // len(made[rank]) - 1
            for at, buffer in buffers_of(kernel).items():
                yield from self._await_data(at, buffer.source, firing)
            if is_last:
                for peer in self._ranks:
                    yield from self._await_room(peer, tile, self._ways[peer], self._latency_to(peer))
                if combines(kernel):
                    yield from self._meet(tile)
            if box is not None:
                sums = self._compute(firing, box, sums, is_last)
            count = volume(made[rank][tile]) * is_last
            yield self._job((box and lengths(box), count), partial(self._work, box, count))
            self._has_read(firing + 1)
            for at in buffers_of(kernel):
                self._consume(at)
            if is_last:
                if combines(kernel):
                    self._scatter(tile, count, sums)
                else:
                    offset = sum(volume(own[tile]) for own in made[:rank]) * gathers(kernel)
                    self._deliver(tile, offset, count, sums, self._delay, dict(self._known))
                sums = None
        while self._unsummed:
            yield self._launch.progress

    def _compute(self, firing: int, tile: Box, sums: Array | None, is_last: bool) -> Array | None:
        launch, operands = self._launch, list[Array]()
        for at, (each, shape) in enumerate(zip(self._kernel.inputs, self._shapes)):
            if isinstance(each.feed, Table):
                box, dtype = window(tile, each.access, shape), launch.configuration.tensors[each.feed.tensor].dtype
                data = None if box is None else launch.read(self._rank, each.feed.tensor, box)
            else:
                ring = launch.rings[self._number, at][self._rank]
                box, dtype, data = ring.stream.windows[firing], ring.stream.dtype, ring.read(firing)
            if self._world.has_values:
                held = None if box is None or data is None else (box, data)
                operands.append(operand(each.access, tile, shape, dtype, held, operands))
        if operands and self._number in launch.positions:
            launch.positions[self._number][self._rank, firing] = operands[0]
        return computed(self._kernel, tile, operands, sums, is_last) if self._world.has_values else None

    def _work(self, tile: Tile, results: int) -> tuple[Legs, float]:
        kernel, legs, seconds = self._kernel, list[tuple[Path, float]](), 0.0
        if tile is not None:
            seconds, moved = self._pcus.cost(tile, results > 0)
            # The results are counted where they land.
            legs.append((self._fabric.ports(self._rank, pmus_of(kernel)), max(moved - results * kernel.dtype.bytes, 0)))
            legs.append((self._within, self._pcus.routed_bytes(tile, results)))
            for at, width, path in self._tables:
                legs.append((path, width * prod(len(tile[factor]) for factor in self._pcus.factors[at])))
        if combines(kernel):
            legs += [(path, len(self._slice(results, p)) * kernel.dtype.wide.bytes) for p, path in self._peers.items()]
            results = len(self._slice(results, self._rank))
        paths = [*self._peers.values(), *(path for ways in self._ways.values() for _, path in ways)]
        return [*legs, *((path, results * kernel.dtype.bytes) for path in paths)], seconds

    def _deliver(self, tile: int, offset: int, count: int, sums: Array | None, delay: float, known: Known) -> None:
        data = None if sums is None else convert(sums, self._kernel.dtype)
        for peer, ways in self._ways.items():
            for ring, path in ways:
                arrive = partial(self._put, ring, tile, offset, count, data, known if peer == self._rank else None)
                self._send(delay + self._latency_to(peer) + path.latency, arrive)

    def _latency_to(self, peer: int) -> float:
        return self._peers[peer].latency if peer in self._peers else 0.0

    def _slice(self, count: int, rank: int) -> range:
        return piece_of(range(count), -(-count // len(self._ranks)), rank)

    def _meet(self, tile: int) -> Iterator[Signal]:
        launch, self._come_to = self._launch, tile
        self._events.wake(launch.progress)

        def late() -> list[int]:
            return [twin._rank for twin in self._twins if twin._come_to < tile]

        def why() -> tuple[str, tuple[int, int]]:
            return f"rank {late()[0]} to come to its tile {tile}", (self._number, late()[0])

        yield from launch.until(self._who, lambda: not late(), launch.progress, why)

    def _scatter(self, tile: int, count: int, sums: Array | None) -> None:
        self._unsummed[tile] = dict(self._known)
        for peer in self._ranks:
            own = self._slice(count, peer)
            part = None if sums is None else sums.ravel()[own.start : own.stop]
            adder = self._twins[peer]
            self._send(self._delay + self._latency_to(peer), partial(adder._add, tile, own, self._rank, part))

    def _add(self, tile: int, own: range, sender: int, part: Array | None) -> None:
        parts = self._parts.setdefault(tile, {})
        parts[sender] = part
        if len(parts) == len(self._ranks):
            arrays = [array for rank in self._ranks if (array := parts[rank]) is not None]
            total = np.asarray(reduce(UFUNCS[self._kernel.body[-1].combine or "add"], arrays)) if arrays else None
            del self._parts[tile]
            self._deliver(tile, own.start, len(own), total, 0.0, self._unsummed.pop(tile))
            self._events.wake(self._launch.progress)
