"""A compiler for spatial dataflow machines. The names in `__all__` are its whole Python interface."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dojoc.capture import capture
from dojort.errors import DojocError

if TYPE_CHECKING:
    from dojoc import onnx_backend
    from dojoc.api import compile
    from dojoc.generation.generate import generate

__all__ = ["DojocError", "capture", "compile", "generate", "onnx_backend"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts quickly.
    if name == "compile":
        return import_module("dojoc.api").compile
    if name == "generate":
        return import_module("dojoc.generation.generate").generate
    if name == "onnx_backend":
        return import_module("dojoc.onnx_backend")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
