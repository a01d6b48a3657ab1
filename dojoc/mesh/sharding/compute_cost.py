"""The planner's estimate of the time for which a core computes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dojoc.mesh.sharding.op_table import product
from dojort.dtypes import Array
from dojort.machine.sections import Matrix
from dojort.mesh.instructions import ALIGNMENT

if TYPE_CHECKING:
    from dojoc.mesh.sharding.cost import Estimates


def aligned(count: Array) -> Array:
    return np.ceil(count / ALIGNMENT) * ALIGNMENT


def compute_seconds(of: Estimates) -> Array:
    table, owners, core = of.table, of.owners, of.rates.machine.core
    # A reduction over time is followed by one more pass for what comes after it, which nothing overlaps.
    is_finished = (of.steps > 1) & (of.parts == 1)
    after = is_finished * table.epilogue.total(owners, of.tile, core.vector_lanes) if is_finished.any() else 0
    matrix, on_vector, turning, ramp, fed = _matmuls(of)
    vector = table.vector.total(owners, of.tile, core.vector_lanes) - after + on_vector
    if core.transpose_width:
        turning = turning + table.transposes[0].total(owners, of.tile) / core.transpose_width
    written = of.results * np.where(of.steps > 1, table.partial_bytes[owners], of.result_element_bytes)
    loaded = table.loads.total(owners, of.tile) + fed + written * (of.steps > 1) + of.scratch_bytes
    ports = np.maximum(loaded / core.load_width, (written + of.scratch_bytes) / core.store_width)
    finish = is_finished * (np.maximum(after / core.vector_slots, written / core.load_width) + core.issue_cycles)
    matrix, vector = matrix / of.rates.machine.matrix.sustained, vector / (core.vector_slots * core.vector_efficiency)
    units = np.maximum(np.maximum(matrix, vector), turning)
    if core.overlap < 1:
        units += (1 - core.overlap) * (matrix + vector + turning - units)
    cycles = np.maximum(units, ports) + ramp + core.issue_cycles + finish / of.steps
    return cycles * of.trips.prod(0) / core.clock


def _matmuls(of: Estimates) -> list[Array]:
    """Their cycles on the matrix unit, on the vector unit, in transposes and in ramps, and the bytes that they read."""
    table, machine = of.table, of.rates.machine
    unit, (dot, row) = machine.matrix, table.dots.of(of.owners)
    tile = of.tile.take(row, -1)
    batch, (m, n, k) = product(tile, table.dots.masks.take(dot, -1)), product(tile, table.dot_sides.take(dot, -1))
    lanes = batch * m * n * k / np.array([machine.lanes(dtype) for dtype in table.dot_types])[dot]
    width = machine.core.transpose_width
    turns, turns_swapped = (each.total(dot, tile) / width for each in table.transposes[1:]) if width else (0.0, 0.0)
    rate = np.array([unit.rate(dtype) for dtype in table.dot_types], float)[dot]
    slots = np.ceil(k / np.where(rate, rate, 1))
    if load := unit.weight_load_cycles:
        (padded, fed), (swapped, fed_swapped) = _streamed(unit, batch, m, n, slots), _streamed(unit, batch, n, m, slots)
        swaps = np.maximum(swapped, turns_swapped) < np.maximum(padded, turns)
        padded, fed = np.where(swaps, swapped, padded), np.where(swaps, fed_swapped, fed)
        turns, fill = np.where(swaps, turns_swapped, turns), load + unit.depth + unit.columns
    else:
        passes = batch * np.ceil(m / unit.rows) * np.ceil(n / unit.columns) * np.ceil(slots / unit.depth)
        padded, fed, fill = passes / unit.units, passes * (unit.rows + unit.columns) * unit.depth, 0
    on_matrix = (padded + fill <= lanes) & (rate > 0)
    loaded = np.where(on_matrix, fed * rate, batch * (m + n) * k) * table.dots.weights[dot]
    figures = (padded * on_matrix, lanes * machine.core.vector_slots * ~on_matrix, turns * on_matrix, fill * on_matrix)
    return [np.bincount(row, each, len(of.owners)) for each in (*figures, loaded)]


def _streamed(unit: Matrix, batch: Array, m: Array, n: Array, k: Array) -> tuple[Array, Array]:
    """The cycles of `m` rows passing systolic arrays that hold the other operand, and the elements read."""
    held = batch * np.ceil(n / unit.columns) * np.ceil(k / unit.depth)
    loading = np.ceil(held / unit.units) * (unit.weight_load_cycles or 0)
    return np.maximum(held * m / unit.rows / unit.units, loading), held * unit.depth * (m + unit.columns)
