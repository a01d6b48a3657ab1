"""How long a kernel's PCUs take over one tile. The counts of operations come from the kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil, prod

from dojort.checked.rdu.boxes import Box, lengths, parts_of, volume, window
from dojort.kernel.access import operand_factors
from dojort.kernel.body import Body, step_factors
from dojort.kernel.scalar import FUNCTIONS
from dojort.kernel.work import Factors, Matmul, Work, work_of
from dojort.machine.rdu import Rdu, runs_in_the_tail
from dojort.rdu.code import Kernel

_SUM_BYTES = 4


def sum_bytes(kernel: Kernel) -> int:
    body, epilogue = kernel.sum_and_epilogue
    return (body[-1].dtype if epilogue else kernel.dtype).wide.bytes


class Pcus:
    def __init__(self, kernel: Kernel, machine: Rdu, shapes: Sequence[Sequence[int]]) -> None:
        """`shapes` are those of the tensors that it reads."""
        self._kernel, self._machine, self._shapes = kernel, machine, shapes
        self.factors = operand_factors([each.access for each in kernel.inputs])
        summing = self._steps(kernel.sum_and_epilogue[0])
        self._bodies = {False: summing, True: self._steps(kernel.body)}  # By whether the firing completes a tile
        cut = zip(kernel.parts, kernel.nest.tile, kernel.nest.sizes)
        self._adds_up = any(parts > 1 or tile < size for parts, tile, size in list(cut)[kernel.rank :])

    def _steps(self, body: Body) -> tuple[Work, Counter[Factors], list[Factors]]:
        """With its instructions for the stages, and the factors of each that goes to the tail."""
        work, tail = work_of(body, self.factors, self._kernel.nest.sizes), []
        stages = Counter(work.vector)
        for step, factors in zip(body, step_factors(body, self.factors)):
            if runs_in_the_tail(step):
                tail.append(tuple(sorted(factors)))
                stages[tail[-1]] -= FUNCTIONS[step.fn].issues
        return work, stages, tail

    def cost(self, tile: Box, is_last: bool) -> tuple[float, float]:
        """The seconds until the last PCU is done, and the bytes that they all move through the PMUs' ports."""
        machine, shapes = self._machine, Counter(map(lengths, parts_of(self._kernel, tile)))
        costs = {shape: self._part(shape, is_last) for shape in shapes}
        slowest = max(max(cycles / machine.core.clock, size / machine.pmu.bandwidth) for cycles, size in costs.values())
        seconds = slowest + machine.pcu.issue_cycles / machine.core.clock
        return seconds, sum(costs[shape][1] * count for shape, count in shapes.items())

    def _part(self, shape: Sequence[int], is_last: bool) -> tuple[float, float]:
        """One PCU's cycles, and its bytes to and from SRAM."""
        kernel, pcu, (work, stages, in_tail) = self._kernel, self._machine.pcu, self._bodies[is_last]

        def points(factors: Iterable[int]) -> int:
            return prod(shape[factor] for factor in factors)

        results = points(range(kernel.rank))
        # A vector passes through all stages in a cycle's time, and again if its instructions are more than they are.
        jobs = [(ceil(points(f) / pcu.lanes) * ceil(count / pcu.stages), 0.0) for f, count in stages.items()]
        jobs += [self._matmul(p, *map(points, (p.batch, p.rows, p.columns, p.depth))) for p in work.matmuls]
        jobs += [(0, points(factors) * size) for factors, size in work.loads.items()]
        jobs += [(0, 2 * _SUM_BYTES * points(factors)) for factors in work.kept]
        jobs += [(0, results * kernel.dtype.bytes)]
        jobs += [(ceil(results / pcu.lanes), 2 * _SUM_BYTES * results)] * self._adds_up
        tail = sum(ceil(points(factors) / pcu.tail_lanes) for factors in in_tail)
        lookups = sum(points(f) for each, f in zip(kernel.inputs, self.factors) if each.access.lookups)
        shorter, longer = sorted([sum(cycles for cycles, _ in jobs), tail])
        pmu = self._machine.pmu
        cycles = max(
            (longer + shorter * (1 - pcu.overlap)) / pcu.efficiency, lookups * min(pmu.lookup_skew / pmu.banks, 1)
        )
        return cycles, sum(size for _, size in jobs)

    def _matmul(self, matmul: Matmul, batch: int, left: int, right: int, depth: int) -> tuple[int, float]:
        """As a systolic array, with either operand along its lanes, or as a SIMD pipeline: whichever ends first."""
        pcu = self._machine.pcu
        pairs, row_bytes = pcu.products(matmul.dtype), depth * matmul.stored_bytes
        ways = []
        for down, across in [(left, right), (right, left)]:
            blocks = batch * len(range(0, down, pcu.stages)) * len(range(0, across, pcu.lanes))
            fed = min(down, pcu.stages) + min(across, pcu.lanes)
            ways.append((blocks * max(ceil(depth / pairs), pcu.stages), blocks * fed * row_bytes))
        ways.append((ceil(batch * left * right * depth / (pcu.lanes * pairs)), batch * (left + right) * row_bytes))
        return min(ways, key=lambda way: way[0])

    def routed_bytes(self, tile: Box, results: int) -> float:
        """As a stream between all PMUs and all PCUs of its patch, in a firing that completes so many `results`.

        Each half of the patch sends the other its part of whatever several PCUs read or add to, which counts twice.
        """
        kernel, remote = self._kernel, self._machine.pmu.remote_share
        size: float = 2 * results * sum_bytes(kernel) * (prod(kernel.parts[kernel.rank :]) > 1)
        widths = {step.number: step.dtype.bytes for step in kernel.body if step.fn == "load"}
        for at, (each, factors, shape) in enumerate(zip(kernel.inputs, self.factors, self._shapes)):
            is_shared = any(parts > 1 and factor not in factors for factor, parts in enumerate(kernel.parts))
            if times := 2 if is_shared else remote:
                read = prod(len(tile[factor]) for factor in factors)
                size += times * min(read, volume(window(tile, each.access, shape))) * widths.get(at, 8)
        return size
