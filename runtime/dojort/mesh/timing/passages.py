"""What each of a program's sends and collectives takes, among the others that share its way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache, cached_property
from itertools import pairwise

import numpy as np

from dojort.dtypes import Array
from dojort.machine.region import chained
from dojort.mesh.code import Code, Link
from dojort.mesh.instructions import Exchange
from dojort.mesh.order import Wiring
from dojort.mesh.timing.between import Between, Hop, Passage, Way
from dojort.mesh.timing.network_ways import NetworkWays


class Passages:
    """Links in one direction share whatever they both cross, and so do the collectives of all the stages."""

    def __init__(self, code: Code) -> None:
        self._code, self._known = code, dict[Hashable, Passage]()
        self._link_way, self._chain_way = cache(self._way_of_links), cache(self._way_of_chain)
        self._sharers = cache(
            lambda pairs, more: self._between.sharers([hop for ends in pairs for hop in self._hops(ends)]) + more
        )
        self._sent = cache(lambda pairs: self._network.sends([hop for ends in pairs for hop in self._hops(ends)]))

    def link(self, link: Link) -> Passage:
        if link not in self._known:
            source, target = (self._code.stages[number].regions for number in (link.source, link.target))
            way = self._link_way((link.source, link.target))
            self._known[link] = self._between.send(*self._code.ends_of(link), source, target, way)
        return self._known[link]

    def collective(self, number: int, exchange: Exchange) -> Passage:
        homes = ((home.layout, home.buffer.space, home.buffer.dtype) for home in exchange.whole_and_shard)
        if (key := (number, exchange.action, *homes)) not in self._known:
            regions = self._code.stages[number].regions
            self._known[key] = self._between.collective(
                exchange, regions, self._chain_way(number, exchange.action == "allreduce")
            )
        return self._known[key]

    def all(self) -> Iterator[tuple[Passage, int]]:
        """Each passage, with how often a replica takes it in a step."""
        for link, times in self._sends.items():
            yield self.link(link), times
        for number, exchange, times in self._exchanges():
            if exchange.is_collective:
                yield self.collective(number, exchange), times

    def crossing_seconds(self) -> list[float]:
        """By stage, for how long in a step the exchanges of other stages take the links of its regions."""
        sizes: dict[tuple[int, int], float] = defaultdict(float)
        regions, is_network = [stage.regions for stage in self._code.stages], self._code.machine.is_network
        for link, times in self._sends.items():
            sizes[link.source, link.target] += times * self.link(link).meshed_bytes
        for number, exchange, times in self._exchanges() if regions[1:] else ():
            if exchange.is_collective:
                sizes[number, number] += times * self.collective(number, exchange).meshed_bytes
        flows = [
            (ends, self._hops(ends) if ends[0] != ends[1] else self._chains[ends[0]], size)
            for ends, size in sizes.items()
            if size
        ]
        if not flows:
            return [0.0] * len(regions)
        return (self._network if is_network else self._between).crossing_seconds(regions, flows)

    def _exchanges(self) -> Iterator[tuple[int, Exchange, int]]:
        for number, stage in enumerate(self._code.stages):
            for section, own in enumerate(stage.exchanges):
                yield from ((number, each, stage.runs[section] if each.when == "every" else 1) for each in own)

    @cached_property
    def _sends(self) -> dict[Link, int]:
        wiring, sends = Wiring(self._code), (each for each in self._exchanges() if each[1].action == "send")
        return {self._code.links[at]: times for number, send, times in sends for at in wiring.links(number, send)}

    @cached_property
    def _between(self) -> Between:
        return Between(self._code.floorplan)

    def _hops(self, ends: tuple[int, int]) -> list[Hop]:
        return list(zip(*(self._code.stages[number].regions for number in ends)))

    @cached_property
    def _streams(self) -> set[tuple[int, int]]:
        """The pairs of stages between which every micro-batch passes."""
        return {(link.source, link.target) for link, times in self._sends.items() if times == self._code.microbatches}

    def _way_of_links(self, ends: tuple[int, int]) -> Way:
        alike = frozenset(other for other in self._streams if (other[0] < other[1]) == (ends[0] < ends[1]))
        if not self._code.machine.is_network:
            return self._between.way(self._hops(ends), self._sharers(alike, ends not in alike), max)
        loads, hops = self._sent(frozenset([ends]))
        crowd = (self._sent(alike)[0] if alike else 0) + loads * (ends not in alike)
        return self._on_network(crowd[loads > 0], hops)

    def _on_network(self, seconds: Array, hops: Array, share: float = 1.0) -> Way:
        """A way on whose links a byte takes so long, if that share of the bytes counts as crossing it."""
        return Way((share / float(seconds.max()),) * 2, self._network.latency(hops), int(hops.sum()))

    @cached_property
    def _network(self) -> NetworkWays:
        return NetworkWays(self._code.machine)

    @cached_property
    def _gathered(self) -> tuple[dict[int, tuple[Array, Array]], Array]:
        """The loads and hops of each stage's all-gather, and the loads of them all."""
        own = {number: self._network.all_gather(self._code.stages[number].regions) for number in self._chains}
        return own, np.sum([loads for loads, _ in own.values()], axis=0)

    @cached_property
    def _chains(self) -> dict[int, list[Hop]]:
        return {
            number: list(pairwise(stage.regions[at] for at in chained(stage.regions)))
            for number, stage in enumerate(self._code.stages)
            if any(each.is_collective for own in stage.exchanges for each in own)
        }

    @cached_property
    def _crowd(self) -> Array:
        return self._between.sharers([hop for chain in self._chains.values() for hop in chain])

    def _way_of_chain(self, number: int, is_all_reduce: bool) -> Way:
        if not self._code.machine.is_network:
            return self._between.way(self._chains[number], self._crowd, sum)
        (loads, hops), crowd = self._gathered[0][number], self._gathered[1]
        if is_all_reduce:
            return self._on_network((crowd + crowd[:, ::-1])[loads + loads[:, ::-1] > 0], hops)
        return self._on_network(crowd[loads > 0], hops, 1 - 1 / self._code.replicas)
