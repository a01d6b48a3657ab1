"""What all kinds of file share: refusing ones with no real content, and writes that lose nothing if they fail."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dojort.errors import DojocError

_LFS_POINTER = b"version https://git-lfs"
NOT_UTF_8 = "is not UTF-8 text. Save it as UTF-8; Windows PowerShell's > and Notepad's \"Unicode\" write UTF-16."


def require_content(path: str | Path, refusal: type[DojocError]) -> None:
    """Refuses a file that is unreadable, empty, or only Git's stand-in for it. A pipe is left unread."""
    _require_path(path, refusal)
    try:
        if Path(path).is_fifo():
            return
        with open(path, "rb") as file:
            start = file.read(len(_LFS_POINTER))
        is_endless = Path(path).is_char_device()
    except OSError as error:
        raise refusal(f"cannot read {path}: {reason(error)}") from None
    if not start:
        raise refusal(f"{path} is empty")
    if is_endless:
        raise refusal(f"{path} is a device, not a file")
    if start == _LFS_POINTER:
        raise refusal(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")


def read_text(path: Path, refusal: type[DojocError]) -> str:
    require_content(path, refusal)
    try:
        text = path.read_text("utf-8-sig")
        if "\0" not in text:
            return text
    except OSError as error:
        raise refusal(f"cannot read {path}: {reason(error)}") from None
    except UnicodeDecodeError:
        pass
    raise refusal(f"{path} {NOT_UTF_8}")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Gives a temporary path, which becomes `path` when the block ends without error."""
    _require_path(path, DojocError)
    try:
        destination = Path(os.path.realpath(path))
        if destination.exists() and not destination.is_file():
            raise DojocError(f"cannot write {path}: it is not a regular file")
        with TemporaryDirectory(prefix=".dojoc-", dir=destination.parent) as folder:
            draft = Path(folder, destination.name)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            if destination.exists():  # A private file stays private.
                shutil.copymode(destination, draft)
            draft.replace(destination)
    except OSError as error:
        raise DojocError(f"cannot write {path}: {reason(error)}") from None


def _require_path(path: object, refusal: type[DojocError]) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise refusal(f"{path!r:.80} is not the path of a file")


def reason(error: OSError) -> str:
    """Without the error's number and path."""
    return error.strerror or str(error)
