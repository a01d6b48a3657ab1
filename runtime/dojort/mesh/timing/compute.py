"""The time of one compute instruction."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod

from dojort.kernel.order import Transposes, Turned, transposes_of
from dojort.kernel.work import Factors, work_of
from dojort.machine.model import Machine
from dojort.machine.sections import Matrix
from dojort.mesh.instructions import Compute


@dataclass(frozen=True, eq=False)
class ComputeCost:
    seconds: float
    limit: str
    joules: dict[str, float]  # By unit, over all cores


@dataclass(frozen=True)
class _MatrixWork:
    """One way to put a matmul on the matrix units."""

    cycles: int
    passes: int  # Cycles in which a unit multiplies, summed over the units
    loaded: int  # Elements
    sums: int = 0  # Partial results that the vector unit adds
    ramp: int = 0  # Cycles before the first result and after the last operand, which nothing overlaps


def _on_blocks(matrix: Matrix, batch: int, rows: int, columns: int, depth: int) -> _MatrixWork:
    passes = batch * ceil(rows / matrix.rows) * ceil(columns / matrix.columns) * ceil(depth / matrix.depth)
    return _MatrixWork(ceil(passes / matrix.units), passes, passes * (matrix.rows + matrix.columns) * matrix.depth)


def _on_arrays(matrix: Matrix, batch: int, rows: int, columns: int, depth: int) -> _MatrixWork:
    """The next block of weights loads while rows stream past this one. Units take a block each, or share its rows."""
    load, layers, steps = matrix.weight_load_cycles or 0, ceil(depth / matrix.depth), ceil(rows / matrix.rows)
    blocks = batch * layers * ceil(columns / matrix.columns)
    cycles = min(ceil(blocks / matrix.units) * max(steps, load), blocks * max(ceil(steps / matrix.units), load))
    loaded = blocks * (steps * matrix.rows + matrix.columns) * matrix.depth
    sums = 0 if matrix.accumulates else batch * rows * columns * (layers - 1)
    return _MatrixWork(cycles, blocks * steps, loaded, sums, ramp=matrix.depth + matrix.columns + min(steps, load))


def compute_cost(compute: Compute, machine: Machine) -> ComputeCost:
    """The SRAM ports work beside the units, and those beside each other as far as they overlap. Padding is not free."""
    split, core, matrix, energy = compute.split, machine.core, machine.matrix, machine.energy

    def points(factors: Factors) -> int:
        return prod(split.tile[factor] for factor in factors)

    def turning(turned: Turned) -> float:
        return sum(points(factors) * count for factors, count in turned) / (core.transpose_width or 1)

    accesses = [view.access for view in compute.operands]
    varying = [access.factors for access in accesses]
    work = work_of(compute.body, varying, split.sizes)
    transposes = Transposes((), (((), ()),) * len(work.matmuls))
    if core.transpose_width:
        transposes = transposes_of(compute.body, work, accesses, varying, len(compute.result.buffer.shape), split.sizes)
    results = prod(split.tile[: len(compute.result.buffer.shape)])
    stored = results * compute.result.buffer.dtype.bytes
    loaded = sum(points(factors) * count for factors, count in work.loads.items())
    vector = sum(ceil(points(factors) / core.vector_lanes) * count for factors, count in work.vector.items())
    on_matrix = _on_arrays if matrix.weight_load_cycles else _on_blocks
    passes = multiplying = ramp = 0
    transposing = turning(transposes.vector)
    for matmul, turned in zip(work.matmuls, transposes.matmuls):
        batch, rows, columns, depth = map(points, (matmul.batch, matmul.rows, matmul.columns, matmul.depth))
        rate = matrix.rate(matmul.dtype)
        slots = ceil(depth / (rate or 1))
        runs = [on_matrix(matrix, batch, rows, columns, slots), on_matrix(matrix, batch, columns, rows, slots)]
        run, turns = min(zip(runs, map(turning, turned)), key=lambda way: max(way[0].cycles, way[1]))
        on_vector = ceil(batch * rows * columns * depth / machine.lanes(matmul.dtype))
        if rate and max(run.cycles, turns) + run.ramp <= on_vector:
            passes, multiplying, transposing = passes + run.passes, multiplying + run.cycles, transposing + turns
            ramp += run.ramp
            vector += ceil(run.sums / core.vector_lanes)
            loaded += ceil(run.loaded * rate) * matmul.stored_bytes
        else:
            vector += on_vector * core.vector_slots
            loaded += batch * (rows + columns) * depth * matmul.stored_bytes
    if compute.accumulate:
        loaded += stored
        vector += 0 if compute.body[-1].fn == "dot" else ceil(results / core.vector_lanes)
    if compute.scratch:
        loaded += compute.scratch.bytes
        stored += compute.scratch.bytes
    cycles = {
        "matrix unit": multiplying / matrix.sustained,
        "vector unit": vector / core.vector_slots / core.vector_efficiency,
        "transpose unit": transposing,
        "SRAM ports": max(loaded / core.load_width, stored / core.store_width),
    }
    limit = max(cycles, key=lambda unit: cycles[unit])
    units = cycles["matrix unit"], cycles["vector unit"], cycles["transpose unit"]
    busiest = max(max(units) + (1 - core.overlap) * (sum(units) - max(units)), cycles["SRAM ports"])
    cores = split.extent("y") * split.extent("x")
    joules = {
        "matrix units": cores * 2 * passes * matrix.multiply_adds * energy.matrix_flop,
        "vector units": cores * vector * core.vector_lanes * energy.vector_op,
        "SRAM": cores * (loaded + stored) * energy.sram_byte,
    }
    return ComputeCost(
        (busiest + ramp + core.issue_cycles) / core.clock,
        limit if cycles[limit] > core.issue_cycles else "latency",
        joules,
    )
