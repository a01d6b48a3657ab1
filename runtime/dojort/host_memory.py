"""Whether the host can hold something, decided before it is allocated."""

import os

import numpy as np

from dojort.errors import DojocError
from dojort.machine.units import format_bytes


def require_host_memory(needed: float, what: str, remedy: str) -> None:
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else np.inf
    if needed > available:
        raise DojocError(
            f"{what} would take about {format_bytes(needed)} of memory; this host has {format_bytes(available)}. "
            f"{remedy}"
        )
