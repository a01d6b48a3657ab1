"""Element types, and the NumPy arrays that carry them on the host."""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from typing import Any

import ml_dtypes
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

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        return DType(np.dtype(dtype).name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type as users see it and as the machine stores it."""
        return np.dtype(getattr(ml_dtypes, self.value, self.value))

    @cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def wide(self) -> DType:
        """The type that arithmetic is done in. Narrow floats are rounded only when stored, cast or multiplied."""
        return DType.F32 if self.is_float and self.bytes < 4 else self

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        """Narrow floats are carried as rounded float32, for which NumPy has fast kernels."""
        return self.wide.numpy

    @cached_property
    def lowest(self) -> Scalar:
        return -np.inf if self.is_float else False if self is DType.BOOL else int(np.iinfo(self.numpy).min)

    @cached_property
    def highest(self) -> Scalar:
        return np.inf if self.is_float else True if self is DType.BOOL else int(np.iinfo(self.numpy).max)


def convert(values: ArrayLike, dtype: DType) -> Array:
    """`values` rounded to `dtype` (to nearest even; floats to integers toward zero), in its carrier."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype.numpy, copy=False).astype(dtype.carrier, copy=False)
