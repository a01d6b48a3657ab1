"""Tesla's configurable floats: CFloat8 "1_4_3" and "1_5_2", and CFloat16 "shp" and "uhp".

With exponent field E and m-bit mantissa field M, a code is `2^(E - bias) * (1 + M / 2^m)`, or `2^-bias * M / 2^m` if
E is 0. Denormals are thus half as large as IEEE's, which leaves a gap below the smallest normal number.

Tesla's paper leaves these open, and they are assumed:

- The fields are sign, exponent and mantissa from the top bit, and SHP has CFloat8's denormals.
- A tie goes to the even code, in the gap too.
- The sign survives rounding to zero, so there is a negative zero. A NaN clamps to the largest positive number.
- UHP encodes a negative number as NaN and -0 as 0. It rounds first and then flushes what is below 2^-30 to zero.
- Stochastic rounding picks between the two neighbouring codes in proportion to nearness, in the gap too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from dojort.dtypes import Array
from dojort.errors import InputError

__all__ = ["decode", "encode"]

MAX_BIAS = 63
_UHP_BIAS, _UHP_INFINITY, _UHP_NAN = 31, 0xFC00, 0xFE00


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    mantissa_bits: int
    signed: bool = True

    @property
    def magnitudes(self) -> int:
        """How many codes there are without the sign, which is also the sign bit."""
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def codes(self) -> int:
        return self.magnitudes << self.signed

    @property
    def largest(self) -> float:
        """The largest value of a signed format, at bias 0."""
        return float((2 - 2.0**-self.mantissa_bits) * 2 ** (2**self.exponent_bits - 1))


FORMATS = {"1_4_3": Format(4, 3), "1_5_2": Format(5, 2), "shp": Format(5, 10), "uhp": Format(6, 10, signed=False)}


def encode(
    x: ArrayLike, fmt: str, bias: ArrayLike | None = None, rng: np.random.Generator | int | None = None
) -> Array:
    """uint8 or uint16 codes, rounded to nearest, or stochastically if `rng` is a generator or a seed.

    `bias` is from 0 to 63, may be an array that broadcasts against `x`, and defaults to IEEE's. UHP's is always 31.
    """
    form, biases = _settings(fmt, bias)
    x = np.asarray(x)
    if x.dtype.kind not in "biufV":  # ml_dtypes' floats are of kind V.
        raise InputError(f"cannot encode an array of {x.dtype}: it must hold real numbers")
    # Rounding float64 through float32 would round twice.
    x = x.astype(np.float32 if x.dtype.itemsize <= 2 or x.dtype == np.float32 else np.float64, copy=False)
    with np.errstate(all="ignore"):
        scaled = np.asarray(x * np.ldexp(x.dtype.type(1), biases))
    if rng is None and form.codes == 256 and scaled.dtype == np.float32:
        # No rounding boundary needs more than the top 15 bits, so the rest only count as zero or not.
        bits = scaled.view(np.uint32)
        return np.asarray(_nearest_codes(form).take((bits | ((bits & 0xFFFF) + 0xFFFF)) >> 16))
    return _round(scaled, form, rng)


@cache
def _nearest_codes(form: Format) -> Array:
    """The nearest code for each top half of a float32."""
    return _round((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32), form, None)


def _round(x: Array, form: Format, rng: np.random.Generator | int | None) -> Array:
    """Codes at bias 0."""
    with np.errstate(all="ignore"):
        magnitude = np.where(np.isnan(x), np.inf, np.abs(x))
        below, share = _between_codes(np.minimum(magnitude, form.largest if form.signed else 2.0**63), form)
        if rng is None:
            codes = below + ((share > 0.5) | ((share == 0.5) & (below & 1 == 1)))
        else:
            codes = below + (np.random.default_rng(rng).random(share.shape) < share)
        if form.signed:
            codes = codes + (np.signbit(x) & ~np.isnan(x)) * np.int32(form.magnitudes)
        else:
            codes = np.where(x >= 0, np.where(codes < 1 << form.mantissa_bits, 0, codes), _UHP_NAN)
    return np.asarray(codes, np.min_scalar_type(form.codes - 1))


def _between_codes(scaled: Array, form: Format) -> tuple[Array, Array]:
    """The code at or below each magnitude (at bias 0), and how far the magnitude lies towards the next code."""
    steps = 1 << form.mantissa_bits
    fraction, exponent = np.frexp(scaled)  # scaled = 2 * fraction * 2^(exponent - 1)
    position, first = fraction * (2 * steps), (exponent - 2) * steps
    if not form.signed:
        whole = np.floor(position)
        return (first + whole.astype(np.int32)) * (scaled > 0), position - whole
    normal = scaled >= 2
    position = np.where(normal, position, scaled * steps)
    # From the last denormal, one step spans the whole gap.
    in_gap = ~normal & (position >= steps - 1)
    whole = np.where(in_gap, steps - 1, np.floor(position))
    share = position - whole
    return first * normal + whole.astype(np.int32), np.where(in_gap, share / (steps + 1), share)


def decode(codes: ArrayLike, fmt: str, bias: ArrayLike | None = None) -> Array:
    """The codes' values as float32, which holds them all exactly."""
    form, biases = _settings(fmt, bias)
    codes = np.asarray(codes)
    if codes.size and (codes.dtype.kind not in "iu" or codes.min() < 0 or int(codes.max()) >= form.codes):
        raise InputError(f"{fmt} codes must be integers from 0 to {form.codes - 1}")
    return np.asarray(_unbiased_values(fmt)[codes.astype(np.intp)] * np.ldexp(np.float32(1), -biases))


@cache
def _unbiased_values(fmt: str) -> Array:
    """Every code's value at bias 0."""
    form = FORMATS[fmt]
    exponent, mantissa = np.divmod(np.arange(form.magnitudes), 1 << form.mantissa_bits)
    values = np.ldexp((exponent > 0) + mantissa / (1 << form.mantissa_bits), exponent).astype(np.float32)
    if form.signed:
        return np.concatenate([values, -values])
    values[exponent == 0] = 0
    values[_UHP_INFINITY], values[_UHP_INFINITY + 1 :] = np.inf, np.nan
    return values


def fitting_bias(maximum: Array, fmt: str) -> Array:
    """The greatest bias at which a signed format still reaches `maximum`; 0 if none does."""
    fraction, exponent = np.frexp(maximum)
    top_fraction, top_exponent = np.frexp(FORMATS[fmt].largest)
    bias = np.where(maximum == 0, MAX_BIAS, top_exponent - exponent - (fraction > top_fraction))
    return np.where(np.isfinite(maximum), bias, 0).clip(0, MAX_BIAS)


def _settings(fmt: str, bias: ArrayLike | None) -> tuple[Format, Array]:
    if fmt not in FORMATS:
        raise InputError(f"unknown format {fmt!r}: choose from {', '.join(FORMATS)}")
    form = FORMATS[fmt]
    biases = np.asarray(2 ** (form.exponent_bits - 1) - 1 if bias is None else bias)
    if biases.dtype.kind not in "iu" or (biases < 0).any() or (biases > MAX_BIAS).any():
        raise InputError(f"the bias must be an integer from 0 to {MAX_BIAS}, not {biases}")
    if not form.signed and (biases != _UHP_BIAS).any():
        raise InputError(f"the bias of uhp is always {_UHP_BIAS}, not {biases}")
    return form, biases.astype(np.int32)
