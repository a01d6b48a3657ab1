"""How far an operand's elements go from their owners to their readers, judged by a few of them.

Data moves along its owner's row and then along its reader's column, so the two sides of the mesh are judged apart.
Arrays start with the side: down the mesh, and then across it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from dojoc.ir.graph import Op, Shape
from dojort.dtypes import Array
from dojort.program.split import Split

# Points that are spread evenly give the mean distance. Corners are added for the longest.
_SPREAD, _CORNERS = 32, 8


@cache
def _unit_points(dimensions: int) -> Array:
    """(dimension, point) in [0, 1). Steps of square roots keep in step with no regular cut, nor with each other."""
    primes = [n for n in range(2, 8 * dimensions + 3) if all(n % d for d in range(2, n))][:dimensions]
    spread = (0.5 + np.sqrt(primes)[:, None] * np.arange(_SPREAD)) % 1
    signs = np.bitwise_count((np.arange(dimensions)[:, None] % 4 + _CORNERS // 2) & np.arange(_CORNERS)) % 2
    return np.hstack([spread, signs * (1 - 1e-12)])


@dataclass(frozen=True)
class Probes:
    """Points of an op's factors, and the element that each reads of one operand."""

    factors: Array  # (factor, point)
    element: Array  # (dimension, point)
    major: Array  # Per dimension, the factor that moves furthest along it; -1 if there is none
    covered: Array  # Per dimension, the share of it that the op reads

    @staticmethod
    def of(op: Op, operand: int) -> Probes:
        shape, indexes = op.operands[operand].value.shape, op.operands[operand].access.indexes
        points = _unit_points(len(op.sizes) + len(indexes))
        factors = (points[: len(op.sizes)] * np.array(op.sizes)[:, None]).astype(np.int64)
        element = np.zeros((len(shape), points.shape[1]), np.int64)
        major, covered = np.full(len(shape), -1), np.ones(len(shape))
        for index, anywhere in zip(indexes, points[len(op.sizes) :]):
            dims, length = list(index.dims), index.length(shape)
            position = sum((coefficient * factors[f] for f, coefficient in index.terms), 0 * element[0] + index.offset)
            if index.lookup is not None:
                position = (anywhere * length).astype(np.int64)
            element[dims] = np.unravel_index(position.clip(0, length - 1), [shape[dim] for dim in dims])
            lead = next((dim for dim in dims if shape[dim] > 1), dims[0])
            major[lead] = max(index.terms, key=lambda term: abs(term[1]) * (op.sizes[term[0]] - 1), default=(-1,))[0]
            first, last = index.bounds(op.sizes)
            covered[lead] = 1 if index.lookup is not None else min((last - first + 1) / length, 1)
        return Probes(factors, element, major, covered)


class Owners:
    """Several layouts of one tensor."""

    def __init__(self, layouts: Sequence[Split], shape: Shape) -> None:
        depth = max((len(layout.axes) for layout in layouts), default=0)
        # Per side, layout and axis, slowest first: the dimension, its step, the count and the stride
        table = np.tile(np.array([0, 1, 1, 0]), (2, len(layouts), max(depth, 1), 1))
        self.cuts = np.ones((2, len(shape), len(layouts)))  # Of each dimension, less those that hold only padding
        for row, layout in enumerate(layouts):
            filled = [0, 0]
            for axis in layout.grid_axes:
                side = int(axis.side == "x")
                table[side, row, filled[side]] = axis.factor, layout.steps[axis], axis.count, axis.stride
                self.cuts[side, axis.factor, row] *= min(axis.count, -(-shape[axis.factor] // layout.steps[axis]))
                filled[side] += 1
        self._dim, self._step, self._count, self._stride = np.moveaxis(table, -1, 0)[..., None]
        self.extents = self._count[..., 0].prod(-1)
        self.slowest_down = self._dim[0, :, 0, 0], self._count[0, :, 0, 0]

    def positions(self, element: Array) -> Array:
        """(side, layout, point)"""
        if not len(element):
            return np.zeros((*self.extents.shape, element.shape[1]), np.int64)
        return (element[self._dim[..., 0]] // self._step % self._count * self._stride).sum(2)


class Readers:
    """Several tilings of one op. `cuts` is (side, factor, tiling), and `block` is what a core covers of each factor."""

    def __init__(self, cuts: Array, is_outer: Array, block: Array, mesh_order: Sequence[int]) -> None:
        self.cuts, self.is_outer, self._block = cuts, is_outer, block
        self.extents = self.inner_extents = cuts.prod(1)
        order = list(mesh_order)
        self.strides = np.empty_like(cuts)
        if is_outer.any():
            outer, inner = (np.where(each, cuts, 1)[:, order].cumprod(1) for each in (is_outer, ~is_outer))
            self.inner_extents = inner[:, -1]
            self.strides[:, order] = np.where(is_outer[order], self.extents[:, None] / outer, inner[:, -1:] / inner)
        else:
            self.strides[:, order] = self.extents[:, None] / cuts[:, order].cumprod(1)

    def reach(self, factors: frozenset[int]) -> Array:
        """(side, tiling): from the first to the last of the cores whose tiles are the same in those factors."""
        others = [factor for factor in range(len(self._block)) if factor not in factors]
        return ((self.cuts[:, others] - 1) * self.strides[:, others]).sum(1).astype(np.int64)

    def multicast_share(self, factors: frozenset[int]) -> Array:
        """(side, tiling). Groups that vary faster than a replicating factor are interleaved, and share its links."""
        others = [factor for factor in range(len(self._block)) if factor not in factors]
        cuts = self.cuts[:, others]
        return (cuts * self.strides[:, others] * (cuts > 1)).max(1, initial=0) / self.extents

    def positions(self, factors: frozenset[int], points: Array) -> Array:
        """(side, tiling, point): the first core that reads each point."""
        own = sorted(factors)
        parts, across = np.floor(points[own, None] / self._block[own, :, None]), self.cuts[1, own, :, None]
        down = np.floor(parts / across)
        return (np.array([down, parts - down * across]) * self.strides[:, own, :, None]).sum(1).astype(np.int16)

    @cached_property
    def slowest_across(self) -> Array:
        """Per tiling, the factor that varies slowest across the mesh."""
        return (self.strides[1] * (self.cuts[1] > 1)).argmax(0)


class Travel(NamedTuple):
    """Each is (side, layout, tiling)."""

    share: Array  # Of a line's bytes, on its busiest link
    hops: Array  # The most that anything makes
    seconds: Array  # The latency of the slowest


def travel(
    probes: Probes, factors: frozenset[int], owners: Owners, readers: Readers, arrivals: Array, paired: bool
) -> Travel:
    """`arrivals` is (side, position). If the layouts are `paired` with the tilings, their axis has the length 1."""
    starts = owners.positions(probes.element).astype(np.int16)
    firsts = readers.positions(factors, probes.factors)[:, None]
    lasts = firsts + readers.reach(factors)[:, None, :, None].astype(np.int16)
    starts, extents = (each[:, None] if paired else each[:, :, None] for each in (starts, owners.extents))
    ways = np.maximum([lasts - starts, starts - firsts], 0)
    # Whether data is gathered, shuffled or squeezed, the busiest link has about twice the mean.
    mean = ways[..., :_SPREAD].sum(-1, dtype=np.int32).max(0) / _SPREAD
    shares = 2 * mean / np.maximum(extents, readers.extents[:, None])
    if probes.major.size and readers.cuts.shape[1]:
        shares = np.maximum(shares, _funnelled(probes, owners, readers, paired))
    start, first, last = (arrivals[np.arange(2)[:, None, None, None], each] for each in (starts, firsts, lasts))
    return Travel(np.minimum(shares, 1), ways.max((0, -1)), np.maximum(last - start, start - first).max(-1))


def _funnelled(probes: Probes, owners: Owners, readers: Readers, paired: bool) -> Array:
    """Where owners cut a dimension down the mesh and readers across it, a line's data all goes to one end."""
    tilings = np.arange(readers.cuts.shape[2])
    layouts = tilings[None] if paired else np.arange(owners.cuts.shape[2])[:, None]
    dim, count = (each[layouts] for each in owners.slowest_down)
    factor = probes.major[dim]
    down, across = readers.cuts[:, factor, tilings]
    sources = np.where((factor >= 0) & (down == 1), np.minimum(count, across), 1)

    factor = readers.slowest_across
    is_major = probes.major[:, None] == factor
    down, across = readers.cuts[:, factor, tilings]
    targets = np.where(is_major.any(0), np.clip(owners.cuts[0][is_major.argmax(0), layouts] / down, 1, across), 1)
    return 1 - 1 / np.array([sources, targets])
