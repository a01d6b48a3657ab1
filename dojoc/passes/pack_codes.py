"""Packs codes of under 8 bits into bytes. A reader splits a factor, and the inner part is the place within the byte."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Operand, Value
from dojoc.passes.accesses import identity_access, pinned_factors
from dojoc.passes.dequantize import into_readers, reshaping
from dojoc.passes.rewrite import Namer
from dojort.dtypes import Array, DType, convert
from dojort.kernel.access import Access
from dojort.kernel.body import Step
from dojort.kernel.scalar import PACKED_TYPES


def pack_codes(graph: Graph) -> Graph:
    """Packs constants of 2 or 4 bits into bytes, along a dimension that all their readers can split."""
    namer, packed, producers = None, [], dict[Value, Op]()
    kept = {*graph.results, *graph.state_dict.values()}
    for constant in graph.constants:
        value = constant.value
        if value.dtype not in PACKED_TYPES or value in kept:
            continue
        namer, count = namer or Namer(graph), 8 // value.dtype.bits
        if (dim := divisible_dim(graph.consumers[value], value, count)) is not None:
            shape = (*value.shape[:dim], value.shape[dim] // count, *value.shape[dim + 1 :])
            codes = namer.value(f"{value.name}#packed", shape, DType.U8)
            packed.append(Constant(codes, partial(_packed, constant, dim), repeat=constant.repeat))
            fields = namer.value(f"{value.name}#fields", (*shape[: dim + 1], count, *shape[dim + 1 :]), value.dtype)
            producers |= {fields: _unpacking(codes, fields, dim + 1), value: reshaping(fields, value)}
    return into_readers(replace(graph, constants=(*graph.constants, *packed)), producers) if packed else graph


def divisible_dim(readers: Sequence[Op], value: Value, count: int) -> int | None:
    """A dimension that each reader walks in whole runs of `count`. The last that a matmul sums over is best."""

    def walker(op: Op, operand: Operand, dim: int) -> int | None:
        index = next(index for index in operand.access.indexes if dim in index.dims)
        others = [index.offset, *(coefficient for _, coefficient in index.terms if coefficient != 1)]
        units = [factor for factor, coefficient in index.terms if coefficient == 1]
        if op.call or index.dims[-1] != dim or len(units) != 1 or units[0] in pinned_factors(op):
            return None
        is_largest = op.points(operand) * 2 > max(op.points(o) for o in op.operands if o.value.dtype is value.dtype)
        return units[0] if is_largest and not any(each % count for each in (*others, op.sizes[units[0]])) else None

    reads = [(op, operand) for op in readers for operand in op.operands if operand.value == value]
    ranked = []
    for dim, length in enumerate(value.shape):
        factors = [(op, factor) for op, operand in reads if (factor := walker(op, operand, dim)) is not None]
        if length % count == 0 and len(factors) == len(reads):
            ranked.append((sum(factor >= op.rank for op, factor in factors), dim))
    return max(ranked)[1] if ranked else None


def _unpacking(codes: Value, fields: Value, place: int) -> Op:
    indexes = identity_access(fields.shape).indexes
    access = Access(
        tuple(replace(index, dims=(dim,)) for dim, index in enumerate(indexes[:place] + indexes[place + 1 :]))
    )
    body = (
        Step("load", DType.U8, value=0),
        Step("index", DType.U8, factors=(place,)),
        Step(f"unpack_{fields.dtype}", fields.dtype, (0, 1)),
    )
    return Op(fields, fields.shape, (Operand(codes, access),), body)


def _packed(constant: Constant, dim: int) -> Array:
    """The first of a byte's codes takes its lowest bits."""
    dtype = constant.value.dtype
    codes = convert(constant.read(), dtype).astype(dtype.numpy).view(np.uint8) & (2**dtype.bits - 1)
    count = 8 // dtype.bits
    fields = (codes[(slice(None),) * dim + (slice(at, None, count),)] << at * dtype.bits for at in range(count))
    return np.asarray(sum(fields), np.uint8)
