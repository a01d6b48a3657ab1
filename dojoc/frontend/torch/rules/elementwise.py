"""Arithmetic, comparisons and logic, with PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, log

import torch

from dojoc.frontend.torch.registry import Call, Operand, rule
from dojoc.frontend.torch.tensors import ir_dtype, torch_dtype
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType, Scalar, convert

_SAME_NAME = "abs acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 log log1p neg sigmoid sin sinh sqrt"
_FUNCTIONS = {name: name for name in [*_SAME_NAME.split(), "tan", "tanh", "sign"]} | {
    "sgn": "sign",
    "mul.*": "mul",
    "div.Tensor": "div",
    "div.Scalar": "div",
    "true_divide.*": "div",
    "fmod.*": "fmod",
    "remainder.*": "mod",
    "maximum": "max",
    "minimum": "min",
    "bitwise_and.*": "and",
    "bitwise_or.*": "or",
    "bitwise_xor.*": "xor",
    "bitwise_not": "not",
    "bitwise_left_shift.*": "shl",
    "bitwise_right_shift.*": "shr",
    "__lshift__.*": "shl",
    "__rshift__.*": "shr",
}


def _promoted(call: Call, x: Operand) -> Operand:
    """Numbers stay numbers, which keeps them exact beside narrow floats."""
    return call.tensor(x) if isinstance(x, Tensor) else x


def function(fn: str, call: Call, *operands: Operand) -> Tensor:
    return call.builder.apply(fn, *(_promoted(call, x) for x in operands), dtype=call.dtype)


for _name, _fn in _FUNCTIONS.items():
    rule(_name)(partial(function, _fn))


def _scaled_sum(fn: str, call: Call, x: Operand, y: Operand, alpha: Scalar = 1) -> Tensor:
    return function(fn, call, x, y) if alpha == 1 else ops.apply(fn, call.wide(x), call.wide(y) * alpha)


rule("add.Tensor", "add.Scalar")(partial(_scaled_sum, "add"))
rule("sub.Tensor", "sub.Scalar")(partial(_scaled_sum, "sub"))


@rule("rsub.Tensor", "rsub.Scalar")
def rsub(call: Call, x: Tensor, y: Operand, alpha: Scalar = 1) -> Tensor:
    return _scaled_sum("sub", call, y, x, alpha)


@rule("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "floor_divide.Scalar")
def divide(call: Call, x: Operand, y: Operand, *, rounding_mode: str | None = "floor") -> Tensor:
    x, y = call.wide(x), call.wide(y)
    if rounding_mode == "floor":  # floor(x / y) would round 1 // 0.1 up to 10.
        quotient = (x - x % y) / y
        if call.dtype.is_float:
            return ops.where(ops.apply("eq", y, 0), x / y, ops.apply("round", quotient))
        return quotient
    return ops.apply("trunc", x / y) if rounding_mode and call.dtype.is_float else x / y


def _rounding(fn: str, call: Call, x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.dtype.is_float:
        return x
    return ops.apply(fn, call.wide(x) * 10.0**decimals) / 10.0**decimals if decimals else ops.apply(fn, x)


for _name in ("floor", "ceil", "round", "trunc"):
    rule(f"{_name}.*")(partial(_rounding, _name))


@rule("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def power(call: Call, x: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
        return function("pow", call, x, exponent)
    if exponent == 0:
        return call.full(1)
    x = call.wide(x)
    result = ops.apply("sqrt", x) if abs(exponent) == 0.5 else x
    for _ in range(int(abs(exponent)) - 1):
        result = result * x
    return 1 / result if exponent < 0 else result


_COMPOSITES: dict[str, Callable[[Tensor], Tensor]] = {
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.apply("sqrt", x),
    "square": lambda x: x * x,
    "log2": lambda x: ops.apply("log", x) / log(2),
    "log10": lambda x: ops.apply("log", x) / log(10),
    "exp2": lambda x: ops.apply("pow", 2, x),
    "erfc": lambda x: 1 - ops.apply("erf", x),
}


def _composite(formula: Callable[[Tensor], Tensor], call: Call, x: Tensor) -> Tensor:
    return formula(call.wide(x))


for _name, _formula in _COMPOSITES.items():
    rule(_name)(partial(_composite, _formula))


def _ignoring_nan(fn: str, call: Call, x: Tensor, y: Tensor) -> Tensor:
    x, y = call.tensor(x), call.tensor(y)
    return ops.where(ops.apply("ne", y, y) | (x >= y if fn == "max" else x <= y), x, y)


rule("fmax")(partial(_ignoring_nan, "max"))
rule("fmin")(partial(_ignoring_nan, "min"))


@rule("prims.fma")
def multiply_add(call: Call, x: Operand, y: Operand, z: Operand) -> Tensor:
    return call.wide(x) * call.wide(y) + call.wide(z)


@rule("hypot")
def hypot(call: Call, x: Tensor, y: Tensor) -> Tensor:
    x, y = call.wide(x), call.wide(y)
    scale = ops.detach(ops.apply("max", ops.apply("abs", x), ops.apply("abs", y)))
    scale = ops.where((scale > 0) & (scale < inf), scale, 1)
    x, y = x / scale, y / scale
    return ops.apply("sqrt", x * x + y * y) * scale


def compare(fn: str, call: Call, x: Operand, y: Operand) -> Tensor:
    def like(operand: Operand) -> torch.Tensor | Scalar:  # Promotion looks at types, and at which operands are 0-d.
        if isinstance(operand, Tensor):
            return torch.empty((0,) * min(operand.rank, 1), dtype=torch_dtype(operand.dtype), device="meta")
        return operand

    dtype = ir_dtype(torch.result_type(like(x), like(y)))
    x, y = (ops.cast(z, dtype) if isinstance(z, Tensor) else convert(z, dtype).item() for z in (x, y))
    return ops.apply({"gt": "lt", "ge": "le"}[fn], y, x) if fn in ("gt", "ge") else ops.apply(fn, x, y)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(compare, _name))
for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(partial(function, _name))


@rule("isnan")
def isnan(call: Call, x: Tensor) -> Tensor:
    return ops.apply("ne", x, x)


@rule("isinf")
def isinf(call: Call, x: Tensor) -> Tensor:
    return ops.apply("eq", ops.apply("abs", x), inf) if x.dtype.is_float else call.full(False)


@rule("signbit", "prims.signbit")
def signbit(call: Call, x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


@rule("copysign.Tensor", "copysign.Scalar")
def copysign(call: Call, x: Tensor, sign: Operand) -> Tensor:
    size = ops.apply("abs", call.tensor(x))
    return ops.where(signbit(call, call.tensor(sign)), -size, size)


@rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther", "prims.where")
def where(call: Call, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return ops.where(ops.cast(condition, DType.BOOL), _promoted(call, x), _promoted(call, y), call.dtype)


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(call, mask, value, x)


@rule("clamp", "clamp.Tensor", "clamp_min.*")
def clamp(call: Call, x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    """Unlike with `maximum`, a value that equals its bound keeps the whole gradient."""
    x = call.tensor(x)
    if low is not None:
        x = ops.where(x < (low := _promoted(call, low)), low, x)
    if high is not None:
        x = ops.where(x > (high := _promoted(call, high)), high, x)
    return x


@rule("clamp_max.*")
def clamp_max(call: Call, x: Tensor, high: Operand) -> Tensor:
    return clamp(call, x, None, high)


def _triangle(upper: bool, call: Call, x: Tensor, diagonal: int) -> Tensor:
    above = ops.iota(call.builder, (1, x.shape[-1]), 1) - ops.iota(call.builder, (x.shape[-2], 1), 0)
    return ops.where(above >= diagonal if upper else above <= diagonal, x, 0)


rule("triu")(partial(_triangle, True))
rule("tril")(partial(_triangle, False))
