"""What would help, beyond the summary's doubled rates: shorter delays, and more SRAM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeVar

from dojoc.report.sentences import Summary
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.machine.units import format_bytes, format_seconds
from dojort.mesh.code import Code
from dojort.rdu.code import RduCode

M = TypeVar("M", Machine, Rdu)

_WORTH_TIMING = 0.05  # A delay with a smaller share of the step is only estimated, which spares a run of the clock.
# By the limit: the change in words, and its fields on either kind of machine
_DELAYS = {
    "latency": (
        "every latency halved",
        (
            *("noc.hop_cycles", "noc.setup_cycles", "core.issue_cycles", "pcu.issue_cycles", "die.edge_latency"),
            *("tile.edge_latency", "socket.latency", "dram.latency", "hbm.latency", "ethernet.latency"),
            *("core.kernel_cycles", "noc.relay_latency", "noc.handshake", "noc.chunk_latency", "pcu.sum_cycles"),
        ),
    ),
    "reconfiguration": ("half the time to reconfigure", ("socket.reconfiguration",)),
}


@dataclass(frozen=True)
class Remedy:
    limit: str
    label: str
    seconds: float
    is_estimate: bool
    sentence: str


def shorter_delays(summary: Summary, machine: M, retime: Callable[[M], float]) -> list[Remedy]:
    """For each delay that the step waits on. `retime` times the same program on another machine."""
    step, found = summary["step_seconds"], []
    for limit, (words, keys) in _DELAYS.items():
        if waited := summary["seconds_by_limit"].get(limit):
            is_estimate = waited < _WORTH_TIMING * step
            seconds = step - waited / 2 if is_estimate else retime(_halved(machine, keys))
            sentence = f"With {words}, it {_outcome(step, seconds, is_estimate)}."
            label = f"\N{VULGAR FRACTION ONE HALF} \N{MULTIPLICATION SIGN} {limit}"
            found.append(Remedy(limit, label, seconds, is_estimate, sentence))
    return found


def more_sram(summary: Summary, code: Code | RduCode, bytes_in_dram: float) -> Remedy:
    """Only another plan can use more SRAM, so this estimates: what it would hold no longer moves to or from DRAM.

    `bytes_in_dram` are those of the weights and activations that do move, on all replicas.
    """
    step, label = summary["step_seconds"], "2 \N{MULTIPLICATION SIGN} SRAM"
    check = f"To time it, compile with --set core.sram={2 * summary['sram_bytes']}."
    if not (bytes_in_dram and summary["dram_bytes"]):
        return Remedy("SRAM", label, step, True, "More SRAM would save no traffic to DRAM.")
    ports = [*code.inputs.values(), *code.outputs.values()]
    port_bytes = sum(prod(port.shape) * min(port.dtype.bytes, code.facts.precision.bytes) for port in ports)
    held = min(summary["cores_used"] * summary["sram_bytes"], bytes_in_dram)
    spared = max(1 - port_bytes / summary["dram_bytes"], 0) * held / bytes_in_dram
    # Twice the bandwidth is like half the traffic. Nothing is gained beyond the time that the step waits on DRAM.
    waited = sum(summary["seconds_by_limit"].get(limit, 0) for limit in ("DRAM", "HBM"))
    seconds = step - max(min(2 * spared * (step - summary["seconds_if_doubled"]["dram"]), waited), 0)
    holds = f"Twice the SRAM could hold {format_bytes(held)} of the {format_bytes(bytes_in_dram)} in DRAM"
    return Remedy("SRAM", label, seconds, True, f"{holds}; it then {_outcome(step, seconds, True)}. {check}")


def _outcome(step: float, seconds: float, is_estimate: bool) -> str:
    return f"takes {'about ' * is_estimate}{format_seconds(seconds)} and is {step / seconds:.2f} times as fast"


def _halved(machine: M, keys: Sequence[str]) -> M:
    for name, field in (key.split(".") for key in keys):
        if (section := getattr(machine, name, None)) and (value := getattr(section, field, None)):
            machine = machine.model_copy(update={name: section.model_copy(update={field: value / 2})})
    return machine
