"""Complex tensors as pairs of real ones: enough for rotary embeddings, spectrograms and spectral layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.registry import Call, apply_rule, rule
from dojoc.frontend.torch.rules.elementwise import hypot
from dojoc.frontend.torch.rules.movement import constant_pad
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import Array
from dojort.errors import ModelError

# Operators that are linear in their floating-point tensors, so that their ordinary rules apply to each part
_PARTWISE = """
    _to_copy _unsafe_view alias cat clone contiguous copy detach expand flatten flip index index_select mean neg permute
    reshape resolve_conj roll select select_backward select_scatter slice slice_backward slice_scatter split
    split_with_sizes squeeze stack sum t to transpose type_as unbind unsqueeze view zeros zeros_like new_zeros
"""
_LONGEST_TRANSFORM = 4096  # Transforms are matrix products, whose tables grow with the square of this.


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def unpack(x: Tensor) -> Complex:
        """From a last axis of length 2, as `view_as_real` lays it out."""
        return Complex(*(ops.reshape(ops.slice_axis(x, -1, at, at + 1), x.shape[:-1]) for at in range(2)))

    def pack(self) -> Tensor:
        return ops.concat([ops.reshape(part, (*part.shape, 1)) for part in (self.real, self.imag)], -1)

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))


Number = Complex | Tensor | complex


def apply_complex_rule(op: torch._ops.OpOverload, call: Call, arguments: Mapping[str, Any]) -> Any:
    """`apply_rule` where an argument or result is complex. Rules see the type of the parts as the result's."""
    was_complex = any(x.is_complex() for x in pytree.tree_leaves(call.traced) if isinstance(x, torch.Tensor))
    call = Call(call.context, pytree.tree_map_only(torch.Tensor, _part_like, call.traced))
    if op.overloadpacket.__name__ not in _PARTWISE.split() or op is torch.ops.aten.view.dtype:
        return apply_rule(op, call, arguments, family="complex:")
    real, imag = (apply_rule(op, call, pytree.tree_map(partial(_part, at), dict(arguments))) for at in range(2))
    if real is NotImplemented or not was_complex:
        return real
    return Complex(real, imag) if isinstance(real, Tensor) else [Complex(*pair) for pair in zip(real, imag)]


def _part_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype.to_real(), device="meta")


def _part(imaginary: int, x: Any) -> Any:
    if isinstance(x, Complex):
        return x.imag if imaginary else x.real
    is_data = isinstance(x, Tensor) and x.dtype.is_float
    return ops.full(x.builder, x.shape, 0, x.dtype) if imaginary and is_data else x


def _promoted(call: Call, x: Number) -> Complex:
    if isinstance(x, Complex):
        return x.map(call.tensor)
    if isinstance(x, Tensor):
        return Complex(call.tensor(x), ops.full(call.builder, x.shape, 0, call.dtype))
    return Complex(call.tensor(x.real), call.tensor(x.imag))


def _product(times: Callable[[Tensor, Tensor], Tensor], x: Complex, y: Complex) -> Complex:
    return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


@rule("complex:view_as_complex")
def view_as_complex(call: Call, x: Tensor) -> Complex:
    return Complex.unpack(x)


@rule("complex:view_as_real")
def view_as_real(call: Call, x: Complex) -> Tensor:
    return x.pack()


@rule("complex:complex")
def from_parts(call: Call, real: Tensor, imag: Tensor) -> Complex:
    return Complex(real, imag).map(lambda part: ops.broadcast_to(part, call.shape))


@rule("complex:polar")
def polar(call: Call, size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * ops.apply("cos", angle), size * ops.apply("sin", angle))


@rule("complex:_conj", "complex:_conj_physical", "complex:conj")
def conjugate(call: Call, x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@rule("complex:abs")
def magnitude(call: Call, x: Complex) -> Tensor:
    """Its gradient at 0 is 0, as in PyTorch."""
    zero = ops.apply("eq", x.real, 0) & ops.apply("eq", x.imag, 0)
    return ops.where(zero, 0, hypot(call, ops.where(zero, 1, x.real), x.imag))


@rule("complex:sgn")
def direction(call: Call, x: Complex) -> Complex:
    size = magnitude(call, x)
    return x.map(lambda part: part / ops.where(size > 0, size, 1))


@rule("complex:add.Tensor", "complex:add.Scalar")
def add(call: Call, x: Number, y: Number, alpha: complex = 1) -> Complex:
    x, y = _promoted(call, x), _promoted(call, y) if alpha == 1 else multiply(call, y, alpha)
    return Complex(x.real + y.real, x.imag + y.imag)


@rule("complex:sub.Tensor", "complex:sub.Scalar")
def subtract(call: Call, x: Number, y: Number, alpha: complex = 1) -> Complex:
    return add(call, x, y, -alpha)


@rule("complex:mul.Tensor", "complex:mul.Scalar")
def multiply(call: Call, x: Number, y: Number) -> Complex:
    return _product(partial(ops.apply, "mul"), _promoted(call, x), _promoted(call, y))


@rule("complex:div.Tensor", "complex:div.Scalar")
def divide(call: Call, x: Number, y: Number) -> Complex:
    y = _promoted(call, y)
    return multiply(call, x, conjugate(call, y)).map(lambda part: part / (y.real * y.real + y.imag * y.imag))


@rule("complex:mm", "complex:bmm", "complex:matmul")
def matmul(call: Call, x: Complex, y: Complex) -> Complex:
    return _product(ops.matmul, x, y)


@rule("complex:constant_pad_nd")
def pad(call: Call, x: Complex, padding: Sequence[int], fill: complex) -> Complex:
    return Complex(constant_pad(call, x.real, padding, fill.real), constant_pad(call, x.imag, padding, fill.imag))


@rule("complex:_assert_tensor_metadata")
def assertion(call: Call, *_: Any, **__: Any) -> None:
    """Tracing has checked it."""


def _twiddles(inputs: int, outputs: int, length: int, forward: bool) -> Array:
    if length > _LONGEST_TRANSFORM:
        raise ModelError(f"a Fourier transform of length {length} is longer than the limit of {_LONGEST_TRANSFORM}")
    return np.exp(
        (-2j if forward else 2j) * np.pi * (np.outer(np.arange(inputs), np.arange(outputs)) % length) / length
    )


def _along(axis: int, x: Tensor, table: Tensor) -> Tensor:
    axes = range(x.rank)
    return ops.einsum([(x, axes), (table, [axis, "new"])], ["new" if dim == axis else dim for dim in axes])


def _table(call: Call, values: Array) -> Complex:
    return Complex(call.builder.constant(values.real, call.dtype), call.builder.constant(values.imag, call.dtype))


def _scale(normalization: int, lengths: Sequence[int]) -> float:
    """PyTorch numbers no division, that by the root of the length, and that by the length as 0, 1 and 2."""
    return float(prod(lengths) ** (-normalization / 2))


@rule("complex:_fft_c2c")
def transform(call: Call, x: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    for axis in axes:
        n = x.real.shape[axis]
        table = _table(call, _twiddles(n, n, n, forward) * _scale(normalization, [n]))
        x = _product(partial(_along, axis), x, table)
    return x


@rule("complex:_fft_r2c")
def transform_real(call: Call, x: Tensor, axes: Sequence[int], normalization: int, _onesided: bool) -> Complex:
    *others, last = axes
    n = x.shape[last]
    table = _table(call, _twiddles(n, call.shape[last], n, True) * _scale(normalization, [n]))
    return transform(call, table.map(partial(_along, last, x)), others, normalization, True)


@rule("complex:_fft_c2r")
def transform_to_real(call: Call, x: Complex, axes: Sequence[int], normalization: int, n: int) -> Tensor:
    *others, last = axes
    x = transform(call, x, others, normalization, False)
    bins = np.arange(x.real.shape[last])
    copies = (2 * bins <= n) * 1 + ((bins > 0) & (2 * bins < n))  # Most bins also stand for their mirror images.
    table = _table(call, _twiddles(bins.size, n, n, False) * copies[:, None] * _scale(normalization, [n]))
    return _along(last, x.real, table.real) - _along(last, x.imag, table.imag)
