"""The losses whose decompositions shard or differentiate badly."""

from __future__ import annotations

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn

_NONE, _MEAN, _SUM = range(3)
_LOWEST_LOG = -100  # Where PyTorch clamps the logarithms of binary cross-entropy


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    axes = [] if reduction == _NONE else range(losses.rank)
    return ops.mean(losses, axes) if reduction == _MEAN else ops.reduce(losses, "add", axes)


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss_forward(
    call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Results:
    """Picks by comparison and not by lookup, so the classes can be sharded and the gradient needs no scatter."""
    axis = min(x.rank - 1, 1)
    x = call.wide(x)
    target = ops.reshape(target, [1 if dim == axis else length for dim, length in enumerate(x.shape)])
    counted = ops.apply("ne", target, ignored)
    classes = ops.iota(call.builder, (x.shape[axis],), 0)
    target = ops.gather(classes, ops.where(counted, target, 0), 0)  # A lookup refuses a class that is out of range.
    weights = call.wide(counted) if weight is None else ops.where(counted, ops.gather(call.wide(weight), target, 0), 0)
    chosen = ops.apply("eq", nn.along(classes, axis, x.rank), ops.where(counted, target, -1))
    losses = -ops.reduce(ops.where(chosen, x, 0), "add", [axis], keepdims=True) * weights
    if reduction == _NONE:
        return ops.reshape(losses, call.shape), lambda: call.tensor(0)
    total, total_weight = _reduced(losses, _SUM), _reduced(weights, _SUM)
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> object:
    return nll_loss_forward(call, x, target, weight, reduction, ignored)[0]


@rule("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    x, target = call.wide(x), call.wide(target)
    yes = ops.where(x <= 0, _LOWEST_LOG, ops.apply("log", ops.where(x <= 0, 1, x)))
    no = ops.where(x >= 1, _LOWEST_LOG, ops.apply("log1p", -ops.where(x >= 1, 0, x)))
    losses = (target - 1) * no - target * ops.apply("max", yes, _LOWEST_LOG)
    return _reduced(losses if weight is None else losses * call.wide(weight), reduction)
