"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import ml_dtypes
import numpy as np

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.registry import choose, one_of, operator
from dojoc.frontend.onnx.static import known, peek
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType, Scalar
from dojort.errors import ModelError

_UNARY = """
Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p
Neg Not Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "And": "and", "Or": "or", "Xor": "xor",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
}  # fmt: skip


def _unary(fn: str) -> Callable[..., Tensor]:
    return lambda x: ops.apply(fn, x)


def _binary(fn: str, swapped: bool = False) -> Callable[..., Tensor]:
    def convert(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        b = _aligned(a, _divisor(b) if fn == "div" else b, axis)
        return ops.apply(fn, b, a) if swapped else ops.apply(fn, a, b)

    return convert


def _divisor(b: Tensor) -> Tensor:
    is_safe = b.dtype.is_float or ((values := peek(b)) is not None and values.all())
    return b if is_safe else nn.checked_divisor(b)


def _aligned(a: Tensor, b: Tensor, axis: int | None) -> Tensor:
    """Before opset 7, `axis` says where the dimensions of `b` start among those of `a`."""
    return b if axis is None else ops.reshape(b, b.shape + (1,) * (a.rank - a.axis(axis) - b.rank))


def _variadic(fn: str) -> Callable[..., Tensor]:
    return lambda first, *others: reduce(partial(ops.apply, fn), others, first)


for _name in _UNARY.split():
    operator(_name)(_unary(_name.lower()))
for _name, _fn in _BINARY.items():
    operator(_name)(_binary(_fn))
operator("BitwiseNot")(_unary("not"))
operator("Greater")(_binary("lt", swapped=True))
operator("GreaterOrEqual")(_binary("le", swapped=True))
operator("Sum")(_variadic("add"))
operator("Max")(_variadic("max"))
operator("Min")(_variadic("min"))


@operator("Mean")
def mean(*parts: Tensor) -> Tensor:
    return ops.cast(reduce(Tensor.__add__, map(nn.widen, parts)) / len(parts), parts[0].dtype)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return ops.apply("fmod" if fmod else "mod", a, _divisor(b))


@operator("Pow", fixed=(1,))
def power(x: Tensor, y: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    exponent = peek(y) if y.size == 1 and y.rank <= x.rank else None
    if exponent is not None and exponent.item() == 2:
        return x * x
    # The exponent has a type of its own, and must not be rounded to that of the base.
    common = DType.F64 if y.dtype.is_float and not x.dtype.is_float else x.dtype if x.dtype == y.dtype else x.dtype.wide
    raised = ops.cast(_aligned(x, y, axis), common) if exponent is None else exponent.item()
    return ops.cast(ops.apply("pow", ops.cast(x, common), raised), x.dtype)


@operator("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return ops.apply(choose("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), x, y)


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return ops.apply("ne", x, x)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return ops.apply("eq", ops.apply("abs", x), np.inf)
    if detect_negative or detect_positive:
        return ops.apply("eq", x, np.inf if detect_positive else -np.inf)
    return ops.full(x.builder, x.shape, False, DType.BOOL)


@operator("Where", fixed=(1, 2))
def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return ops.where(condition, then, otherwise)


@operator("Clip", fixed=(1, 2))
def clip(x: Tensor, min: Tensor | Scalar | None = None, max: Tensor | Scalar | None = None) -> Tensor:
    x = x if min is None else ops.where(x < min, min, x)
    return x if max is None else ops.where(x > max, max, x)


@operator("Cast", note="Not to or from strings")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, dtype_of(to), saturate, round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, like.dtype, saturate, round_mode)


def _converted(x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    """Integers of under 8 bits take the nearest value, and at a tie the one farther from zero, as in ONNX Runtime."""
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 8:
        x = nn.widen(x)
        nearest = ops.apply("round", x)
        is_tie = ops.apply("eq", ops.apply("abs", x - nearest), 0.5)
        x = ops.cast(ops.where(is_tie, x + ops.apply("sign", x) * 0.5, nearest), DType.I32)
    return rounded(x, dtype, saturate, round_mode)


def rounded(x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """A cast, with ONNX's rules for the 8-bit floats."""
    if x.dtype == dtype or not (dtype.is_float and dtype.bits == 8):
        return ops.cast(x, dtype)
    x = nn.widen(x) if x.dtype.is_float else ops.cast(x, DType.F32)
    limits = ml_dtypes.finfo(dtype.numpy)
    if dtype is DType.F8_E8M0:
        return _power_of_two(x, float(limits.min), float(limits.max) if saturate else None, round_mode)
    return ops.cast(clip(x, float(limits.min), float(limits.max)) if saturate else x, dtype)


def _power_of_two(x: Tensor, lowest: float, highest: float | None, round_mode: str) -> Tensor:
    one_of("round_mode", round_mode, "up", "down", "nearest")
    x = clip(ops.cast(ops.apply("abs", x), DType.F64), lowest, highest)
    # Three quarters of x round to a power of two that is at most one step from the one below x.
    near = ops.cast(ops.cast(clip(x * 0.75, lowest), DType.F8_E8M0), DType.F64)
    below = ops.where(near > x, near / 2, ops.where(near * 2 <= x, near * 2, near))
    if round_mode != "down":
        below = ops.where(x > below if round_mode == "up" else x >= below * 1.5, below * 2, below)
    return ops.cast(below, DType.F8_E8M0)


@operator("BitCast", note="Floats only if constant")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.bits != x.dtype.bits:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if x.dtype == dtype or not (dtype.is_float or x.dtype.is_float):
        return ops.cast(x, dtype)
    if not x.is_constant:
        raise ModelError("reading the bits of a float, or making one from bits, is supported only for constants")
    return x.builder.constant(known(x).astype(x.dtype.numpy).view(dtype.numpy))
