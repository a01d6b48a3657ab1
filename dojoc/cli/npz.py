"""Named arrays in `.npz` files, with no pickle."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.format import read_array, write_array

from dojort.dtypes import Array, DType
from dojort.errors import InputError
from dojort.files import replacing, require_content

# np.load and np.savez are not used: the first confuses the keys `x` and `x.npy`, and the second takes the keys `file`
# and `allow_pickle` for its own parameters.


def read_npz(path: Path) -> dict[str, Array]:
    require_content(path, InputError)
    try:
        with ZipFile(path) as archive:
            return {member.removesuffix(".npy"): _read_member(path, archive, member) for member in archive.namelist()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or is not an .npz file ({error}). Write it with numpy.savez(path, NAME=array)."
        ) from None


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Types that plain NumPy lacks, such as bfloat16, are widened, which keeps their values exactly."""
    with replacing(path) as draft, ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            dtype = DType.of(array.dtype)
            plain = array if hasattr(np, dtype) else array.astype(dtype.carrier)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, plain, allow_pickle=False)


def _read_member(path: Path, archive: ZipFile, member: str) -> Array:
    try:
        with archive.open(member) as file:
            return read_array(file, allow_pickle=False)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{path}: {member.removesuffix('.npy')!r} is not an array of numbers ({error})") from None
    except MemoryError as error:
        raise InputError(f"{path}: {member.removesuffix('.npy')!r} is damaged or too large ({error})") from None
