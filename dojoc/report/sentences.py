"""Sentences that need only a summary's keys or the target, and so serve every kind of machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

from dojoc.report.text import area, counted, dimensions, dollars, duration, percent, table
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.machine.units import format_bytes, format_seconds, format_si

Summary = Mapping[str, Any]
Topics = Mapping[str, Sequence[str]]  # Sentences under their headings

RESOURCES = {"compute": "compute", "links": "link bandwidth", "dram": "DRAM bandwidth"}


def without_blanks(topics: Topics) -> Topics:
    return {title: list(filter(None, lines)) for title, lines in topics.items() if any(lines)}


def topic_lines(topics: Topics) -> list[str]:
    return table([(title * (at == 0), line) for title, lines in topics.items() for at, line in enumerate(lines)])


def target(machine: Machine | Rdu) -> list[str]:
    """The description is of the whole machine, which the figures may not be."""
    lines = [": ".join(filter(None, [machine.name, machine.description]))]
    if isinstance(machine, Machine) and machine.is_network:
        sides = dimensions(machine.tile_sides[: 2 + (machine.tile.layers > 1)])
        tiles = f"{machine.system.columns:,} tiles of " * (machine.system.columns > 1)
        lines.append(f"Every figure is for {counted(machine.cores, 'device')}: {tiles}{sides}.")
    elif machine.system.slice:
        parts = "each socket's tiles" if isinstance(machine, Rdu) else "its dies"
        lines.append(f"Every figure is for a {dimensions(machine.system.slice)} slice of {parts}.")
    if isinstance(machine, Rdu) and machine.sockets > 1:
        lines.append(f"Every figure is for {machine.sockets:,} sockets.")
    return lines


def recomputation(summary: Summary) -> str:
    recomputed = summary["plan"]["recomputed_flops"]
    return (
        f"It also spends {format_si(recomputed, 'FLOP')} on results that it recomputes or that a mask hides."
        if recomputed
        else ""
    )


def solver_outcome(summary: Summary, strategy: str) -> str:
    solver = summary["solver"]
    parts = [f"Strategy {strategy}; solver status: {solver['status']}"]
    if solver["gap"] is not None and isfinite(solver["gap"]):
        parts.append(f"gap {solver['gap']:.2%}")
    if solver.get("among"):
        parts[-1] += f" among {solver['among']}"
    if solver["seconds"] is not None:
        parts.append(f"planned in {solver['seconds']:.1f} s")
    return f"{', '.join(parts)}."


def step_time(summary: Summary, precision: str) -> list[str]:
    seconds, bound = summary["step_seconds"], summary["bound_seconds"]
    step = f"{format_seconds(seconds)} a step (modelled)"
    if bound:
        step += f", {seconds / bound:,.2f} times the bound of {format_seconds(bound)} that no plan can beat"
    if not summary["flops"]:
        return [f"{step}.", cautious_time(summary), phase_times(summary)]
    return [
        f"{step}.",
        cautious_time(summary),
        phase_times(summary),
        f"{format_si(summary['flops'], 'FLOP')} at {percent(summary['utilization'])} of the "
        f"{precision} peak of {format_si(summary['peak_flops'], 'FLOP/s')}.",
    ]


def cautious_time(summary: Summary) -> str:
    seconds, cautious = summary["step_seconds"], summary["cautious_seconds"]
    if cautious <= seconds:
        return "The target gives no cautious ends that slow it."
    return f"{format_seconds(cautious)} at the cautious ends of the target's assumed constants."


def phases(summary: Summary) -> dict[str, float]:
    """Seconds, if the step is known to have more than a forward pass."""
    found = {phase: seconds for phase, seconds in (summary["seconds_by_phase"] or {}).items() if seconds}
    return found if len(found) > 1 else {}


def phase_times(summary: Summary) -> str:
    times = ", ".join(f"{phase} {format_seconds(seconds)}" for phase, seconds in phases(summary).items())
    return times and f"By phase: {times}."


def limits(summary: Summary) -> str:
    spent = summary["seconds_by_limit"]
    shares = [f"{limit} {percent(seconds / summary['step_seconds'])}" for limit, seconds in spent.items()]
    return f"The step waits on: {', '.join(shares) or 'nothing'}."


def traffic(summary: Summary) -> str:
    dram, noc = format_bytes(summary["dram_bytes"]), format_bytes(summary["noc_bytes"])
    return f"It moves {dram} to or from DRAM and {noc} over the network."


def speedups(summary: Summary) -> dict[str, float]:
    """The gain from doubling each resource, the best first."""
    times = sorted(summary["seconds_if_doubled"].items(), key=lambda item: item[1])
    return {resource: summary["step_seconds"] / seconds for resource, seconds in times if seconds}


def what_would_help(summary: Summary) -> list[str]:
    rows = [
        (
            f"Twice the {RESOURCES[resource]}:",
            format_seconds(summary["seconds_if_doubled"][resource]),
            f"{gain:.2f} times as fast",
        )
        for resource, gain in speedups(summary).items()
    ]
    return [*table(rows), "The same program, timed again. Compiling for such a machine may gain more."] if rows else []


def energy(summary: Summary) -> list[str]:
    joules = summary["energy_joules"]
    if not joules:
        return []
    total = f"{format_si(joules, 'J')} a step at {format_si(summary['watts'], 'W')}"
    if summary["flops"]:
        total += f", or {format_si(summary['flops_per_watt'], 'FLOP/s')} a watt"
    shares = ", ".join(f"{unit} {percent(each / joules)}" for unit, each in summary["joules_by_unit"].items())
    return [f"{total} (modelled, from assumed constants).", f"It goes to: {shares}."]


def cost(summary: Summary, steps: int | None) -> list[str]:
    hardware = f"Area {area(summary['area_mm2'])}; price {dollars(summary['price_dollars'])}"
    if summary["dollars_per_step"] is not None:
        hardware += f"; {dollars(summary['dollars_per_step'] * 1e6)} for a million steps (from assumed constants)"
    if not steps:
        return [f"{hardware}."]
    run = f"A run of {counted(steps, 'step')} takes {duration(summary['run_seconds'])}"
    return [f"{hardware}.", f"{run}; its cost is {dollars(summary['run_dollars'])}."]


def feed(summary: Summary) -> str:
    if "feed" not in summary:
        return ""
    size, hosts = summary["feed"]["bytes"], summary["feed"]["hosts"]
    rate = f"A step takes {format_bytes(size)} of input, or {format_si(size / summary['step_seconds'], 'B/s')}."
    if hosts is None:
        return f"{rate} No number of hosts can keep it fed: that is more than its interface processors take in."
    return f"{rate} {counted(hosts, 'host')} can keep it fed, with one 100 Gb/s card to a host."
