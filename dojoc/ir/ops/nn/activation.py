"""Activations, and the logarithms of softmax."""

from __future__ import annotations

from collections.abc import Sequence
from math import pi, sqrt

import numpy as np

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast, detach, where
from dojoc.ir.ops.movement import reshape
from dojoc.ir.ops.nn.common import widen
from dojoc.ir.ops.reduction import reduce


def relu(x: Tensor) -> Tensor:
    """Keeps NaN, and has no gradient at zero."""
    return where(x <= 0, 0, x)


def gelu(x: Tensor, tanh: bool = False) -> Tensor:
    wide = widen(x)
    if tanh:
        gate = apply("tanh", (wide + wide * wide * wide * 0.044715) * sqrt(2 / pi))
    else:
        gate = apply("erf", wide * sqrt(0.5))
    return cast(wide * 0.5 * (gate + 1), x.dtype)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))` without overflow. One test picks both branches, so the gradient at zero is a half."""
    positive = x > 0
    return where(positive, x, 0) + apply("log1p", apply("exp", where(positive, -x, x)))


def log_softmax(x: Tensor, axes: Sequence[int], exact: bool = False) -> Tensor:
    """With `exact`, which costs one more reduction, the log-probability of a near-certain class does not round to 0."""
    shifted = widen(x) - widen(detach(reduce(x, "max", axes, keepdims=True)))
    powers = apply("exp", shifted)
    if not exact:
        return cast(shifted - apply("log", reduce(powers, "add", axes, keepdims=True)), x.dtype)
    # At a maximum, `shifted` has the value and the slope of `powers - 1`.
    top = apply("eq", shifted, 0)
    rest = reduce(where(top, shifted, powers), "add", axes, keepdims=True)
    ties = reduce(cast(top, rest.dtype), "add", axes, keepdims=True)
    return cast(shifted - apply("log1p", rest + (ties - 1)), x.dtype)


def logsumexp(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    top = widen(detach(reduce(x, "max", axes, keepdims=True)))
    top = where(apply("abs", top) < np.inf, top, 0)
    total = reduce(apply("exp", widen(x) - top), "add", axes, keepdims)
    return cast(apply("log", total) + reshape(top, total.shape), x.dtype)
