"""Imports the Python files that users name: those of operators, and those of models."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from dojort.errors import DojocError, ModelError
from dojort.files import NOT_UTF_8

_OPERATOR_FILES: dict[tuple[Path, bytes], ModuleType] = {}


def load_operators(path: Path) -> None:
    """Runs the file once, even if a model imports it or lies in it: PyTorch refuses to define an operator twice."""
    try:
        key = (path.resolve(), path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read the operators in {path}: {error.strerror}") from None
    if key in _OPERATOR_FILES:
        return
    with importing_beside(path):
        try:
            _OPERATOR_FILES[key] = _imported(path) or _run(path, path.stem if _is_found(path) else None)
        except DojocError as error:
            raise ModelError(f"{path}: {error}") from error
        except (Exception, SystemExit) as error:
            raise ModelError(f"importing {path} raised {type(error).__name__}: {error}") from error


def import_file(path: Path) -> ModuleType:
    return _OPERATOR_FILES.get((path.resolve(), path.read_bytes())) or _run(path, None)


@contextmanager
def importing_beside(path: Path) -> Iterator[None]:
    """Lets the file import its neighbours, as it could if Python ran it. What it prints goes to standard error."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(folder)


def _imported(path: Path) -> ModuleType | None:
    """The module, if an earlier file of operators has imported this one."""
    module = sys.modules.get(path.stem)
    return module if _is_found(path) and module not in _OPERATOR_FILES.values() else None


def _is_found(path: Path) -> bool:
    """Whether importing the file's stem gives this file, and not another module that it would hide."""
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    return bool(spec and spec.origin and Path(spec.origin).resolve() == path.resolve())


def _run(path: Path, name: str | None) -> ModuleType:
    if b"\0" in path.read_bytes():  # Python would speak only of null bytes.
        raise ModelError(f"it {NOT_UTF_8}")
    name = name or f"_dojoc_file_{path.stem}"
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up.
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
