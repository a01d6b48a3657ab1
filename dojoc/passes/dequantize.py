"""Keeps quantised tensors narrow wherever they are stored or moved: the op that reads one widens it, tile by tile.

w = (cast(codes) - zero) * scale;  y = dot(x, w)       becomes       y = dot(x, (cast(codes) - zero) * scale)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.ir.ops.movement import reshape_access
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.small import SMALL_ELEMENTS
from dojoc.ir.sweeps import links_of
from dojoc.passes.accesses import align, at_factor, pinned_factors, separating_splits
from dojoc.passes.draft import Draft
from dojoc.passes.inline import has_lookups, inline, is_elementwise, overhangs
from dojoc.passes.rewrite import Namer, with_live_ops
from dojoc.passes.statics import Statics
from dojoc.passes.views import absorb_views, split_factor
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step


def is_narrow(dtype: DType) -> bool:
    return dtype.bytes == 1 and dtype is not DType.BOOL


def multiplied_operands(op: Op) -> Iterator[tuple[Operand, Step]]:
    """The operands that a dot takes as they are, each with that dot."""
    for step in op.body if op.has_dot else ():
        if step.fn == "dot":
            yield from ((op.operands[op.body[arg].number], step) for arg in step.args if op.body[arg].fn == "load")


def widening_ops(graph: Graph) -> dict[Value, Op]:
    """The ops on the way from narrow constants to a matmul or a lookup, and from bytes to an integer matmul."""
    if not any(is_narrow(operand.value.dtype) for op in graph.ops for operand in op.operands):
        return {}
    static = {constant.value for constant in graph.constants}
    widened: set[Value] = set()
    for op in graph.ops:
        if is_static := all(operand.value in static for operand in op.operands):
            static.add(op.result)
        is_centring = op.result.dtype is DType.I32 and op.body[-1].fn in ("cast", "sub", "load")
        if (is_static or is_centring) and op.result.dtype.bytes > 1 and is_elementwise(op) and not has_lookups(op):
            whole = (operand.value for operand in op.operands if op.points(operand) == op.result.size)
            if any(value in widened or is_narrow(value.dtype) for value in whole):
                widened.add(op.result)
    if any(not widened.isdisjoint(link.sources) for link in links_of(graph).values()):
        raise NotALoopError("a quantised tensor is widened on one side of a loop's boundary and read on the other")
    wanted: set[Value] = set()
    for op in reversed(graph.ops):
        wanted.update(o.value for o, _ in multiplied_operands(op) if o.value in widened)
        wanted.update(o.value for o in op.operands if o.access.lookups and o.value in widened and o.value in static)
        if op.result in wanted:  # Scales stay as narrow as they were given, too.
            makers = (graph.producers[o.value] for o in op.operands if o.value in graph.producers)
            wanted.update(m.result for m in makers if m.result in widened or (m.result in static and _only_widens(m)))
    return {op.result: op for op in graph.ops if op.result in wanted}


def _only_widens(op: Op) -> bool:
    is_cast = [step.fn for step in op.body] == ["load", "cast"] and not has_lookups(op)
    return is_cast and op.operands[0].value.dtype.bytes < op.result.dtype.bytes


def fuse_dequantization(graph: Graph) -> Graph:
    """What no reader can widen for itself is folded, as any other function of constants is."""
    if not (widening := widening_ops(graph)):
        return graph
    graph = into_readers(graph, widening)
    statics = Statics(graph.constants)
    left = {op.result: op for op in graph.ops if statics.add(op) and op.result in widening}
    ops = [op for op in graph.ops if op.result not in left]
    graph = with_live_ops(replace(graph, constants=(*graph.constants, *map(statics.fold, left))), ops)
    wide = [left[c.value].label for c in graph.constants if c.value in left and c.value.size > SMALL_ELEMENTS]
    if not wide:
        return graph
    note = f"The quantised weights of the layer {wide[0]!r} are stored widened, since their scales are not in blocks."
    return replace(graph, notes=(*graph.notes, note))


def into_readers(graph: Graph, producers: Mapping[Value, Op]) -> Graph:
    """Inlines elementwise ops and views wherever that can be done. They come first unless the graph has them."""
    namer, ops = Namer(graph), [op for op in producers.values() if op.result not in graph.producers]
    for op in graph.ops:
        fused = None if op.result in producers or op.call else _fused(op, producers)
        if fused is None or fused.result.shape == op.result.shape:
            ops.append(fused or op)
            continue
        fine = namer.value(f"{op.result.name}.split", fused.result.shape, op.result.dtype)
        ops += [replace(fused, result=fine), reshaping(fine, op.result, op.layers)]
    graph = replace(graph, constants=tuple(c for c in graph.constants if c.value not in producers))
    return with_live_ops(graph, ops)


def reshaping(source: Value, result: Value, layers: tuple[str, ...] = ()) -> Op:
    operand = Operand(source, reshape_access(source.shape, result.shape))
    return Op(result, result.shape, (operand,), (Step("load", source.dtype, value=0),), layers)


def _fused(op: Op, producers: Mapping[Value, Op]) -> Op | None:
    """The fused op, whose result's dimensions may be split. None if it would read no less than before."""
    before, refused = op, set[Value]()
    while value := next((o.value for o in op.operands if o.value in producers and o.value not in refused), None):
        producer = producers[value]
        if producer.is_view:
            fused = absorb_views(op, {value: producer})
        else:
            fused = _separated(op, value)
            is_looked_up = any(operand.value == value and operand.access.lookups for operand in op.operands)
            fused = (_through_lookups(fused, producer) or op) if is_looked_up else inline(fused, {value: producer})
        if any(operand.value == value for operand in fused.operands):
            refused.add(value)
        else:
            op = replace(fused, layers=before.layers)
    return op if op is not before and _bytes_read(op) <= _bytes_read(before) else None


def _bytes_read(op: Op) -> int:
    return sum(value.bytes for value in {operand.value for operand in op.operands})


def _separated(op: Op, value: Value) -> Op:
    """`op` with its factors split until it reads the dimensions of `value` apart, as far as they can be."""
    indexes = (index for operand in op.operands if operand.value == value for index in operand.access.indexes)
    splits = (split for index in indexes for split in separating_splits(index, value.shape, op.sizes))
    split = next((split for split in splits if split[0] not in pinned_factors(op)), None)
    return _separated(split_factor(op, *split), value) if split else op


def _through_lookups(op: Op, producer: Op) -> Op | None:
    """Looks up the producer's operands in place of its result. Meanwhile a spare factor stands for each lookup."""
    draft, lookups, failures = Draft(op.sizes), dict[int, int | None](), list[Operand]()

    def load(operand: Operand) -> int:
        if operand.value != producer.result:
            return draft.load(operand)
        aligned = align(producer, operand.access)
        if aligned is None or overhangs(op, operand):
            failures.append(operand)
            return draft.load(operand)
        merged, places = aligned
        for dim, place in places.items():
            if place.lookup is not None:
                lookups[spare := draft.new_factor(merged.sizes[dim])] = place.lookup
                places[dim] = at_factor(spare)
        return draft.copy(merged, places, look_up)

    def look_up(operand: Operand) -> int:
        indexes = list(operand.access.indexes)
        for at, index in enumerate(indexes):
            for spare in lookups.keys() & dict(index.terms):
                if (index.terms, index.offset, index.length(operand.value.shape)) != (
                    ((spare, 1),),
                    0,
                    draft.sizes[spare],
                ):
                    failures.append(operand)
                indexes[at] = Index(index.dims, lookup=lookups[spare])
        return draft.load(Operand(operand.value, Access(tuple(indexes), operand.access.fill)))

    last = draft.copy(op, load=load)
    return None if failures else draft.finish(last, op.result, op.layers, op.useful)
