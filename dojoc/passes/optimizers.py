"""The update rules of `torch.optim`, whose moments become state."""

from __future__ import annotations

from collections.abc import Callable
from math import log

import numpy as np

from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType

_ADAMW_DECAY, _BETA1, _BETA2, _EPSILON = 1e-2, 0.9, 0.999, 1e-8  # The defaults of torch.optim

# From a weight and its gradient to its next value
Update = Callable[[Tensor, Tensor], Tensor]


def sgd(lr: Tensor, momentum: float, weight_decay: float) -> Update:
    def update(weight: Tensor, gradient: Tensor) -> Tensor:
        if weight_decay:
            gradient = gradient + weight * weight_decay
        if momentum:
            # Starting from zero makes the first step's buffer the gradient itself, as in PyTorch.
            buffer = _moment(weight, "momentum_buffer")
            gradient = buffer * momentum + gradient
            weight.builder.update(buffer, gradient)
        return weight - ops.cast(lr, weight.dtype) * gradient

    return update


def adamw(lr: Tensor, weight_decay: float = _ADAMW_DECAY) -> Update:
    builder = lr.builder
    finished = builder.state("optimizer.step", (), DType.I64, lambda: np.zeros((), np.int64))
    step = finished + 1
    builder.update(finished, step)
    # This is 1 - beta ** step, without the cancellation.
    bias1, bias2 = (-ops.apply("expm1", ops.cast(step, lr.dtype) * log(beta)) for beta in (_BETA1, _BETA2))
    shared = (lr * weight_decay, lr / bias1, 1 / ops.apply("sqrt", bias2))

    def update(weight: Tensor, gradient: Tensor) -> Tensor:
        decay, step_size, unbias = (ops.cast(scalar, weight.dtype) for scalar in shared)
        first, second = _moment(weight, "exp_avg"), _moment(weight, "exp_avg_sq")
        new_first = first + (gradient - first) * (1 - _BETA1)
        new_second = second * _BETA2 + gradient * gradient * (1 - _BETA2)
        builder.update(first, new_first)
        builder.update(second, new_second)
        decayed = weight - weight * decay if weight_decay else weight
        return decayed - step_size * (new_first / (ops.apply("sqrt", new_second) * unbias + _EPSILON))

    return update


def _moment(weight: Tensor, name: str) -> Tensor:
    shape, dtype = weight.shape, weight.dtype
    zero = np.zeros((), dtype.carrier)
    return weight.builder.state(f"{weight.value.name}.{name}", shape, dtype, lambda: np.broadcast_to(zero, shape))
