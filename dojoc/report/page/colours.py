"""One colour for each thing that time or energy goes to: blue for compute, green for the network, orange for DRAM."""

from __future__ import annotations

_COLOURS = {
    "#3b76d1": ("matrix unit", "matrix units", "compute", "PCU", "PCUs"),
    "#62b0e8": ("vector unit", "vector units"),
    "#5d5fb8": ("transpose unit", "tail unit"),
    "#9b7fd9": ("SRAM ports", "SRAM", "PMU", "PMUs"),
    "#2a9d78": ("links",),
    "#7cc47f": ("network ports",),
    "#1f7a85": ("links between stages", "socket links"),
    "#c9588f": ("all-reduce",),
    "#e58a2e": ("DRAM", "dram"),
    "#c4621d": ("HBM",),
    "#c2ab5b": ("latency",),
    "#a3abb8": ("pipeline bubble", "idle", "launch", "reconfiguration"),
    # Kinds of work, which keep their colour from one configuration of a machine to the next
    "#4c86d9": ("product",),
    "#47ab8b": ("elementwise",),
    "#a07fdb": ("reduction",),
    "#b3b545": ("copy",),
    "#57b6cf": ("scatter",),
    "#a8785f": ("scan",),
    "#5d6b8a": ("sort",),
    "#2f7a55": ("user-defined",),
}
_BY_NAME = {name: colour for colour, names in _COLOURS.items() for name in names}


def colour_of(name: str) -> str | None:
    return _BY_NAME.get(name)
