"""Independent branches of a forward pass, such as two towers.

A stage waits only for what it reads. So if each branch is contiguous, a cut between two lets them run side by side.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojoc.ir.graph import Op
from dojoc.search import tuning
from dojort.dtypes import Array

Reads = Sequence[Sequence[int]]  # For each op of a list, the earlier ones whose results it reads


def reads_of(ops: Sequence[Op]) -> Reads:
    places = {op.result: at for at, op in enumerate(ops)}
    return [[places[operand.value] for operand in op.operands if operand.value in places] for op in ops]


def branch_by_branch(ops: Sequence[Op]) -> list[Op]:
    """Depth first, the longest branch first. A side result that takes little work, such as a cache's, stays close."""
    reads, depths, places = reads_of(ops), list[int](), dict[int, int]()
    for own in reads:
        depths.append(1 + max((depths[at] for at in own), default=0))
    for end in sorted(set(range(len(ops))).difference(*reads), key=lambda at: (-depths[at], at)):
        pending, found = [end], []
        while pending:
            if missing := [at for at in reads[pending[-1]] if at not in places]:
                pending.append(max(missing, key=depths.__getitem__))
            else:
                found.append(pending.pop())
                places[found[-1]] = len(places)
        for at in [] if any(ops[at].has_dot for at in found) else found:
            places[at] = max((places[source] for source in reads[at]), default=places[at])
    return [ops[at] for at in sorted(places, key=lambda at: (places[at], at))]


def branch_ends(ops: Sequence[Op]) -> Array:
    """The boundaries at which a branch starts that can run beside the one before it, and those at which it joins."""
    flops = np.array([op.flops for op in ops], float)
    # Ops take time by their work on few cores, and by their number on many.
    before = np.cumsum([0, *(flops / max(flops.sum(), 1) + 1 / max(len(ops), 1))]) / 2
    reads, ends = reads_of(ops), set[int]()
    ready = np.array([max(own, default=-1) + 1 for own in reads], int)
    for start in np.flatnonzero(before[:-1] - before[ready] >= tuning.LEAST_BRANCH).tolist():
        joins = (at for at in range(start, len(ops)) if any(ready[start] <= source < start for source in reads[at]))
        if before[join := next(joins, len(ops))] - before[start] >= tuning.LEAST_BRANCH:
            ends |= {start, join}
    return np.array(sorted(ends - {len(ops)}), int)
