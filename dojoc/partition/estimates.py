"""The bands that stages run on, and rough times of ops there, for decisions that come before any sharding."""

from __future__ import annotations

from dojoc.ir.graph import Op
from dojoc.plan.placement import band_starts, whole_runs
from dojort.dtypes import DType
from dojort.errors import OptionError
from dojort.kernel import work
from dojort.machine.model import Machine

# Beyond this, timing one band's program takes too long.
MAX_BAND_CORES = 25_000
# Assumed: what an op takes on top of its work
OP_CYCLES = 500


def band_rows(machine: Machine, bands: int) -> int:
    """The most rows of cores that each of so many bands can have: whole dies, or an equal part of one."""
    die_rows = len(machine.whole_die_rows)
    if bands <= die_rows:
        most = max(MAX_BAND_CORES // (machine.die.live * machine.die_columns), 1)
        runs = whole_runs(machine)
        fitting = (dies for dies in range(1, most + 1) if sum(len(run) // dies for run in runs) >= bands)
        return max(fitting) * machine.die.rows
    if bands > die_rows * machine.die.rows:
        raise OptionError(
            f"each replica of each stage needs a row of cores to itself: that is {bands} rows, and {machine.name} has "
            f"{die_rows * machine.die.rows}. Use fewer stages or replicas, or a taller slice or target"
        )
    return machine.die.rows // -(-bands // die_rows)


def band_of(machine: Machine, rows: int) -> Machine:
    return machine.band(band_starts(machine, rows, 1)[0], rows)


def multiplied_type(op: Op) -> DType:
    return work.multiplied_type(op.body)


def touched_bytes(op: Op) -> int:
    """A lookup reads no more of its table than it gives."""
    read = {o.value: op.result.size * o.value.dtype.bytes if o.access.lookups else o.value.bytes for o in op.operands}
    return op.result.bytes + sum(read.values())


class Rates:
    def __init__(self, band: Machine) -> None:
        self.peaks = {dtype: band.peak_flops(dtype) * band.matrix.efficiency for dtype in DType}
        # Most operands reach their cores over the network, a few hops away.
        self.moving = band.cores * band.noc.port_rate / 4
        self.dram = band.dram_rate

    def seconds(self, op: Op) -> float:
        flops = op.flops / self.peaks[multiplied_type(op)] if op.has_dot or op.call else 0.0
        return flops + touched_bytes(op) / self.moving
