"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.operators.reduction import lp_norm
from dojoc.frontend.onnx.registry import Node, operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops import Window, nn


def _channels(x: Tensor, parameter: Tensor) -> Tensor:
    """`parameter` lined up with the channels of `x` and, in old operator sets, the dimensions after them."""
    return ops.reshape(parameter, parameter.shape + (1,) * (x.rank - 1 - parameter.rank))


def affine(y: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = y * ops.cast(scale, y.dtype)
    return y if bias is None else y + ops.cast(bias, y.dtype)


@operator("BatchNormalization", fixed=(3, 4))
def batch_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> tuple[Tensor, ...]:
    scale, bias = _channels(x, scale), _channels(x, bias)
    if not (training_mode or node.context.training or node.wants(1)):
        return (affine(nn.standardize(x, _channels(x, mean), _channels(x, variance), epsilon), scale, bias),)
    y, *moments = nn.batch_normalize(x, [0, *range(1 + mean.rank, x.rank)], scale, bias, epsilon)
    updated = []
    for name, running, moment in zip(node.inputs[3:], (mean, variance), moments):
        kept = node.context.training and running.is_constant
        running = node.context.persist(name, running) if kept else running
        current = ops.cast(ops.reshape(ops.detach(moment), running.shape), running.dtype.wide)
        updated.append(ops.cast(nn.widen(running) * momentum + current * (1 - momentum), running.dtype))
        if kept:
            node.builder.update(running, updated[-1])
    return y, *updated, *(ops.cast(ops.reshape(m, mean.shape), mean.dtype) for m in moments)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return affine(nn.normalize(x, range(2, x.rank), epsilon)[0], _channels(x, scale), _channels(x, bias))


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if scale.size != x.shape[1]:  # Opset 18 has one scale and bias per group.
        check_table(x.shape[1])
        group_of = np.arange(x.shape[1]) // (x.shape[1] // num_groups)
        scale, bias = nn.take(scale, group_of, 0), nn.take(bias, group_of, 0)
    return affine(nn.group_normalize(x, num_groups, epsilon)[0], _channels(x, scale), _channels(x, bias))


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, ...]:
    y, mean, variance = nn.normalize(x, range(x.axis(axis), x.rank), epsilon)
    saved = (mean, nn.inverse_deviation(variance, epsilon))
    return affine(y, scale, bias), *(ops.cast(moment, dtype_of(stash_type)) for moment in saved)


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return ops.cast(nn.rms_normalize(x, range(x.axis(axis), x.rank), epsilon), scale.dtype) * scale


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide = nn.widen(x)
    inverse = nn.inverse_deviation(ops.mean(wide * wide, range(x.axis(axis), x.rank), keepdims=True), epsilon)
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon), ops.cast(inverse, dtype_of(stash_type))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = nn.moments(x, axes or range(x.rank))
    return ops.cast((nn.widen(x) - mean) / (ops.apply("sqrt", variance) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = lp_norm(x, p, lambda powers: ops.reduce(powers, "add", [axis], keepdims=True))
    return ops.cast(nn.widen(x) / ops.where(ops.apply("eq", norm, 0), 1, norm), x.dtype)


@operator("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    wide = nn.widen(x)
    windows = [Window(size, before=(size - 1) // 2, after=size // 2), *[Window(1)] * (x.rank - 2)]
    return ops.cast(
        wide * ops.apply("pow", ops.pool(wide * wide, "add", windows) * (alpha / size) + bias, -beta), x.dtype
    )
