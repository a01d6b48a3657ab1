"""Operators that make tensors from few or no elements."""

from __future__ import annotations

from math import ceil
from typing import Any

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.operators.shape import unsqueeze, unstack
from dojoc.frontend.onnx.registry import Node, choose, operator
from dojoc.frontend.onnx.static import integer, ints, known
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn
from dojort.dtypes import DType
from dojort.errors import ModelError


@operator("Constant", note="No strings")
def constant(node: Node, **attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if isinstance(value, Tensor):
        return value
    types = {"value_float": DType.F32, "value_floats": DType.F32, "value_int": DType.I64, "value_ints": DType.I64}
    return node.builder.constant(value, choose("attribute", name, types), node.outputs[0])


@operator("ConstantOfShape", note="Constant shape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    if value is None:
        return ops.full(shape.builder, ints(shape), 0, DType.F32)
    return ops.full(shape.builder, ints(shape), known(value).item(), value.dtype)


@operator("Range", note="Constant inputs", fixed=(0, 1, 2))
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = (known(x).item() for x in (start, limit, delta))
    if step == 0:
        raise ModelError("its step is zero")
    count = ceil((end - first) / step) if start.dtype.is_float else -((first - end) // step)
    values = ops.cast(ops.iota(start.builder, (max(count, 0),), 0), start.dtype.wide)
    values = values if step == 1 else values * step
    return ops.cast(values if first == 0 else values + first, start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    diagonal = ops.apply("eq", nn.positions(x, 0) + k, nn.positions(x, 1))
    return ops.cast(diagonal, dtype_of(dtype) if dtype else x.dtype)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = nn.positions(x, -1) - nn.positions(x, -2)
    diagonal = 0 if k is None else ops.reshape(k, ())
    return ops.where(above >= diagonal if upper else above <= diagonal, x, 0)


@operator("OneHot", note="Constant depth", fixed=(0, 1, 2))
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = integer(depth)
    hot = unsqueeze(nn.wrap_negative(indices, classes), [axis])
    chosen = ops.apply("eq", hot, nn.along(ops.iota(indices.builder, (classes,), 0), axis, hot.rank))
    off, on = unstack(ops.reshape(values, (2,)), 0)
    return ops.where(chosen, on, off)
