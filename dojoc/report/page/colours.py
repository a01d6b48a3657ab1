"""One colour for each thing that time or energy goes to: blue for compute, green for the network, orange for DRAM."""

from __future__ import annotations

_COLOURS = {
    "#3b76d1": ("matrix unit", "matrix units", "compute", "PCU", "PCUs"),
    "#62b0e8": ("vector unit", "vector units"),
    "#5d5fb8": ("transpose unit",),
    "#9b7fd9": ("SRAM ports", "SRAM", "PMU", "PMUs"),
    "#2a9d78": ("links",),
    "#7cc47f": ("network ports",),
    "#1f7a85": ("links between stages",),
    "#c9588f": ("all-reduce",),
    "#e58a2e": ("DRAM", "dram"),
    "#c2ab5b": ("latency",),
    "#a3abb8": ("pipeline bubble", "idle", "launch"),
}
_BY_NAME = {name: colour for colour, names in _COLOURS.items() for name in names}


def colour_of(name: str) -> str | None:
    return _BY_NAME.get(name)
