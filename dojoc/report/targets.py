"""The list of built-in machines."""

from __future__ import annotations

from dojoc.report.text import table
from dojort.dtypes import DType
from dojort.machine.load import load_machine, target_names
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.machine.units import format_bytes, format_si


def target_lines() -> list[str]:
    header = ("Name", "Cores", "SRAM a core", "DRAM", "Peak in bf16", "Description")
    return table([header, *(_row(load_machine(name)) for name in target_names())])


def _row(machine: Machine | Rdu) -> tuple[str, ...]:
    return (
        machine.name,
        f"{machine.cores:,}",
        format_bytes(machine.core.sram),
        "none" if isinstance(machine, Machine) and machine.dram.on_host else format_si(machine.dram_bytes, "B"),
        format_si(machine.peak_flops(DType.BF16), "FLOP/s"),
        machine.description,
    )
