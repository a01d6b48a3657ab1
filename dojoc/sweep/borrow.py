"""The ways in which a machine can run the plan of a smaller one, and what their figures are for the whole machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from pydantic import ValidationError

from dojoc.report.machine_fields import fields_of
from dojoc.sweep.hardware import changed
from dojort.machine.model import Machine
from dojort.program.figures import cost_figures, energy_figures

Plan = dict[str, Any]

# A program for less of these is valid as it stands: it leaves the rest alone.
_CAPACITIES = ("sram", "size", "sockets")

# Where row r of a region of n rows goes in one of m: at the top, in the middle, or spread along the DRAM's ports
_ROW_PLACES: tuple[Callable[[int, int, int], int], ...] = (
    lambda r, n, m: r,
    lambda r, n, m: r + (m - n) // 2,
    lambda r, n, m: (2 * r + 1) * m // (2 * n),
)


def offers(plan: Plan, lender: Any, machine: Any) -> Iterator[tuple[Plan, Any]]:
    """The plan that was made for `lender`, with the machine to compile it for: all of `machine`, and then parts of it.

    A plan does not fix the program. More SRAM changes its schedule, other live cores its mesh, and more dies where its
    tensors lie in DRAM. A part that is like the lender in those gets the lender's own program, at `machine`'s rates.
    """
    theirs, ours = fields_of(lender), fields_of(machine)
    cut = {key: theirs[key] for key in ours if key.rpartition(".")[2] in _CAPACITIES and theirs.get(key)}
    cut["system.slice"] = machine.system.slice if _dies(lender) == _dies(machine) else _dies(lender)
    if isinstance(machine, Machine) and machine.is_network:
        cut |= {key: theirs[key] for key in ("system.slice", "system.columns")}
    parts = [{}, cut]
    if not isinstance(machine, Machine):
        corner = set(map(tuple, lender.die.live_cores().tolist())).difference(machine.die.dead)
        parts += [cut | {"die.dead": _all_but(corner, machine)}] * (lender.die.live != machine.die.live)
    else:
        # Where a die's cores share its DRAM, leaving some out would hand their shares to the others.
        if lender.die.live != machine.die.live and not machine.dram.is_local:
            parts[1:] = [cut | {"die.dead": _left_out(plan, lender, machine, place)} for place in _ROW_PLACES]
        plan = _with_regions_of(plan, lender, machine)
    seen = []
    for changes in parts:
        with suppress(ValidationError):  # Such as a slice that holds a dead die
            if (part := changed(machine, changes)) not in seen:
                seen.append(part)
                yield plan, part


def for_whole(
    summary: dict[str, Any], part: Any, machine: Any, bound_seconds: float | None, steps: int | None
) -> dict[str, Any]:
    """The summary of a program for `part` as it runs on `machine`, whose other cores idle."""
    growth, joules = machine.cores / part.cores, dict(summary["joules_by_unit"])
    joules["idle"] = joules.get("idle", 0) * growth
    sram = [fields_of(each).get("core.sram", 1) for each in (part, machine)]
    return summary | {
        "cores": round(summary["cores"] * growth),
        "peak_flops": summary["peak_flops"] * growth,
        "utilization": summary["utilization"] / growth,
        # A borrowed plan brings its own fused ops, which may have a lower bound than the machine's own.
        "bound_seconds": bound_seconds and min(bound_seconds, summary["bound_seconds"]),
        "sram_bytes": summary["sram_bytes"] * sram[1] // sram[0],
        **energy_figures(summary["step_seconds"], summary["flops"], joules),
        **cost_figures(machine, summary["step_seconds"], sum(joules.values()), steps),
    }


def _dies(machine: Any) -> tuple[int, int]:
    """Across and down, as a slice counts them."""
    return (machine.die_columns, machine.die_rows) if isinstance(machine, Machine) else machine.tiles


def _sides(length: int, theirs: int, ours: int) -> tuple[int, int]:
    """A region's length within a die, before and after. It keeps its share of the die, and so of the DRAM."""
    before = min(length, theirs)
    return before, before if theirs == ours else ours // (theirs // before)


def _region_heights(plan: Plan, lender: Machine, machine: Machine) -> tuple[int, int]:
    return _sides(min(stage["rows"] for stage in plan["stages"]), lender.die.rows, machine.die.rows)


def _with_regions_of(plan: Plan, lender: Machine, machine: Machine) -> Plan:
    def moved(stage: Plan, side: str) -> Plan:
        if side not in stage:
            return {}
        theirs, ours = getattr(lender.die, side), getattr(machine.die, side)
        before, after = _sides(stage[side], theirs, ours)
        firsts = [at // theirs * ours + at % theirs * after // before for at in stage[f"first_{side}"]]
        return {side: stage[side] // before * after, f"first_{side}": firsts}

    return plan | {"stages": [stage | moved(stage, "columns") | moved(stage, "rows") for stage in plan["stages"]]}


def _left_out(
    plan: Plan, lender: Machine, machine: Machine, place: Callable[[int, int, int], int]
) -> list[tuple[int, int]]:
    """The cores of a die that are not needed to lay out the lender's live ones."""
    before, after = _region_heights(plan, lender, machine)
    theirs, ours, used = lender.die.live_cores(), machine.die.live_cores(), set()
    for row in range(lender.die.rows // before * before):
        y = row // before * after + place(row % before, before, after)
        wanted, live = (set(cores[cores[:, 1] == at, 0].tolist()) for cores, at in [(theirs, row), (ours, y)])
        used |= {(x, y) for x in [*sorted(wanted & live), *sorted(live - wanted)][: len(wanted)]}
    return _all_but(used, machine)


def _all_but(used: set[Any], machine: Any) -> list[tuple[int, int]]:
    return [core for core in product(range(machine.die.columns), range(machine.die.rows)) if core not in used]
