"""The ways between regions on a network of devices. Each device talks to its like in the other regions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dojort.dtypes import Array
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle
from dojort.machine.topology import Axes, Trees, orders_of
from dojort.mesh.timing.between import Flow

_Corners = tuple[int, int, int, int]


class NetworkWays:
    """Loads are (axis, way, device): the seconds that each link takes for a byte of a tensor that fills its region.

    Hops are the most along each axis.
    """

    def __init__(self, machine: Machine) -> None:
        down, across = machine.setting.axes or ((), ())
        self._axes, self._height = (*across, *down), machine.height
        self._rates, self._latencies = np.array([machine.link_of(axis) for axis in self._axes]).T

    def sends(self, pairs: Sequence[tuple[Rectangle, Rectangle]]) -> tuple[Array, Array]:
        """The loads and the hops of one tensor between each pair."""
        loads, hops = _sent(self._axes, self._height, tuple(tuple(map(_corners, pair)) for pair in pairs))
        return loads / self._rates[:, None, None], hops

    def all_gather(self, regions: Sequence[Rectangle]) -> tuple[Array, Array]:
        """Its loads and hops. A reduce-scatter has the two ways swapped, and an all-reduce is one after the other."""
        devices = np.array([_devices(_corners(region), self._height) for region in regions])
        members, likes = devices.ravel(), np.indices(devices.shape)[1].ravel()
        parts = [Trees(self._axes, members, likes, members, likes, order) for order in orders_of(self._axes)]
        loads = np.mean([trees.loads(np.full(len(members), 1 / len(members))) for trees in parts], axis=0)
        return loads / self._rates[:, None, None], np.max([trees.hops for trees in parts], axis=(0, 2))

    def crossing_seconds(self, regions: Sequence[Sequence[Rectangle]], flows: Sequence[Flow]) -> list[float]:
        """By stage, for how long the flows of other stages take the busiest link of its `regions`."""
        devices = [np.concatenate([_devices(_corners(region), self._height) for region in own]) for own in regions]
        seconds = []
        for ends, hops, size in flows:
            seconds.append(size * self.sends(hops)[0])
            seconds[-1][..., np.concatenate([devices[end] for end in ends])] = 0
        busiest = np.sum(seconds, axis=0).max(axis=(0, 1))
        return [float(busiest[own].max()) for own in devices]

    def latency(self, hops: Array) -> float:
        return float(hops @ self._latencies)


def _corners(region: Rectangle) -> _Corners:
    return region.x, region.y, region.x + region.columns, region.y + region.rows


def _devices(corners: _Corners, height: int) -> Array:
    left, top, right, bottom = corners
    return np.add.outer(np.arange(left, right) * height, np.arange(top, bottom)).ravel()


@lru_cache(maxsize=256)  # A summary times the same step at several rates.
def _sent(axes: Axes, height: int, pairs: tuple[tuple[_Corners, ...], ...]) -> tuple[Array, Array]:
    ends = []
    for pair in pairs:
        count = max(map(len, devices := [_devices(region, height) for region in pair]))
        ends.append([*(each[np.arange(count) * len(each) // count] for each in devices), np.full(count, 1 / count)])
    sources, targets, shares = map(np.concatenate, zip(*ends))
    numbers = np.arange(len(sources))
    trees = Trees(axes, sources, numbers, targets, numbers, range(len(axes)))
    return trees.loads(shares), trees.hops.max(axis=1)
