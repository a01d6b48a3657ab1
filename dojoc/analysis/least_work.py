"""The least time for which an op keeps the units busy, summed over all that share it, however it is cut."""

from __future__ import annotations

from itertools import product
from math import ceil, prod

import numpy as np

from dojoc.analysis.profile import Profile
from dojort.kernel.scalar import FUNCTIONS
from dojort.kernel.work import Factors, Matmul, multiplied_type
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu, runs_in_the_tail

_MOST_PRODUCTS = 6  # Of one op. Every way to run them is tried, and to leave the others out only lowers the bound.


def core_seconds(profile: Profile, machine: Machine) -> float:
    """That of the op as one tile. Parts are padded no less than the whole, and overlap their units no better."""
    op, work, core = profile.op, profile.work, machine.core

    def points(factors: Factors) -> int:
        return prod(op.sizes[factor] for factor in factors)

    kept = 4 * max(map(points, work.kept), default=0)
    stored = kept + op.result.size * min(op.result.dtype.bytes, profile.partial_dtype.bytes)
    issues = sum(points(factors) * count for factors, count in work.vector.items())
    read = kept + sum(points(factors) * count for factors, count in work.loads.items())
    rest = np.array([0, issues / core.vector_lanes / core.vector_slots, read], float)
    ways = (_ways(each, op.sizes, machine) for each in work.matmuls[:_MOST_PRODUCTS])
    matrix, vector, loaded = np.array([sum(chosen, rest) for chosen in product(*ways)]).T
    matrix, vector = matrix / machine.matrix.sustained, vector / core.vector_efficiency
    units = matrix + vector - core.overlap * np.minimum(matrix, vector)
    return float(max(np.maximum(units, loaded / core.load_width).min(), stored / core.store_width)) / core.clock


def _ways(dot: Matmul, sizes: tuple[int, ...], machine: Machine) -> list[tuple[float, float, float]]:
    """The cycles of the matrix unit and of the vector unit, and the bytes loaded, for each unit that could multiply."""
    batch, m, n, k = (prod(sizes[f] for f in factors) for factors in (dot.batch, dot.rows, dot.columns, dot.depth))
    ways = [(0.0, batch * m * n * k / machine.lanes(dot.dtype), float(batch * (m + n) * k * dot.stored_bytes))]
    unit, rate = machine.matrix, machine.matrix.rate(dot.dtype)
    for rows, columns in ((m, n), (n, m)) if rate else ():
        blocks, steps = batch * ceil(k / rate / unit.depth) * ceil(columns / unit.columns), ceil(rows / unit.rows)
        fed = steps * unit.rows + unit.columns * (1 if unit.weight_load_cycles else steps)
        cycles = blocks * max(steps, unit.weight_load_cycles or 0) / unit.units
        ways.append((cycles, 0.0, blocks * fed * unit.depth * rate * dot.stored_bytes))
    return ways


def pcu_seconds(profile: Profile, machine: Rdu) -> tuple[float, float]:
    """In a PCU's stages, which multiply and do vector work in turn, and in its tail."""
    op, pcu = profile.op, machine.pcu
    in_tail = [
        (prod(op.sizes[factor] for factor in factors), FUNCTIONS[step.fn].issues)
        for step, factors in zip(op.body, op.step_factors)
        if runs_in_the_tail(step)
    ]
    issues = sum(prod(op.sizes[f] for f in factors) * count for factors, count in profile.work.vector.items())
    issues -= sum(points * count for points, count in in_tail)
    staged = (op.flops / 2 / pcu.products(multiplied_type(op.body)) + issues) / (pcu.lanes * pcu.stages)
    rate = machine.core.clock * pcu.efficiency
    return staged / rate, sum(points for points, _ in in_tail) / pcu.tail_lanes / rate
