"""The routes of messages between bands: through the mesh, or over the Ethernet between DRAM devices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from dojort.checked.network import Lane, Leg
from dojort.checked.routes import Door, Routes, overlapping
from dojort.checked.wires import Path, Place
from dojort.mesh.instructions import Space

ARRIVED, LEFT = 0, -1  # A link's sinks. An all-reduce's are the numbers of its bands.


def link_lanes(source: Routes, sender: int, target: Routes, receiver: int, by_ethernet: bool) -> list[Lane]:
    """From one DRAM to another. What lies at the edge is spread over every column for the way down or up."""
    wires, pairs = source.wires, list(zip(source.doors(sender, "dram"), target.doors(receiver, "dram")))
    lanes = []
    if by_ethernet:
        for start, end in pairs:
            arriving = Leg(_ethernet(target, end, "in") + end.into[-1:], sink=ARRIVED)
            leaving = Leg(start.out[:1] + _ethernet(source, start, "out"), [arriving], sink=LEFT)
            lanes.append(Lane([leaving], 1 / len(pairs), start.device))
        return lanes
    for at, column, share in overlapping(len(pairs), wires.size[0] if sender == source.edge else 1):
        start, end = pairs[at]
        turn = (column if sender == source.edge else start.place[0], start.place[1])
        onward = wires.across_bands(turn, end.place) + end.into
        first, rows = source.band.first_row, source.band.rows
        within = turn[1] - first + 1 if wires.nearest_lap(turn[1], end.place[1]) < turn[1] else first + rows - turn[1]
        out = start.out + wires.route(start.place, turn) + onward[:within]
        leaving = Leg(out, [Leg(onward[within:], sink=ARRIVED)], sink=LEFT, early=out[-1].latency)
        lanes.append(Lane([leaving], share, start.device))
    return lanes


def all_reduce_lanes(bands: Sequence[Routes], member: int, space: Space, by_ethernet: bool) -> list[Lane]:
    """A chain through `bands`, north to south: each adds its own part, and the last one's result flows back."""
    first, wires = bands[0], bands[0].wires
    doors = list(zip(*(band.doors(member, space) for band in bands)))
    lanes = []
    for at, column, share in overlapping(len(doors), first.columns if member == first.edge and not by_ethernet else 1):
        if by_ethernet:  # The devices add.
            ends = list(zip(bands, doors[at]))
            parts = [(door.out[:1], (), door.into[-1:]) for door in doors[at]]
            hops = [
                (_ethernet(*a, "out") + _ethernet(*b, "in"), _ethernet(*b, "out") + _ethernet(*a, "in"))
                for a, b in pairwise(ends)
            ]
            lanes.append(Lane(_chain(parts, hops), share, doors[at][0].device))
            continue
        row = at % first.band.rows * first.rows // first.band.rows
        adders: list[Place] = [
            band.places[row * band.columns + column if member == band.edge else member] for band in bands
        ]
        stops = [
            (
                door.out + wires.route(door.place, place),
                (wires.adder(place),),
                wires.retrace(door.place, place) + door.into,
            )
            for door, place in zip(doors[at], adders)
        ]
        hops = [(wires.across_bands(a, b), wires.across_bands(b, a)) for a, b in pairwise(adders)]
        lanes.append(Lane(_chain(stops, hops), share, doors[at][0].device))
    return lanes


def _chain(stops: Sequence[tuple[Path, Path, Path]], hops: Sequence[tuple[Path, Path]]) -> list[Leg]:
    """A stop is the way from a band's memory, its adder, and the way back. A hop is the way south and north."""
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
    """A band that is part of a die has that share of its device's Ethernet."""
    machine = routes.wires.machine
    assert machine.ethernet
    rate = machine.ethernet.bandwidth * routes.machine.die.rows / machine.die.rows
    rate *= machine.dram.devices
    return (routes.wires.link(("ethernet", door.device, way), rate, machine.ethernet.latency * (way == "in")),)
