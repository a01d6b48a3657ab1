"""The `.dojo` file: a safetensors archive that holds the code as compressed JSON, and each array as bytes."""

from __future__ import annotations

import json
import mmap
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from safetensors import SafetensorError, safe_open

from dojort.collecting import rare_collections
from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.files import replacing, require_content
from dojort.mesh.code import Code
from dojort.mesh.consistency import check_consistency
from dojort.mesh.instructions import Shards
from dojort.mesh.migration import OlderCode
from dojort.messages import field_faults
from dojort.program.tensor_file import Entry, write_entries
from dojort.rdu.code import Home, RduCode
from dojort.rdu.consistency import check_rdu_consistency

VERSION = 2  # It adds repeats, twin stages, regions and exchanges.
_TWINS = "twins"
_UNTRAINED = "untrained"  # An empty entry. One in the metadata would come in a random order.


@cache
def _schema(is_rdu: bool) -> TypeAdapter[Any]:
    return TypeAdapter(RduCode if is_rdu else Code)


def write_archive(
    path: str | Path, code: Code | RduCode, arrays: Mapping[str, Array] | None, is_untrained: bool = False
) -> None:
    is_rdu = isinstance(code, RduCode)
    twins = [] if isinstance(code, RduCode) else _twins(code)
    if isinstance(code, Code):
        stages = (s if twins[at] == at else replace(s, setup=(), sections=()) for at, s in enumerate(code.stages))
        code = replace(code, stages=tuple(stages))
    # The schema's own writer turns an infinity or a NaN within a nested union into null.
    text = to_json(_schema(is_rdu).dump_python(code, mode="json"), inf_nan_mode="constants")
    entries = {} if arrays is None else _array_entries(code, arrays)
    entries["rdu" if is_rdu else "code"] = Entry.of(np.frombuffer(zlib.compress(text), np.uint8))
    entries |= {_TWINS: Entry.of(np.array(twins, np.uint32))} if twins != list(range(len(twins))) else {}
    entries |= {_UNTRAINED: Entry.of(np.zeros(0, np.uint8))} if is_untrained and arrays is not None else {}
    with replacing(path) as draft:
        write_entries(draft, entries, {"dojo": str(VERSION)})


def _array_entries(code: Code | RduCode, arrays: Mapping[str, Array]) -> dict[str, Entry]:
    """Wide types come first, so that each array is aligned and can be used where it lies."""
    checksums = np.zeros(len(code.images), np.uint32)

    def entry(number: int, name: str) -> Entry:
        def read() -> Array:
            raw = np.ravel(arrays[name]).view(np.uint8)
            checksums[number] = zlib.crc32(raw.data)
            return raw

        dtype, shape = _type_of(code.images[name])
        return Entry(dtype.itemsize, prod(shape), read)

    entries = [(str(number), entry(number, name)) for number, name in enumerate(code.images)]
    return dict(sorted(entries, key=lambda each: -each[1].width)) | {"checksums": Entry.of(checksums)}


def _type_of(image: Home | Shards) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if isinstance(image, Home):
        return image.tensor.dtype.numpy, image.tensor.shape
    return image.buffer.dtype.numpy, image.layout.sizes


def _twins(code: Code) -> list[int]:
    """For each stage, the first with the very same instructions. Only that one's are written."""
    firsts: dict[tuple[int, int], int] = {}
    return [firsts.setdefault((id(stage.setup), id(stage.sections)), at) for at, stage in enumerate(code.stages)]


def _with_twins(code: Code, twins: list[int]) -> Code:
    if len(twins) != len(code.stages) or max(twins) >= len(twins):
        raise ValueError("its stages' twins are not among them")
    firsts = (code.stages[twin] for twin in twins)
    return replace(
        code, stages=tuple(replace(s, setup=f.setup, sections=f.sections) for s, f in zip(code.stages, firsts))
    )


@rare_collections()
def read_archive(path: str | Path) -> tuple[Code | RduCode, Mapping[str, Array] | None]:
    """Arrays are checked when they are first used."""
    require_content(path, ProgramError)
    try:
        archive = safe_open(path, "numpy")
        version = int((archive.metadata() or {}).get("dojo", 0))
        if version > VERSION:
            raise ProgramError(f"{path} has format {version}, but this dojoc reads up to {VERSION}. Upgrade dojoc.")
        is_rdu = "rdu" in archive.keys()  # noqa: SIM118 (it is no mapping)
        text = zlib.decompress(archive.get_tensor("rdu" if is_rdu else "code"))
        older = None if is_rdu or version > 1 else OlderCode(text)
        code = _schema(is_rdu).validate_json(older.text if older else text)
        if _TWINS in archive.keys() and not is_rdu:  # noqa: SIM118
            code = _with_twins(code, archive.get_tensor(_TWINS).tolist())
        if is_rdu:
            check_rdu_consistency(code)
        else:
            check_consistency(code := older.migrated(code) if older else code)
        has_arrays = len({*archive.keys()} - {_TWINS}) > 1
        return code, StoredArrays(path, code, archive.get_tensor("checksums")) if has_arrays else None
    except OSError as error:
        raise ProgramError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, zlib.error, ValueError, TypeError, OverflowError) as error:
        cause = field_faults(error) if isinstance(error, ValidationError) else error
        raise ProgramError(
            f"{path} is damaged or is not a .dojo program ({cause}). Make one with `dojoc compile`."
        ) from None


def holds_training(path: str | Path) -> bool:
    """Whether the program may hold state that compiling again would not give. Format 1 need not say, and then may."""
    try:
        entries = safe_open(path, "numpy").keys()
        if _UNTRAINED in entries or len({*entries} - {_TWINS}) == 1:
            return False
        code, _ = read_archive(path)
    except (SafetensorError, ProgramError):
        return True
    return code.facts.is_training or bool(code.state_dict)


class StoredArrays(Mapping[str, Array]):
    """Views of the mapped file. A copy of the weights, such as safetensors gives, takes longer than a step."""

    def __init__(self, path: str | Path, code: Code | RduCode, checksums: Array) -> None:
        if checksums.shape != (len(code.images),):
            raise ValueError(f"it does not hold the {len(code.images)} arrays that its code names")
        self._path, self._images, self._checksums = path, code.images, checksums
        self._numbers = {name: number for number, name in enumerate(code.images)}
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._stamp = _stamp(self._file)
        mapped = mmap.mmap(self._file, 0, access=mmap.ACCESS_READ)
        self._header = json.loads(mapped.read(int.from_bytes(mapped.read(8), "little")))
        self._bytes = np.frombuffer(mapped, np.uint8, offset=mapped.tell())

    @property
    def is_untrained(self) -> bool:
        return _UNTRAINED in self._header

    def require_unchanged(self) -> None:
        """A new file under the same name, as `save` makes, leaves this one as it is."""
        if _stamp(self._file) != self._stamp:
            raise ProgramError(f"{self._path} has been written to since it was loaded. Load it again.")

    def __getitem__(self, name: str) -> Array:
        number, image = self._numbers[name], self._images[name]
        try:
            if str(number) not in self._header:
                raise ValueError("it is missing")
            raw = self._bytes[slice(*self._header[str(number)]["data_offsets"])]
            if zlib.crc32(raw.data) != self._checksums[number]:
                raise ValueError("its checksum is wrong")
            dtype, shape = _type_of(image)
            return raw.view(dtype).reshape(shape)
        except ValueError as error:
            raise ProgramError(f"{self._path} is damaged at the array {name!r}: {error}. Compile it again.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)


def _stamp(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns
