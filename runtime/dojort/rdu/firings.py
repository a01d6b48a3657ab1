"""What all the firings of a kernel cost its PCUs. A loop's last tile may be shorter than the others."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.machine.rdu import Rdu
from dojort.rdu.code import Kernel, block_of
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import Task, tile_cost
from dojort.rdu.wiring import task_of


class KernelCost(NamedTuple):
    """On the rank that has most to do."""

    seconds: Array  # Per firing
    limit: str
    matrix_flops: float
    vector_ops: float
    sram_bytes: float
    patch_bytes: float


def kernel_cost(kernel: Kernel, floor: Floor) -> KernelCost:
    nest, trips = kernel.nest, kernel.nest.trips(floor.ranks)
    block = block_of(nest.sizes, nest.shard, floor.ranks)
    loops = tuple((f, count, block[f] - (count - 1) * nest.tile[f]) for f, count in zip(nest.loops, trips))
    cost = _cost(task_of(kernel), loops, kernel.parts, floor.machine)
    seconds = cost.seconds
    for axis, count in enumerate(trips):
        seconds = seconds.repeat([count - 1, 1] if seconds.shape[axis] > 1 else count, axis)
    return cost._replace(seconds=seconds.ravel())


@lru_cache(maxsize=8192)
def _cost(task: Task, loops: tuple[tuple[int, int, int], ...], parts: tuple[int, ...], machine: Rdu) -> KernelCost:
    """Each loop is (factor, trips, last length). Its axis of the seconds has a full tile's, and the last one's."""
    lengths = [
        [(task.tile[f], count - 1), (last, 1)]
        if count > 1 and (last < task.tile[f] or (f >= task.rank and task.defers_epilogue))
        else [(last, count)]
        for f, count, last in loops
    ]
    tiles = np.array(list(product(*lengths)), int).reshape(prod(map(len, lengths)), len(loops), 2)
    filled, cuts = (np.tile(each, (len(tiles), 1)) for each in (np.array(task.tile, float), np.array(parts, int)))
    filled[:, [factor for factor, _, _ in loops]] = tiles[..., 0]
    cost = tile_cost(task, cuts, machine, filled)
    if task.defers_epilogue:
        kinds = prod(len(each) for each, (factor, _, _) in zip(lengths, loops) if factor >= task.rank)
        cost = cost.blended(tile_cost(task, cuts, machine, filled, False), np.arange(len(tiles)) % kinds == kinds - 1)
    # So many times the largest part make up the tiles.
    times = tiles[..., 1].prod(axis=1) * np.maximum(filled / np.ceil(np.array(task.tile) / parts), 1).prod(axis=1)
    limit, issue = max(cost.busy, key=lambda unit: cost.busy[unit][0]), machine.pcu.issue_cycles
    return KernelCost(
        ((cost.cycles + issue) / machine.core.clock).reshape(list(map(len, lengths))),
        limit if cost.busy[limit][0] > issue else "latency",
        float(cost.matrix_flops @ times),
        float(cost.vector_ops @ times),
        float(cost.sram_bytes @ times),
        float(cost.patch_bytes @ tiles[..., 1].prod(axis=1)),
    )
