"""What nearly every composite starts from."""

from __future__ import annotations

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import cast, iota
from dojoc.ir.ops.movement import reshape


def widen(x: Tensor) -> Tensor:
    return cast(x, x.dtype.wide)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(vector, [vector.size if dim == axis % rank else 1 for dim in range(rank)])


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along `axis`, shaped to broadcast against `x`."""
    axis = x.axis(axis)
    return iota(x.builder, [length if dim == axis else 1 for dim, length in enumerate(x.shape)], axis)
