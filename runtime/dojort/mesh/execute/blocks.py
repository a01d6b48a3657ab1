"""Moves between three arrangements of the same elements: per-core blocks, a whole tensor, and a kernel's frame."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from dojort.dtypes import Array, DType
from dojort.kernel.access import Access, Index
from dojort.kernel.evaluate import Frame
from dojort.kernel.views import Reading, broadcast, inverse
from dojort.mesh.split import Split, window

_Key = TypeVar("_Key", Split, Access)


def shared(key: _Key) -> _Key:
    """One object for all that are equal, so that what follows from them is worked out once and found quickly."""
    return cast(_Key, _first_seen(key))


@lru_cache(maxsize=8192)
def _first_seen(key: Split | Access) -> Split | Access:
    return key


@lru_cache(maxsize=4096)
def _nesting(split: Split) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Puts each factor's grid axes just before its tile axis, so that row-major order is the whole tensor's order.

    Returns where each grid axis goes, and where each tile axis goes.
    """
    order = [item for f in range(len(split.sizes)) for item in (*split.axes_of(f), f)]
    return tuple(map(order.index, split.grid_axes)), tuple(map(order.index, range(len(split.sizes))))


@lru_cache(maxsize=4096)
def _nested_shape(split: Split) -> tuple[int, ...]:
    grid, tiles = _nesting(split)
    lengths = dict(zip((*grid, *tiles), (*(axis.count for axis in split.grid_axes), *split.tile)))
    return tuple(lengths[axis] for axis in range(len(lengths)))


@lru_cache(maxsize=4096)
def padded_shape(split: Split) -> tuple[int, ...]:
    return tuple(block * prod(axis.count for axis in split.axes_of(f)) for f, block in enumerate(split.block))


def poison(shape: Sequence[int], dtype: DType) -> Array:
    return np.full(shape, np.nan if dtype.is_float else dtype.highest, dtype.carrier)


def assemble(blocks: Array, layout: Split) -> Array:
    """The tensor whose blocks these are, with its padding."""
    grid, tiles = _nesting(layout)
    nested = blocks.transpose(inverse(grid + tiles))
    return broadcast(nested, _nested_shape(layout)).reshape(padded_shape(layout))


def crop(array: Array, shape: Sequence[int]) -> Array:
    return array if array.shape == shape else array[(*map(slice, shape), ...)]  # type: ignore[arg-type]


def as_blocks(canvas: Array, layout: Split) -> Array:
    """A writable view of a tensor (at least as large as the padded one) as the blocks of `layout`."""
    grid, tiles = _nesting(layout)
    return crop(canvas, padded_shape(layout)).reshape(_nested_shape(layout), copy=False).transpose([*grid, *tiles])


def overwrite(array: Array, place: Any, values: Array) -> Array:
    array[place] = values
    return array


def windows(tensor: Array, split: Split, access: Access, depth: int, dtype: DTypeLike | None = None) -> Array:
    """Every window that a fetch delivers, with axes for its `depth` loops, the grid, and then the buffer's own."""
    view = _window_reading(split, access, depth, tensor.shape).view(tensor, access.fill, dtype)
    return broadcast(view, (*(trips for _, trips in split.loops[:depth]), *view.shape[depth:])) if depth else view


@lru_cache
def plain_access(rank: int) -> Access:
    return Access.plain(range(rank))


@lru_cache(maxsize=4096)
def window_shape(split: Split, access: Access) -> tuple[int, ...]:
    return window(access, split.tile).shape


@lru_cache(maxsize=4096)
def _window_reading(split: Split, access: Access, depth: int, shape: tuple[int, ...]) -> Reading:
    outer = [(factor, split.tile[factor], trips) for factor, trips in split.loops[:depth]]
    outer += [(axis.factor, split.steps[axis], axis.count) for axis in split.grid_axes]
    lengths = [count for _, _, count in outer]
    indexes = []
    for index, run in zip(access.indexes, window(access, split.tile).runs):
        coefficients = dict(index.terms)
        terms = [(at, coefficients[f] * step) for at, (f, step, _) in enumerate(outer) if f in coefficients]
        terms += [(len(lengths) + at, stride) for at, (stride, _) in enumerate(run.dims)]
        lengths += [length for _, length in run.dims]
        indexes.append(Index(index.dims, tuple(terms), run.start))
    return Reading(indexes, lengths, shape)


@lru_cache(maxsize=4096)
def block_layout(split: Split, rank: int) -> Split:
    """That of a result which stays on the cores that compute it."""
    return shared(Split(split.sizes[:rank], split.block[:rank], split.axes))


@lru_cache(maxsize=4096)
def placing(split: Split, layout: Split) -> tuple[Split, tuple[int, ...]]:
    """The layout in which the cores of `split` hold a result, and a shape that covers both it and `layout`."""
    rank = len(layout.sizes)
    writer = Split(layout.sizes, split.block[:rank], tuple(axis for axis in split.axes if axis.factor < rank))
    return shared(writer), tuple(map(max, padded_shape(writer), padded_shape(layout)))


def tile_offsets(split: Split, counters: Sequence[int]) -> tuple[int, ...]:
    """Where the tile of this iteration starts within a core's block."""
    offsets = [0] * len(split.sizes)
    for (factor, _), counter in zip(split.loops, counters):
        offsets[factor] = counter * split.tile[factor]
    return tuple(offsets)


@lru_cache(maxsize=256)
def _first_frame(split: Split) -> Frame:
    grid, tiles = _nesting(split)
    shape = _nested_shape(split)
    coordinates = np.indices(shape, sparse=True)
    positions = [coordinates[axis] for axis in tiles]
    for axis, at in zip(split.grid_axes, grid):
        positions[axis.factor] = positions[axis.factor] + coordinates[at] * split.steps[axis]
    return Frame(shape, tiles, tuple(positions), split.sizes)


@lru_cache(maxsize=1024)
def frame_of(split: Split, offsets: tuple[int, ...], microbatch: int = 0, replica: int = 0) -> Frame:
    first = _first_frame(split)
    positions = tuple(at + offset if offset else at for at, offset in zip(first.positions, offsets))
    return Frame(first.shape, first.axes, positions, first.sizes, microbatch, replica)


def reducing_axes(split: Split, rank: int) -> list[int]:
    """The frame's axes that run over the cores among which a reduction is split."""
    return [at for axis, at in zip(split.grid_axes, _nesting(split)[0]) if axis.factor >= rank]


def into_frame(blocks: Array, split: Split, access: Access, offsets: tuple[int, ...]) -> Array:
    """A buffer's blocks as an operand: read through `access`, from `offsets` along the factors."""
    strides = blocks.strides[: len(split.axes)]
    if any(length > 1 and not stride for length, stride in zip(blocks.shape, strides)):  # A shared copy stays one.
        blocks = blocks[tuple(slice(None if stride else 1) for stride in strides)]
    return _frame_reading(split, access, blocks.shape, offsets).view(blocks, 0)


@lru_cache(maxsize=4096)
def _frame_reading(split: Split, access: Access, shape: tuple[int, ...], offsets: tuple[int, ...]) -> Reading:
    grid, tiles = _nesting(split)
    indexes = [Index((dim,), () if shape[dim] == 1 else ((axis, 1),)) for dim, axis in enumerate(grid)]
    for index in access.indexes:
        offset = index.offset + sum(coefficient * offsets[factor] for factor, coefficient in index.terms)
        terms = [(tiles[factor], coefficient) for factor, coefficient in index.terms]
        indexes.append(Index(tuple(len(grid) + dim for dim in index.dims), tuple(terms), offset))
    return Reading(indexes, _nested_shape(split), shape)


def out_of_frame(array: Array, split: Split, rank: int) -> Array:
    """A kernel's result as blocks of its first `rank` factors."""
    grid, tiles = _nesting(split)
    array = array.reshape((1,) * (len(grid) + len(tiles) - array.ndim) + array.shape)
    blocks = array.transpose([*grid, *tiles])
    cores = blocks.shape[: len(grid)]
    return broadcast(blocks.reshape(blocks.shape[: len(grid) + rank]), (*cores, *split.tile[:rank]))
