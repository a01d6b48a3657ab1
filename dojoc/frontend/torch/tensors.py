"""PyTorch's tensors and types as NumPy's and the IR's, and back."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch

from dojort.dtypes import Array, DType
from dojort.errors import ModelError


@cache
def ir_dtype(dtype: torch.dtype) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise ModelError(f"the type {dtype} is not supported") from None


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.value)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor with its two parts along a new last axis, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def to_numpy(tensor: torch.Tensor) -> Array:
    """Shares the memory of a CPU tensor."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        # NumPy has these only through ml_dtypes, which PyTorch does not know.
        dtype = ir_dtype(tensor.dtype)
        return tensor.detach().view(getattr(torch, f"int{8 * dtype.bytes}")).numpy(force=True).view(dtype.numpy)
    return tensor.numpy(force=True)


def from_numpy(array: Array) -> torch.Tensor:
    """A copy."""
    array = np.array(array, order="C")
    if array.dtype.type.__module__ == "ml_dtypes":
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(DType.of(array.dtype)))
    return torch.from_numpy(array)


def tensors_in(values: Iterable[Any], kinds: type | tuple[type, ...] = torch.Tensor) -> list[Any]:
    """Those among an operator's arguments or results, in order, found more quickly than by a pytree."""
    found = []
    for x in values:
        if isinstance(x, kinds):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += tensors_in(x, kinds)
    return found


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights, even on the meta device or once loading has made them separate objects."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
