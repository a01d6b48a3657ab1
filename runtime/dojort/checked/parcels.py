"""Which elements pass between which cores in a transfer, found element by element."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from dojort.checked.routes import Routes
from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.kernel.views import index_error
from dojort.mesh.instructions import Shards
from dojort.mesh.split import Positions, Split, window

Origin = tuple[int, ...]


class Home(NamedTuple):
    """A layout on a mesh of so many `columns`. What lies in the DRAM at the edge belongs to the member `edge`."""

    layout: Split
    columns: int
    edge: int | None = None

    @staticmethod
    def of(shards: Shards, routes: Routes) -> Home:
        is_at_edge = shards.buffer.space == "dram" and not routes.machine.dram.is_local
        return Home(shards.layout, routes.columns, routes.edge if is_at_edge else None)

    @property
    def owners(self) -> Collection[int]:
        return origins(self.layout, self.columns) if self.edge is None else (self.edge,)


class _Cut(NamedTuple):
    """The positions along one index that share an owner. Sums over the indexes give owners and elements."""

    owner: int
    in_tile: Array
    in_home: Array


@dataclass(eq=False, slots=True)
class Parcel:
    """What one message carries between an owner's block and the tiles of workers that all hold the same part."""

    owner: int
    workers: tuple[int, ...]
    cuts: Sequence[_Cut]
    elements: int
    rows: int = 1  # A lookup asks for each row apart.

    def in_tile(self) -> Array:
        return _sums(cut.in_tile for cut in self.cuts)

    def in_home(self) -> Array:
        return _sums(cut.in_home for cut in self.cuts)


class Manifest:
    """A transfer's parcels, with the numbers of those that each member has a part in."""

    def __init__(self, parcels: Sequence[Parcel]) -> None:
        self.parcels = parcels
        self.of_owner: dict[int, list[int]] = {}
        self.of_worker: dict[int, list[int]] = {}
        by_group: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, parcel in enumerate(parcels):
            self.of_owner.setdefault(parcel.owner, []).append(number)
            by_group[parcel.workers].append(number)
        for workers, numbers in by_group.items():
            self.of_worker |= dict.fromkeys(workers, numbers)

    def in_home(self, owner: int) -> Array:
        """Every element of that owner's block that the transfer touches."""
        return np.concatenate([self.parcels[number].in_home().ravel() for number in self.of_owner[owner]])


@lru_cache(maxsize=256)
def origins(split: Split, columns: int) -> dict[int, Origin]:
    """Where the block of each core in use starts."""
    spots = product(range(split.extent("y")), range(split.extent("x")))
    return {row * columns + column: tuple(split.origin(row, column)) for row, column in spots}


@lru_cache(maxsize=256)
def groups(split: Split, columns: int, factors: frozenset[int]) -> list[tuple[Origin, tuple[int, ...]]]:
    """The cores whose tiles are the same along `factors`."""
    found: dict[Origin, list[int]] = defaultdict(list)
    for member, origin in origins(split, columns).items():
        found[tuple(start * (factor in factors) for factor, start in enumerate(origin))].append(member)
    return [(origin, tuple(members)) for origin, members in found.items()]


def trip_offsets(split: Split, counters: Sequence[int]) -> Origin:
    """Where the tile of these trips of the outermost loops starts within a core's block."""
    moved = {factor: counter * split.tile[factor] for (factor, _), counter in zip(split.loops, counters)}
    return tuple(moved.get(factor, 0) for factor in range(len(split.sizes)))


def window_parcels(
    home: Home, split: Split, access: Access, offsets: Origin, readers: Iterable[tuple[Origin, tuple[int, ...]]]
) -> list[Parcel]:
    """Between `home` and the windows that `access` gives the tiles of `split`. None holds what is outside it."""
    runs, parcels = window(access, split.tile).runs, []
    lengths = [prod(length for _, length in run.dims) for run in runs]
    strides = [prod(lengths[at + 1 :]) for at in range(len(runs))]
    for origin, workers in readers:
        choices = []
        for index, run, stride in zip(access.indexes, runs, strides):
            start = run.start + sum(step * (origin[factor] + offsets[factor]) for factor, step in index.terms)
            choices.append(_cuts(home, index.dims, Positions(start, run.dims), stride))
        for cuts in product(*choices):
            owner = sum(cut.owner for cut in cuts) if home.edge is None else home.edge
            parcels.append(Parcel(owner, workers, cuts, prod(len(cut.in_tile) for cut in cuts)))
    return parcels


@lru_cache(maxsize=256)
def block_parcels(home: Home) -> dict[int, Parcel]:
    """Between each owner's block and the whole tensor. A block that is all padding has none."""
    sizes = home.layout.sizes
    corner = (0,) * len(sizes)
    parcels = window_parcels(home, Split.whole(sizes), Access.plain(range(len(sizes))), corner, [(corner, ())])
    return {parcel.owner: parcel for parcel in parcels}


def dealt_parcels(whole: Home, shard: Home, dim: int, replica: int, replicas: int) -> list[Parcel]:
    """Between the owners of a tensor and, as their workers, those of that replica's shard of it."""
    rows = np.arange(replica, whole.layout.sizes[dim], replicas)
    owners, in_home = (each.take(rows, dim).ravel() for each in _places(whole))
    workers, in_tile = (each.take(range(len(rows)), dim).ravel() for each in _places(shard))
    order = np.lexsort((workers, owners))
    parcels = []
    for part in (
        np.split(order, np.flatnonzero(np.diff(owners[order]) | np.diff(workers[order])) + 1) if len(rows) else ()
    ):
        owner, worker = int(owners[part[0]]), int(workers[part[0]])
        parcels.append(Parcel(owner, (worker,), [_Cut(owner, in_tile[part], in_home[part])], len(part)))
    return parcels


def _places(home: Home) -> tuple[Array, Array]:
    """For each element: its owner, and its place in that owner's block."""
    sizes = home.layout.sizes
    owners, elements = (each.reshape(sizes) for each in _tables(home, tuple(range(len(sizes)))))
    return owners if home.edge is None else np.full(sizes, home.edge), elements


def looked_up_parcels(
    home: Home,
    split: Split,
    access: Access,
    shape: tuple[int, ...],
    origin: Origin,
    workers: tuple[int, ...],
    indices: Sequence[Array],
    drops: bool = False,
) -> list[Parcel]:
    """For one tile, whose buffer has `shape`. `indices` has each lookup's positions. Padding asks for nothing.

    An index that is out of range is an error, unless it `drops` those.
    """
    within = np.indices(shape, sparse=True)
    positions = [start + each for start, each in zip(origin, within)]
    wanted = np.ones(shape, bool)
    for at, size in zip(positions, split.sizes):
        wanted &= at < size
    owners, in_home, found = np.zeros(shape, int), np.zeros(shape, int), iter(indices)
    is_real = wanted.copy()
    for index in access.indexes:
        owner_of, element_of = _tables(home, index.dims)
        if index.lookup is None:
            at = np.asarray(sum((step * positions[factor] for factor, step in index.terms), index.offset))
            wanted &= (at >= 0) & (at < len(owner_of))
        else:
            at = np.broadcast_to((given := next(found)).reshape(given.shape[: len(shape)]), shape)
            if drops:
                wanted &= (at >= 0) & (at < len(owner_of))
            elif (wrong := at[is_real & ((at < 0) | (at >= len(owner_of)))]).size:
                raise index_error(wrong[0], len(owner_of))
        owners += owner_of.take(at.astype(np.int64), mode="clip")
        in_home += element_of.take(at.astype(np.int64), mode="clip")
    last = max(index.dims[-1] for index in access.indexes if index.lookup is not None)
    along_row = {factor for index in access.indexes if index.dims[0] > last for factor, _ in index.terms}
    rows = np.zeros(shape, int)
    for factor in set(range(len(shape))) - along_row:
        rows = rows * shape[factor] + within[factor]
    parcels = []
    for owner in np.unique(owners[wanted]).tolist():
        mine = np.flatnonzero(wanted & (owners == owner))
        cut = _Cut(owner, mine, in_home.ravel()[mine])
        asked = len(np.unique(rows.ravel()[mine]))
        parcels.append(Parcel(owner if home.edge is None else home.edge, workers, [cut], len(mine), asked))
    return parcels


@lru_cache(maxsize=8192)
def _cuts(home: Home, dims: tuple[int, ...], run: Positions, stride: int) -> list[_Cut]:
    owner_of, element_of = _tables(home, dims)
    positions = run.start + _sums(step * np.arange(length) for step, length in run.dims).ravel()
    inside = np.flatnonzero((positions >= 0) & (positions < len(owner_of)))
    owners = owner_of[positions[inside]]
    parts = [(owner, inside[owners == owner]) for owner in dict.fromkeys(owners.tolist())]
    return [_Cut(owner, part * stride, element_of[positions[part]]) for owner, part in parts]


@lru_cache(maxsize=512)
def _tables(home: Home, dims: tuple[int, ...]) -> tuple[Array, Array]:
    """For each position along `dims`, flattened: what it adds to its owner's number, and to its place in the block."""
    layout, owners, elements = home.layout, [], []
    for dim in dims:
        positions = np.arange(layout.sizes[dim])
        owner = np.zeros_like(positions)
        for axis in layout.axes_of(dim):
            apart = axis.stride * (home.columns if axis.side == "y" else 1)
            owner += positions // layout.steps[axis] % axis.count * apart
        owners.append(owner)
        elements.append(positions % max(layout.tile[dim], 1) * prod(layout.tile[dim + 1 :]))
    return _sums(owners).ravel(), _sums(elements).ravel()


_ZERO = np.zeros(1, np.int64)


def _sums(parts: Iterable[Array]) -> Array:
    """Every sum of one item from each part."""
    return reduce(np.add.outer, list(parts) or [_ZERO])
