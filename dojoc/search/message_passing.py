"""Message passing: for each option of each node, roughly the best total that includes it.

It is sequential tree-reweighted min-sum (Kolmogorov, 2006), which is exact on a chain. It knows nothing of memory, but
takes far more options than the ILP can.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dojoc.search import tuning
from dojort.dtypes import Array


def beliefs(own: Sequence[Array], pairs: Mapping[tuple[int, int], Array]) -> list[Array]:
    """`own` is each node's costs, and `pairs` those of two different nodes together. Each least belief is 0."""
    tables: list[dict[int, Array]] = [{} for _ in own]
    for (first, second), costs in pairs.items():
        tables[first][second] = tables[first].get(second, 0) + costs
        tables[second][first] = tables[first][second].T
    # What has been moved from the table between a node and another onto the node
    taken = [{other: np.zeros(len(costs)) for other in others} for costs, others in zip(own, tables)]
    found = list(own)
    for sweep in range(tuning.SWEEPS):
        way = -1 if sweep % 2 else 1
        for node in range(len(own))[::way]:
            ahead = [other for other in tables[node] if way * other > way * node]
            for other in tables[node].keys() - ahead:
                taken[node][other] = (tables[node][other] - taken[other][node]).min(axis=1)
            total = sum(taken[node].values(), own[node])
            found[node] = total = total - total.min()
            for other in ahead:
                taken[node][other] = taken[node][other] - total / max(len(ahead), len(tables[node]) - len(ahead))
    return found
