"""Writes a safetensors file one entry at a time. The library's own writer needs all of them in memory at once."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array


class Entry(NamedTuple):
    """Its elements are stored as unsigned integers of their width."""

    width: int
    size: int
    read: Callable[[], Array]

    @staticmethod
    def of(array: Array) -> Entry:
        return Entry(array.itemsize, array.size, lambda: array)


def write_entries(path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """They are read in their order, which is the file's. One is aligned if none before it is narrower."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (width, size, _) in entries.items():
        header[name] = {"dtype": f"U{8 * width}", "shape": [size], "data_offsets": [end, end := end + width * size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, entry in entries.items():
            written = file.write(np.ravel(entry.read()).view(np.uint8).data)
            assert written == entry.width * entry.size, name
