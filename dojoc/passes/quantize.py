"""Rounds weights to narrow codes with scales, for `--weight-format`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from dojoc.ir.builder import broadcast_access
from dojoc.ir.graph import Constant, Graph, Op, Operand, Shape, Value
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import links_of
from dojoc.passes.dequantize import into_readers, is_narrow, multiplied_operands, reshaping
from dojoc.passes.pack_codes import divisible_dim
from dojoc.passes.rewrite import Namer
from dojort.dtypes import Array, DType, convert
from dojort.kernel.body import Step


@dataclass(frozen=True)
class Format:
    dtype: DType
    largest: int  # The code of a group's largest magnitude
    block: int | None = None  # The most weights that share a scale. Without it, all that are summed together do.


FORMATS = {"int8": Format(DType.I8, 127), "fp8": Format(DType.F8_E4M3, 448), "int4": Format(DType.I4, 7, block=128)}

LEAST_GROUP = 8  # Fewer would take about as many bytes with their scale as they did before.
LEAST_SCALE = 2.0**-100  # Of a group of zeros


def quantize_weights(graph: Graph, name: str) -> Graph:
    """Takes a fused graph. Its weights are the constants that matmuls read, and the tables of embeddings."""
    fmt, namer = FORMATS[name], Namer(graph)
    constants = {c.value: c for c in graph.constants if c.value.dtype.is_float and not is_narrow(c.value.dtype)}
    for link in links_of(graph).values():
        if constants.keys() & link.sources and _summed_dims(graph.consumers[link.value], link.value):
            raise NotALoopError("a weight crosses a loop's boundary")
    groups = {value: dims for value in constants if (dims := _summed_dims(graph.consumers[value], value))}
    # A table that is as wide as no matmul is deep, such as one of rotary angles, holds no embeddings.
    depths = {_count(value.shape, dims) for value, dims in groups.items()}
    for value in constants.keys() - groups.keys():
        rows = [o for op in graph.consumers[value] for o in op.operands if o.value == value and o.access.lookups]
        dims = tuple(dim for index in rows[0].access.indexes if index.terms for dim in index.dims) if rows else ()
        if _count(value.shape, dims) in depths:
            groups[value] = dims
    made, producers = [], dict[Value, Op]()
    for value, constant in constants.items():
        if value in groups and value not in graph.results:
            shape, shared = _grouped(graph.consumers[value], value, groups[value], fmt)
            codes, scales = quantized(constant, shape, shared, fmt, DType.BF16, namer)
            real = value if shape == value.shape else namer.value(f"{value.name}#blocks", shape, value.dtype)
            made += [codes, scales]
            producers[real] = dequantizing(codes.value, scales.value, real)
            producers.setdefault(value, reshaping(real, value))
    if not made:
        note = f"--weight-format {name} changed nothing: no matmul reads weights that are constant and wider."
        return replace(graph, notes=(*graph.notes, note))
    state_dict = {key: value for key, value in graph.state_dict.items() if value not in producers}
    return into_readers(replace(graph, constants=(*graph.constants, *made), state_dict=state_dict), producers)


def _count(shape: Shape, dims: Sequence[int]) -> int:
    return prod(shape[dim] for dim in dims)


def _summed_dims(readers: Sequence[Op], value: Value) -> tuple[int, ...]:
    """The dimensions that its first matmul sums over, if they are enough to share a scale."""
    for op in readers:
        for operand, dot in multiplied_operands(op):
            summed = (index for index in operand.access.indexes if dict(index.terms).keys() & dot.factors)
            dims = tuple(dim for index in summed for dim in index.dims)
            if operand.value == value and _count(value.shape, dims) >= LEAST_GROUP:
                return dims
    return ()


def _grouped(readers: Sequence[Op], value: Value, dims: tuple[int, ...], fmt: Format) -> tuple[Shape, tuple[int, ...]]:
    """Its shape with a dimension cut into blocks, if it has any, and the dimensions along which a scale is shared."""
    if fmt.block and _count(value.shape, dims) > fmt.block:
        lengths = range(fmt.block, 2 * LEAST_GROUP - 1, -2)
        for block in (length for length in lengths if any(value.shape[dim] % length == 0 for dim in dims)):
            if (dim := divisible_dim(readers, value, block)) is not None and dim in dims:
                return (*value.shape[:dim], value.shape[dim] // block, block, *value.shape[dim + 1 :]), (dim + 1,)
    return value.shape, dims


def quantized(
    constant: Constant, shape: Shape, shared: tuple[int, ...], fmt: Format, scale_type: DType, namer: Namer
) -> tuple[Constant, Constant]:
    """Its codes and its scales, which are computed only when they are read."""
    value = constant.value

    def real() -> Array:
        return convert(constant.read(), value.dtype).reshape(shape)

    def scales_of(array: Array) -> Array:
        largest = np.maximum(array.max(shared, keepdims=True), -array.min(shared, keepdims=True))
        return convert(np.maximum(largest / fmt.largest, LEAST_SCALE), scale_type)

    def codes() -> Array:
        steps = ((array := real()) / scales_of(array)).clip(-fmt.largest, fmt.largest)
        return convert(steps if fmt.dtype.is_float else np.rint(steps), fmt.dtype)

    scales = namer.value(f"{value.name}#scales", _without(shape, shared), scale_type)
    return (
        Constant(namer.value(f"{value.name}#{fmt.dtype}", shape, fmt.dtype), codes, repeat=constant.repeat),
        Constant(scales, lambda: scales_of(real()), repeat=constant.repeat),
    )


def _without(shape: Shape, dims: Sequence[int]) -> Shape:
    return tuple(1 if dim in dims else length for dim, length in enumerate(shape))


def whole_read(value: Value) -> Operand:
    return Operand(value, broadcast_access(value.shape, len(value.shape)))


def dequantizing(codes: Value, scales: Value, result: Value, layers: tuple[str, ...] = ()) -> Op:
    body = (
        Step("load", codes.dtype, value=0),
        Step("cast", DType.F32, (0,)),
        Step("load", scales.dtype, value=1),
        Step("mul", DType.F32 if result.dtype is DType.F64 else result.dtype, (1, 2)),
        *[Step("cast", DType.F64, (3,))] * (result.dtype is DType.F64),
    )
    return Op(result, result.shape, (whole_read(codes), whole_read(scales)), body, layers)
