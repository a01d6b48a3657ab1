"""A message's tree of links: data forks along it, and sums climb it from the leaves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dojort.checked.network import STORED, Leg
from dojort.checked.wires import Path, Place, Wires, shortest
from dojort.machine.topology import Axes

Digits = tuple[int, ...]


class Branch(NamedTuple):
    out: Path
    back: Path
    end: Place
    children: Sequence[Branch] = ()
    worker: int | None = None


def distances(branch: Branch, seconds: float = 0.0) -> Iterator[tuple[int, float]]:
    """A signal takes the data's wires, but queues behind nothing and reads no DRAM."""
    seconds += sum(link.latency for link in branch.out if link.measure != STORED)
    if branch.worker is not None:
        yield branch.worker, seconds
    for child in branch.children:
        yield from distances(child, seconds)


def joined(out: Path, back: Path, end: Place, children: Sequence[Branch]) -> Branch:
    """A branch that does not fork at its end runs on into its one child."""
    if len(children) > 1:
        return Branch(out, back, end, children)
    (child,) = children
    return Branch(out + child.out, child.back + back, child.end, child.children, child.worker)


def forking(branch: Branch) -> Leg:
    return Leg(branch.out, [forking(child) for child in branch.children], sink=branch.worker)


def merging(wires: Wires, branch: Branch, onward: Sequence[Leg], sink: int | None = None) -> list[Leg]:
    """The legs at which the workers' bursts enter."""
    if not branch.children:
        return [Leg(branch.back, onward, sink=sink)]
    additions = (wires.adder(branch.end),) * (len(branch.children) - 1)
    leg = Leg(additions + branch.back, onward, len(branch.children), sink)
    return [entry for child in branch.children for entry in merging(wires, child, [leg])]


def network_trees(
    wires: Wires, axes: Axes, root: Place, leaves: Mapping[Place, list[Branch]], order: Sequence[int]
) -> list[list[Branch]]:
    """Along the axes in that order. Two if some leaf lies just opposite on a ring, since either way is as short."""
    start, ends = wires.digits(root), {wires.digits(place): hanging for place, hanging in leaves.items()}

    def grow(here: Digits, ends: Mapping[Digits, list[Branch]], order: Sequence[int], tie: int) -> list[Branch]:
        if not order:
            return ends[here]
        at, stops = order[0], defaultdict[int, dict[Digits, list[Branch]]](dict)
        for end, hanging in ends.items():
            stops[shortest(axes[at], end[at] - here[at], tie)][end] = hanging
        digit = {offset: next(iter(own))[at] for offset, own in stops.items()} | {0: here[at]}
        spots = {offset: (*here[:at], its, *here[at + 1 :]) for offset, its in digit.items()}
        branches = list(grow(here, stops[0], order[1:], tie)) if 0 in stops else []
        for sign in (1, -1):
            ahead = sorted((offset for offset in stops if offset * sign > 0), key=abs, reverse=True)
            beyond: list[Branch] = []
            for offset, before in zip(ahead, [*ahead[1:], 0]):
                near, far = spots[before], spots[offset]
                way = far[at] - near[at] if axes[at].kind == "switch" else offset - before
                hanging = [*grow(far, stops[offset], order[1:], tie), *beyond]
                beyond = [joined(wires.along(near, at, way), wires.along(far, at, -way), wires.place(far), hanging)]
            branches += beyond
        return branches

    rings = [(at, axis.count) for at, axis in enumerate(axes) if axis.kind == "ring"]
    is_tied = any(2 * abs(end[at] - start[at]) == count for at, count in rings for end in ends)
    return [grow(start, ends, order, tie) for tie in ((1, -1) if is_tied else (1,))]
