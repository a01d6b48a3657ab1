"""The bands that stages run on, for decisions that come before any sharding."""

from __future__ import annotations

from dojoc.mesh.pipeline.placement import band_starts, whole_runs
from dojort.errors import OptionError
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
