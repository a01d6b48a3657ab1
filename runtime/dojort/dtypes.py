"""Element types, and the NumPy arrays that carry them on the host."""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
Scalar = bool | int | float


class DType(StrEnum):
    """Values are NumPy's (or ml_dtypes') own names."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    BF16 = "bfloat16"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"
    # The storage types of quantised models. Each takes a byte, unless the compiler packs several into a uint8.
    I2 = "int2"
    I4 = "int4"
    U2 = "uint2"
    U4 = "uint4"
    F4_E2M1 = "float4_e2m1fn"
    F6_E2M3 = "float6_e2m3fn"
    F6_E3M2 = "float6_e3m2fn"
    F8_E4M3 = "float8_e4m3fn"
    F8_E4M3_UZ = "float8_e4m3fnuz"
    F8_E5M2 = "float8_e5m2"
    F8_E5M2_UZ = "float8_e5m2fnuz"
    F8_E8M0 = "float8_e8m0fnu"

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        return DType(np.dtype(dtype).name)

    @property
    def _library(self) -> ModuleType:
        """ml_dtypes can take a second to import, and many programs need none of its types."""
        return np if hasattr(np, self.value) else import_module("ml_dtypes")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type as users see it and as the machine stores it."""
        return np.dtype(getattr(self._library, self.value))

    @cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def bits(self) -> int:
        if self is DType.BOOL:
            return 8
        return int((self._library.finfo if self.is_float else self._library.iinfo)(self.numpy).bits)

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_integer(self) -> bool:
        return not self.is_float and self is not DType.BOOL

    @cached_property
    def wide(self) -> DType:
        """The type that arithmetic is done in. Narrow floats are rounded only when stored, cast or multiplied."""
        if self.is_float:
            return DType.F32 if self.bytes < 4 else self
        return self if self.bits >= 8 else DType.I8

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        """Narrow floats are carried as rounded float32, for which NumPy has fast kernels."""
        return self.wide.numpy

    @cached_property
    def largest(self) -> float:
        """The largest finite value of a float."""
        return float(self._library.finfo(self.numpy).max)

    @cached_property
    def lowest(self) -> Scalar:
        return -np.inf if self.is_float else False if self is DType.BOOL else int(self._library.iinfo(self.numpy).min)

    @cached_property
    def highest(self) -> Scalar:
        return np.inf if self.is_float else True if self is DType.BOOL else int(self._library.iinfo(self.numpy).max)


def saturated(values: ArrayLike, dtype: DType) -> Array:
    """Finite values stay finite in `dtype`: a mask of -3.4e38 that became -inf would turn masked rows into NaN."""
    array = np.asarray(values)
    if not dtype.is_float or array.dtype == dtype.numpy:
        return array
    array = array if array.dtype == np.float64 else array.astype(np.float32, copy=False)
    limit = dtype.largest
    if limit >= float(np.finfo(array.dtype).max) or (-limit <= array.min(initial=0) and array.max(initial=0) <= limit):
        return array
    return np.where(np.isfinite(array), array.clip(-limit, limit), array)


def as_stored(values: ArrayLike, dtype: DType) -> Array:
    """What the host writes for `values`, where the program holds them in a narrower type than the model's."""
    return convert(saturated(values, dtype), dtype)


def convert(values: ArrayLike, dtype: DType) -> Array:
    """`values` rounded to `dtype` (to nearest even; floats to integers toward zero), in its carrier."""
    if type(values) is np.ndarray and values.dtype == dtype.numpy == dtype.carrier:
        return values
    with np.errstate(all="ignore"):
        array = np.asarray(values)
        if not np.can_cast(array.dtype, dtype.numpy, "unsafe"):  # ml_dtypes lacks casts between some of its own types.
            array = array.astype(np.float32)
        return array.astype(dtype.numpy, copy=False).astype(dtype.carrier, copy=False)
