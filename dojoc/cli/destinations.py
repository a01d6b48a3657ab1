"""Finds out before long work that its result could not be written, or would destroy someone's work."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile

from dojoc.file_kinds import FileKind
from dojort.errors import DojocError


def check_destination(path: Path | None, kind: FileKind, sources: Mapping[str, Path | None]) -> bool:
    """Whether it replaces an earlier file, which must be of its `kind`. `sources` are keyed by what to call them."""
    if path is None:
        return False
    for role, source in sources.items():
        if source and _is_same(path, source):
            raise DojocError(f"will not write {path}: it is {role}. Choose another name.")
    if path.exists() and not path.is_file():
        raise DojocError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise DojocError(f"cannot write {path}: {error.strerror}: {path.parent}") from None
    return kind.is_at(path)


def _is_same(a: Path, b: Path) -> bool:
    """Names may differ in case, where the file system ignores it."""
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
