"""How long a core's units take over one tile. The counts of operations come from the kernels."""

from __future__ import annotations

from math import ceil, prod

from dojort.kernel.order import Turned, transposes_of
from dojort.kernel.work import Factors, Matmul, work_of
from dojort.machine.model import Machine
from dojort.mesh.instructions import Compute

Cycles = dict[str, float]  # How long each unit is busy. "alone" is time in which no other unit has anything to do.


def compute_seconds(compute: Compute, machine: Machine) -> float:
    busy = _Tile(compute, machine).busy()
    alone = busy.pop("alone", 0)
    busy["matrix"] = busy.get("matrix", 0) / machine.matrix.sustained
    busy["vector"] = busy.get("vector", 0) / machine.core.vector_efficiency
    *shorter, longest = sorted(busy.pop(unit, 0) for unit in ("matrix", "vector", "transpose"))
    busy["units"] = longest + sum(shorter) * (1 - machine.core.overlap)
    return (machine.core.issue_cycles + alone + max(busy.values())) / machine.core.clock


class _Tile:
    def __init__(self, compute: Compute, machine: Machine) -> None:
        self._compute, self._machine, self._core = compute, machine, machine.core

    def busy(self) -> Cycles:
        compute, core = self._compute, self._core
        accesses, result = [view.access for view in compute.operands], compute.result.buffer
        factors, sizes, rank = [access.factors for access in accesses], compute.split.sizes, len(result.shape)
        work = work_of(compute.body, factors, sizes)
        order = transposes_of(compute.body, work, accesses, factors, rank, sizes) if core.transpose_width else None
        results = self._points(tuple(range(rank)))
        jobs = [self._vector(self._points(over), instructions) for over, instructions in work.vector.items()]
        jobs += [self._loading(self._points(over) * size) for over, size in work.loads.items()]
        jobs += [self._matmul(p, order.matmuls[at] if order else ((), ())) for at, p in enumerate(work.matmuls)]
        jobs += [self._transposing(order.vector if order else ()), self._storing(results * result.dtype.bytes)]
        if compute.accumulate:  # The matrix unit adds to what it is given; anything else needs the vector unit.
            jobs += [self._loading(results * result.dtype.bytes), self._vector(results, compute.body[-1].fn != "dot")]
        if compute.scratch:
            jobs += [self._storing(compute.scratch.bytes), self._loading(compute.scratch.bytes)]
        return _together(*jobs)

    def _matmul(self, matmul: Matmul, turned: tuple[Turned, Turned]) -> Cycles:
        """On the matrix units with either operand in front, or on the vector unit: whichever ends first."""
        machine = self._machine
        batch, left, right, depth = map(self._points, (matmul.batch, matmul.rows, matmul.columns, matmul.depth))
        multiplying = ceil(batch * left * right * depth / machine.lanes(matmul.dtype))
        ways = []
        if terms := machine.matrix.rate(matmul.dtype):  # That many share a place along the unit's depth.
            places, width = ceil(depth / terms), terms * matmul.stored_bytes
            on_units = self._systolic if machine.matrix.weight_load_cycles else self._blocked
            for (rows, columns), turns in zip([(left, right), (right, left)], turned):
                ways.append(_together(on_units(batch, rows, columns, places, width), self._transposing(turns)))
        way = min(ways, key=lambda way: max(way["matrix"], way["transpose"]), default=None)
        if way and way.get("alone", 0) + max(way["matrix"], way["transpose"]) <= multiplying:
            return way
        return {"vector": multiplying, **self._loading(batch * depth * (left + right) * matmul.stored_bytes)}

    def _blocked(self, batch: int, rows: int, columns: int, depth: int, element_bytes: float) -> Cycles:
        """Every cycle, each unit reads a block of both operands and multiplies them."""
        unit = self._machine.matrix
        blocks = batch * prod(
            ceil(n / side) for n, side in [(rows, unit.rows), (columns, unit.columns), (depth, unit.depth)]
        )
        read = unit.rows * unit.depth + unit.depth * unit.columns
        return {"matrix": ceil(blocks / unit.units), **self._loading(blocks * read * element_bytes)}

    def _systolic(self, batch: int, rows: int, columns: int, depth: int, element_bytes: float) -> Cycles:
        """A unit holds one block of weights while the rows stream past it, and loads the next one meanwhile."""
        unit = self._machine.matrix
        load, beats, deep = unit.weight_load_cycles or 0, ceil(rows / unit.rows), ceil(depth / unit.depth)
        blocks = batch * deep * ceil(columns / unit.columns)
        # The units deal out the blocks, or all hold the same one and deal out its rows.
        deals = [(ceil(blocks / unit.units), beats), (blocks, ceil(beats / unit.units))]
        turns, streaming = min(deals, key=lambda deal: deal[0] * max(deal[1], load))
        last_row_enters = load + (turns - 1) * max(streaming, load) + streaming
        steady = turns * max(streaming, load)
        read = blocks * unit.depth * (unit.columns + beats * unit.rows) * element_bytes
        return _together(
            {"matrix": steady, "alone": last_row_enters + unit.depth + unit.columns - steady},
            self._loading(read),
            # Blocks along the depth give partial sums.
            self._vector(batch * rows * columns * (deep - 1), not unit.accumulates),
        )

    def _vector(self, points: int, instructions: float) -> Cycles:
        return {"vector": ceil(points / self._core.vector_lanes) * instructions / self._core.vector_slots}

    def _transposing(self, turned: Turned) -> Cycles:
        return {
            "transpose": sum(self._points(over) * size / (self._core.transpose_width or 1) for over, size in turned)
        }

    def _loading(self, size: float) -> Cycles:
        return {"load ports": size / self._core.load_width}

    def _storing(self, size: float) -> Cycles:
        return {"store port": size / self._core.store_width}

    def _points(self, factors: Factors) -> int:
        return prod(self._compute.split.tile[factor] for factor in factors)


def _together(*jobs: Cycles) -> Cycles:
    return {unit: sum(job.get(unit, 0) for job in jobs) for job in jobs for unit in job}
