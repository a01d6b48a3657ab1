"""Opens a `.dojo` file."""

from __future__ import annotations

from pathlib import Path

from dojort.mesh.code import Code
from dojort.mesh.program import MeshProgram
from dojort.program.archive import read_archive
from dojort.rdu.program import RduProgram


def load(path: str | Path) -> MeshProgram | RduProgram:
    """No code in the file is ever run by Python."""
    code, arrays = read_archive(path)
    program = MeshProgram(code, arrays) if isinstance(code, Code) else RduProgram(code, arrays)
    program._path = path
    return program
