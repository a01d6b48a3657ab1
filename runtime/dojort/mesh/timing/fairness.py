"""How transfers share resources. Programs and replayed traces are both timed by it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np

from dojort.dtypes import Array
from dojort.mesh.timing.demand import Demand, Use

_NOISE = 1e-6  # Smaller shares are left by rounding.
_WATCHED = 256  # Of the overfull resources of one kind, so many are taken up at a time.


def shared_speeds(demands: Sequence[Demand]) -> list[float]:
    """A machine has very many resources, and few hold anything back. Only those found overfull are solved for."""
    alone = np.array([1 / demand.seconds if demand.seconds else 0 for demand in demands])
    speeds, watched = np.ones(len(demands)), list[Array]()
    groups = list(zip(*(demand.uses for demand in demands)))
    while overfull := [each for uses in groups if (each := _overfull(uses, speeds * alone)) is not None]:
        watched += [seconds * alone[:, None] for seconds in overfull]
        speeds = fair_speeds(np.hstack(watched))
    return list(map(float, speeds))


def _overfull(uses: Sequence[Use], rates: Array) -> Array | None:
    """(transfer, resource): the seconds of a few resources that cannot serve transfers at those rates."""
    busy = [(use, rate) for use, rate in zip(uses, rates.tolist()) if use.longest]
    if sum(use.longest * rate for use, rate in busy) <= 1 + 50 * _NOISE:
        return None
    costs = uses[0].costs
    total = reduce(iadd, (use.amounts * (use.scale * rate) for use, rate in busy))
    total *= costs
    if total[fullest := total.argmax()] <= 1 + 50 * _NOISE:
        return None
    over = np.flatnonzero(total > 1)
    at = np.append(over[:: 1 + len(over) // _WATCHED], fullest)
    seconds = np.array([use.amounts[at] * use.scale for use in uses], float)
    return seconds * costs[at] if isinstance(costs, np.ndarray) else seconds * costs


def fair_speeds(usage: Array) -> Array:
    """Max-min fair speeds, as fractions of each transfer's speed when alone.

    `usage` is (transfer, resource): the share that each takes when alone. All speeds grow together, and a transfer's
    stops growing when a resource that it uses is full.
    """
    usage = usage[:, usage.sum(axis=0) > 1]  # No other resource can hold a transfer back.
    usage = usage * (usage > _NOISE)
    speeds, growing = np.ones(len(usage)), usage.any(axis=1)
    free, reached = np.ones(usage.shape[1]), 0.0
    while growing.any():
        load = growing @ usage
        levels = np.divide(free, load, out=np.ones(len(load)), where=load > 0)
        if (level := levels.min()) >= 1:
            break
        stopped = growing & usage[:, levels <= level + _NOISE].any(axis=1)
        reached = max(reached, level)  # Rounding could lower it.
        speeds[stopped], growing = reached, growing & ~stopped
        free -= reached * (stopped @ usage)
    return speeds
