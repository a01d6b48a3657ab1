"""How far an operand's elements go from their owners to their readers, judged by a few of them.

Data moves along its owner's row and then along its reader's column, so the two sides of the mesh are judged apart.
Arrays have an axis for the side: down the mesh, and then across it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dojoc.analysis.probes import POINTS, SPREAD
from dojoc.mesh.sharding.op_table import ProbeTable
from dojort.dtypes import Array
from dojort.machine.topology import expand_ranges
from dojort.mesh.split import Split

if TYPE_CHECKING:
    from dojoc.mesh.sharding.cost import Flows

_NO_AXIS = (0, 1, 1, 0, 1)


@lru_cache(maxsize=2**16)
def _axes(layout: Split) -> tuple[tuple[tuple[int, ...], ...], ...]:
    """Per side, slowest first: the dimension, its step, the count, the stride, and the parts that are not padding."""
    sides: tuple[list[tuple[int, ...]], ...] = ([], [])
    for axis in layout.grid_axes:
        step = layout.steps[axis]
        filled = min(axis.count, -(-layout.sizes[axis.factor] // step))
        sides[axis.side == "x"].append((axis.factor, step, axis.count, axis.stride, filled))
    return tuple(map(tuple, sides))


class Owners:
    """Tensors as streams read them: for each of the `streams`, the one of the `layouts` that `which` names."""

    def __init__(self, layouts: Sequence[Split], which: Array, probes: ProbeTable, streams: Array) -> None:
        numbers: dict[tuple[tuple[int, ...], ...], int] = {}
        sides = np.array([[numbers.setdefault(side, len(numbers)) for side in _axes(each)] for each in layouts])
        depth = max([1, *map(len, numbers)])
        table = np.array([(*side, *(_NO_AXIS,) * (depth - len(side))) for side in numbers], float)
        dim, step, count, stride, filled = table.T.take(sides[which].T, -1)  # Each (axis, side, owner)
        dim, self.probes, self.streams = dim.astype(np.int64), probes, streams
        self.extents = count.prod(0)
        self.slowest_down = dim[0, 0], count[0, 0]
        # (side, dimension, owner), less the parts that hold only padding, and then less those that are not read
        self.cuts = np.where(dim[:, :, None] == np.arange(probes.rank)[:, None], filled[:, :, None], 1).prod(0)
        read = np.ceil(self.cuts * probes.covered.take(streams, -1))
        self.read_extents, self.read_parts = read.prod(1), read.prod(0)

        positions = np.zeros((2, len(which), POINTS))
        for axis in zip(dim, step[..., None], count[..., None], stride[..., None]):
            parts = np.floor(probes.element[streams, axis[0]] / axis[1])
            positions += (parts - np.floor(parts / axis[2]) * axis[2]) * axis[3]
        self.positions = positions.transpose(2, 0, 1).astype(np.int16, order="C")  # (point, side, owner)


class Readers:
    """Tilings. `cuts` is (side, factor, tiling), and `block` is what a core covers of each factor.

    `order` lists each one's factors from slowest to fastest along the mesh, and `place` is its inverse.
    """

    def __init__(self, cuts: Array, is_outer: Array, block: Array, order: Array, place: Array) -> None:
        self.cuts, self._block = cuts, block
        self.extents = self.inner_extents = cuts.prod(1)
        self.is_cut_within = (cuts > 1) & ~is_outer
        order, place = (each * cuts.shape[2] + np.arange(cuts.shape[2]) for each in (order, place))

        def strides(counts: Array) -> Array:
            before = counts.reshape(2, -1).take(order, 1)
            for factor in range(1, len(order)):
                before[:, factor] *= before[:, factor - 1]
            return np.asarray(before[:, -1:] / before.reshape(2, -1).take(place, 1))

        if is_outer.any():
            inner = np.where(is_outer, 1, cuts)
            self.inner_extents = inner.prod(1)
            self.strides = np.where(is_outer, strides(cuts / inner) * self.inner_extents[:, None], strides(inner))
        else:
            self.strides = strides(cuts)
        self.inner_hops = self.inner_extents.astype(np.int32) - 1
        # Per factor: from its first part to its last, and the cores that all its parts span
        self.spans = ((cuts - 1) * self.strides).astype(np.int16)
        self.widths = (cuts * self.strides * (cuts > 1)).astype(np.int16)

    def positions(self, tilings: Array, varies: Array, points: Array) -> Array:
        """(point, side, tiling): the first core that reads each of the `points`, which are (tiling, factor, point)."""
        positions = np.zeros((2, len(tilings), POINTS))
        for factor, is_cut in enumerate(varies & (self.cuts.take(tilings, -1) > 1).any(0)):
            if (cut := np.flatnonzero(is_cut)).size:
                at = tilings[cut]
                parts = np.floor(points[cut, factor] / self._block[factor, at, None])
                down = np.floor(parts / (across := self.cuts[1, factor, at, None]))
                positions[:, cut] += (down, parts - down * across) * self.strides[:, factor, at, None]
        return positions.transpose(2, 0, 1).astype(np.int16, order="C")

    def hops_to_cross(self, die: tuple[int, int]) -> Array:
        """A few points can miss a die's edge. Hops that leave a part which divides a die are taken to cross one."""
        lengths = np.array(die)[:, None]
        part = (self.strides * ((lengths[..., None] % self.strides == 0) & (self.cuts > 1))).max(1, initial=1)
        return np.where((self.extents > lengths) & (part < lengths), part, np.inf)

    @cached_property
    def slowest_across(self) -> Array:
        """Per tiling, the factor that varies slowest across the mesh."""
        return np.asarray((self.strides[1] * (self.cuts[1] > 1)).argmax(0))


class Travel(NamedTuple):
    """For pairs of an owner and a reader. The figures are (side, pair)."""

    owner: Array
    reader: Array
    share: Array  # Of a line's bytes, on its busiest link
    hops: Array  # The most that anything makes
    seconds: Array  # The latency of the slowest


def travel(
    owners: Owners,
    readers: Readers,
    flows: Flows,
    reading: Array,
    arrivals: Array,
    blocks: Sequence[tuple[int, int]] | None = None,
) -> Travel:
    """Pairs each owner with its like among the flows `reading` or, in `blocks` of so many of each, all with all.

    `arrivals` is (side, position).
    """
    tilings, sides = flows.row[reading], np.arange(2)[:, None] * arrivals.shape[1]
    firsts = readers.positions(tilings, flows.varies.take(reading, -1), owners.probes.factors[flows.stream[reading]])
    places = [owners.positions, firsts, firsts + flows.reach.take(reading, -1).astype(np.int16)]
    places += [arrivals.take(each + sides) for each in places]
    if blocks is None:
        owner = reader = np.arange(len(reading))
        figures = _distances(*places)
    else:
        heights, widths = np.array(blocks).T
        tops, lefts = heights.cumsum() - heights, widths.cumsum() - widths
        reader, owner = expand_ranges(np.repeat(lefts, heights), np.repeat(widths, heights))
        found = []
        for top, height, left, width in zip(tops.tolist(), heights.tolist(), lefts.tolist(), widths.tolist()):
            down, across = np.s_[..., top : top + height, None], np.s_[..., None, left : left + width]
            block = (each[across if at % 3 else down] for at, each in enumerate(places))
            found.append(_distances(*block).reshape(3, 2, -1))
        figures = np.concatenate(found, axis=-1)
    total, hops, seconds = figures
    # Whether data is gathered, shuffled or squeezed, the busiest link has about twice the mean.
    shares = 2 / SPREAD * total / np.maximum(owners.extents.take(owner, -1), readers.extents.take(tilings[reader], -1))
    shares = np.maximum(shares, _funnelled(owners, owner, readers, tilings[reader]))
    return Travel(owner, reader, np.minimum(shares, 1), hops.astype(np.int32), seconds)


def _distances(
    start: Array, first: Array, last: Array, leaves: Array, reaches_first: Array, reaches_last: Array
) -> Array:
    """The sum of the hops made in the busier direction, the most hops, and the longest latency."""
    onward, back = np.maximum(last - start, 0), np.maximum(start - first, 0)
    total = np.maximum(onward[:SPREAD].sum(0, dtype=np.int32), back[:SPREAD].sum(0, dtype=np.int32))
    seconds = np.maximum((reaches_last - leaves).max(0), (leaves - reaches_first).max(0))
    return np.array([total, np.maximum(onward.max(0), back.max(0)), seconds], np.float32)


def _funnelled(owners: Owners, owner: Array, readers: Readers, tilings: Array) -> Array:
    """Where owners cut a dimension down the mesh and readers across it, a line's data all goes to one end."""
    major, streams = owners.probes.major, owners.streams[owner]
    dim, count = (each[owner] for each in owners.slowest_down)
    factor = major[dim, streams]
    down, across = readers.cuts[:, factor, tilings]
    sources = np.where((factor >= 0) & (down == 1), np.minimum(count, across), 1)
    factor = readers.slowest_across[tilings]
    is_major = major.take(streams, -1) == factor
    down, across = readers.cuts[:, factor, tilings]
    targets = np.where(is_major.any(0), np.clip(owners.cuts[0][is_major.argmax(0), owner] / down, 1, across), 1)
    return np.asarray(1 - 1 / np.array([sources, targets]))
