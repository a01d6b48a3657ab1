"""The figures that describe a program for PCUs and PMUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dojort.machine.load import doubled
from dojort.program.figures import cost_figures, energy_figures, phase_figures, solver_figures, speed_figures
from dojort.rdu.clock import RduTiming, time_step
from dojort.rdu.code import Configuration, RduCode, Space, Store
from dojort.rdu.floor import Floor

DOUBLED_FIELDS = {
    "compute": ("core.clock", "noc.hop_cycles", "pmu.bandwidth"),  # A hop is counted in cycles, and lasts as long.
    "links": ("noc.bandwidth", "die.edge_bandwidth", "socket.bandwidth"),
    "dram": ("dram.bandwidth", "hbm.bandwidth"),
}


def seconds_if_doubled(code: RduCode) -> dict[str, float]:
    machines = {resource: doubled(code.machine, keys) for resource, keys in DOUBLED_FIELDS.items()}
    return {resource: time_step(replace(code, machine=machine)).seconds for resource, machine in machines.items()}


def summarize(
    code: RduCode,
    timing: RduTiming,
    cautious_seconds: float,
    if_doubled: dict[str, float],
    solver_seconds: float | None,
) -> dict[str, Any]:
    machine, facts, seconds = code.machine, code.facts, timing.seconds
    joules = defaultdict(float, idle=seconds * machine.cores * machine.energy.core_idle)
    for time in timing.times:
        for unit, each in time.joules.items():
            joules[unit] += each * code.ranks
    used = {site for each in code.configurations for k in each.kernels.values() for site in k.computing_sites}
    peaks, limits = peak_bytes(code), dict(timing.by_limit())
    configurations = sum(each.bytes(machine) for each in code.configurations)
    buffers = (
        sum(each.stripes(number, machine.pmu.row_bytes)) for each in code.configurations for number in each.kernels
    )
    return {
        "target": machine.name,
        "cores": machine.cores,
        "cores_used": len(used) * code.ranks,
        **speed_figures(
            seconds,
            cautious_seconds,
            facts.flops,
            machine.peak_flops(facts.precision),
            facts.bound_seconds,
            limits,
            if_doubled,
        ),
        **phase_figures(facts, seconds, _spent_by_kernel(code, timing)),
        "sram_peak_bytes": max(buffers, default=0) + -(-max(peaks["pmu"]) // Floor.of(code).stage_sites),
        "sram_bytes": machine.core.sram,
        "dram_peak_bytes": sum(peaks["ddr"] + peaks["hbm"]) * code.ranks + configurations * code.sockets,
        "dram_bytes": round(sum(t.memory_bytes["ddr"] + t.memory_bytes["hbm"] for t in timing.times) * code.ranks),
        "noc_bytes": round(sum(time.noc_bytes for time in timing.times) * code.ranks),
        **energy_figures(seconds, facts.flops, joules),
        **cost_figures(machine, seconds, sum(joules.values()), facts.steps),
        "plan": {
            "replicas": code.replicas,
            "stages": code.stages,
            "microbatches": 1,
            "recomputed_flops": facts.recomputed_flops,
            "sections": len(code.sections),
        },
        "stall_seconds": sum(time.schedule.stall_seconds for time in timing.times),
        "solver": solver_figures(facts, solver_seconds),
        "notes": list(facts.notes),
    }


def _spent_by_kernel(code: RduCode, timing: RduTiming) -> Iterator[tuple[int, int, float]]:
    for number, (section, time) in enumerate(zip(code.sections, timing.times)):
        configuration = code.configurations[section.configuration]
        places, served = {node: at for at, node in enumerate(configuration.kernels)}, owners(configuration)
        yield from ((number, places[served[node]], seconds) for (node, _), seconds in time.spent.items())


def owners(configuration: Configuration) -> list[int]:
    """Per node, the kernel that it serves: a load's first reader, a store's source, and for a prefetch the last."""
    last = max(configuration.kernels)
    found = [number if number in configuration.kernels else last for number in range(len(configuration.nodes))]
    for number, held in reversed(configuration.held.items()):
        for reader, _, buffer in held:
            if isinstance(configuration.nodes[reader], Store):
                found[reader] = number
            elif buffer.source not in configuration.kernels:
                found[buffer.source] = number
    return found


def peak_bytes(code: RduCode) -> dict[Space, list[int]]:
    """The highest address in use in each of a rank's memories, per stage."""
    peaks: dict[Space, list[int]] = {space: [0] * code.stages for space in ("pmu", "hbm", "ddr")}
    for home in code.homes():
        space, stage = home.tensor.memory
        peaks[space][stage] = max(peaks[space][stage], home.address + home.tensor.bytes(code.ranks))
    return peaks
