"""From a tiling to the splits and layouts that it implies."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from math import inf, prod

import numpy as np

from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Operand, Shape
from dojoc.plan.mesh import ROWS, Tiling
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.kernel.access import Access, Index
from dojort.mesh.instructions import aligned
from dojort.mesh.split import Axis, Side, Split, window

# Layers, the rounds of a search and the points of a sweep all ask for the same ones.
_remembered = lru_cache(maxsize=2**16)


@_remembered
def split_of(profile: Profile, tiling: Tiling) -> Split:
    sizes, order = profile.op.sizes, sorted(profile.mesh_order, key=lambda factor: factor not in tiling.outer)
    sides: tuple[tuple[Side, Shape], ...] = (("y", tiling.y), ("x", tiling.x))
    axes = tuple(
        Axis(side, prod(counts[faster] for faster in order[order.index(factor) + 1 :]), counts[factor], factor)
        for factor in range(len(sizes))
        for side, counts in sides
        if counts[factor] > 1
    )
    tile = tuple(-(-size // (y * x * trips)) for size, y, x, trips in zip(sizes, tiling.y, tiling.x, tiling.trips))
    loops = tuple((factor, tiling.trips[factor]) for factor in profile.loop_order if tiling.trips[factor] > 1)
    return Split(sizes, tile, axes, loops)


@_remembered
def result_layout(shape: Shape, split: Split) -> Split:
    """The result stays where it is computed. Partial results are reduced and scattered among their makers."""
    axes = [axis for axis in split.axes if axis.factor < len(shape)]
    return _scattered(shape, list(split.block[: len(shape)]), axes, split)


def layout_of(profile: Profile, counts: Array) -> Split:
    """The result's layout under the tiling with those counts."""
    return _layout_of(profile, counts.tobytes())


@_remembered
def _layout_of(profile: Profile, counts: bytes) -> Split:
    tiling = Tiling.of(np.frombuffer(counts, np.int64).reshape(ROWS, len(profile.op.sizes)))
    return result_layout(profile.op.result.shape, split_of(profile, tiling))


@_remembered
def window_bytes(operand: Operand, split: Split) -> int:
    """The bytes that one core reads of an operand."""
    return aligned(prod(window(operand.access, split.block).shape) * operand.value.dtype.bytes)


@_remembered
def sharded_layout(operand: Operand, split: Split) -> Split:
    """One copy of a weight over the cores of `split`, each part close to those that read it."""
    shape = operand.value.shape
    dims = {f: _leading(index, shape) for index in operand.access.indexes for f, _ in index.terms}
    axes = [replace(axis, factor=dims[axis.factor]) for axis in split.axes if axis.factor in dims]
    block = [-(-size // prod(axis.count for axis in axes if axis.factor == dim)) for dim, size in enumerate(shape)]
    return _scattered(shape, block, axes, split)


@_remembered
def spread_layout(shape: Shape, rows: int, columns: int) -> Split:
    """The layout that spreads one copy over the whole mesh."""
    axes = (Axis("y", 1, rows, 0), Axis("x", 1, columns, 0))
    cores = Split((rows * columns,), (1,), tuple(axis for axis in axes if axis.count > 1))
    return _scattered(shape, list(shape), [], cores)


def own_windows(split: Split, access: Access) -> tuple[Split, Split, Access]:
    """Every core's window of a tensor, seen as one tensor with a leading dimension for each axis of the grid.

    Returns that tensor's layout, and the split and the access by which each core reads the tiles of its own window.
    """
    held, grid, factors = window(access, split.block), split.grid_axes, len(split.sizes)
    counts, ones = tuple(axis.count for axis in grid), (1,) * len(grid)

    def axes(first: int) -> tuple[Axis, ...]:
        return tuple(replace(axis, factor=first + at) for at, axis in enumerate(grid))

    own = Access.plain(range(factors, factors + len(grid))).indexes
    within = (replace(index, dims=(index.dims[0] + len(grid),)) for index in held.access.indexes)
    return (
        Split((*counts, *held.shape), (*ones, *held.shape), axes(0)),
        Split((*split.block, *counts), (*split.tile, *ones), axes(factors), split.loops),
        Access((*own, *within)),
    )


def windows_key(split: Split, access: Access) -> Hashable:
    """A key for the fetches that leave the same bytes on the same cores, however their factors are numbered."""

    def part(factor: int) -> Hashable:
        return split.tile[factor], tuple((axis.side, axis.stride) for axis in split.axes_of(factor))

    indexes = tuple((i.dims, i.offset, tuple((c, part(f)) for f, c in i.terms)) for i in access.indexes)
    return split.grid, indexes, access.fill


def into_own_windows(split: Split, access: Access) -> Access:
    """The access by which one fetch without loops fills the tensor that `own_windows` describes."""
    return replace(access, indexes=(Index(()),) * len(split.axes) + access.indexes)


def _scattered(shape: Shape, block: list[int], axes: list[Axis], split: Split) -> Split:
    """Gives each axis of `split` that `axes` lacks to the dimension that it divides with least padding."""
    taken = {(axis.side, axis.stride) for axis in axes}

    def waste(dim: int, new: Axis) -> tuple[bool, float, int]:
        """Padding within the parts of a slower axis shifts them all, away from where the neighbours have theirs."""
        part = -(-block[dim] // new.count)
        is_inner = any(axis.factor == dim and axis.stride > new.stride for axis in axes)
        is_cut = any(axis.factor == dim for axis in axes)
        most = 1 + tuning.SLIGHT_SHIFT if is_inner else tuning.CROWDING if is_cut else inf
        return part * new.count > most * block[dim], part / block[dim], -block[dim]

    for axis in split.axes if shape else ():
        if (axis.side, axis.stride) not in taken:
            dim = min(range(len(shape)), key=lambda dim: waste(dim, axis))
            block[dim] = -(-block[dim] // axis.count)
            axes.append(replace(axis, factor=dim))
    return Split(shape, tuple(block), tuple(sorted(axes, key=lambda axis: axis.factor)))


@_remembered
def is_in_place(layout: Split, split: Split, access: Access) -> bool:
    return local_access(layout, split, access) is not None


def local_access(layout: Split, split: Split, access: Access) -> Access | None:
    """How `split` reads a tensor where it lies, if every core already holds all that it reads."""
    shape = layout.sizes
    if layout.grid != split.grid or access.lookups or access.overhangs(shape, split.sizes):
        return None
    readers = dict(zip(layout.grid_axes, split.grid_axes))
    reach = [min(block, size) for block, size in zip(split.block, split.sizes)]
    for index in access.indexes:
        lead, coefficients = _leading(index, shape), dict(index.terms)
        if any(layout.axes_of(dim) or layout.tile[dim] != shape[dim] for dim in index.dims if dim != lead):
            return None
        inner = index.length(shape) // shape[lead]
        for axis in layout.axes_of(lead):
            if coefficients.get(readers[axis].factor, 0) * split.steps[readers[axis]] != layout.steps[axis] * inner:
                return None
        first, last = index.bounds(reach)
        if first < 0 or last >= layout.tile[lead] * inner:
            return None
    return access


def _leading(index: Index, shape: Shape) -> int:
    return next((dim for dim in index.dims if shape[dim] > 1), index.dims[0])
