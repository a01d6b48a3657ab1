"""Random operators. Their numbers are counter-based, so they differ from those of any other runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import pi
from typing import Any

from onnx.helper import np_dtype_to_tensor_dtype

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.registry import Node, operator
from dojoc.frontend.onnx.static import integer
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType


def _draw(node: Node, shape: Sequence[int], seed: float | None, stream: int = 0) -> Tensor:
    return ops.uniform(node.context.random_key(seed) + (stream << 62), shape)


@operator("RandomUniform")
def random_uniform(
    node: Node, *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return ops.cast(_draw(node, shape, seed) * (high - low) + low, dtype_of(dtype))


@operator("RandomNormal")
def random_normal(
    node: Node,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    """The Box-Muller transform."""
    radius = ops.apply("sqrt", ops.apply("log1p", -_draw(node, shape, seed)) * -2)
    return ops.cast(radius * ops.apply("cos", _draw(node, shape, seed, 1) * (2 * pi)) * scale + mean, dtype_of(dtype))


def _like(convert: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(node: Node, x: Tensor, *, dtype: int = 0, **attributes: Any) -> Tensor:
        dtype = dtype or np_dtype_to_tensor_dtype(x.dtype.numpy)
        return convert(node, shape=x.shape, dtype=dtype, **attributes)

    return like


operator("RandomUniformLike")(_like(random_uniform))
operator("RandomNormalLike")(_like(random_normal))


@operator("Bernoulli")
def bernoulli(node: Node, p: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return ops.cast(_draw(node, p.shape, seed) < ops.cast(p, DType.F32), dtype_of(dtype) if dtype else p.dtype)


@operator("Multinomial")
def multinomial(
    node: Node, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    batch, classes = logits.shape
    edges = ops.reshape(ops.cumsum(ops.softmax(ops.cast(logits, DType.F32), [1]), 1), (batch, 1, classes))
    draws = _draw(node, (batch, sample_size, 1), seed) * ops.slice_axis(edges, 2, -1, None)
    return ops.reduce(ops.cast(ops.slice_axis(edges, 2, 0, -1) <= draws, dtype_of(dtype)), "add", [2])


@operator("Dropout", note="Constant training mode; before opset 12, active only when training", fixed=(1,))
def dropout(
    node: Node,
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    is_test: int = 0,
) -> tuple[Tensor, Tensor]:
    mask_type = DType.BOOL if node.opset >= 10 else x.dtype
    active = node.context.training if node.opset < 12 else training_mode is not None and integer(training_mode)
    if not active:
        return x, ops.full(x.builder, x.shape, 1, mask_type)
    if not isinstance(ratio, Tensor):
        ratio = ops.full(x.builder, (), 0.5 if ratio is None else ratio, DType.F32)
    ratio = ops.cast(ops.reshape(ratio, ()), DType.F32)
    kept = _draw(node, x.shape, seed) >= ratio
    return ops.where(kept, x * ops.cast(1 / (1 - ratio), x.dtype), 0), ops.cast(kept, mask_type)
