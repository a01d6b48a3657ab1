"""What the counters of a configuration imply: each node's tiles, and what passes through each buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from dojort.checked.rdu.boxes import Tile, block, common, counted, piece_of, window, without_halos
from dojort.checked.rdu.ring import Stream
from dojort.rdu.code import Buffer, Configuration, Kernel, Load, Store, Table, buffers_of


def gathers(kernel: Kernel) -> bool:
    return kernel.shares and kernel.nest.shard is not None and kernel.nest.shard < kernel.rank


def combines(kernel: Kernel) -> bool:
    return kernel.shares and kernel.nest.shard is not None and kernel.nest.shard >= kernel.rank


class Streams:
    """Lists are by rank."""

    def __init__(self, configuration: Configuration, ranks: int) -> None:
        self._configuration, self._ranks = configuration, range(ranks)
        self.counted: dict[int, list[list[Tile]]] = {}  # The factors at each firing of a load or a kernel
        self.made: dict[int, list[list[Tile]]] = {}  # The tiles that it sends
        self._fresh: dict[int, list[int]] = {}
        self.into: dict[tuple[int, int], list[Stream]] = {}  # By reader and input
        for number, node in enumerate(configuration.nodes):
            if not isinstance(node, Store):
                self.counted[number] = [counted(node.nest, rank, ranks) for rank in self._ranks]
            if isinstance(node, Load):
                shape = configuration.tensors[node.tensor].shape
                windows = [[window(tile, node.access, shape) for tile in own] for own in self.counted[number]]
                self.made[number], self._fresh[number] = without_halos(windows)
            elif isinstance(node, Kernel):
                self.made[number] = [self._results(node, rank) for rank in self._ranks]
            for at, buffer in buffers_of(node).items():
                self.into[number, at] = [self._stream(number, at, buffer, rank) for rank in self._ranks]

    def shape(self, feed: Buffer | Table) -> tuple[int, ...]:
        source = feed if isinstance(feed, Table) else self._configuration.nodes[feed.source]
        return source.shape if isinstance(source, Kernel) else self._configuration.tensors[source.tensor].shape

    def _results(self, kernel: Kernel, rank: int) -> list[Tile]:
        nest, ranks = kernel.nest, len(self._ranks)
        own, trips = block(nest.sizes, nest.shard, rank, ranks)[: kernel.rank], nest.trips(ranks)
        loops = {factor: count for factor, count in zip(nest.loops, trips) if factor < kernel.rank}
        tiles = list[Tile]()
        for counters in np.ndindex(*loops.values()):
            at = dict(zip(loops, counters))
            box = tuple(piece_of(whole, nest.tile[dim], at.get(dim, 0)) for dim, whole in enumerate(own))
            tiles.append(box if all(box) else None)
        return tiles

    def _stream(self, number: int, at: int, buffer: Buffer, rank: int) -> Stream:
        source, reader = self._configuration.nodes[buffer.source], self._configuration.nodes[number]
        assert not isinstance(source, Store)
        made = self.made[buffer.source]
        tiles = list(zip(*(made if isinstance(source, Kernel) and gathers(source) else [made[rank]])))
        if not isinstance(reader, Kernel):
            return Stream(source.dtype, tiles, [], [[tile] for tile in range(len(tiles))])
        windows = [window(tile, reader.inputs[at].access, self.shape(buffer)) for tile in self.counted[number][rank]]
        if isinstance(source, Kernel):
            return Stream(source.dtype, tiles, windows, _overlapping(tiles, windows, source.rank))
        # A load may bring the same box many times. Its counters, the outer ones of its reader, say which is meant.
        turns = [firing * prod(source.nest.trips(len(made))) // len(windows) for firing in range(len(windows))]
        fresh = self._fresh[buffer.source]
        wanted = [_reaching_back(made[rank], box, turn, fresh[turn]) for box, turn in zip(windows, turns)]
        return Stream(buffer.dtype or source.dtype, tiles, windows, wanted)


def _reaching_back(tiles: Sequence[Tile], box: Tile, turn: int, fresh: int) -> range:
    first = turn
    while first > fresh and (tiles[first - 1] is None or common(tiles[first - 1], box) is not None):
        first -= 1
    while first < turn and tiles[first] is None:
        first += 1
    return range(first, turn + 1)


def _overlapping(tiles: Sequence[Sequence[Tile]], windows: Sequence[Tile], dims: int) -> list[list[int]]:
    pieces = [(number, box) for number, boxes in enumerate(tiles) for box in boxes if box is not None]
    numbers = np.array([number for number, _ in pieces], int)
    ends = np.array([[(each.start, each.stop) for each in box] for _, box in pieces], int)
    starts, stops = ends.reshape(len(pieces), dims, 2).transpose(2, 1, 0)

    @cache
    def touched(box: Tile) -> list[int]:
        is_touched = np.full(len(pieces), box is not None)
        for each, start, stop in zip(box or (), starts, stops):
            is_touched &= (start < each.stop) & (stop > each.start)
        return list(dict.fromkeys(numbers[is_touched].tolist()))

    return [touched(box) for box in windows]
