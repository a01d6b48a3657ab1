"""Operators that make a tensor from nothing, copy one, or have no result."""

from __future__ import annotations

from typing import Any

import torch

from dojoc.frontend.torch.registry import Call, Operand, rule
from dojoc.frontend.torch.tensors import ir_dtype, torch_dtype
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops.bits import bitcast
from dojort.dtypes import DType, Scalar


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty.memory_format", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def zeros(call: Call, *_: Any) -> Tensor:
    return call.full(0)


@rule("ones", "ones_like", "new_ones")
def ones(call: Call, *_: Any) -> Tensor:
    return call.full(1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar", "fill.Tensor")
def full(call: Call, *arguments: Any) -> Tensor:
    value: Operand = arguments[-1]
    return ops.broadcast_to(call.tensor(value), call.shape) if isinstance(value, Tensor) else call.full(value)


@rule("arange.start", "arange.start_step")
def arange(call: Call, start: Scalar, _end: Scalar, step: Scalar = 1) -> Tensor:
    positions = ops.iota(call.builder, call.shape, 0)
    if not (float(start).is_integer() and float(step).is_integer()):
        positions = ops.cast(positions, DType.F64)
    positions = positions if step == 1 else positions * step
    return positions if start == 0 else positions + start


@rule("arange")
def arange_from_zero(call: Call, end: Scalar) -> Tensor:
    return arange(call, 0, end)


@rule("prims.iota")
def iota(call: Call, length: int, *, start: int, step: int, requires_grad: bool) -> Tensor:
    return arange(call, start, length, step)


@rule("alias", "alias_copy", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "_to_copy", "to.*", "type_as")
@rule("prims.convert_element_type", "prims.view_of", "resolve_conj", "resolve_neg")
def same(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return _converted(call, x)


def _converted(call: Call, x: Tensor) -> Tensor:
    """What an 8-bit float cannot hold becomes NaN in the IR, but PyTorch may give its nearest value."""
    if x.dtype is call.dtype or not (call.dtype.is_float and call.dtype.bytes == 1):
        return call.tensor(x)
    x, limits = call.wide(x), torch.finfo(dtype := torch_dtype(call.dtype))
    if limits.min > 0:  # Exponents alone, without a sign or a zero
        x = ops.apply("max", ops.apply("abs", x), limits.min)
    if torch.full((), torch.inf, device="cpu").to(dtype).item() == limits.max:
        x = ops.apply("min", ops.apply("max", x, limits.min), limits.max)
    return call.tensor(x)


@rule("detach", "detach_copy")
def detach(call: Call, x: Tensor) -> Tensor:
    return ops.detach(x) if x.dtype.is_float else x


@rule("copy")
def copy(call: Call, _old: Tensor, new: Operand, _non_blocking: bool) -> Tensor:
    new = _converted(call, new) if isinstance(new, Tensor) else call.tensor(new)
    return ops.broadcast_to(ops.reshape(new, new.shape[max(new.rank - len(call.shape), 0) :]), call.shape)


@rule("view.dtype", "view_copy.dtype")
def reinterpret(call: Call, x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize > x.dtype.bytes:
        x = ops.reshape(x, (*call.shape, dtype.itemsize // x.dtype.bytes))
    return ops.reshape(bitcast(x, ir_dtype(dtype)), call.shape)


@rule("_assert_tensor_metadata", "_assert_async.*", "_assert_scalar", "sym_constrain_range_for_size")
def assertion(call: Call, *_: Any, **__: Any) -> None:
    """Programs check indices, but evaluate no assertions."""
