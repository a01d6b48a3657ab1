"""How factors are divided among cores and loop iterations, as formulas of their coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal

from dojort.kernel.access import Access, Index

Side = Literal["y", "x"]
Grid = tuple[tuple[Side, int], ...]


@dataclass(frozen=True)
class Axis:
    """The core at `position` along `side` of the mesh has the coordinate `position // stride % count`."""

    side: Side
    stride: int
    count: int
    factor: int


@dataclass(frozen=True)
class Split:
    """A factor is cut by its axes in the order listed, then by its loop, into tiles. Past its size lies padding.

    A tensor's layout is a split of its dimensions with no loops. The cores in use are a rectangle at the mesh's origin.
    """

    sizes: tuple[int, ...]
    tile: tuple[int, ...]
    axes: tuple[Axis, ...] = ()
    loops: tuple[tuple[int, int], ...] = ()  # (factor, trips), outermost first

    def __hash__(self) -> int:
        return hash((self.sizes, self.tile, self.loops))  # Hashing the axes too would show in the executor's time.

    @staticmethod
    def whole(sizes: tuple[int, ...]) -> Split:
        return Split(sizes, sizes)

    @cached_property
    def block(self) -> tuple[int, ...]:
        """What one core covers over all iterations."""
        trips = dict(self.loops)
        return tuple(length * trips.get(factor, 1) for factor, length in enumerate(self.tile))

    @cached_property
    def unlooped(self) -> Split:
        return Split(self.sizes, self.block, self.axes)

    @cached_property
    def steps(self) -> dict[Axis, int]:
        """How far along its factor one step of each axis moves."""
        return {
            axis: self.block[axis.factor] * prod(a.count for a in self.axes[at + 1 :] if a.factor == axis.factor)
            for at, axis in enumerate(self.axes)
        }

    @cached_property
    def grid_axes(self) -> tuple[Axis, ...]:
        """The axes in the order that numbers cores row by row."""
        return tuple(sorted(self.axes, key=lambda axis: (axis.side == "x", -axis.stride)))

    @cached_property
    def grid(self) -> Grid:
        return tuple((axis.side, axis.count) for axis in self.grid_axes)

    def axes_of(self, factor: int) -> list[Axis]:
        return [axis for axis in self.axes if axis.factor == factor]

    def extent(self, side: Side) -> int:
        return prod(axis.count for axis in self.axes if axis.side == side)

    def iterations(self, depth: int | None = None) -> int:
        return prod(trips for _, trips in self.loops[:depth])

    def origin(self, row: int, column: int) -> list[int]:
        """Where that core's block starts."""
        origin = [0] * len(self.sizes)
        for axis, step in self.steps.items():
            origin[axis.factor] += (row if axis.side == "y" else column) // axis.stride % axis.count * step
        return origin


@dataclass(frozen=True)
class Positions:
    """The positions that a tile reads along one index: `start + sum(stride * i)`, from its factors' origin."""

    start: int
    dims: tuple[tuple[int, int], ...]  # (stride, length)


@dataclass(frozen=True)
class Window:
    """The part of a tensor that one tile reads, as it lies in a fetched buffer."""

    runs: tuple[Positions, ...]  # Per index
    shape: tuple[int, ...]
    access: Access  # From the tile's factors into the buffer


def window(access: Access, tile: tuple[int, ...]) -> Window:
    """Positions that overlap (a halo) are held once, and ones with gaps between them (a stride) are packed."""
    runs: list[Positions] = []
    local: list[Index] = []
    for index in access.indexes:
        terms, (first, last) = index.terms, index.bounds(tile)
        if last - first < prod(tile[factor] for factor, _ in terms):
            runs.append(Positions(first, ((1, last - first + 1),)))
            local.append(Index((len(local),), terms, index.offset - first))
        else:
            ordered = sorted(terms, key=lambda term: -abs(term[1]))
            runs.append(Positions(index.offset, tuple((coefficient, tile[factor]) for factor, coefficient in ordered)))
            local += [Index((len(local) + at,), ((factor, 1),)) for at, (factor, _) in enumerate(ordered)]
    return Window(tuple(runs), tuple(length for run in runs for _, length in run.dims), Access(tuple(local)))
