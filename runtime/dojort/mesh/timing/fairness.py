"""How transfers share resources. Programs and replayed traces are both timed by it."""

from __future__ import annotations

import numpy as np

from dojort.dtypes import Array

_NOISE = 1e-6  # Smaller shares are left by rounding.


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
