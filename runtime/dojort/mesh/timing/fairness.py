"""How transfers share resources. Programs and replayed traces are both timed by it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import iadd, mul

import numpy as np

from dojort.dtypes import Array
from dojort.mesh.timing.demand import Demand, Use

_NOISE = 1e-6  # Smaller shares are left by rounding.
_FULL = 1 + 50 * _NOISE
_WATCHED = 256  # Of the overfull resources of one kind, so many are taken up at a time.


def shared_speeds(demands: Sequence[Demand]) -> list[float]:
    """A machine has very many resources, and few hold anything back.

    Only each transfer's busiest ones are solved for, and then those that are still found overfull.
    """
    alone = [1 / demand.seconds if demand.seconds else 0 for demand in demands]
    speeds, watched = [1.0] * len(demands), list[Array]()
    groups = [uses for uses in zip(*(demand.uses for demand in demands)) if _may_overfill(uses, alone)]
    found = [(uses, np.array([use.busiest for use in uses])) for uses in groups]
    while found:
        watched += [np.array([use.seconds(at) for use in uses]) for uses, at in found]
        speeds = fair_speeds(np.hstack(watched) * np.array(alone)[:, None]).tolist()
        rates = list(map(mul, speeds, alone))
        found = [(uses, at) for uses in groups if (at := _overfull(uses, rates)) is not None]
    return speeds


def _may_overfill(uses: Sequence[Use], rates: Sequence[float]) -> bool:
    return sum([use.longest * rate for use, rate in zip(uses, rates)]) > _FULL


def _overfull(uses: Sequence[Use], rates: Sequence[float]) -> Array | None:
    """A few of the resources that cannot serve transfers at those rates."""
    if not _may_overfill(uses, rates):
        return None
    total = reduce(iadd, (use.amounts * (use.scale * rate) for use, rate in zip(uses, rates) if use.longest))
    if uses[0].costs is not None:
        total *= uses[0].costs
    if total[fullest := total.argmax()] <= _FULL:
        return None
    over = np.flatnonzero(total > 1)
    return np.append(over[:: 1 + len(over) // _WATCHED], fullest)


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
