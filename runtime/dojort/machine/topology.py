"""Networks of single-core devices: a product of axes, each of them a line, a ring or a switch.

A message takes one axis after another. On a line or a ring it goes the shorter way, and each way takes half of it where
they are as long. A switch copies nothing, so there its readers pass it on, each to the next in a ring.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np
from scipy import sparse

from dojort.dtypes import Array


@dataclass(frozen=True)
class Axis:
    count: int
    kind: Literal["line", "ring", "switch"]
    joins_tiles: bool = False


Axes = tuple[Axis, ...]  # Slowest first, as the digits of a device's number


def size_of(axes: Axes) -> int:
    return prod(axis.count for axis in axes)


def strides_of(axes: Axes) -> list[int]:
    return [size_of(axes[at + 1 :]) for at in range(len(axes))]


def cut(axes: Axes, length: int) -> Axes:
    """The axes of the first `length` devices. A part of a ring is a line."""
    counts = (min(axis.count, -(-length // stride)) for axis, stride in zip(axes, strides_of(axes)))
    return tuple(
        Axis(count, "line" if axis.kind == "ring" and count < axis.count else axis.kind, axis.joins_tiles)
        for axis, count in zip(axes, counts)
    )


def is_box(axes: Axes, start: int, length: int) -> bool:
    """Whether so many devices in a row are a range along every axis."""
    return any(
        start % stride == length % stride == 0 and start // stride % axis.count + length // stride <= axis.count
        for axis, stride in zip(axes, strides_of(axes))
    )


def boxes(axes: Axes, length: int) -> int:
    """How many such ranges there is room for."""
    return max(
        axis.count // (length // stride) * size_of(axes[:at]) if length % stride == 0 else 0
        for at, (axis, stride) in enumerate(zip(axes, strides_of(axes)))
    )


def orders_of(axes: Axes) -> list[list[int]]:
    """A collective goes in equal parts, each with another axis of the torus first, so that all links are used.

    Switches come before them, the slowest first, while there is the least to carry.
    """
    switches = [at for at, axis in enumerate(axes) if axis.kind == "switch"]
    others = [at for at, axis in enumerate(axes) if axis.kind != "switch" and axis.count > 1]
    return [switches + others[at:] + others[:at] for at in range(max(len(others), 1))]


class Trees:
    """The multicasts from each of the `sources` to all `members` of its group, along the axes in that `order`.

    Links are (axis, way, device). On a line or a ring, ways 0 and 1 lead from that device to the next and back. On a
    switch they lead out of it and into it. Sums climb the same trees, so their loads have the ways swapped.
    """

    def __init__(
        self, axes: Axes, sources: Array, groups: Array, members: Array, member_groups: Array, order: Sequence[int]
    ) -> None:
        self._size, strides = size_of(axes), strides_of(axes)
        self._steps: dict[int, tuple[sparse.csr_array, sparse.csr_array]] = {}
        self.hops = np.zeros((len(axes), len(sources)))  # The most along each axis
        ahead, behind = sources, 0 * members  # The digits of the sources yet to change, and of the members reached
        for at in (at for at in order if axes[at].count > 1):
            count, stride = axes[at].count, strides[at]
            # Messages that have met go on together, so the work never grows with all pairs of devices.
            starts, merged = np.unique(groups * self._size + ahead, return_inverse=True)
            stops = np.unique((member_groups * self._size + behind) * count + members // stride % count)
            first, last = (np.searchsorted(stops // count // self._size, starts // self._size, side) for side in _SIDES)
            stop, start = expand_ranges(first, last - first)
            here = starts[start] // stride % count
            line = stops[stop] // count % self._size + starts[start] % self._size - here * stride
            legs = np.flatnonzero(np.diff(start * self._size + stops[stop] // count % self._size, prepend=-1))
            pair, way, place, share, hops = _legs(axes[at], legs, here, stops[stop] % count)
            links = way * self._size + line[pair] + place * stride
            uses = sparse.csr_array((share, (links, start[pair])), shape=(2 * self._size, len(starts)))
            merging = (np.ones(len(sources)), (merged, np.arange(len(sources))))
            self._steps[at] = uses, sparse.csr_array(merging, shape=(len(starts), len(sources)))
            most = np.zeros(len(starts))
            np.maximum.at(most, start[legs], hops)
            self.hops[at] = most[merged]
            ahead, behind = ahead - ahead // stride % count * stride, behind + members // stride % count * stride

    def loads(self, amounts: Array) -> Array:
        """Turns amounts of the shape (..., source) into the links' loads, (..., axis, way, device)."""
        flat = amounts.reshape(-1, amounts.shape[-1]).T
        loads = np.zeros((flat.shape[1], len(self.hops), 2 * self._size))
        for at, (uses, merging) in self._steps.items():
            loads[:, at] = (uses @ (merging @ flat)).T
        return loads.reshape(*amounts.shape[:-1], len(self.hops), 2, self._size)


_SIDES: tuple[Literal["left"], Literal["right"]] = "left", "right"


def _legs(axis: Axis, legs: Array, here: Array, there: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Along one axis, for pairs of places that lie together by leg: the pair, way, place and share of each link that
    is taken, and the hops of each leg.
    """
    count, offsets = axis.count, there - here
    if axis.kind == "switch":
        offsets %= count
        farthest = np.repeat(np.maximum.reduceat(offsets, legs), np.diff(legs, append=len(here)))
        readers, relays = np.flatnonzero(offsets), np.flatnonzero((offsets > 0) & (offsets < farthest))
        senders = legs[farthest[legs] > 0]
        pair, places = np.r_[senders, relays, readers], np.r_[here[senders], there[relays], there[readers]]
        ways = (np.arange(len(pair)) >= len(senders) + len(relays)).astype(int)
        return pair, ways, places, np.ones(len(pair)), np.add.reduceat((offsets > 0).astype(int), legs)
    ties = (
        [offsets]
        if axis.kind == "line"
        else [(offsets + (count - tie) // 2) % count - (count - tie) // 2 for tie in (0, 1)]
    )
    found, hops = [], np.maximum.reduceat(np.abs(ties[0]), legs)
    for signed in ties:
        for way, sign in enumerate((1, -1)):
            reach = np.maximum.reduceat(sign * signed, legs).clip(0)
            places, leg = expand_ranges(here[legs] - way * reach, reach)
            found.append((legs[leg], np.full(len(leg), way), places % count))
    pair, ways, places = map(np.concatenate, zip(*found))
    return pair, ways, places, np.full(len(pair), 1 / len(ties)), hops


def expand_ranges(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Every member of every range, and the number of the range that it is in."""
    which = np.repeat(np.arange(len(lengths)), lengths)
    return np.arange(len(which)) + (starts - np.cumsum(lengths) + lengths)[which], which
