"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

from dojoc.frontend.onnx.registry import Node, choose, operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType

_LARGEST_HALF = 65504


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return nn.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.where(x > 0, x, x * alpha)


@operator("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    per_channel = node.opset < 7 and slope.rank == 1 and x.rank > 1
    return ops.where(x > 0, x, x * (nn.along(slope, 1, x.rank) if per_channel else slope))


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # The branch not taken must stay finite, or its zero gradient becomes NaN.
    return ops.where(x > 0, x, ops.apply("expm1", ops.where(x > 0, 0, x)) * alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return ops.cast(elu(nn.widen(x), alpha=alpha) * gamma, x.dtype)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    negative = ops.apply("expm1", nn.widen(ops.where(x > 0, 0, x)) / alpha) * alpha
    return ops.where(x > 0, x, ops.cast(negative, x.dtype))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return nn.gelu(x, choose("approximate", approximate, {"none": False, "tanh": True}))


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    line = x * alpha + beta
    return ops.where(line >= 1, 1, nn.relu(line))


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return nn.softplus(x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (ops.apply("abs", x) + 1)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return x * ops.apply("tanh", nn.softplus(x))


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return ops.apply("tanh", x * beta) * alpha


def _parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return softplus(x * beta) * alpha


# Those that recurrent and fused layers name. Each takes its `alpha`, `beta` and `gamma` by keyword.
_NAMED: dict[str, Callable[..., Tensor]] = {
    "relu": relu,
    "tanh": lambda x: ops.apply("tanh", x),
    "sigmoid": lambda x: ops.apply("sigmoid", x),
    "affine": _affine,
    "leakyrelu": leaky_relu,
    "thresholdedrelu": thresholded_relu,
    "scaledtanh": _scaled_tanh,
    "hardsigmoid": hard_sigmoid,
    "hardswish": hard_swish,
    "elu": elu,
    "selu": selu,
    "celu": celu,
    "softsign": softsign,
    "softplus": softplus,
    "parametricsoftplus": _parametric_softplus,
}


def named(name: str, **settings: Iterator[float]) -> Callable[[Tensor], Tensor]:
    """It takes the next value of each setting that it has, and its default where none is left."""
    function = choose("activation", name.lower(), _NAMED)
    defaults = function.__kwdefaults__ or {}
    return partial(function, **{key: next(settings.get(key, iter(())), value) for key, value in defaults.items()})


def _softmax_axes(node: Node, x: Tensor, axis: int | None) -> range:
    """Before opset 13 the axis, 1 by default, and all those after it count as one."""
    if node.opset < 13:
        return range(x.axis(min(1, x.rank - 1) if axis is None else axis), x.rank)
    first = x.axis(-1 if axis is None else axis)
    return range(first, first + 1)


@operator("Softmax")
def softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = _softmax_axes(node, x, axis)
    # The standard's body holds each step in the input's type. float16 has the bits for that, if the sum stays finite.
    fits_half = x.dtype is DType.F16 and prod(x.shape[a] for a in axes) <= _LARGEST_HALF
    return ops.cast(ops.softmax(nn.widen(x), axes, x.dtype if fits_half else None), x.dtype)


@operator("LogSoftmax")
def log_softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    return nn.log_softmax(x, _softmax_axes(node, x, axis), exact=True)


@operator("Hardmax")
def hardmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = _softmax_axes(node, x, axis)
    rows = ops.reshape(x, (*x.shape[: axes.start], prod(x.shape[a] for a in axes), *x.shape[axes.stop :]))
    chosen = ops.apply("eq", nn.positions(rows, axes.start), nn.argmax(rows, axes.start, keepdims=True))
    return ops.reshape(ops.cast(chosen, x.dtype), x.shape)
