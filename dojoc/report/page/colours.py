"""One colour for each thing, on every page: blue for compute, green for the network, orange for DRAM.

Names that share a colour are one thing. Pipeline stages, and whatever else has no colour here, are drawn in greys.
"""

from __future__ import annotations

_COLOURS = {
    "#3b76d1": ("matrix unit", "matrix units", "compute", "PCU", "PCUs"),
    "#62b0e8": ("vector unit", "vector units"),
    "#3f3f9e": ("transpose unit", "tail unit"),
    "#9b7fd9": ("SRAM ports", "SRAM", "PMU", "PMUs"),
    "#2a9d78": ("links",),
    "#7cc47f": ("network ports",),
    "#1f7a85": ("links between stages", "socket links"),
    "#17553c": ("all-reduce", "reduce-scatter", "all-gather"),
    "#e58a2e": ("DRAM", "dram"),
    "#c4621d": ("HBM",),
    "#c2ab5b": ("latency",),
    "#f6d3da": ("pipeline bubble",),
    "#c9ced6": ("idle",),
    "#7a2e8e": ("launch", "reconfiguration"),
    "#7d8a26": ("forward",),
    "#7b5233": ("backward",),
    "#a32d2d": ("update",),
}
_BY_NAME = {name: colour for colour, names in _COLOURS.items() for name in names}


def colour_of(name: str) -> str | None:
    return _BY_NAME.get(name)
