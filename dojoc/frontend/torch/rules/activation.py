"""Activation functions, with PyTorch's gradients at their corners."""

from __future__ import annotations

from math import inf

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn


@rule("relu")
def relu(call: Call, x: Tensor) -> Tensor:
    return nn.relu(x)


@rule("leaky_relu")
def leaky_relu(call: Call, x: Tensor, slope: float) -> Tensor:
    return ops.where(x > 0, x, x * slope)


@rule("hardtanh", "relu6")
def hardtanh(call: Call, x: Tensor, low: float = 0, high: float = 6) -> Tensor:
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


@rule("hardsigmoid")
def hardsigmoid(call: Call, x: Tensor) -> Tensor:
    return hardtanh(call, call.wide(x) + 3) / 6


@rule("hardswish")
def hardswish(call: Call, x: Tensor) -> Tensor:
    return call.wide(x) * hardsigmoid(call, x)


@rule("elu")
def elu(call: Call, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = call.wide(x)
    # An overflow in the branch that is not taken would still make the gradient NaN.
    negative = ops.apply("expm1", ops.where(x > 0, 0, x) * input_scale)
    return ops.where(x > 0, x * scale, negative * (alpha * scale))


@rule("celu")
def celu(call: Call, x: Tensor, alpha: float) -> Tensor:
    return elu(call, x, alpha, 1, 1 / alpha)


@rule("selu")
def selu(call: Call, x: Tensor) -> Tensor:
    return elu(call, x, 1.6732632423543772, 1.0507009873554805, 1)


@rule("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(x, tanh=approximate == "tanh")


@rule("silu")
def silu(call: Call, x: Tensor) -> Tensor:
    x = call.wide(x)
    return x * ops.apply("sigmoid", x)


@rule("softplus")
def softplus(call: Call, x: Tensor, beta: float, threshold: float) -> Tensor:
    x = call.wide(x)
    return ops.where(x * beta > threshold, x, nn.softplus(x * beta) / beta)


@rule("mish")
def mish(call: Call, x: Tensor) -> Tensor:
    x = call.wide(x)
    return x * ops.apply("tanh", nn.softplus(x))


@rule("log_sigmoid")
def log_sigmoid(call: Call, x: Tensor) -> Tensor:
    return -nn.softplus(-call.wide(x))


@rule("log_sigmoid_forward")
def log_sigmoid_forward(call: Call, x: Tensor) -> Results:
    return log_sigmoid(call, x), lambda: ops.apply("exp", -ops.apply("abs", x))


@rule("_softmax", "softmax.int")
def softmax(call: Call, x: Tensor, axis: int, _widening: object) -> Tensor:
    return ops.softmax(call.wide(x), [axis] if x.rank else [])


@rule("_log_softmax", "log_softmax.int")
def log_softmax(call: Call, x: Tensor, axis: int, _widening: object) -> Tensor:
    return nn.log_softmax(call.tensor(x), [axis] if x.rank else [])


@rule("_safe_softmax")
def safe_softmax(call: Call, x: Tensor, axis: int, _dtype: object = None) -> Tensor:
    """A row that is masked entirely gives zeros instead of NaN."""
    x = call.wide(x)
    top = ops.detach(ops.reduce(x, "max", [axis], keepdims=True))
    powers = ops.apply("exp", x - ops.where(top > -inf, top, 0))
    total = ops.reduce(powers, "add", [axis], keepdims=True)
    return powers / ops.where(total <= 0, 1, total)
