"""The parts of a summary that follow in the same way on every kind of machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dojort.program.facts import Facts


def speed_figures(
    seconds: float,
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


def solver_figures(facts: Facts, seconds: float | None) -> dict[str, Any]:
    return {
        "status": facts.solver_status,
        "gap": facts.solver_gap,
        "seconds": seconds,
        "predicted_seconds": facts.predicted_seconds,
    }


def _largest_first(amounts: Mapping[str, float]) -> dict[str, float]:
    return {name: float(amount) for name, amount in sorted(amounts.items(), key=lambda item: -item[1]) if amount}
