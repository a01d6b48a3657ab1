"""The routes of messages between regions: through the mesh, or over the Ethernet between DRAM devices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import lcm

from dojort.checked.network import Lane, Leg
from dojort.checked.routes import Door, Routes, overlapping
from dojort.checked.wires import Path, Place
from dojort.mesh.instructions import Space

ARRIVED, LEFT = 0, -1  # A link's sinks. An all-reduce's are the numbers of its regions.


def link_lanes(source: Routes, sender: int, target: Routes, receiver: int, by_ethernet: bool) -> list[Lane]:
    """From one DRAM to another. What lies at the edge is spread over every column for the way down or up."""
    wires, region = source.wires, source.region
    pairs = _matched([source.doors(sender, "dram"), target.doors(receiver, "dram")])
    lanes = []
    if by_ethernet:
        for start, end in pairs:
            arriving = Leg(_ethernet(target, end, "in") + end.into[-1:], sink=ARRIVED)
            leaving = Leg(start.out[:1] + _ethernet(source, start, "out"), [arriving], sink=LEFT)
            lanes.append(Lane([leaving], 1 / len(pairs), start.device))
        return lanes
    is_spread = sender == source.edge and region.middle[1] != target.region.middle[1]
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


def all_reduce_lanes(regions: Sequence[Routes], member: int, space: Space, by_ethernet: bool) -> list[Lane]:
    """A chain through `regions`, in order: each adds its own part, and the last one's result flows back."""
    first, wires = regions[0], regions[0].wires
    doors = _matched([region.doors(member, space) for region in regions])
    lanes = []
    for at, column, share in overlapping(len(doors), first.columns if member == first.edge and not by_ethernet else 1):
        if by_ethernet:  # The devices add.
            ends = list(zip(regions, doors[at]))
            parts = [(door.out[:1], (), door.into[-1:]) for door in doors[at]]
            hops = [
                (_ethernet(*a, "out") + _ethernet(*b, "in"), _ethernet(*b, "out") + _ethernet(*a, "in"))
                for a, b in pairwise(ends)
            ]
            lanes.append(Lane(_chain(parts, hops), share, doors[at][0].device))
            continue
        row = (doors[at][0].place[1] - first.region.y) * first.rows // first.region.rows
        adders: list[Place] = [
            region.places[row * region.columns + column if member == region.edge else member] for region in regions
        ]
        stops = [
            (
                door.out + wires.route(door.place, place),
                (wires.adder(place),),
                wires.retrace(door.place, place) + door.into,
            )
            for door, place in zip(doors[at], adders)
        ]
        hops = [(wires.between(a, b), wires.between(b, a)) for a, b in pairwise(adders)]
        lanes.append(Lane(_chain(stops, hops), share, doors[at][0].device))
    return lanes


def _chain(stops: Sequence[tuple[Path, Path, Path]], hops: Sequence[tuple[Path, Path]]) -> list[Leg]:
    """A stop is the way from a region's memory, its adder, and the way back. A hop is the way on and back."""
    results = [Leg(stops[0][2], sink=0)]
    for number, (_, north) in enumerate(hops, 1):
        results = [Leg(stops[number][2], sink=number), Leg(north, results)]
    entries, onward = [], results
    for (out, adder, _), (south, _) in zip(stops[:0:-1], hops[::-1]):
        total = Leg(adder, onward, inputs=2)
        entries.append(Leg(out, [total]))
        onward = [Leg(south, [total])]
    return [Leg(stops[0][0], onward), *entries]


def _ethernet(routes: Routes, door: Door, way: str) -> Path:
    """A region has the same share of a device's Ethernet as of its DRAM."""
    machine = routes.machine
    assert machine.ethernet
    rate = machine.ethernet.bandwidth * machine.dram.devices
    return (routes.wires.link(("ethernet", door.device, way), rate, machine.ethernet.latency * (way == "in")),)
