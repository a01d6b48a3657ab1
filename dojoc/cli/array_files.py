"""Arrays in `.npz`, `.npy` and `.safetensors` files, with no pickle."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
import safetensors.numpy
from numpy.lib.format import MAGIC_PREFIX, read_array, write_array

from dojoc.file_kinds import NPY, NPZ, SAFETENSORS, FileKind
from dojort.dtypes import Array, DType
from dojort.errors import InputError
from dojort.files import reason, replacing, require_content

# np.load and np.savez are not used: the first confuses the keys `x` and `x.npy`, and the second takes the keys `file`
# and `allow_pickle` for its own parameters.

_SAFETENSORS_TYPES = {dtype.name: dtype for dtype in DType} | {
    "F8_E4M3FNUZ": DType.F8_E4M3_UZ,
    "F8_E5M2FNUZ": DType.F8_E5M2_UZ,
}


def read_inputs(paths: Sequence[Path], needed: Collection[str]) -> dict[str, Array]:
    """An `.npy` file holds no name. Alone, it is the one input that is `needed`; otherwise its stem names it."""
    arrays: dict[str, Array] = {}
    for path in paths:
        held = _read(path)
        if not isinstance(held, dict):
            if len(paths) == 1 < len(needed):
                raise InputError(
                    f"{path} holds one array, but the inputs are {', '.join(needed)}. "
                    "Give --inputs NAME.npy for each, or one .npz file."
                )
            held = {next(iter(needed)) if len(paths) == len(needed) == 1 else path.stem: held}
        if repeated := sorted(arrays.keys() & held.keys()):
            raise InputError(f"{path} gives the input {repeated[0]!r} a second time")
        arrays |= held
    return arrays


def output_kind(path: Path, names: Collection[str]) -> FileKind:
    kind = {".npy": NPY, ".safetensors": SAFETENSORS}.get(path.suffix.lower(), NPZ)
    if kind is NPY and len(names) != 1:
        raise InputError(f"{path} can hold one array, but the outputs are {', '.join(names)}. Name an .npz file.")
    return kind


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    """Types that plain NumPy lacks, such as bfloat16, are widened, which keeps their values exactly."""
    kind, plain = output_kind(path, arrays), {name: _widened(array) for name, array in arrays.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        if kind is NPY:
            write_array(file, next(iter(plain.values())), allow_pickle=False)
        elif kind is SAFETENSORS:
            file.write(safetensors.numpy.save(plain, {"dojoc": "outputs"}))
        else:
            with ZipFile(file, "w") as archive:
                for name, array in plain.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        write_array(member, array, allow_pickle=False)


def _widened(array: Array) -> Array:
    dtype = DType.of(array.dtype)
    return np.asarray(array, None if hasattr(np, dtype) else dtype.carrier, order="C")


def _read(path: Path) -> dict[str, Array] | Array:
    require_content(path, InputError)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from None
    try:
        if data.startswith(MAGIC_PREFIX):
            return _read_array(BytesIO(data), str(path))
        if data[8:10] == b'{"':
            return {name: _from_safetensors(path, name, **held) for name, held in safetensors.deserialize(data)}
        with ZipFile(BytesIO(data)) as archive:
            names = {member.removesuffix(".npy"): member for member in archive.namelist()}
            return {name: _read_array(archive.open(member), f"{path}: {name!r}") for name, member in names.items()}
    except (
        safetensors.SafetensorError, BadZipFile, zlib.error, LZMAError, EOFError, OSError, RuntimeError, ValueError
    ) as error:  # fmt: skip
        raise InputError(
            f"{path} is damaged or is not an .npz, .npy or .safetensors file ({error}). "
            "Write it with numpy.savez(path, NAME=array)."
        ) from None


def _from_safetensors(path: Path, name: str, dtype: str, shape: Sequence[int], data: bytes) -> Array:
    """The library's own reader for NumPy lacks the narrow floats."""
    known = _SAFETENSORS_TYPES.get(dtype)
    if known is None or known.bits < 8:
        raise InputError(f"{path}: {name!r} has the type {dtype}, which is not supported")
    return np.frombuffer(data, known.numpy).reshape(shape)


def _read_array(file: IO[bytes], label: str) -> Array:
    try:
        with file:
            return read_array(file, allow_pickle=False)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{label} is not an array of numbers ({error})") from None
    except MemoryError as error:
        raise InputError(f"{label} is damaged or too large ({error})") from None
