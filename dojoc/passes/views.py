"""Makes views vanish: into their readers' accesses, by splitting a reader's factors, or into their producers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.passes.accesses import normalize, pinned_factors, separating_splits, through_view
from dojoc.passes.draft import Draft
from dojoc.passes.inline import inline, overhangs
from dojoc.passes.rewrite import with_live_ops
from dojort.kernel.access import Index

# Every factor multiplies the strategies that the planner weighs.
_MAX_FACTORS = 10


def absorb_views(op: Op, views: Mapping[Value, Op]) -> Op:
    def absorbed(operand: Operand) -> Operand:
        operand = normalize(operand, op.sizes)
        while operand.value in views and (source := through_view(operand, op.sizes, views[operand.value])):
            operand = source
        return operand

    return replace(op, operands=tuple(map(absorbed, op.operands)))


def split_merged_factor(op: Op, keep_shape: bool) -> Op | None:
    """`op` with a factor split so that it no longer reads merged dimensions. Its result keeps its row-major order.

    y[m, n] = dot(x[(b, s): m, k], w[k, n])   becomes   y[b, s, n] = dot(x[b, s, k], w[k, n])
    """
    merged = [(i, operand.value.shape) for operand in op.operands for i in operand.access.indexes if len(i.dims) > 1]
    if not merged or sum(size > 1 for size in op.sizes) >= _MAX_FACTORS:
        return None
    fixed = pinned_factors(op).union(range(op.rank if keep_shape else 0))
    for index, shape in merged:
        for factor, inner in separating_splits(index, shape, op.sizes):
            if factor not in fixed:
                return _split(op, factor, inner)
    return None


def _split(op: Op, factor: int, inner: int) -> Op:
    sizes: Shape = (*op.sizes[:factor], op.sizes[factor] // inner, inner, *op.sizes[factor + 1 :])
    places = {old: Index((), ((old + (old > factor), 1),)) for old in range(len(op.sizes))}
    places[factor] = Index((), ((factor, inner), (factor + 1, 1)))
    draft = Draft(sizes)
    result = replace(op.result, shape=sizes[: op.rank + (factor < op.rank)])
    return draft.finish(draft.copy(op, places), result, op.layers, op.useful)


def push_views_into_producers(graph: Graph) -> Graph:
    """A view that is its producer's only reader, and repeats nothing, takes over the producer's body."""
    ops = dict(graph.producers)
    for view in graph.ops:
        if not view.is_view:
            continue
        operand = view.operands[0]
        source = operand.value
        alone = source in ops and len(graph.consumers[source]) == 1 and source not in graph.results
        spread = any(size > 1 and factor not in operand.access.factors for factor, size in enumerate(view.sizes))
        if alone and view.result.size <= source.size and not spread and not overhangs(view, operand):
            ops[view.result] = inline(view, {source: ops[source]})
    return with_live_ops(graph, ops.values())
