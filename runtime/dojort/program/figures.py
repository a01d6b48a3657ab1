"""The parts of a summary that follow in the same way on every kind of machine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.program.facts import PHASES, Facts


def speed_figures(
    seconds: float,
    cautious_seconds: float,
    flops: int,
    peak_flops: float,
    bound_seconds: float,
    seconds_by_limit: Mapping[str, float],
    seconds_if_doubled: Mapping[str, float],
) -> dict[str, Any]:
    """`seconds_if_doubled` has the keys `compute`, `links` and `dram`."""
    limits = _largest_first(seconds_by_limit)
    return {
        "step_seconds": seconds,
        "cautious_seconds": float(max(seconds, cautious_seconds)),  # Slower parts can happen to interleave better.
        "flops": flops,
        "peak_flops": peak_flops,
        "utilization": flops / seconds / peak_flops if seconds else 0.0,
        "bound_seconds": bound_seconds,
        "bottleneck": next(iter(limits), "nothing"),
        "seconds_by_limit": limits,
        "seconds_if_doubled": {resource: float(each) for resource, each in seconds_if_doubled.items()},
    }


def energy_figures(seconds: float, flops: int, joules_by_unit: Mapping[str, float]) -> dict[str, Any]:
    joules = float(sum(joules_by_unit.values()))
    return {
        "energy_joules": joules,
        "joules_by_unit": _largest_first(joules_by_unit),
        "watts": joules / seconds if seconds else 0.0,
        "flops_per_watt": flops / joules if joules else 0.0,  # FLOP/s for each watt, which is FLOPs for each joule
    }


def phase_figures(facts: Facts, seconds: float, spent: Iterable[tuple[int, int, float]]) -> dict[str, Any]:
    """`spent` holds (stage or section, op, seconds). Time outside ops is shared among the phases in proportion."""
    if facts.is_training and not facts.phases:
        return {"seconds_by_phase": None}
    totals = dict.fromkeys(PHASES, 0.0)
    for part, op, amount in spent if facts.is_training else ():
        totals[facts.phase_of(part, op)] += float(amount)
    whole = sum(totals.values())
    shares = {phase: amount / whole if whole else float(phase == "forward") for phase, amount in totals.items()}
    return {"seconds_by_phase": {phase: seconds * share for phase, share in shares.items()}}


def hardware_figures(machine: Machine | Rdu) -> dict[str, float | None]:
    """Those that need no program. None where the target gives no basis."""
    area = machine.area.total(machine.parts) if machine.area else None
    price = machine.price.of_machine(machine.parts, area) if machine.price else None
    return {"area_mm2": area, "price_dollars": price}


def cost_figures(machine: Machine | Rdu, seconds: float, joules: float, steps: int | None) -> dict[str, Any]:
    figures = hardware_figures(machine)
    price = figures["price_dollars"]
    step = machine.price.of_use(price, seconds, float(joules)) if machine.price and price else None
    run = {"run_seconds": steps * seconds, "run_dollars": None if step is None else steps * step} if steps else {}
    return {**figures, "dollars_per_step": step, **run}


def solver_figures(facts: Facts, seconds: float | None) -> dict[str, Any]:
    return {
        "status": facts.solver_status,
        "gap": facts.solver_gap,
        "among": facts.solver_options or None,
        "seconds": seconds,
        "predicted_seconds": facts.predicted_seconds,
    }


def _largest_first(amounts: Mapping[str, float]) -> dict[str, float]:
    return {name: float(amount) for name, amount in sorted(amounts.items(), key=lambda item: -item[1]) if amount}
