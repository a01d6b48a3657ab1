"""Normalisation by mean and variance."""

from __future__ import annotations

from collections.abc import Sequence

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast, detach
from dojoc.ir.ops.movement import reshape
from dojoc.ir.ops.nn.common import widen
from dojoc.ir.ops.reduction import mean


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in the wide type and with `axes` kept."""
    x = widen(x)
    centre = mean(x, axes, keepdims=True)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes, keepdims=True)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return 1 / apply("sqrt", widen(variance) + epsilon)


def standardize(x: Tensor, centre: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """`(x - centre) / sqrt(variance + epsilon)`, computed wide and rounded to the type of `x`."""
    wide = x.dtype.wide
    return cast((widen(x) - cast(centre, wide)) * cast(inverse_deviation(variance, epsilon), wide), x.dtype)


def normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` standardized over `axes`, then its `moments`. Layer and instance norm differ only in `axes`."""
    centre, variance = moments(x, axes)
    return standardize(x, centre, variance, epsilon), centre, variance


def batch_normalize(
    x: Tensor, axes: Sequence[int], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`normalize`, then a `scale` and a `bias` that are constant along `axes`.

    It is spelled so that its gradient takes only two sums over x's size: of the incoming gradient, and of that times
    the deviation. The variance is least at the mean, so no gradient passes between them, and what the result passes
    to the mean goes through the shift, by a term whose value is zero.
    """
    wide = widen(x)
    centre = mean(wide, axes, keepdims=True)
    deviation = wide - detach(centre)
    variance = mean(deviation * deviation, axes, keepdims=True)
    gain = inverse_deviation(variance, epsilon)
    gain = gain if scale is None else gain * cast(scale, wide.dtype)
    shift = (detach(centre) - centre) * detach(gain)
    shift = shift if bias is None else shift + cast(bias, wide.dtype)
    return cast(deviation * gain + shift, x.dtype), centre, variance


def group_normalize(x: Tensor, groups: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`normalize` within each group of channels. The moments are (batch, groups)."""
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y, centre, variance = normalize(grouped, range(2, grouped.rank), epsilon)
    return reshape(y, x.shape), reshape(centre, grouped.shape[:2]), reshape(variance, grouped.shape[:2])


def rms_normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    wide = widen(x)
    return cast(wide * inverse_deviation(mean(wide * wide, axes, keepdims=True), epsilon), x.dtype)
