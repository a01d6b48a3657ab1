"""The time of one compute instruction."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod

from dojort.kernel.work import Factors, work_of
from dojort.machine.model import Machine
from dojort.program.instructions import Compute


@dataclass(frozen=True)
class ComputeCost:
    seconds: float
    limit: str
    joules: float  # Over all cores


def compute_cost(compute: Compute, machine: Machine) -> ComputeCost:
    """The matrix unit, the vector unit and the SRAM ports work side by side. Padding costs as much as data."""
    split, core, matrix, energy = compute.split, machine.core, machine.matrix, machine.energy

    def points(factors: Factors) -> int:
        return prod(split.tile[factor] for factor in factors)

    work = work_of(compute.body, [view.access.factors for view in compute.operands], split.sizes)
    results = prod(split.tile[: len(compute.result.buffer.shape)])
    stored = results * compute.result.buffer.dtype.bytes
    loaded = sum(points(factors) * count for factors, count in work.loads.items())
    vector = sum(ceil(points(factors) / core.vector_lanes) * count for factors, count in work.vector.items())
    passes = 0
    for product in work.products:
        batch, rows, columns, depth = map(points, (product.batch, product.rows, product.columns, product.depth))
        faces = min(ceil(a / matrix.rows) * ceil(b / matrix.columns) for a, b in [(rows, columns), (columns, rows)])
        on_matrix = batch * faces * ceil(depth / matrix.depth)
        on_vector = ceil(batch * rows * columns * depth / machine.lanes(product.dtype))
        if product.dtype in matrix.formats and on_matrix <= on_vector:
            passes += on_matrix
            loaded += on_matrix * (matrix.rows + matrix.columns) * matrix.depth * product.stored_bytes
        else:
            vector += on_vector
            loaded += batch * (rows + columns) * depth * product.stored_bytes
    if compute.accumulate:
        loaded += stored
        vector += 0 if compute.body[-1].fn == "dot" else ceil(results / core.vector_lanes)
    if compute.scratch:
        loaded += compute.scratch.bytes
        stored += compute.scratch.bytes
    cycles = {
        "matrix unit": passes,
        "vector unit": vector,
        "SRAM ports": max(loaded / core.load_width, stored / core.store_width),
    }
    limit = max(cycles, key=lambda unit: cycles[unit])
    joules = (
        2 * passes * matrix.rows * matrix.columns * matrix.depth * energy.matrix_flop
        + vector * core.vector_lanes * energy.vector_op
        + (loaded + stored) * energy.sram_byte
    )
    return ComputeCost(
        (cycles[limit] + core.issue_cycles) / core.clock,
        limit if cycles[limit] > core.issue_cycles else "latency",
        joules * split.extent("y") * split.extent("x"),
    )
