"""The outcomes that a sweep has so far, kept on disk so that it can resume."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

from dojoc.sweep.processes import Outcome
from dojort.errors import DojocError

_HEADER = b"dojoc sweep journal 1"


class Journal:
    """A line of JSON for each outcome, under a digest of all that it depends on. Lines are only ever added."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.outcomes: dict[str, Outcome] = {}
        header, *lines = (path.read_bytes().splitlines() if path.exists() else None) or [_HEADER]
        if header != _HEADER:
            raise DojocError(
                f"will not write over {path}, which is not a sweep's journal. Choose another name with -o."
            )
        for line in lines:
            with suppress(ValueError, TypeError):  # A line that was cut short
                key, outcome = json.loads(line)
                self.outcomes[key] = outcome

    def add(self, key: str, outcome: Outcome) -> None:
        with self._path.open("ab") as file:
            file.write(_HEADER * (not file.tell()) + b"\n" + json.dumps([key, outcome]).encode())
            file.flush()
            os.fsync(file.fileno())
