"""The host's memory: whether it can hold something, decided before that is allocated, and its reuse."""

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


def keep_freed_memory() -> None:
    """glibc hands freed memory back, and faulting it in again for the next op takes a fifth of a small model's step.

    It stops doing so for blocks up to the largest that it has seen freed, which may have 32 MiB (see mallopt(3)).
    """
    np.empty(2**25 - 2**13, np.uint8)
