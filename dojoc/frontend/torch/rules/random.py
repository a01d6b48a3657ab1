"""Random numbers. They follow PyTorch's distributions, but not its sequence."""

from __future__ import annotations

from collections.abc import Sequence
from math import pi
from typing import Any

from dojoc.frontend.torch.registry import Call, Operand, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType

_SIGNIFICAND_BITS = {DType.BF16: 8, DType.F16: 11}
_UNIFORM_BITS = 24


def _draw(call: Call, shape: Sequence[int] | None = None) -> Tensor:
    return ops.uniform(call.context.random_key(), call.shape if shape is None else shape)


@rule("rand", "rand.generator", "rand_like")
def rand(call: Call, *_: Any) -> Tensor:
    if call.dtype in _SIGNIFICAND_BITS:  # Rounding to nearest could reach 1.
        levels = 2 ** _SIGNIFICAND_BITS[call.dtype]
        return ops.apply("floor", _draw(call) * levels) / levels
    return _draw(call)


@rule("uniform")
def uniform(call: Call, _like: Tensor, low: float, high: float) -> Tensor:
    return call.wide(rand(call)) * (high - low) + low


@rule("randn", "randn.generator", "randn_like")
def randn(call: Call, *_: Any) -> Tensor:
    """The Box-Muller transform."""
    return ops.apply("sqrt", ops.apply("log", 1 - _draw(call)) * -2) * ops.apply("cos", _draw(call) * (2 * pi))


@rule("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", "normal.float_float")
def normal(call: Call, mean: Operand, deviation: Operand, _shape: object = None) -> Tensor:
    sample = call.wide(randn(call)) * call.wide(deviation) + call.wide(mean)
    return ops.detach(sample)  # PyTorch gives the parameters no gradient.


@rule("normal_functional")
def normal_like(call: Call, _like: Tensor, mean: float, deviation: float) -> Tensor:
    return normal(call, mean, deviation)


@rule("exponential")
def exponential(call: Call, _like: Tensor, rate: float) -> Tensor:
    return ops.apply("log", _draw(call) * (1 - 2.0**-23) + 2.0**-25) / -rate  # Never zero or infinite


@rule("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(call: Call, x: Tensor, probability: Operand | None = None) -> Tensor:
    return _draw(call) < call.tensor(x if probability is None else probability, DType.F32)


@rule("randint.low", "randint.low_generator")
def randint(call: Call, low: int, high: int, _shape: object = None) -> Tensor:
    upper, lower = (ops.cast(_draw(call) * 2**_UNIFORM_BITS, DType.I64) for _ in range(2))
    return (upper * 2**_UNIFORM_BITS + lower) % (high - low) + low if high - low <= 2**40 else NotImplemented


@rule("randint", "randint.generator")
def randint_from_zero(call: Call, high: int, _shape: object) -> Tensor:
    return randint(call, 0, high)


@rule("randint_like", "randint_like.low_dtype")
def randint_like(call: Call, _like: Tensor, *bounds: int) -> Tensor:
    return randint(call, *(0, *bounds)[-2:])


@rule("randperm", "randperm.generator")
def randperm(call: Call, _length: int) -> Tensor:
    return ops.argsort(_draw(call), 0)


@rule("rrelu_with_noise_functional")
def rrelu(call: Call, x: Tensor, noise: Tensor, low: float, high: float, training: bool, _generator: object) -> Results:
    slopes = ops.where(x > 0, 1, call.tensor(uniform(call, x, low, high) if training else (low + high) / 2))
    return x * slopes, slopes if training else noise


def drop(call: Call, x: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """`x` after dropout, and which elements were kept."""
    kept = _draw(call, x.shape) >= probability
    return ops.where(kept, x * (1 / (1 - probability) if probability < 1 else 0), 0), kept


@rule("native_dropout")
def native_dropout(call: Call, x: Tensor, probability: float, train: bool | None) -> Results:
    if train is False or probability == 0:
        return x, lambda: ops.full(call.builder, x.shape, True, DType.BOOL)
    return drop(call, x, probability)


@rule("dropout")
def dropout(call: Call, x: Tensor, probability: float, train: bool) -> Tensor:
    return drop(call, x, probability)[0] if train and probability else x
