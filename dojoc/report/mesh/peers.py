"""Which cores one core exchanges data with in a transfer."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dojort.dtypes import Array
from dojort.machine.mesh import Fabric
from dojort.mesh.instructions import Fetch, Store, looked_up_factors
from dojort.mesh.split import Axis, Split
from dojort.mesh.timing.overlap import overlaps

_MOST_RECTANGLES = 24


@dataclass(frozen=True)
class Peers:
    """Masks over the logical mesh, for all of a transfer's trips together.

    A tensor's owners hold its blocks, and an op's workers hold tiles: they read in a fetch and write in a store.
    """

    owners: Array  # Of the parts that this core's tile touches
    sharers: Array  # The workers with the same tile of the tensor as this core, itself included
    workers: Array  # Whose tiles touch this core's block


def is_within(split: Split, core: tuple[int, int]) -> bool:
    return core[0] < split.extent("y") and core[1] < split.extent("x")


def peers_of(transfer: Fetch | Store, core: tuple[int, int], fabric: Fabric) -> Peers:
    """`core` is a logical (row, column)."""
    home = transfer.source if isinstance(transfer, Fetch) else transfer.target
    access, looked_up = transfer.access, looked_up_factors(transfer)
    split, layout = transfer.split, home.layout
    is_at_edge = home.buffer.space == "dram" and not fabric.machine.dram.is_local
    parts = overlaps(layout, split, access, looked_up)
    mesh = tuple(np.indices((fabric.rows, fabric.columns), sparse=True))

    def everyone(of: Split, is_involved: bool) -> Array:
        return (mesh[0] < of.extent("y")) & (mesh[1] < of.extent("x")) & is_involved

    def counterparts(as_owner: bool) -> Array:
        mine, theirs = (layout, split) if as_owner else (split, layout)
        found = everyone(theirs, is_within(mine, core) and not (as_owner and is_at_edge))
        for part in parts:
            touches = part.elements > 0
            number, their_number, count = np.zeros(len(touches), int), np.zeros((1, 1), int), 1
            for (is_owner, axis), coordinates in part.coordinates.items():
                if is_owner == as_owner:
                    touches = touches & (coordinates == _coordinate(axis, core))
                else:
                    number, count = number * axis.count + coordinates, count * axis.count
                    their_number = their_number * axis.count + _coordinate(axis, mesh)
            found = found & (np.bincount(number[touches], minlength=count) > 0)[their_number]
        return found

    sharers = everyone(split, is_within(split, core))
    for axis in split.axes:
        if axis.factor in access.factors | looked_up:
            sharers = sharers & (_coordinate(axis, mesh) == _coordinate(axis, core))
    return Peers(counterparts(as_owner=False), sharers, counterparts(as_owner=True))


def cores_in_words(mask: Array, fabric: Fabric) -> str:
    """Physical coordinates as rectangles: `(0-2,5)` is x from 0 to 2 at y 5."""
    by_row = sorted(zip(fabric.y[mask].tolist(), fabric.x[mask].tolist()))
    rows_of_span: dict[tuple[int, int], list[int]] = {}
    for y, cores in groupby(by_row, key=lambda core: core[0]):
        for span in _spans([x for _, x in cores]):
            rows_of_span.setdefault(span, []).append(y)
    rectangles = sorted((ys, xs) for xs, rows in rows_of_span.items() for ys in _spans(rows))
    listed = " ".join(f"({_span_text(xs)},{_span_text(ys)})" for ys, xs in rectangles[:_MOST_RECTANGLES])
    rest = sum((ys[1] - ys[0] + 1) * (xs[1] - xs[0] + 1) for ys, xs in rectangles[_MOST_RECTANGLES:])
    return f"{f'{len(by_row):,} cores ' * (len(by_row) > 1)}{listed}{f' and {rest:,} more' * bool(rest)}"


def _coordinate(axis: Axis, position: tuple[int | Array, ...]) -> int | Array:
    return position[axis.side == "x"] // axis.stride % axis.count


def _spans(ascending: list[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(ascending), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1]) for run in runs]


def _span_text(span: tuple[int, int]) -> str:
    return str(span[0]) if span[0] == span[1] else f"{span[0]}-{span[1]}"
