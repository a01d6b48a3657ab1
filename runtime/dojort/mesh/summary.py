"""The figures that describe a program for a mesh of cores."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from dojort.dtypes import Array
from dojort.ingest import hosts_needed
from dojort.machine.units import format_bytes
from dojort.mesh.code import Code, Stage
from dojort.mesh.instructions import Compute, Shards, code_bytes, walk
from dojort.mesh.split import Side, Split
from dojort.mesh.timing.step import Timing
from dojort.mesh.turns import all_buffers
from dojort.program.figures import cost_figures, energy_figures, phase_figures, solver_figures, speed_figures

_NOTED_SHARE = 0.01


def summarize(
    code: Code, timing: Timing, cautious_seconds: float, doubled: dict[str, float], solver_seconds: float | None
) -> dict[str, Any]:
    machine, facts = code.machine, code.facts
    peak_flops = machine.peak_flops(facts.precision)
    limits = dict(timing.by_limit())
    distinct = {id(stage.sections): stage for stage in code.stages}  # Twins share their instructions.
    used = {key: _cores_used(stage) for key, stage in distinct.items()}
    touched = {buffer for stage in distinct.values() for buffer in all_buffers((*stage.setup, *stage.statements))}
    touched |= {home.buffer for stage in code.stages for home in lasting_homes(stage)}  # Even those that nothing reads
    peaks = {s: max((b.address + b.bytes for b in touched if b.space == s), default=0) for s in ("sram", "dram")}
    listed = max(code_bytes(stage.statements, machine.core.instruction_bytes) for stage in distinct.values())
    in_sram = min(listed, int(machine.core.code_share * machine.core.sram), machine.core.sram - peaks["sram"])
    peaks = {"sram": peaks["sram"] + in_sram, "dram": peaks["dram"] + listed - in_sram}
    return {
        "target": machine.name,
        "cores": machine.cores,
        "cores_used": code.replicas * sum(used[id(stage.sections)] for stage in code.stages),
        **speed_figures(
            timing.seconds, cautious_seconds, facts.flops, peak_flops, facts.bound_seconds, limits, doubled
        ),
        **phase_figures(facts, timing.seconds, ((timing.stage, op, each) for (op, _), each in timing.spent.items())),
        "sram_peak_bytes": peaks["sram"],
        "sram_bytes": machine.core.sram,
        "dram_peak_bytes": peaks["dram"],
        "dram_bytes": round(timing.dram_bytes),
        "noc_bytes": round(timing.noc_bytes),
        **energy_figures(timing.seconds, facts.flops, timing.joules),
        **cost_figures(machine, timing.seconds, sum(timing.joules.values()), facts.steps),
        "plan": {
            "replicas": code.replicas,
            "stages": len(code.stages),
            "microbatches": code.microbatches,
            "recomputed_flops": facts.recomputed_flops,
            **tactics_of(code),
        },
        "solver": solver_figures(facts, solver_seconds),
        "notes": [*facts.notes, *_host_notes(code, timing)],
        **({"feed": _feed(code, timing.seconds)} if facts.is_training and machine.ethernet else {}),
    }


def _host_notes(code: Code, timing: Timing) -> list[str]:
    """Unless the host's link hardly shows in the step."""
    if not code.machine.dram.on_host or timing.dram_bytes / code.machine.dram_rate < _NOTED_SHARE * timing.seconds:
        return []
    return [
        f"{code.machine.name} has no DRAM, so what is given for DRAM is of its host's memory. Each step moves "
        f"{format_bytes(timing.dram_bytes)} over the host's link: inputs, outputs and whatever does not stay in SRAM."
    ]


def tactics_of(code: Code) -> dict[str, Any]:
    decided = code.plan.get("partition")
    plainest = {"interleave": 1, "schedule": "1f1b", "shard_state": "none"}
    return {key: decided.get(key, each) for key, each in plainest.items()} if isinstance(decided, dict) else plainest


def lasting_homes(stage: Stage) -> list[Shards]:
    """The tensors that are in place before a step, or stay after it."""
    tables = (stage.inputs, stage.outputs, stage.images, stage.state)
    return [*(home for table in tables for home in table.values()), *stage.zeroed]


def _feed(code: Code, seconds: float) -> dict[str, int | None]:
    """What the hosts must send for each step, at the precision that the machine stores."""
    stored = {name: home.buffer.dtype for stage in code.stages for name, home in stage.inputs.items()}
    size = sum(prod(port.shape) * stored[name].bytes for name, port in code.inputs.items() if name in stored)
    return {"bytes": size, "hosts": hosts_needed(size, seconds, code.machine.dram_devices)}


def _cores_used(stage: Stage) -> int:
    splits = {instruction.split for instruction in walk(stage.statements) if isinstance(instruction, Compute)}
    used = np.zeros([max((split.extent(side) for split in splits), default=0) for side in ("y", "x")], bool)
    for split in splits:
        used[: split.extent("y"), : split.extent("x")] |= working_cores(split)
    return int(used.sum())


def working_cores(split: Split) -> Array:
    """(row, column) from the mesh's origin: whether that core's block is more than padding."""
    down, across = _origins(split, "y"), _origins(split, "x")
    is_working = np.ones((len(down), len(across)), bool)
    for factor in np.flatnonzero(down.max(axis=0) + across.max(axis=0) >= split.sizes):
        is_working &= down[:, factor, None] + across[:, factor] < split.sizes[factor]
    return is_working


def _origins(split: Split, side: Side) -> Array:
    """(position, factor): what each position along `side` adds to a block's origin."""
    positions = np.arange(split.extent(side))
    origins = np.zeros((len(positions), len(split.sizes)), int)
    for axis, step in split.steps.items():
        if axis.side == side:
            origins[:, axis.factor] += positions // axis.stride % axis.count * step
    return origins
