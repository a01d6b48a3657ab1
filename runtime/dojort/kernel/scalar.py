"""The elementwise functions of the vector unit: their NumPy meaning, result type and cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from dojort import cfloat
from dojort.dtypes import Array, DType


@dataclass(frozen=True)
class ScalarFunction:
    """Arguments share one type, which is also the result's unless `result` says otherwise."""

    arity: int
    apply: Callable[..., Array]
    issues: int = 1  # Vector instructions per lane. No vendor publishes these: they are typical polynomial lengths.
    result: DType | None = None


_ONE = np.ones((), np.float32)  # A Python number would be converted at every call.


def _divide(a: Array, b: Array) -> Array:
    """Integers divide toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _maximum(a: Array, b: Array, out: Array | None = None) -> Array:
    """Against one number, as in ReLU, NumPy clips three times as fast."""
    return a.clip(b, np.inf, out) if _is_bound(a, b) else np.maximum(a, b, out=out)


def _minimum(a: Array, b: Array, out: Array | None = None) -> Array:
    return a.clip(-np.inf, b, out) if _is_bound(a, b) else np.minimum(a, b, out=out)


def _is_bound(a: Array, b: Array) -> bool:
    return b.size == 1 < a.size and a.dtype.kind == "f"


def _sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with fewer fresh arrays."""
    total = np.asarray(np.negative(x))
    return np.reciprocal(np.add(np.exp(total, total), _ONE, total), total)


# erf(x) = tanh(x * P(x^2)) on [-4, 4]: a minimax fit, highest power first, with a relative error of 2e-7 in float32
_ERF = (
    5.41964937e-9,
    2.76222714e-8,
    -4.79499639e-6,
    8.45980753e-5,
    -6.14840876e-4,
    -1.9528618e-4,
    0.102769864,
    1.12837925,
)
_ERF_CHUNK = 2**16  # Elements. Its many passes then stay in the host's cache.


def _erf(x: Array) -> Array:
    """SciPy's takes several times as long, which would make GELU the executor's slowest part."""
    if x.dtype != np.float32:
        from scipy.special import erf

        return erf(x)
    result = np.empty_like(x)
    flags, access = ["external_loop", "buffered", "zerosize_ok"], [["readonly"], ["writeonly"]]
    with np.nditer([x, result], flags, access, buffersize=_ERF_CHUNK) as chunks:  # type: ignore[arg-type]
        for chunk, total in chunks:
            clipped = chunk.clip(-4, 4)
            square = np.square(clipped)
            np.multiply(square, _ERF[0], out=total)
            for coefficient in _ERF[1:-1]:
                total += coefficient
                total *= square
            total += _ERF[-1]
            total *= clipped
            np.tanh(total, out=total)
    return result


def _mix(bits: Array) -> Array:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _uniform(key: Array, counter: Array) -> Array:
    """In [0, 1), and a function of its arguments alone, so no layout or recomputation changes it."""
    bits = _mix(_mix(key.astype(np.uint64)) + (counter.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)


def _cfloat8(fmt: str) -> dict[str, ScalarFunction]:
    """A bias from a tensor's largest magnitude, codes from (values, bias), and values from (codes, bias)."""

    def valid(bias: Array) -> Array:  # Padding lanes hold anything.
        return bias.astype(np.int32).clip(0, cfloat.MAX_BIAS)

    return {
        f"bias_{fmt}": ScalarFunction(1, lambda maximum: cfloat.fitting_bias(maximum, fmt), 4, DType.U8),
        f"encode_{fmt}": ScalarFunction(2, lambda x, bias: cfloat.encode(x, fmt, valid(bias)), 1, DType.U8),
        # The matrix unit reads codes directly.
        f"decode_{fmt}": ScalarFunction(2, lambda codes, bias: cfloat.decode(codes, fmt, valid(bias)), 0, DType.BF16),
    }


OCP_FORMATS = {"e4m3": DType.F8_E4M3, "e5m2": DType.F8_E5M2}
_MOST_SHIFT = 100  # Scaled by 2 to this power, or its inverse, every code is still a normal bfloat16.


def _ocp_float8(fmt: str) -> dict[str, ScalarFunction]:
    """Likewise. Here the bias stands for a scale: values are multiplied by 2^(bias - 128) before they are rounded."""
    dtype = OCP_FORMATS[fmt]

    def scale(bias: Array) -> Array:
        return np.exp2(bias.astype(np.float32).clip(128 - _MOST_SHIFT, 128 + _MOST_SHIFT) - 128)

    def fitting_bias(maximum: Array) -> Array:
        shift = np.floor(np.log2(dtype.largest / maximum.astype(np.float64)))
        return 128 + np.nan_to_num(shift).clip(-_MOST_SHIFT, _MOST_SHIFT)

    def encode(x: Array, bias: Array) -> Array:
        return np.asarray((x * scale(bias)).clip(-dtype.largest, dtype.largest)).astype(dtype.numpy).view(np.uint8)

    return {
        f"bias_{fmt}": ScalarFunction(1, fitting_bias, 4, DType.U8),
        f"encode_{fmt}": ScalarFunction(2, encode, 2, DType.U8),
        # A power of two commutes with the sum, so the matrix unit applies it to the exponents of its results.
        f"decode_{fmt}": ScalarFunction(2, lambda codes, bias: _values(dtype)[codes] / scale(bias), 0, DType.BF16),
    }


@cache
def _values(dtype: DType) -> Array:
    """Of each of its codes."""
    return np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(dtype.carrier)


FLOAT8_FUNCTIONS = {**_cfloat8("1_4_3"), **_cfloat8("1_5_2"), **_ocp_float8("e4m3"), **_ocp_float8("e5m2")}

PACKED_TYPES = (DType.I2, DType.U2, DType.I4, DType.U4, DType.F4_E2M1)


def _unpacking(dtype: DType) -> ScalarFunction:
    """A code from (byte, its place there, counted from the lowest bits): one extraction of a bit field."""

    def unpack(byte: Array, place: Array) -> Array:
        if dtype.is_float:
            return _values(dtype)[(byte >> place * dtype.bits) & (2**dtype.bits - 1)]
        highest = np.asarray(byte << (8 - dtype.bits - place * dtype.bits))
        return (highest.view(np.int8) if dtype.lowest else highest) >> (8 - dtype.bits)

    return ScalarFunction(2, unpack, result=DType.F32 if dtype.is_float else DType.I8)


def _reinterpreting(source: str, target: str, result: DType) -> ScalarFunction:
    return ScalarFunction(1, lambda x: x.astype(source, copy=False).view(target), result=result)


# A float's bits as a signed integer, and back. The name fixes the format, whatever type a pass stores the float in.
BIT_FUNCTIONS = {
    name: function
    for number, bits in ((DType.F16, DType.I16), (DType.F32, DType.I32), (DType.F64, DType.I64))
    for name, function in (
        (f"bits_of_{number}", _reinterpreting(number.value, bits.value, bits)),
        (f"{number}_of_bits", _reinterpreting(bits.value, number.value, number)),
    )
}

FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction(2, np.add),
    "sub": ScalarFunction(2, np.subtract),
    "mul": ScalarFunction(2, np.multiply),
    "div": ScalarFunction(2, _divide, 4),
    "fmod": ScalarFunction(2, np.fmod, 6),  # Sign of the dividend
    "mod": ScalarFunction(2, np.mod, 6),  # Sign of the divisor
    "pow": ScalarFunction(2, _power, 12),
    "max": ScalarFunction(2, _maximum),
    "min": ScalarFunction(2, _minimum),
    "neg": ScalarFunction(1, np.negative),
    "abs": ScalarFunction(1, np.abs),
    "sign": ScalarFunction(1, np.sign),
    "floor": ScalarFunction(1, np.floor),
    "ceil": ScalarFunction(1, np.ceil),
    "round": ScalarFunction(1, np.rint),
    "trunc": ScalarFunction(1, np.trunc),
    "sqrt": ScalarFunction(1, np.sqrt, 4),
    "exp": ScalarFunction(1, np.exp, 5),
    "expm1": ScalarFunction(1, np.expm1, 6),
    "log": ScalarFunction(1, np.log, 6),
    "log1p": ScalarFunction(1, np.log1p, 7),
    "sigmoid": ScalarFunction(1, _sigmoid, 8),
    "tanh": ScalarFunction(1, np.tanh, 8),
    "erf": ScalarFunction(1, _erf, 8),
    "sin": ScalarFunction(1, np.sin, 8),
    "cos": ScalarFunction(1, np.cos, 8),
    "tan": ScalarFunction(1, np.tan, 12),
    "asin": ScalarFunction(1, np.arcsin, 12),
    "acos": ScalarFunction(1, np.arccos, 12),
    "atan": ScalarFunction(1, np.arctan, 12),
    "atan2": ScalarFunction(2, np.arctan2, 16),
    "sinh": ScalarFunction(1, np.sinh, 12),
    "cosh": ScalarFunction(1, np.cosh, 12),
    "asinh": ScalarFunction(1, np.arcsinh, 12),
    "acosh": ScalarFunction(1, np.arccosh, 12),
    "atanh": ScalarFunction(1, np.arctanh, 12),
    "eq": ScalarFunction(2, np.equal, result=DType.BOOL),
    "ne": ScalarFunction(2, np.not_equal, result=DType.BOOL),
    "lt": ScalarFunction(2, np.less, result=DType.BOOL),
    "le": ScalarFunction(2, np.less_equal, result=DType.BOOL),
    "and": ScalarFunction(2, np.bitwise_and),
    "or": ScalarFunction(2, np.bitwise_or),
    "xor": ScalarFunction(2, np.bitwise_xor),
    "not": ScalarFunction(1, np.invert),
    "shl": ScalarFunction(2, np.left_shift),
    "shr": ScalarFunction(2, np.right_shift),
    "where": ScalarFunction(3, np.where),  # The first argument is boolean
    "cast": ScalarFunction(1, lambda x: x),  # Rounds to the step's type
    "detach": ScalarFunction(1, lambda x: x, 0),  # Stops gradients
    "uniform": ScalarFunction(2, _uniform, 10, DType.F32),
    **FLOAT8_FUNCTIONS,
    **{f"unpack_{dtype}": _unpacking(dtype) for dtype in PACKED_TYPES},
    **BIT_FUNCTIONS,
}
