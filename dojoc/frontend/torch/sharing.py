"""Finds which of a model's weights, buffers and inputs lie in the same memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from dojoc.frontend.torch.storage import Layout, contains, empty
from dojort.errors import ModelError

Name = TypeVar("Name")


@dataclass(frozen=True)
class Shared:
    """Tensors that overlap, and one that has the elements of them all."""

    name: str
    base: torch.Tensor
    views: dict[str, Layout]  # In the storage of `base`


def shared_memory(tensors: Mapping[str, torch.Tensor]) -> list[Shared]:
    """Each name is in one of them. A base is one of the tensors where possible, and a trainable one by preference."""
    return [_with_base({name: tensors[name] for name in names}) for names in overlapping(tensors)]


def overlapping(tensors: Mapping[Name, torch.Tensor]) -> list[list[Name]]:
    """The names in groups, such that no two groups share a byte. Slices of one flat tensor or file stay apart."""
    groups = {name: [name] for name in tensors}
    reaching: list[Name] = []
    for name in sorted((name for name, x in tensors.items() if x.numel()), key=lambda name: _start(tensors[name])):
        x = tensors[name]
        reaching = [other for other in reaching if _end(tensors[other]) > _start(x)]
        for other in reaching:
            if groups[other] is not groups[name] and _overlap(tensors[other], x):
                merged = groups[other] + groups[name]
                groups.update(dict.fromkeys(merged, merged))
        reaching.append(name)
    ordered: dict[Name, list[Name]] = {}
    for name, group in groups.items():
        ordered.setdefault(group[0], []).append(name)
    return list(ordered.values())


def is_trainable(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) and x.requires_grad


def _with_base(tensors: Mapping[str, torch.Tensor]) -> Shared:
    for name in sorted(tensors, key=lambda name: not is_trainable(tensors[name])):
        base, views = tensors[name], _layouts(tensors, tensors[name])
        if len(tensors) == 1 or all(contains(views[name], view) for view in views.values()):
            return Shared(name, base, views)
    first, narrowest = min(tensors.values(), key=_start), min(tensors.values(), key=lambda x: x.itemsize)
    storage, length = first.untyped_storage(), max(map(_end, tensors.values()))[1] - _start(first)[1]
    offset = first.storage_offset() * first.itemsize
    if offset + length > storage.nbytes():
        raise ModelError(f"{' and '.join(tensors)} overlap in memory, but belong to different storages: clone them")
    base = empty(Layout((length // narrowest.itemsize,), (1,), offset // narrowest.itemsize, narrowest.dtype), first)
    return Shared("+".join(tensors), base, _layouts(tensors, base))


def _layouts(tensors: Mapping[str, torch.Tensor], base: torch.Tensor) -> dict[str, Layout]:
    origin = _start(base)[1] - base.storage_offset() * base.itemsize
    return {name: replace(Layout.of(x), offset=(_start(x)[1] - origin) // x.itemsize) for name, x in tensors.items()}


def _start(x: torch.Tensor) -> tuple[int, int]:
    """An address space, and a byte in it. Tensors made from one NumPy array share memory but no storage."""
    if x.is_meta or isinstance(x, torch._subclasses.FakeTensor):
        return x.untyped_storage()._cdata, x.storage_offset() * x.itemsize
    return 0, x.untyped_storage().data_ptr() + x.storage_offset() * x.itemsize


def _end(x: torch.Tensor) -> tuple[int, int]:
    space, start = _start(x)
    return space, start + Layout.of(x).span * x.itemsize


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NumPy decides this exactly from strides, without reading any element."""
    origin = np.empty(1, np.uint8)

    def addresses(x: torch.Tensor) -> np.ndarray:
        strides = (_start(x)[1] - _start(first)[1], *(stride * x.itemsize for stride in x.stride()), 1)
        return np.lib.stride_tricks.as_strided(origin, (2, *x.shape, x.itemsize), strides)[1]

    return np.shares_memory(addresses(first), addresses(second))
