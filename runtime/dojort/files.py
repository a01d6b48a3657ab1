"""Writes that either finish or leave the earlier file as it was."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dojort.errors import DojocError


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Gives a temporary path, which becomes `path` when the block ends without error."""
    destination = Path(path).resolve()
    if destination.exists() and not destination.is_file():
        raise DojocError(f"cannot write {path}: it is not a regular file")
    try:
        with TemporaryDirectory(prefix=".dojoc-", dir=destination.parent) as folder:
            draft = Path(folder, destination.name)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(destination)
    except OSError as error:
        raise DojocError(f"cannot write {path}: {error.strerror or error}") from None
