"""Python's garbage collector, for work that makes millions of objects."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RARE = (200_000, 20, 100)
_lock = threading.Lock()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Scanning them all for cycles, again and again, would take a third of the time or more."""
    with _lock:
        thresholds = gc.get_threshold()
        gc.set_threshold(*_RARE)
    try:
        yield
    finally:
        if thresholds != _RARE:  # Else an outer call, or another thread's, puts the user's back.
            gc.set_threshold(*thresholds)
