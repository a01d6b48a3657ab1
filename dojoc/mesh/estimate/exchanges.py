"""Closed forms for a send between two regions, and for a collective among replicas."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

import numpy as np

from dojoc.mesh.pipeline.estimates import gathering_rate
from dojort.machine.mesh import borders_of, hop_seconds
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle, chained
from dojort.machine.topology import Axis, strides_of
from dojort.mesh.instructions import Exchange, Shards


class Cost(NamedTuple):
    drain: float
    latency: float
    lead: float  # The part of the latency that passes before the data has left


class _Way(NamedTuple):
    rate: float  # For a tensor that is spread over the whole region
    seconds: float


class ExchangeCosts:
    """`areas` are by stage and replica, and `regions` has each stage's own machine."""

    def __init__(self, machine: Machine, areas: Sequence[Sequence[Rectangle]], regions: Sequence[Machine]) -> None:
        self._machine, self._areas, self._regions = machine, areas, regions
        self._between, self._among = cache(self._way_between), cache(self._way_among)

    def send(self, source: int, home: Shards, target: int, landing: Shards) -> Cost:
        return self._cost(
            [(home, self._regions[source]), (landing, self._regions[target])], self._between(source, target)
        )

    def signal(self, source: int, target: int) -> float:
        """For word of a free slot to come back."""
        return self._between(source, target).seconds

    def collective(self, stage: int, exchange: Exchange) -> Cost:
        """Sums go one way along a chain of the replicas, and results the other. On a network they share the links."""
        way, is_twice = self._among(stage), exchange.action == "allreduce"
        if self._machine.is_network:
            way = way._replace(rate=way.rate / (1 + is_twice))
        crossing = 1 if is_twice and not self._machine.is_network else 1 - 1 / len(self._areas[stage])
        ends = [(home, self._regions[stage]) for home in exchange.whole_and_shard]
        if exchange.action != "allgather":  # Each core adds what it passes on.
            own, dtype = self._regions[stage], exchange.home.buffer.dtype
            way = way._replace(rate=min(way.rate, own.cores * own.lanes(dtype) * dtype.bytes * own.core.clock))
        return self._cost(ends, way._replace(rate=way.rate / crossing), 1 + is_twice)

    def _cost(self, ends: Sequence[tuple[Shards, Machine]], way: _Way, trips: int = 1) -> Cost:
        machine, (first, own) = self._machine, ends[0]
        size, setup = prod(first.layout.sizes) * first.buffer.dtype.bytes, own.setup_seconds
        in_dram = [region for home, region in ends if home.buffer.space == "dram"]
        at_ends, spread = 0.0, 1.0
        for home, region in ends:
            is_striped = home.buffer.space == "dram" and not machine.dram.is_local
            share = 1 if is_striped else _holders(home) / region.cores
            rate = region.dram_rate if home.buffer.space == "dram" else region.noc.port_rate * region.cores
            at_ends = max(at_ends, prod(home.layout.sizes) * home.buffer.dtype.bytes / rate / share)
            spread = min(spread, share if machine.is_network else share**0.5)
        accesses = [(its.dram.latency + machine.dram.latency) / 2 * (home.buffer.space == "dram") for home, its in ends]
        lead = setup + trips * own.software_seconds(size / _holders(first)) + accesses[0]
        waits = lead + accesses[1]
        costs = [Cost(max(size / way.rate / spread, at_ends), waits + trips * way.seconds, lead)]
        if (ethernet := own.ethernet) and len(in_dram) == len(ends):
            at_devices = min(its.dram.rate * its.dram_devices for its in in_dram)  # It takes none of their links.
            drain = size / min(ethernet.bandwidth * own.dram_devices, at_devices)
            costs.append(Cost(drain, waits + trips * ethernet.latency, lead))
        return min(costs, key=sum)

    def _way_between(self, source: int, target: int) -> _Way:
        ways = list(map(self._way, self._areas[source], self._areas[target]))
        return _Way(min(way.rate for way in ways), max(way.seconds for way in ways))

    def _way_among(self, stage: int) -> _Way:
        areas = self._areas[stage]
        if self._machine.is_network:
            rate = gathering_rate(self._machine, *np.array([[len(areas)], [areas[0].columns], [areas[0].rows]]))
            return _Way(float(rate[0]), self._latency_among(areas))
        ways = [self._way(areas[a], areas[b]) for a, b in pairwise(chained(areas))]
        return _Way(min(way.rate for way in ways), sum(way.seconds for way in ways))

    def _way(self, source: Rectangle, target: Rectangle) -> _Way:
        machine, die = self._machine, self._machine.die
        if machine.is_network:
            links = [machine.link_of(axis)[0] for axis, places in self._places([source, target]) if len(places) > 1]
            return _Way(min(links, default=inf) * source.columns * source.rows, self._latency_among([source, target]))
        rate, seconds, edges = inf, 0.0, np.array([inf, die.edge_bandwidth, machine.tile.edge_bandwidth])
        sides = source.middle[::-1], target.middle[::-1], (source.columns, source.rows), (die.columns, die.rows)
        for borders, wraps, start, end, lines, per_die in zip(borders_of(machine), machine.wraps, *sides):
            start, end = sorted((start, end))
            crossed = borders[start + 1 : end + 1]
            if wraps and 2 * len(crossed) > len(borders):
                crossed = np.r_[borders[: start + 1], borders[end + 1 :]]
            if len(crossed):
                rate = min(rate, lines * min(edges[crossed].min() / per_die, machine.noc.link_rate))
                seconds += float(hop_seconds(machine)[crossed].sum())
        return _Way(rate, seconds)

    def _places(self, areas: Sequence[Rectangle]) -> list[tuple[Axis, list[int]]]:
        """Each axis of a network, with where their first devices lie along it."""
        corners = [area.y for area in areas], [area.x for area in areas]
        return [
            (axis, sorted({at // stride % axis.count for at in own}))
            for axes, own in zip(self._machine.setting.axes or (), corners)
            for axis, stride in zip(axes, strides_of(axes))
        ]

    def _latency_among(self, areas: Sequence[Rectangle]) -> float:
        """On a network. Behind a switch, each passes the data on to the next."""
        seconds = 0.0
        for axis, places in self._places(areas):
            span = places[-1] - places[0]
            on_ring = min(span, axis.count - span) if len(places) == 2 else min(span, axis.count // 2)
            hops = {"line": span, "ring": on_ring, "switch": len(places) - 1}[axis.kind]
            seconds += hops * self._machine.link_of(axis)[1]
        return seconds


def _holders(home: Shards) -> int:
    return prod(axis.count for axis in home.layout.axes)
