"""The ways between regions on a network of devices. Each device talks to its like in the other regions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojort.dtypes import Array
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle
from dojort.machine.topology import Trees, orders_of
from dojort.mesh.timing.between import Flow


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
        ends = []
        for pair in pairs:
            count = max(map(len, devices := [self._devices(region) for region in pair]))
            ends.append([*(each[np.arange(count) * len(each) // count] for each in devices), np.full(count, 1 / count)])
        sources, targets, shares = map(np.concatenate, zip(*ends))
        numbers = np.arange(len(sources))
        trees = Trees(self._axes, sources, numbers, targets, numbers, range(len(self._axes)))
        return trees.loads(shares) / self._rates[:, None, None], trees.hops.max(axis=1)

    def all_gather(self, regions: Sequence[Rectangle]) -> tuple[Array, Array]:
        """Its loads and hops. A reduce-scatter has the two ways swapped, and an all-reduce is one after the other."""
        devices = np.array([self._devices(region) for region in regions])
        members, likes = devices.ravel(), np.indices(devices.shape)[1].ravel()
        parts = [Trees(self._axes, members, likes, members, likes, order) for order in orders_of(self._axes)]
        loads = np.mean([trees.loads(np.full(len(members), 1 / len(members))) for trees in parts], axis=0)
        return loads / self._rates[:, None, None], np.max([trees.hops for trees in parts], axis=(0, 2))

    def crossing_seconds(self, regions: Sequence[Sequence[Rectangle]], flows: Sequence[Flow]) -> list[float]:
        """By stage, for how long the flows of other stages take the busiest link of its `regions`."""
        devices = [np.concatenate([self._devices(region) for region in own]) for own in regions]
        seconds = []
        for ends, hops, size in flows:
            seconds.append(size * self.sends(hops)[0])
            seconds[-1][..., np.concatenate([devices[end] for end in ends])] = 0
        busiest = np.sum(seconds, axis=0).max(axis=(0, 1))
        return [float(busiest[own].max()) for own in devices]

    def latency(self, hops: Array) -> float:
        return float(hops @ self._latencies)

    def _devices(self, region: Rectangle) -> Array:
        columns, rows = np.arange(region.columns) + region.x, np.arange(region.rows) + region.y
        return np.add.outer(columns * self._height, rows).ravel()
