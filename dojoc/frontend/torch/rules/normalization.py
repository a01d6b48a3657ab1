"""Layer, RMS, group and batch norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, per_channel: bool = False) -> Tensor:
    for fn, parameter in (("mul", weight), ("add", bias)):
        if parameter is not None:
            x = ops.apply(fn, x, ops.cast(nn.along(parameter, 1, x.rank) if per_channel else parameter, x.dtype))
    return x


@rule("native_layer_norm")
def layer_norm(
    call: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
    y, centre, variance = nn.normalize(nn.widen(x), range(-len(shape), 0), epsilon)
    return _affine(y, weight, bias), centre, lambda: nn.inverse_deviation(variance, epsilon)


@rule("rms_norm")
def rms_norm(call: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = float(np.finfo(x.dtype.carrier).eps) if epsilon is None else epsilon
    return _affine(nn.rms_normalize(nn.widen(x), range(-len(shape), 0), epsilon), weight, None)


@rule("_weight_norm_interface")
def weight_norm(call: Call, direction: Tensor, length: Tensor, axis: int) -> Results:
    direction = nn.widen(direction)
    others = [dim for dim in range(direction.rank) if dim != direction.axis(axis)]
    norm = ops.apply("sqrt", ops.reduce(direction * direction, "add", others, keepdims=True))
    return direction * (nn.widen(length) / norm), norm


@rule("native_group_norm")
def group_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _batch: int,
    _channels: int,
    _area: int,
    groups: int,
    epsilon: float,
) -> Results:
    y, centre, variance = nn.group_normalize(nn.widen(x), groups, epsilon)
    return _affine(y, weight, bias, per_channel=True), centre, lambda: nn.inverse_deviation(variance, epsilon)


@rule("_native_batch_norm_legit_functional", "native_batch_norm")
def batch_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Results:
    """The result, the mean and inverse deviation that the backward pass takes, and the new running statistics."""
    x = nn.widen(x)
    if training:
        scale, shift = (each and nn.along(each, 1, x.rank) for each in (weight, bias))
        y, centre, variance = nn.batch_normalize(x, [0, *range(2, x.rank)], scale, shift, epsilon)
        count = x.size // x.shape[1]
        running_mean = running_mean and _blend(running_mean, centre, momentum)
        running_variance = running_variance and _blend(running_variance, variance * count / (count - 1), momentum)
    else:
        assert running_mean and running_variance
        centre, variance = (nn.along(statistic, 1, x.rank) for statistic in (running_mean, running_variance))
        y = _affine(nn.standardize(x, centre, variance, epsilon), weight, bias, per_channel=True)

    def saved(position: int, statistic: Tensor) -> Tensor:  # In eval mode, the CPU saves empty tensors.
        return ops.slice_axis(ops.reshape(statistic, (statistic.size,)), 0, 0, call.traced[position].numel())

    return (
        y,
        lambda: saved(1, centre),
        lambda: saved(2, nn.inverse_deviation(variance, epsilon)),
        running_mean,
        running_variance,
    )


def _blend(running: Tensor, latest: Tensor, momentum: float) -> Tensor:
    latest = ops.cast(ops.reshape(ops.detach(latest), running.shape), running.dtype.wide)
    return nn.widen(running) * (1 - momentum) + latest * momentum


@rule("_native_batch_norm_legit_no_training")
def batch_norm_eval(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> Results:
    return batch_norm(call, x, weight, bias, mean, variance, False, momentum, epsilon)


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, training: bool, momentum: float, epsilon: float
) -> Results:
    return batch_norm(call, x, weight, bias, None, None, training, momentum, epsilon)
