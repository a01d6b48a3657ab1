"""Makes views vanish: into their readers' accesses, by splitting a reader's factors, or into their producers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from math import prod

from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.passes.accesses import normalize, pinned_factors, separating_splits, through_view
from dojoc.passes.draft import Draft
from dojoc.passes.inline import inline, overhangs
from dojoc.passes.memo import by_form, with_producers
from dojoc.passes.rewrite import with_live_ops
from dojort.kernel.access import Index

# Every factor multiplies the strategies that the planner weighs.
_MAX_FACTORS = 10


def absorb_views(op: Op, views: Mapping[Value, Op]) -> Op:
    return _absorbed(with_producers(op, views))


@by_form
def _absorbed(ops: Sequence[Op]) -> Op:
    op, views = ops[0], {view.result: view for view in ops[1:]}

    def absorbed(operand: Operand) -> Operand:
        operand = normalize(operand, op.sizes)
        while operand.value in views and (source := through_view(operand, op.sizes, views[operand.value])):
            operand = source
        return operand

    return replace(op, operands=tuple(map(absorbed, op.operands)))


def whole_dims(graph: Graph) -> dict[Value, set[int]]:
    """The dimensions not to split: those of results, and those that a window will slide along.

    A window needs its dimension in one piece, so splitting on the way there would only spread the merge.
    """
    windowed: dict[Value, set[int]] = defaultdict(set)
    for op in reversed(graph.ops):
        for operand in op.operands:
            for index in operand.access.indexes:
                if len(index.terms) == 1:
                    slides = index.terms[0][0] in windowed[op.result]
                else:
                    first, last = index.bounds(op.sizes)
                    slides = prod(op.sizes[factor] for factor, _ in index.terms) > last + 1 - first
                if slides and len(index.dims) == 1:
                    windowed[operand.value].update(index.dims)
    windowed.update((value, set(range(len(value.shape)))) for value in graph.results if not _shares(graph, value))
    return windowed


def _shares(graph: Graph, value: Value) -> bool:
    """Whether it is a matmul that reads a broadcast, such as heads that share their values.

    Merging its dimensions afterwards costs less than storing that.
    """
    op = graph.producers.get(value)
    pending = [operand.value for operand in op.operands] if op and op.has_dot else []
    while pending:
        if (view := graph.producers.get(pending.pop())) and view.is_view:
            if view.result.size > max(view.points(view.operands[0]), value.size - 1):
                return True
            pending.append(view.operands[0].value)
    return False


def split_merged_factor(op: Op, kept_dims: Collection[int]) -> tuple[Op, int] | None:
    """`op` with a factor split so that it reads merged dimensions apart, and that factor. Row-major order is kept.

    y[m, n] = dot(x[(b, s): m, k], w[k, n])   becomes   y[b, s, n] = dot(x[b, s, k], w[k, n])
    """
    merged = [(i, operand.value.shape) for operand in op.operands for i in operand.access.indexes if len(i.dims) > 1]
    if not merged or op.call or sum(size > 1 for size in op.sizes) >= _MAX_FACTORS:
        return None
    fixed = pinned_factors(op).union(kept_dims)
    for index, shape in merged:
        for factor, inner in separating_splits(index, shape, op.sizes):
            if factor not in fixed:
                return split_factor(op, factor, inner), factor
    return None


def split_factor(op: Op, factor: int, inner: int) -> Op:
    sizes: Shape = (*op.sizes[:factor], op.sizes[factor] // inner, inner, *op.sizes[factor + 1 :])
    places = {old: Index((), ((old + (old > factor), 1),)) for old in range(len(op.sizes))}
    places[factor] = Index((), ((factor, inner), (factor + 1, 1)))
    draft = Draft(sizes)
    result = replace(op.result, shape=sizes[: op.rank + (factor < op.rank)])
    return draft.finish(draft.copy(op, places), result, op.layers, op.useful)


def push_views_into_producers(graph: Graph, only: Container[Value] | None = None) -> Graph:
    """A view that is its producer's only reader, and repeats nothing, takes over the producer's body."""
    ops = dict(graph.producers)
    for view in graph.ops:
        if not view.is_view or (only is not None and view.operands[0].value not in only):
            continue
        operand = view.operands[0]
        source = operand.value
        alone = source in ops and len(graph.consumers[source]) == 1 and source not in graph.results
        spread = any(size > 1 and factor not in operand.access.factors for factor, size in enumerate(view.sizes))
        if alone and view.result.size <= source.size and not spread and not overhangs(view, operand):
            ops[view.result] = inline(view, {source: ops[source]})
    return with_live_ops(graph, ops.values())
