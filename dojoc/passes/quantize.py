"""Rounds weights and caches to narrow codes with scales, for `--weight-format` and `--cache-format`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from dojoc.ir.builder import broadcast_access
from dojoc.ir.graph import Constant, Graph, Op, Operand, Shape, State, Value
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import links_of, with_links_as_ops
from dojoc.passes.accesses import identity_access
from dojoc.passes.caches import cached_values
from dojoc.passes.dequantize import divisible_dim, into_readers, is_narrow, multiplied_operands, reshaping
from dojoc.passes.draft import Draft
from dojoc.passes.inline import has_lookups, is_elementwise
from dojoc.passes.rewrite import Namer, with_live_ops
from dojort.dtypes import Array, DType, convert
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step


@dataclass(frozen=True)
class Format:
    dtype: DType
    largest: int  # The code of a group's largest magnitude
    block: int | None = None  # The most weights that share a scale. Without it, all that are summed together do.


FORMATS = {"int8": Format(DType.I8, 127), "fp8": Format(DType.F8_E4M3, 448), "int4": Format(DType.I4, 7, block=128)}

_LEAST_GROUP = 8  # Fewer would take about as many bytes with their scale as they did before.
_LEAST_SCALE = 2.0**-100  # Of a group of zeros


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
            codes, scales = _quantized(constant, shape, shared, fmt, DType.BF16, namer)
            real = value if shape == value.shape else namer.value(f"{value.name}#blocks", shape, value.dtype)
            made += [codes, scales]
            producers[real] = _dequantizing(codes.value, scales.value, real)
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
            if operand.value == value and _count(value.shape, dims) >= _LEAST_GROUP:
                return dims
    return ()


def _grouped(readers: Sequence[Op], value: Value, dims: tuple[int, ...], fmt: Format) -> tuple[Shape, tuple[int, ...]]:
    """Its shape with a dimension cut into blocks, if it has any, and the dimensions along which a scale is shared."""
    if fmt.block and _count(value.shape, dims) > fmt.block:
        lengths = range(fmt.block, 2 * _LEAST_GROUP - 1, -2)
        for block in (length for length in lengths if any(value.shape[dim] % length == 0 for dim in dims)):
            if (dim := divisible_dim(readers, value, block)) is not None and dim in dims:
                return (*value.shape[:dim], value.shape[dim] // block, block, *value.shape[dim + 1 :]), (dim + 1,)
    return value.shape, dims


def _quantized(
    constant: Constant, shape: Shape, shared: tuple[int, ...], fmt: Format, scale_type: DType, namer: Namer
) -> tuple[Constant, Constant]:
    """Its codes and its scales, which are computed only when they are read."""
    value = constant.value

    def real() -> Array:
        return convert(constant.read(), value.dtype).reshape(shape)

    def scales_of(array: Array) -> Array:
        largest = np.maximum(array.max(shared, keepdims=True), -array.min(shared, keepdims=True))
        return convert(np.maximum(largest / fmt.largest, _LEAST_SCALE), scale_type)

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


def _whole(value: Value) -> Operand:
    return Operand(value, broadcast_access(value.shape, len(value.shape)))


def _dequantizing(codes: Value, scales: Value, result: Value, layers: tuple[str, ...] = ()) -> Op:
    body = (
        Step("load", codes.dtype, value=0),
        Step("cast", DType.F32, (0,)),
        Step("load", scales.dtype, value=1),
        Step("mul", DType.F32 if result.dtype is DType.F64 else result.dtype, (1, 2)),
        *[Step("cast", DType.F64, (3,))] * (result.dtype is DType.F64),
    )
    return Op(result, result.shape, (_whole(codes), _whole(scales)), body, layers)


def quantize_caches(graph: Graph, name: str) -> Graph:
    """Takes a graph that is not fused yet. A cache becomes two states: its codes, and a scale for each row.

    An op that only moves rows moves codes and scales alike, so a row is rounded once, when it is new.
    """
    held = cached_values(with_links_as_ops(graph))
    if not held.isdisjoint(links_of(graph)):
        raise NotALoopError("a cache crosses a loop's boundary")
    coder, state, state_dict = _RowCoder(graph, FORMATS[name]), [], dict(graph.state_dict)
    caches = {
        item.value: coder.begin(item.initial)
        for item in graph.state
        if item.value in held and item.value.dtype.is_float and prod(item.value.shape[-1:]) >= _LEAST_GROUP
    }
    for op in graph.ops:
        coder.add(op, op.result in held)
    for item in graph.state:
        if item.value not in caches:
            state.append(item)
            continue
        codes, scales = caches[item.value]
        state += [State(*pair, item.persistent) for pair in zip((codes, scales), coder.coded(item.update))]
        for key in (key for key, value in graph.state_dict.items() if value == item.value):
            state_dict |= {key: codes.value, f"{key}_scale": scales.value}
    if not caches:
        note = f"--cache-format {name} changed nothing: the model has no state that is only stored and multiplied."
        return replace(graph, notes=(*graph.notes, note))
    repeats = tuple(
        replace(
            each, keys={**each.keys, **{f"{k}_scale": t for k, t in each.keys.items() if f"{k}_scale" in state_dict}}
        )
        for each in graph.repeats
    )
    return with_live_ops(replace(graph, state=tuple(state), state_dict=state_dict, repeats=repeats), coder.ops)


def read_caches_narrow(graph: Graph) -> Graph:
    """Makes matmuls read a cache's codes. It follows fusion, which recognises attention by its plain matmuls."""
    narrow = {value for item in graph.state if is_narrow(item.value.dtype) for value in (item.value, item.update)}
    widening = {
        op.result: op
        for op in graph.ops
        if is_elementwise(op) and not has_lookups(op) and op.result.dtype.bytes > 1 and op.result not in graph.results
        if any(operand.value in narrow for operand in op.operands)
    }
    return into_readers(graph, widening) if widening else graph


class _RowCoder:
    """A row is a tensor's last dimension."""

    def __init__(self, graph: Graph, fmt: Format) -> None:
        self.ops: list[Op] = []
        self._graph, self._fmt, self._namer = graph, fmt, Namer(graph)
        self._coded: dict[Value, tuple[Value, Value]] = {}

    def begin(self, initial: Constant) -> tuple[Constant, Constant]:
        value = initial.value
        codes, scales = _quantized(initial, value.shape, (len(value.shape) - 1,), self._fmt, DType.F32, self._namer)
        self._coded[value] = codes.value, scales.value
        self.ops.append(_dequantizing(codes.value, scales.value, value))
        return codes, scales

    def add(self, op: Op, holds_cache: bool) -> None:
        if holds_cache and any(operand.value in self._coded for operand in op.operands) and _moves_rows(op):
            self.ops.append(_dequantizing(*self._moved(op), op.result, op.layers))
        else:
            self.ops.append(op)

    def coded(self, value: Value) -> tuple[Value, Value]:
        if value not in self._coded:
            op = self._graph.producers.get(value)
            # Rows that are spread over a tensor of the cache's size are rounded before that.
            is_spread = op and _moves_rows(op) and all(o.value.size <= value.size for o in op.operands)
            self._coded[value] = self._moved(op) if op and is_spread else self._rounded(value, op.layers if op else ())
        return self._coded[value]

    def _values(self, value: Value) -> tuple[Value, Value]:
        codes = self._namer.value(f"{value.name}#{self._fmt.dtype}", value.shape, self._fmt.dtype)
        return codes, self._namer.value(f"{value.name}#scales", (*value.shape[:-1], 1), DType.F32)

    def _moved(self, op: Op) -> tuple[Value, Value]:
        op = replace(op, operands=tuple(self._in_rows(op, operand) for operand in op.operands))
        sources = {o.value: self.coded(o.value) for o in op.operands if o.value.dtype.is_float}
        self._coded[op.result] = results = self._values(op.result)
        for part, result in enumerate(results):
            sizes = (*result.shape, *op.sizes[op.rank :])
            operands = []
            for operand in op.operands:
                value = sources[operand.value][part] if operand.value in sources else operand.value
                indexes = (
                    replace(i, terms=tuple(t for t in i.terms if sizes[t[0]] > 1)) for i in operand.access.indexes
                )
                operands.append(Operand(value, Access(tuple(indexes), operand.access.fill)))
            body = tuple(_in_type(step, result.dtype) if step.dtype.is_float else step for step in op.body)
            self.ops.append(Op(result, sizes, tuple(operands), body, op.layers))
        return results

    def _in_rows(self, op: Op, operand: Operand) -> Operand:
        """New rows may be in any layout, as those of all heads do in one projection."""
        if not operand.value.dtype.is_float or _reads_rows(op, operand):
            return operand
        moving = operand.access.factors | {op.rank - 1}
        shape = tuple(length if factor in moving else 1 for factor, length in enumerate(op.sizes))
        rows = self._namer.value(f"{operand.value.name}#rows", shape, operand.value.dtype)
        self.ops.append(Op(rows, shape, (operand,), (Step("load", rows.dtype, value=0),), op.layers))
        self._coded[rows] = self._rounded(rows, op.layers)
        return Operand(rows, identity_access(shape))

    def _rounded(self, value: Value, layers: tuple[str, ...]) -> tuple[Value, Value]:
        (codes, scales), fmt, rank, wide = self._values(value), self._fmt, len(value.shape), DType.F32
        draft = Draft((*scales.shape, value.shape[-1]))
        along = Access((*identity_access(value.shape).indexes[:-1], Index((rank - 1,), ((rank, 1),))))
        magnitude = draft.apply("abs", wide, draft.apply("cast", wide, draft.load(Operand(value, along))))
        largest = draft.add(Step("reduce_max", wide, (magnitude,), factors=(rank,)))
        scale = draft.apply("mul", wide, largest, draft.const(1 / fmt.largest, wide))
        self.ops.append(
            draft.finish(draft.apply("max", wide, scale, draft.const(_LEAST_SCALE, wide)), scales, layers, 1.0)
        )
        draft = Draft(value.shape)
        steps = draft.apply(
            "div", wide, draft.apply("cast", wide, draft.load(_whole(value))), draft.load(_whole(scales))
        )
        steps = steps if fmt.dtype.is_float else draft.apply("round", wide, steps)
        self.ops.append(draft.finish(draft.apply("cast", fmt.dtype, steps), codes, layers, 1.0))
        return codes, scales


def _in_type(step: Step, dtype: DType) -> Step:
    return replace(step, dtype=dtype, value=0 if step.fn == "const" and not dtype.is_float else step.value)


def _moves_rows(op: Op) -> bool:
    """Whether each row of its result is a whole row of a float operand, or zeros."""
    last = op.rank - 1
    if any(last in op.operand_factors[source] for operand in op.operands for source in operand.access.lookups):
        return False
    for step, factors in zip(op.body, op.step_factors):
        if step.dtype.is_float:
            if step.fn not in ("load", "where") and (step.fn, step.value) != ("const", 0):
                return False
        elif last in factors or any(op.body[arg].dtype.is_float for arg in step.args):
            return False
    floats = [operand for operand in op.operands if operand.value.dtype.is_float]
    is_plain = len(op.sizes) == op.rank and all(_reads_rows(op, o) or not o.access.lookups for o in floats)
    return is_plain and op.result.dtype.is_float and bool(floats) and not any(o.access.fill for o in floats)


def _reads_rows(op: Op, operand: Operand) -> bool:
    shape, last = operand.value.shape, op.rank - 1
    along = [index for index in operand.access.indexes if last in dict(index.terms)]
    return along == [Index((len(shape) - 1,), ((last, 1),))] and shape[-1] == op.sizes[last]
