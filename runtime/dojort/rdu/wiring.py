"""How the nodes of one configuration fire, and what each asks of the buffers between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from dojort.dtypes import Array, DType
from dojort.rdu import tiles
from dojort.rdu.code import Buffer, Configuration, Kernel, Load, Store, Table, buffers_of
from dojort.rdu.pcu import Task


@dataclass(frozen=True, eq=False)
class Stream:
    """Tiles on their way from `buffer.source` to an input of `reader`."""

    reader: int
    input: int
    buffer: Buffer
    needs: tiles.Needs
    element_bytes: int

    @property
    def source(self) -> int:
        return self.buffer.source

    @cached_property
    def filled(self) -> Array:
        """The bytes of all tiles before each, and last of them all."""
        return np.append(0, np.cumsum(self.needs.elements)) * self.element_bytes

    @property
    def bytes(self) -> int:
        return int(self.filled[-1])


class Wiring:
    def __init__(self, configuration: Configuration, ranks: int) -> None:
        self.configuration, self.ranks = configuration, ranks
        self.firings: list[int] = []
        self.tiles: list[int] = []  # That each node makes. One that sums over tiles makes fewer than it fires.
        for node in configuration.nodes:
            firings = self.tiles[node.buffer.source] if isinstance(node, Store) else prod(node.nest.trips(ranks))
            self.firings.append(firings)
            made = tiles.result_nest(node.nest, node.rank).trips(ranks) if isinstance(node, Kernel) else [firings]
            self.tiles.append(prod(made))
        self.streams = [
            self._stream(number, at, buffer)
            for number, node in enumerate(configuration.nodes)
            for at, buffer in buffers_of(node).items()
        ]

    def made_by(self, node: int, tile: Array) -> Array:
        """The firing that completes each of these tiles."""
        return (tile + 1) * (self.firings[node] // self.tiles[node]) - 1

    def source(self, feed: Buffer | Table) -> tuple[tuple[int, ...], DType]:
        """The shape and type of the tensor that an input reads."""
        tensors = self.configuration.tensors
        if isinstance(feed, Table):
            return tensors[feed.tensor].shape, tensors[feed.tensor].dtype
        node = self.configuration.nodes[feed.source]
        assert not isinstance(node, Store)
        return tensors[node.tensor].shape if isinstance(node, Load) else node.shape, feed.dtype or node.dtype

    def loaded(self, load: Load) -> tuple[tiles.Boxes, Array]:
        return tiles.loaded(load.nest, load.access, self.configuration.tensors[load.tensor].shape, self.ranks)

    def staged(self, load: Load) -> Array:
        """Per tile."""
        rows = 0 if load.staging is None else self.configuration.tensors[load.staging].shape[0]
        return tiles.staged(prod(load.nest.trips(self.ranks)), rows)

    def _stream(self, number: int, at: int, buffer: Buffer) -> Stream:
        source, reader = self.configuration.nodes[buffer.source], self.configuration.nodes[number]
        if isinstance(source, Load):
            needs = tiles.needs_of_load(*self.loaded(source), self.firings[number])
        else:
            assert isinstance(source, Kernel)
            result = tiles.result_nest(source.nest, source.rank)
            if isinstance(reader, Kernel):
                needs = tiles.needs_of_result(result, source.shares, reader.nest, reader.inputs[at].access, self.ranks)
            else:
                needs = tiles.Needs.in_turn(tiles.result_elements(result, source.shares, self.ranks))
        return Stream(number, at, buffer, needs, (buffer.dtype or source.dtype).bytes)


def task_of(kernel: Kernel) -> Task:
    accesses = tuple(each.access for each in kernel.inputs)
    return Task(kernel.body, accesses, kernel.nest.sizes, kernel.nest.tile, kernel.rank, kernel.dtype)
