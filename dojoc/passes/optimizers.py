"""The update rules of `torch.optim`, whose moments become state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import log
from operator import add

import numpy as np

from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.recipes import Adam, Rule, Sgd
from dojort.dtypes import Array, DType

# By a moment's name, how to read what it starts from, unless that is zero
Resumed = Callable[[str], Callable[[], Array] | None]

_CLIP_EPSILON = 1e-6  # That of torch.nn.utils.clip_grad_norm_


class Optimizer:
    """What the weights of one rule share is computed once, at the start."""

    def __init__(self, lr: Tensor, rules: Sequence[Rule], steps_taken: int) -> None:
        self._lr, self._steps_taken = lr, steps_taken
        counts = any(isinstance(rule, Adam) or (rule.momentum and rule.dampening) for rule in rules)
        self._step = self._counted_step() if counts else None
        self._scalars = {rule: self._shared(rule) for rule in dict.fromkeys(rules)}

    def updated(self, weight: Tensor, gradient: Tensor, rule: Rule, resumed: Resumed) -> Tensor:
        scalars = [ops.cast(scalar, weight.dtype) for scalar in self._scalars[rule]]
        gradient = -gradient if rule.maximize else gradient
        if rule.weight_decay and not (isinstance(rule, Adam) and rule.decoupled_weight_decay):
            gradient = gradient + weight * rule.weight_decay
        if isinstance(rule, Sgd):
            return _sgd(weight, gradient, rule, resumed, *scalars)
        return _adam(weight, gradient, rule, resumed, *scalars)

    def _counted_step(self) -> Tensor:
        builder, taken = self._lr.builder, np.asarray(self._steps_taken, np.int64)
        finished = builder.state("optimizer.step", (), DType.I64, lambda: taken)
        step = finished + 1
        builder.update(finished, step)
        return ops.cast(step, self._lr.dtype)

    def _shared(self, rule: Rule) -> list[Tensor]:
        lr, step = self._lr if rule.lr_scale == 1 else self._lr * rule.lr_scale, self._step
        if isinstance(rule, Sgd):  # The first gradient is not dampened.
            return [lr, 1 - ops.cast(step > 1, lr.dtype) * rule.dampening] if step and rule.dampening else [lr]
        assert step
        # This is 1 - beta ** step, without the cancellation.
        one = ops.full(lr.builder, (), 1, lr.dtype)
        bias1, bias2 = (-ops.apply("expm1", step * log(beta)) if beta else one for beta in rule.betas)
        return [lr * rule.weight_decay, lr / bias1, 1 / ops.apply("sqrt", bias2)]


def clipping_factor(gradients: Sequence[Tensor], max_norm: float, dtype: DType) -> Tensor:
    """What scales the gradients so that the norm of them all is at most `max_norm`."""
    squares = [ops.cast(ops.reduce(each * each, "add", range(each.rank)), dtype) for each in gradients]
    return ops.apply("min", max_norm / (ops.apply("sqrt", reduce(add, squares)) + _CLIP_EPSILON), 1)


def _sgd(
    weight: Tensor, gradient: Tensor, rule: Sgd, resumed: Resumed, lr: Tensor, undampened: Tensor | None = None
) -> Tensor:
    if rule.momentum:
        # Starting from zero makes the first step's buffer the gradient itself, as in PyTorch.
        buffer = _moment(weight, "momentum_buffer", resumed)
        new = buffer * rule.momentum + (gradient if undampened is None else gradient * undampened)
        weight.builder.update(buffer, new)
        gradient = gradient + new * rule.momentum if rule.nesterov else new
    return weight - lr * gradient


def _adam(
    weight: Tensor, gradient: Tensor, rule: Adam, resumed: Resumed, decay: Tensor, step_size: Tensor, unbias: Tensor
) -> Tensor:
    builder, (beta1, beta2) = weight.builder, rule.betas
    first, second = _moment(weight, "exp_avg", resumed), _moment(weight, "exp_avg_sq", resumed)
    new_first = first + (gradient - first) * (1 - beta1)
    new_second = second * beta2 + gradient * gradient * (1 - beta2)
    builder.update(first, new_first)
    builder.update(second, new_second)
    if rule.amsgrad:
        largest = _moment(weight, "max_exp_avg_sq", resumed)
        new_second = ops.apply("max", largest, new_second)
        builder.update(largest, new_second)
    decayed = weight - weight * decay if rule.weight_decay and rule.decoupled_weight_decay else weight
    return decayed - step_size * (new_first / (ops.apply("sqrt", new_second) * unbias + rule.eps))


def _moment(weight: Tensor, name: str, resumed: Resumed) -> Tensor:
    shape, dtype = weight.shape, weight.dtype
    zero = np.zeros((), dtype.carrier)
    read = resumed(name) or (lambda: np.broadcast_to(zero, shape))
    return weight.builder.state(f"{weight.value.name}.{name}", shape, dtype, read)
