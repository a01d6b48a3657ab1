"""Where a PyTorch tensor lies in its storage, and whether one lies within another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch


@dataclass(frozen=True)
class Layout:
    """Where a tensor lies in its storage, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conjugate: bool = False  # PyTorch's views can change signs.
    is_negative: bool = False

    @staticmethod
    def of(x: torch.Tensor) -> Layout:
        return Layout(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())

    @cached_property
    def moving(self) -> list[int]:
        """The dimensions along which the address changes, from slowest to fastest."""
        dims = (dim for dim, length in enumerate(self.shape) if length > 1 and self.strides[dim])
        return sorted(dims, key=lambda dim: -self.strides[dim])

    @property
    def span(self) -> int:
        """The elements from its first to its last, gaps included."""
        return 0 if 0 in self.shape else 1 + sum((self.shape[dim] - 1) * self.strides[dim] for dim in self.moving)

    @property
    def overlaps_itself(self) -> bool:
        """Broadcasting aside. Dimensions that interleave count too."""
        reach = 0
        for dim in reversed(self.moving):
            if self.strides[dim] <= reach:
                return True
            reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    def split(self, dtype: torch.dtype) -> Layout:
        """The same memory as elements of `dtype`. Narrower ones get a new last axis."""
        if (count := self.dtype.itemsize // dtype.itemsize) == 1:
            return replace(self, dtype=dtype)
        return Layout(
            (*self.shape, count), (*(stride * count for stride in self.strides), 1), self.offset * count, dtype
        )


def empty(layout: Layout, within: torch.Tensor | None = None) -> torch.Tensor:
    """A tensor with just that layout, in new memory on the CPU or in that of `within`. To autograd it is no view."""
    length, device = (layout.offset + layout.span, "cpu") if within is None else (0, within.device)
    x = torch.empty(length, dtype=layout.dtype, device=device)
    x.set_((x if within is None else within).untyped_storage(), layout.offset, layout.shape, layout.strides)
    torch._C._set_conj(x, layout.is_conjugate)
    torch._C._set_neg(x, layout.is_negative)
    return x


def exact_copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, gaps and overlaps included, and no gradient."""
    if x.layout != torch.strided or not (x.numel() and (x.storage_offset() or not x.is_contiguous())):
        return x.detach().clone()
    layout = Layout.of(x)
    memory = torch.empty(layout.offset + layout.span, dtype=x.dtype, device=x.device)
    memory[layout.offset :] = empty(Layout((layout.span,), (1,), layout.offset, x.dtype), x.detach())
    return empty(layout, memory)


def contains(base: Layout, view: Layout) -> bool:
    """Whether `read_view` can give `view` from `base`."""
    return locate(*in_one_type(base, view)) is not None


def strided(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Layout:
    """The layout of `x.as_strided(shape, strides, offset)`."""
    base = Layout.of(x)
    return replace(base, shape=tuple(shape), strides=tuple(strides), offset=base.offset if offset is None else offset)


def in_one_type(base: Layout, view: Layout) -> tuple[Layout, Layout]:
    dtype = min(base.dtype.to_real(), view.dtype.to_real(), key=lambda each: each.itemsize)
    return base.split(base.dtype.to_real()).split(dtype), view.split(view.dtype.to_real()).split(dtype)


def locate(base: Layout, view: Layout) -> Layout | None:
    """`view` as it would lie in a `_compact` copy of `base`, which has no gaps. None if it is not within `base`."""
    if not view.span:
        return view
    runs: list[tuple[int, int]] = []  # The length and stride of each stretch of dimensions without a gap
    for dim in base.moving:
        length, stride = base.shape[dim], base.strides[dim]
        if runs and runs[-1][1] == length * stride:
            length *= runs.pop()[0]
        runs.append((length, stride))
    distances = [view.offset - base.offset, *(view.strides[dim] for dim in view.moving)]
    counts = [1, *(view.shape[dim] - 1 for dim in view.moving)]
    if distances[0] < 0 or not base.span:
        return None
    compact = [0] * len(distances)
    for length, stride in runs:
        steps = [distance // stride for distance in distances]
        if sum(step * count for step, count in zip(steps, counts)) >= length:
            return None
        distances = [distance % stride for distance in distances]
        compact = [so_far * length + step for so_far, step in zip(compact, steps)]
    if any(distances):
        return None
    strides = dict(zip(view.moving, compact[1:]))
    return replace(view, strides=tuple(strides.get(dim, 0) for dim in range(len(view.shape))), offset=compact[0])
