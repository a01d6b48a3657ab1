"""The kinds of file that dojoc writes. Each is known by its content: a name says nothing of what would be lost."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from dojort.errors import DojocError

PLOT_TITLE = "dojoc sweep"
_START_BYTES = 2**14
_LARGEST_DOCUMENT = 2**28


@dataclass(frozen=True)
class FileKind:
    noun: str
    matches: Callable[[Path], object]

    def is_at(self, path: Path) -> bool:
        """Refuses any other file that has content, so that it is not replaced."""
        if not path.is_file() or not path.stat().st_size:
            return False
        with suppress(ValueError, RecursionError, BadZipFile):
            if self.matches(path):
                return True
        raise DojocError(f"will not write over {path}, which is not {self.noun}. Choose another name, or remove it.")


def _starting(pattern: bytes) -> Callable[[Path], object]:
    def matches(path: Path) -> object:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_START_BYTES), re.DOTALL)

    return matches


def _document(parse: Callable[[str], object], *alternatives: set[str]) -> Callable[[Path], bool]:
    """A table with all the keys of one of the `alternatives`."""

    def matches(path: Path) -> bool:
        fields = parse(path.read_text("utf-8-sig")) if path.stat().st_size < _LARGEST_DOCUMENT else None
        return isinstance(fields, dict) and any(keys <= fields.keys() for keys in alternatives)

    return matches


def _holds_only_arrays(path: Path) -> bool:
    """PyTorch's checkpoints and exports are zip files too."""
    with ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


PROGRAM = FileKind("a dojoc program", _starting(rb'.{8}\{"__metadata__":\{[^}]*"dojo":'))
PLAN = FileKind("a plan", _document(json.loads, {"format", "stages"}, {"format", "sections"}))
TARGET = FileKind("a whole target", _document(tomllib.loads, {"format", "name", "core", "noc"}))
BASELINE = FileKind("a gate's baseline", _document(json.loads, {"format", "step_seconds"}))
GRAPH_TEXT = FileKind("a dump of a graph", _starting(rb'(input|constant|state) ("[^\n]*"|\S+) ?: \w+\['))

NPZ = FileKind("an .npz file", _holds_only_arrays)
NPY = FileKind("an .npy file", _starting(rb"\x93NUMPY"))
# Most files of this format are some model's weights.
SAFETENSORS = FileKind("the outputs of a run", _starting(rb'.{8}\{"__metadata__":\{"dojoc":"outputs"'))

PAGE = FileKind(
    "a page that dojoc wrote",
    _starting(rb"""(?i)\s*<!doctype html>.*content="(dojoc|default-src 'none'; style-src 'unsafe-inline')"""),
)
TRACE = FileKind("a trace that dojoc wrote", _starting(rb'\{"traceEvents":.*\(modelled\)'))
LAYERS = FileKind("a table of layers", _starting(rb'"layer",[^\n]*"share_of_step"'))
RESULTS = FileKind("a sweep's results", _starting(rb"[^\n]*,own_step_seconds,borrowed,error\r?\n"))
PLOT = FileKind("a sweep's plot", lambda path: PLOT_TITLE.encode() in path.read_bytes())
