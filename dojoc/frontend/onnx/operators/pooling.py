"""Pooling and its inverses."""

from __future__ import annotations

from functools import reduce
from math import prod
from typing import Any

from dojoc.frontend.onnx.operators.geometry import declared_windows, windows_over
from dojoc.frontend.onnx.operators.reduction import lp_norm
from dojoc.frontend.onnx.registry import Node, operator
from dojoc.frontend.onnx.static import ints
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import Window, nn
from dojort.errors import ModelError
from dojort.kernel.access import Access


@operator("AveragePool", note="No dilated window that `ceil_mode` takes past the padding, with `count_include_pad`")
def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    windows = windows_over(x.shape[2:], **geometry)
    if ceil_mode and count_include_pad:
        for window, extended in zip(windows, nn.ceil_windows(x, windows)):
            # PyTorch settles it for windows without dilation, but has none with it.
            if window.dilation > 1 and extended.after > window.after:
                raise ModelError(
                    "dilations with ceil_mode and count_include_pad are ambiguous where a window passes the padding: "
                    "ONNX's own tests count those positions and ONNX Runtime does not. Pad explicitly instead"
                )
    return nn.average_pool(x, windows, bool(ceil_mode), bool(count_include_pad))


def _windows(x: Tensor, ceil_mode: int, geometry: dict[str, Any]) -> list[Window]:
    windows = windows_over(x.shape[2:], **geometry)
    return nn.ceil_windows(x, windows) if ceil_mode else windows


@operator("MaxPool")
def max_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> tuple[Tensor, ...]:
    windows, space = _windows(x, ceil_mode, geometry), x.shape[2:]
    pooled = ops.pool(x, "max", windows)
    if not node.wants(1):
        return (pooled,)
    at = nn.max_pool_positions(x, pooled, windows)
    if storage_order:
        terms = [at / prod(space[dim + 1 :]) % length * prod(space[:dim]) for dim, length in enumerate(space)]
        at = reduce(Tensor.__add__, terms)
    return pooled, at + (nn.positions(x, 0) * x.shape[1] + nn.positions(x, 1)) * prod(space)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: float = 2, ceil_mode: int = 0, **geometry: Any) -> Tensor:
    windows = _windows(x, ceil_mode, geometry)
    return ops.cast(lp_norm(x, p, lambda powers: ops.pool(powers, "add", windows)), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ops.mean(x, range(2, x.rank), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ops.reduce(x, "max", range(2, x.rank), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return ops.cast(lp_norm(x, p, lambda powers: ops.reduce(powers, "add", range(2, x.rank), True)), x.dtype)


@operator("MaxUnpool", note="Constant output shape")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **geometry: Any) -> Tensor:
    windows = declared_windows(x.rank - 2, **geometry)
    space = [
        (n - 1) * window.stride + window.reach - window.before - window.after for window, n in zip(windows, x.shape[2:])
    ]
    shape = [*x.shape[:2], *space] if output_shape is None else ints(output_shape)
    zeros = ops.full(x.builder, (prod(shape),), 0, x.dtype)
    return ops.reshape(nn.scatter_nd(zeros, [indices], x), shape)


@operator("Col2Im", note="Constant shapes")
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    image, block = ints(image_shape), ints(block_shape)
    windows = declared_windows(len(image), block, **geometry)
    blocks = [window.outputs(length) for window, length in zip(windows, image)]
    # The targets are the positions that unfolding the image would read, with -1 for its padding.
    places = ops.reshape(ops.iota(x.builder, (prod(image),), 0), image)
    reads = tuple(window.index(dim, len(image) + dim, dim) for dim, window in enumerate(windows))
    targets = ops.reshape(ops.view(places, (*block, *blocks), Access(reads, -1)), (1, 1, -1))
    columns = ops.reshape(x, (x.shape[0], x.shape[1] // prod(block), targets.size))
    return ops.reshape(ops.scatter(columns, targets, 2, prod(image), "add"), (*columns.shape[:2], *image))
