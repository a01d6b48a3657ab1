"""Finds out before long work that its result could not be written, or would destroy one of its sources."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile

from dojort.errors import DojocError

# A program or an array under such a name is a slip of the keyboard, and the file that is there is someone's work.
_SOURCE_SUFFIXES = (".onnx", ".onnx_data", ".data", ".pt2", ".py", ".toml")


def check_destination(path: Path | None, sources: Mapping[str, Path | None], is_program: bool = False) -> None:
    """`sources` are keyed by what to call them. Only a program replaces a program, which may hold trained weights."""
    if path is None:
        return
    for role, source in sources.items():
        if source and path.resolve() == source.resolve():
            raise DojocError(f"will not write {path}: it is {role}. Choose another name.")
    if path.exists() and not path.is_file():
        raise DojocError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
    if path.exists() and path.suffix.lower() in _SOURCE_SUFFIXES:
        raise DojocError(f"will not write over the {path.suffix} file {path}. Choose another name.")
    if path.exists() and path.suffix.lower() == ".dojo" and not is_program:
        raise DojocError(f"will not write over the program {path}. Choose another name.")
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise DojocError(f"cannot write {path}: {error.strerror}: {path.parent}") from None
