"""Gives the models of each folder their own modules, so that one's `config.py` is never taken for another's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from dojoc.user_files import importing_beside


@dataclass(eq=False)
class _Folder:
    path: Path
    # They are put aside, not imported again, since PyTorch refuses to define an operator twice.
    modules: dict[str, ModuleType] = field(default_factory=dict)
    search_path: list[str] = field(default_factory=list)  # What it has added to sys.path
    shared: frozenset[str] = frozenset()  # The modules that were there before it

    def enter(self) -> None:
        self.shared = frozenset(sys.modules)
        sys.modules.update({name: module for name, module in self.modules.items() if _package(name) not in self.shared})
        sys.path += self.search_path

    def leave(self) -> None:
        sys.path[:] = [entry for entry in sys.path if entry not in self.search_path]
        fresh = {name: module for name, module in sys.modules.copy().items() if _package(name) not in self.shared}
        own = {_package(name) for name, module in fresh.items() if self._holds(name, module)}
        self.modules = {name: sys.modules.pop(name) for name in fresh if _package(name) in own}

    def _holds(self, name: str, module: ModuleType) -> bool:
        """Lying under the folder is not enough, since a virtual environment may lie there too."""
        if not (file := getattr(module, "__dict__", {}).get("__file__")):
            return False
        roots = (self.path, *(Path(entry).absolute() for entry in self.search_path))
        homes = (root / f"{_package(name)}{suffix}" for root in roots for suffix in ("", ".py"))
        return any(map(Path(file).absolute().is_relative_to, homes))


_folders: dict[Path, _Folder] = {}  # The one in use is last.


@contextmanager
def loading_model(file: Path) -> Iterator[None]:
    """A `forward` may import later on, so the folder stays in reach until a model in another one is loaded."""
    path = file.resolve().parent
    if _folders:
        next(reversed(_folders.values())).leave()
    folder = _folders[path] = _folders.pop(path, _Folder(path))
    folder.enter()
    before = list(sys.path)
    try:
        with importing_beside(file):
            yield
    finally:
        sys.path += [str(path)] * (str(path) not in sys.path)  # Last, where it hides no library
        # Some libraries, such as setuptools, add folders of their own, which must stay.
        folder.search_path += [entry for entry in sys.path if entry not in before and "-packages" not in str(entry)]


def _package(name: str) -> str:
    return name.partition(".")[0]
