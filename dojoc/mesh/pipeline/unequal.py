"""Gives the slower stages of a pipeline larger regions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojoc.mesh.pipeline.placement import Size, packed, room_for
from dojoc.search import tuning
from dojort.machine.model import Machine
from dojort.machine.region import Rectangle


def proportioned(machine: Machine, size: Size, seconds: Sequence[float], replicas: int) -> list[Rectangle] | None:
    """Regions for stages that take these `seconds` on regions of one `size`: longer or shorter, to even them out.

    None if they promise too little to be worth a plan.
    """
    if max(seconds) * (1 - tuning.WORTH_UNEQUAL) <= np.mean(seconds):
        return None
    options: dict[float, list[Size]] = {}  # By the slowest stage's time, the least that gives it
    for axis, (side, whole) in enumerate([(machine.die.columns, machine.width), (machine.die.rows, machine.height)]):
        unit, longest = (side, whole // side) if size[axis] >= side else (1, side)
        smallest = (unit, size[1]) if axis == 0 else (size[0], unit)
        work, lengths = np.multiply(seconds, size[axis] // unit), np.ones(len(seconds), int)
        most = min(room_for(machine, smallest) // replicas, 2 * len(seconds) * size[axis] // unit)
        while lengths.sum() < most and lengths[slowest := (work / lengths).argmax()] < longest:
            lengths[slowest] += 1
            if (left := (work / lengths).max()) < (1 - tuning.WORTH_UNEQUAL) * max(seconds) and np.ptp(lengths):
                sizes = [(n * unit, size[1]) if axis == 0 else (size[0], n * unit) for n in lengths.tolist()]
                options.setdefault(left, sizes)
    tried = (packed(machine, [size for size in sizes for _ in range(replicas)]) for _, sizes in sorted(options.items()))
    return next(filter(None, tried), None)
