"""Keeps what one case's Python leaves in the process from the next case.

A process for each case would do the same, but would import PyTorch each time, which takes longer than many compiles.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

# By the model's folder. They are put aside, not imported again, since PyTorch refuses to define an operator twice.
_own_modules: dict[Path, dict[str, ModuleType]] = defaultdict(dict)


@contextmanager
def isolated(folder: Path) -> Iterator[None]:
    """For a model in `folder`, whose `config.py` is not that of a model in another."""
    search_path, shared = list(sys.path), set(sys.modules)
    sys.modules.update(_own_modules[folder])
    try:
        yield
    finally:
        roots = [folder, *(Path(entry).absolute() for entry in sys.path if entry not in search_path)]
        sys.path[:] = search_path
        fresh = {name: module for name, module in sys.modules.copy().items() if _package(name) not in shared}
        own = {_package(name) for name, module in fresh.items() if _comes_from(roots, name, module)}
        _own_modules[folder] = {name: sys.modules.pop(name) for name in fresh if _package(name) in own}
        if torch := sys.modules.get("torch"):
            torch.set_default_dtype(torch.float32)  # Its other defaults end with the case's thread.


def _package(name: str) -> str:
    return name.partition(".")[0]


def _comes_from(roots: Iterable[Path], name: str, module: ModuleType) -> bool:
    """Lying under a root is not enough, since a virtual environment may lie there too."""
    if not (file := getattr(module, "__dict__", {}).get("__file__")):
        return False
    homes = (root / f"{_package(name)}{suffix}" for root in roots for suffix in ("", ".py"))
    return any(map(Path(file).absolute().is_relative_to, homes))
