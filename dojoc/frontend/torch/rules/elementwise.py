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
from dojoc.ir.ops import nn
from dojort.dtypes import DType, Scalar, convert

_SAME_NAME = "abs acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 log log1p neg sigmoid sin sinh sqrt"
_FUNCTIONS = {name: name for name in [*_SAME_NAME.split(), "tan", "tanh"]} | {
    "mul.*": "mul",
    "div.Tensor": "div",
    "div.Scalar": "div",
    "true_divide.*": "div",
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
    by_number = not isinstance(y, Tensor) or y.size == 1
    y = _divisor(call, y)
    x, y = call.wide(_promoted(call, x)), call.wide(y if by_number else _promoted(call, y))
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    if rounding_mode and call.dtype.is_float:  # Between narrow tensors, PyTorch rounds the quotient first.
        return ops.apply("trunc", x / y if by_number else call.tensor(x / y))
    return x / y


def _divisor(call: Call, y: Operand) -> Operand:
    is_safe = call.dtype.is_float or not (isinstance(y, Tensor) or convert(y, call.dtype) == 0)
    return y if is_safe else nn.checked_divisor(call.tensor(y))


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """The quotient toward zero, less one where that rounded up. No step can overflow."""
    rest = ops.apply("fmod", x, y)
    rounded_up = ops.cast(ops.apply("ne", rest, 0) & ops.apply("ne", rest < 0, y < 0), x.dtype)
    if not x.dtype.is_float:
        return x / y - rounded_up
    whole = ops.apply("round", (x - rest) / y) - rounded_up  # floor(x / y) would round 1 // 0.1 up to 10.
    return ops.where(ops.apply("eq", y, 0), x / y, ops.where(ops.apply("eq", whole, 0), ops.detach(x / y) * 0, whole))


def _remainder(fn: str, call: Call, x: Operand, y: Operand) -> Tensor:
    """Numbers are rounded to the result's type first, which can change it wholly."""
    operands = x, _divisor(call, y)
    return function(fn, call, *(z if isinstance(z, Tensor) else convert(z, call.dtype).item() for z in operands))


rule("fmod.*")(partial(_remainder, "fmod"))
rule("remainder.*")(partial(_remainder, "mod"))


@rule("sign", "sgn")
def sign(call: Call, x: Tensor) -> Tensor:
    if x.dtype.is_float:  # That of NaN is 0.
        return ops.where(ops.apply("eq", x, x), ops.apply("sign", x), 0)
    return x if x.dtype is DType.BOOL else ops.apply("sign", x)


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


def _clamp(op: Callable[..., torch.Tensor], call: Call, x: Tensor, bounds: dict[str, Operand | None]) -> Tensor:
    x, given = call.tensor(x), {side: bound for side, bound in bounds.items() if bound is not None}
    for side, bound in given.items():
        share = _share_at_bound(op, given, side) if call.context.for_training and call.dtype.is_float else 1
        bound = _promoted(call, bound)
        if share == 0.5:
            x = ops.apply("max" if side == "min" else "min", x, bound)
            continue
        is_beyond = ops.apply("lt" if share else "le", *((x, bound) if side == "min" else (bound, x)))
        if call.dtype.is_float and (isinstance(bound, Tensor) or bound != bound):
            is_beyond = is_beyond | isnan(call, call.tensor(bound))
        x = ops.where(is_beyond, bound, x)
    return x


def _share_at_bound(op: Callable[..., torch.Tensor], bounds: dict[str, Operand], side: str) -> float:
    """How much of its gradient a value keeps that equals a bound. PyTorch's releases differ, so this one is asked."""
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        limits = {"min": 1.0, "max": 2.0}
        x = torch.tensor([limits[side]], requires_grad=True)
        like = {s: torch.tensor([limits[s]]) if isinstance(b, Tensor) else limits[s] for s, b in bounds.items()}
        return torch.autograd.grad(op(x, **like), x)[0].item()


@rule("clamp", "clamp.Tensor")
def clamp(call: Call, x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    return _clamp(torch.clamp, call, x, {"min": low, "max": high})


@rule("clamp_min.*")
def clamp_min(call: Call, x: Tensor, low: Operand) -> Tensor:
    return _clamp(torch.clamp_min, call, x, {"min": low})


@rule("clamp_max.*")
def clamp_max(call: Call, x: Tensor, high: Operand) -> Tensor:
    return _clamp(torch.clamp_max, call, x, {"max": high})


def _triangle(upper: bool, call: Call, x: Tensor, diagonal: int) -> Tensor:
    above = ops.iota(call.builder, (1, x.shape[-1]), 1) - ops.iota(call.builder, (x.shape[-2], 1), 0)
    return ops.where(above >= diagonal if upper else above <= diagonal, x, 0)


rule("triu")(partial(_triangle, True))
rule("tril")(partial(_triangle, False))
