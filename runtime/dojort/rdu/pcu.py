"""The cycles that a kernel takes for one tile, for any number of ways to cut that tile among PCUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from dojort.dtypes import Array, DType
from dojort.kernel.access import Access, operand_factors
from dojort.kernel.body import Body, last_sum, prune, step_factors
from dojort.kernel.scalar import FUNCTIONS
from dojort.kernel.work import Factors, Work, work_of
from dojort.machine.rdu import Rdu, runs_in_the_tail

# Half of what all of a patch reads, or adds to, crosses its middle each way. Of a plain stream, a quarter does.
MULTICAST = 2


@dataclass(frozen=True)
class Task:
    """What a kernel does, wherever it is placed."""

    body: Body
    accesses: tuple[Access, ...]
    sizes: tuple[int, ...]
    tile: tuple[int, ...]
    rank: int
    dtype: DType

    @property
    def defers_epilogue(self) -> bool:
        """Whether it sums over several firings, and then goes on."""
        is_summing = self.tile[self.rank :] != self.sizes[self.rank :]
        return is_summing and last_sum(self.body, self.rank) < len(self.body) - 1

    @property
    def sum_bytes(self) -> int:
        """Of one partial sum."""
        at = last_sum(self.body, self.rank)
        return (self.dtype if at == len(self.body) - 1 else self.body[at].dtype).wide.bytes


@dataclass(frozen=True)
class TileCost:
    """Each array has an entry for each way to cut the tile. Counts are of one PCU, but for the last."""

    busy: dict[str, Array]  # Cycles by resource. They work side by side.
    matrix_flops: Array
    vector_ops: Array
    sram_bytes: Array
    patch_bytes: Array  # Of operands, as a stream from all of the kernel's PMUs to all of its PCUs

    @property
    def cycles(self) -> Array:
        return np.max(list(self.busy.values()), axis=0)

    def blended(self, other: TileCost, share: Array | float) -> TileCost:
        """With that share of this cost, and the rest of the other."""
        own, theirs = ([*each.busy.values(), *list(vars(each).values())[1:]] for each in (self, other))
        mixed = [share * a + (1 - share) * b for a, b in zip(own, theirs)]
        return TileCost(dict(zip(self.busy, mixed)), *mixed[len(self.busy) :])


def tile_cost(task: Task, parts: Array, machine: Rdu, filled: Array | None = None, is_last: bool = True) -> TileCost:
    """`parts` is (way, factor). Only a sum's last firing runs its epilogue.

    `filled` is likewise the lengths of tiles that end early, at the edge of the op. The systolic and SIMD modes use the
    same units, so their cycles add. PMUs transpose at their full rate.
    """
    pcu, clock = machine.pcu, machine.core.clock
    tile = np.array([task.tile], float)
    filled = tile if filled is None else filled
    share = np.minimum(np.ceil(tile / parts), filled)

    def points(factors: Sequence[int]) -> Array:
        return share[:, list(factors)].prod(axis=1)

    body = task.body if is_last else prune(task.body, last_sum(task.body, task.rank))
    work, simd, tail = _work(body, task.accesses, task.sizes)
    results, zero = points(range(task.rank)), np.zeros(len(parts))
    moved = sum((points(factors) * size for factors, size in work.loads.items()), results * task.dtype.bytes)
    moved = sum((8 * points(factors) for factors in work.kept), moved)
    vector = sum((np.ceil(points(f) / pcu.lanes) * -(-count // pcu.stages) for f, count in simd.items()), zero)
    vector_ops = sum((points(factors) * count for factors, count in simd.items()), zero)
    systolic = flops = zero
    for matmul in work.matmuls:
        batch, rows, columns, depth = map(points, (matmul.batch, matmul.rows, matmul.columns, matmul.depth))
        ways = [np.ceil(a / pcu.stages) * np.ceil(b / pcu.lanes) for a, b in [(rows, columns), (columns, rows)]]
        blocks = batch * np.minimum(*ways)
        # A block's sums leave a stage a cycle, while the next block is summed.
        on_array = blocks * np.maximum(np.ceil(depth / pcu.products(matmul.dtype)), pcu.stages)
        on_lanes = np.ceil(batch * rows * columns * depth / pcu.lanes / pcu.products(matmul.dtype))
        is_systolic = on_array <= on_lanes
        down, across = np.where(ways[0] <= ways[1], (rows, columns), (columns, rows))
        edges = np.minimum(down, pcu.stages) + np.minimum(across, pcu.lanes)
        moved = moved + np.where(is_systolic, blocks * edges, batch * (rows + columns)) * depth * matmul.stored_bytes
        systolic, vector = systolic + on_array * is_systolic, vector + on_lanes * ~is_systolic
        flops = flops + 2 * batch * rows * columns * depth
    is_partial = (parts[:, task.rank :].prod(axis=1) > 1) | (task.tile[task.rank :] != task.sizes[task.rank :])
    vector, moved = vector + is_partial * np.ceil(results / pcu.lanes), moved + is_partial * 8 * results

    routed, looked_up = zero, zero
    for access, factors, size in zip(task.accesses, operand_factors(task.accesses), _operand_bytes(task)):
        is_shared = parts.prod(axis=1) > parts[:, list(factors)].prod(axis=1)
        size_filled = size * (filled / tile)[:, list(factors)].prod(axis=1)
        weight = np.where(is_shared, MULTICAST, machine.pmu.remote_share)
        routed = routed + weight * size_filled * _window_elements(access, factors, task.tile)
        looked_up = looked_up + bool(access.lookups) * points(list(factors))
    staged = (systolic + vector) / pcu.efficiency
    tailing = sum((np.ceil(points(f) / pcu.tail_lanes) * count for f, count in tail.items()), zero) / pcu.efficiency
    in_turn = (1 - pcu.overlap) * np.minimum(staged, tailing)
    banks = max(machine.pmu.banks / machine.pmu.lookup_skew, 1)
    busy = {
        "matrix unit": np.where(systolic >= vector, staged + in_turn, 0),
        "vector unit": np.where(systolic < vector, staged + in_turn, 0),
        "tail unit": tailing + in_turn,
        "SRAM ports": np.maximum(moved * clock / machine.pmu.bandwidth, looked_up / banks),
    }
    return TileCost(busy, flops, vector_ops, moved, routed)


def summed_bytes(task: Task, parts: Array, results: int) -> Array:
    """As `patch_bytes`, for so many results that PCUs add up between them."""
    return (parts[..., task.rank :].prod(axis=-1) > 1) * MULTICAST * results * task.sum_bytes


def scratch_bytes(task: Task) -> int:
    """The least that a kernel holds besides its buffers."""
    work, _, _ = _work(task.body, task.accesses, task.sizes)
    sums = prod(task.tile[: task.rank]) * (task.tile[task.rank :] != task.sizes[task.rank :])
    kept = sum(prod(task.tile[f] for f in factors) for factors in work.kept)
    return kept * task.dtype.wide.bytes + sums * task.sum_bytes


def _operand_bytes(task: Task) -> list[int]:
    sizes = {step.number: step.dtype.bytes for step in task.body if step.fn == "load"}
    return [sizes.get(number, 8) for number in range(len(task.accesses))]


def _window_elements(access: Access, factors: frozenset[int], tile: tuple[int, ...]) -> float:
    read = float(np.prod([tile[factor] for factor in factors], dtype=float))
    hull = np.prod([last - first + 1 for first, last in (index.bounds(tile) for index in access.indexes)], dtype=float)
    return read if access.lookups else min(read, float(hull))


@lru_cache(maxsize=4096)
def _work(
    body: Body, accesses: tuple[Access, ...], sizes: tuple[int, ...]
) -> tuple[Work, dict[Factors, float], dict[Factors, int]]:
    """With the operations per point that are left to the SIMD stages, and those that go to the tail."""
    operands = operand_factors(accesses)
    work = work_of(body, operands, sizes)
    simd, tail = dict(work.vector), dict[Factors, int]()
    for step, varies in zip(body, step_factors(body, operands)):
        if runs_in_the_tail(step):
            factors = tuple(sorted(varies))
            simd[factors] -= FUNCTIONS[step.fn].issues
            tail[factors] = tail.get(factors, 0) + 1
    return work, simd, tail
