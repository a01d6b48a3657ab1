"""The routes of messages between regions: through the mesh, or over the Ethernet between DRAM devices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import lcm
from typing import NamedTuple

from dojort.checked.network import Lane, Leg
from dojort.checked.routes import Door, Routes, overlapping
from dojort.checked.trees import Branch, forking, joined, merging, network_trees
from dojort.checked.wires import Path, Place
from dojort.machine.topology import orders_of
from dojort.mesh.instructions import Action, Space

ARRIVED, LEFT = 0, -1  # A link's sinks. A collective's are the numbers of its regions.

Stop = tuple[Path, Path, Path]  # The way from a region's memory, its adder, and the way back
Hop = tuple[Path, Path]  # The way to the next region of a chain, and back


class End(NamedTuple):
    member: int
    space: Space


def link_lanes(source: Routes, sender: End, target: Routes, receiver: End, by_ethernet: bool) -> list[Lane]:
    """What lies at the edge is spread over every column for the way down or up."""
    wires, region = source.wires, source.region
    pairs = _matched([source.doors(*sender), target.doors(*receiver)])
    lanes = []
    if by_ethernet:
        for start, end in pairs:
            arriving = Leg(_ethernet(target, end, "in") + end.into[-1:], sink=ARRIVED)
            leaving = Leg(start.out[:1] + _ethernet(source, start, "out"), [arriving], sink=LEFT)
            lanes.append(Lane([leaving], 1 / len(pairs), start.device))
        return lanes
    is_spread = sender.member == source.edge and region.middle[1] != target.region.middle[1]
    for at, column, share in overlapping(len(pairs), region.columns if is_spread else 1):
        start, end = pairs[at]
        turn = (region.x + column if is_spread else start.place[0], start.place[1])
        onward = wires.between(turn, end.place) + end.into
        within = wires.hops_to_leave(region, turn, end.place)
        out = start.out + wires.route(start.place, turn) + onward[:within]
        leaving = Leg(out, [Leg(onward[within:], sink=ARRIVED)], sink=LEFT, early=out[-1].latency)
        lanes.append(Lane([leaving], share, start.device))
    return lanes


def _matched(doors: Sequence[Sequence[Door]]) -> list[tuple[Door, ...]]:
    """One door of each region, so that each region's are used equally."""
    count = lcm(*map(len, doors))
    return [tuple(own[at * len(own) // count] for own in doors) for at in range(count)]


def collective_lanes(
    action: Action, regions: Sequence[Routes], whole: End, shard: End, root: int, by_ethernet: bool
) -> list[Lane]:
    """Along a chain through `regions`: sums flow towards the `root` from both ends, and results spread from it."""
    first, wires, member = regions[0], regions[0].wires, whole.member
    if wires.axes:
        return _network_lanes(action, regions, whole, shard, root)
    doors = _matched([*(region.doors(*whole) for region in regions), regions[root].doors(*shard)])
    lanes = []
    for at, column, share in overlapping(len(doors), first.columns if member == first.edge and not by_ethernet else 1):
        stops: list[Stop]
        if by_ethernet:  # The devices add.
            stops = [(door.out[:1], (), door.into[-1:]) for door in doors[at]]
            hops = [
                (_ethernet(*a, "out") + _ethernet(*b, "in"), _ethernet(*b, "out") + _ethernet(*a, "in"))
                for a, b in pairwise(zip(regions, doors[at]))
            ]
        else:
            row = (doors[at][0].place[1] - first.region.y) * first.rows // first.region.rows
            adders: list[Place] = [
                region.places[row * region.columns + column if member == region.edge else member] for region in regions
            ]
            stops = [
                (
                    door.out + wires.route(door.place, wires.nearest(door.place, place)),
                    (wires.adder(place),),
                    wires.retrace(door.place, wires.nearest(door.place, place)) + door.into,
                )
                for door, place in zip(doors[at], [*adders, adders[root]])
            ]
            hops = [(wires.between(a, b), wires.between(b, a)) for a, b in pairwise(adders)]
        from_shard, _, to_shard = stops.pop()
        results = [Leg(to_shard, sink=0)] if action == "reducescatter" else _spread(stops, hops, root)
        entries = [Leg(from_shard, results)] if action == "allgather" else _summed(stops, hops, root, results)
        lanes.append(Lane(entries, share, doors[at][0].device))
    return lanes


def _network_lanes(action: Action, regions: Sequence[Routes], whole: End, shard: End, root: int) -> list[Lane]:
    """Along trees through the like devices, in equal parts for each order of the axes. An all-reduce has every root."""
    wires, doors = regions[0].wires, [region.doors(*whole)[0] for region in regions]
    leaves = {door.place: [Branch(door.into, door.out, door.place, (), at)] for at, door in enumerate(doors)}
    (own,), ways = regions[root].doors(*shard), []
    for start in doors if action == "allreduce" else [doors[root]]:
        for order in orders_of(wires.axes):
            for tree in (trees := network_trees(wires, wires.axes, start.place, leaves, order)):
                if action == "allreduce":
                    trunk = joined((), (), start.place, tree)
                    ways.append((merging(wires, trunk, [forking(trunk)]), 1 / len(trees)))
                    continue
                out, back = wires.between(own.place, start.place), wires.between(start.place, own.place)
                trunk = joined(own.out + out, back + own.into, start.place, tree)
                ways.append(
                    ([forking(trunk)] if action == "allgather" else merging(wires, trunk, (), 0), 1 / len(trees))
                )
    total = sum(share for _, share in ways)
    return [Lane(entries, share / total, doors[0].device) for entries, share in ways]


def _sides(hops: Sequence[Hop], root: int) -> list[list[tuple[int, Path, Path]]]:
    """On either side of the root, nearest first: each region, the way out to it, and the way in from it."""
    before = [(at, hops[at][1], hops[at][0]) for at in reversed(range(root))]
    return [side for side in (before, [(at + 1, *hops[at]) for at in range(root, len(hops))]) if side]


def _spread(stops: Sequence[Stop], hops: Sequence[Hop], root: int) -> list[Leg]:
    legs = [Leg(stops[root][2], sink=root)]
    for side in _sides(hops, root):
        onward: list[Leg] = []
        for at, out, _ in reversed(side):
            onward = [Leg(out, [Leg(stops[at][2], sink=at), *onward])]
        legs += onward
    return legs


def _summed(stops: Sequence[Stop], hops: Sequence[Hop], root: int, results: Sequence[Leg]) -> list[Leg]:
    sides = _sides(hops, root)
    last = Leg(stops[root][1], results, inputs=1 + len(sides))
    entries = [Leg(stops[root][0], [last])]
    for side in sides:
        total = last
        for at, _, inward in side:
            onward = Leg(inward, [total])
            total = onward if at == side[-1][0] else Leg(stops[at][1], [onward], inputs=2)
            entries.append(Leg(stops[at][0], [total]))
    return entries


def _ethernet(routes: Routes, door: Door, way: str) -> Path:
    """A region has the same share of a device's Ethernet as of its DRAM."""
    machine = routes.machine
    assert machine.ethernet
    rate = machine.ethernet.bandwidth * machine.dram.devices
    return (routes.wires.link(("ethernet", door.device, way), rate, machine.ethernet.latency * (way == "in")),)
