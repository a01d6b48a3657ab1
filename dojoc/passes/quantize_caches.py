"""Rounds caches to narrow codes with a scale for each row, for `--cache-format`."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import links_of, with_links_as_ops
from dojoc.passes.accesses import identity_access
from dojoc.passes.caches import cached_values
from dojoc.passes.dequantize import into_readers, is_narrow
from dojoc.passes.draft import Draft
from dojoc.passes.inline import has_lookups, is_elementwise
from dojoc.passes.quantize import FORMATS, LEAST_GROUP, LEAST_SCALE, Format, dequantizing, quantized, whole_read
from dojoc.passes.rewrite import Namer, with_live_ops
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step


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
        if item.value in held and item.value.dtype.is_float and prod(item.value.shape[-1:]) >= LEAST_GROUP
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
        codes, scales = quantized(initial, value.shape, (len(value.shape) - 1,), self._fmt, DType.F32, self._namer)
        self._coded[value] = codes.value, scales.value
        self.ops.append(dequantizing(codes.value, scales.value, value))
        return codes, scales

    def add(self, op: Op, holds_cache: bool) -> None:
        if holds_cache and any(operand.value in self._coded for operand in op.operands) and _moves_rows(op):
            self.ops.append(dequantizing(*self._moved(op), op.result, op.layers))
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
            draft.finish(draft.apply("max", wide, scale, draft.const(LEAST_SCALE, wide)), scales, layers, 1.0)
        )
        draft = Draft(value.shape)
        steps = draft.apply(
            "div", wide, draft.apply("cast", wide, draft.load(whole_read(value))), draft.load(whole_read(scales))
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
