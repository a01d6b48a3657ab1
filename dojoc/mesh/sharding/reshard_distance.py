"""How far an operand's elements go from their owners to their readers, judged by a few of them.

Data moves along its owner's row and then along its reader's column, so the two sides of the mesh are judged apart.
Arrays start with the side: down the mesh, and then across it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dojoc.analysis.probes import SPREAD, Probes
from dojoc.ir.graph import Shape
from dojort.dtypes import Array
from dojort.mesh.split import Split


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
    mean = ways[..., :SPREAD].sum(-1, dtype=np.int32).max(0) / SPREAD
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
