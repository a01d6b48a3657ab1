"""The dojoc runtime: loads, runs and times `.dojo` programs. It needs none of dojoc, onnx, torch or ortools."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dojort.errors import DojocError

if TYPE_CHECKING:
    from dojort import cfloat
    from dojort.kernel.operators import operator
    from dojort.program.load import load
    from dojort.program.program import Program

__all__ = ["DojocError", "Program", "cfloat", "load", "operator"]

_MODULES = {"Program": "dojort.program.program", "load": "dojort.program.load", "operator": "dojort.kernel.operators"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts quickly.
    if name == "cfloat":
        return import_module("dojort.cfloat")
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
