"""Removes dead code, duplicates, identities and views, and folds constants, in one sweep over the ops."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Operand, Value
from dojoc.ir.ops.movement import reshape_access
from dojoc.passes.accesses import identity_access, normalize
from dojoc.passes.dequantize import widening_ops
from dojoc.passes.draft import Draft
from dojoc.passes.inline import has_lookups, is_elementwise, overhangs
from dojoc.passes.memo import by_form
from dojoc.passes.rewrite import Namer, with_live_ops, with_results
from dojoc.passes.statics import Statics, is_full
from dojoc.passes.views import absorb_views, push_views_into_producers, split_merged_factor, whole_dims
from dojort.dtypes import Scalar
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from dojort.kernel.scalar import FUNCTIONS
from dojort.kernel.views import affine_view

# If folding would inflate a constant, steps of up to this many issues are left for fusion to compute in place.
_CHEAP_ISSUES = 4


def simplify(graph: Graph, *, differentiable: bool = True) -> Graph:
    """No op gains a step that combines positions, or anything but loads before one, so autodiff can still follow.

    Once no gradient will be taken, `differentiable=False` also folds trainable constants and drops `detach`.
    """
    graph = with_live_ops(graph, graph.ops)
    sweep = _Sweep(graph, differentiable)
    for op in graph.ops:
        sweep.visit(op)
    graph = replace(with_results(graph, sweep.renamed), constants=(*graph.constants, *sweep.folded))
    graph = with_live_ops(graph, sweep.ops)
    weights = {op.result: None for op in graph.ops if is_full(op) and _is_read_as_weight(graph, op.result)}
    graph = replace(graph, constants=(*graph.constants, *map(sweep.statics.fold, weights)))
    return push_views_into_producers(replace(graph, ops=tuple(op for op in graph.ops if op.result not in weights)))


def _is_read_as_weight(graph: Graph, value: Value) -> bool:
    """Models that come without weights fill them with one number. Moving them must still cost what it would."""
    return any(reader.has_dot or has_lookups(reader) for reader in graph.consumers[value])


def _is_identity(op: Op) -> bool:
    shape = op.result.shape
    return op.is_view and (op.operands[0].value.shape, op.operands[0].access) == (shape, identity_access(shape))


@by_form
def _redrafted(ops: Sequence[Op], numbers: tuple[tuple[Scalar | None, str], ...], keeps_detach: bool) -> Op:
    """`numbers` has what each operand is known to be filled with, and its text, which tells -0.0 from 0.0."""
    (op,) = ops
    if not keeps_detach:
        op = replace(op, body=tuple(replace(s, fn="cast") if s.fn == "detach" else s for s in op.body))
    draft, filled = Draft(op.sizes), {operand: number for operand, (number, _) in zip(op.operands, numbers)}

    def load(operand: Operand) -> int:
        number = filled.get(operand)
        if number is None or (number != operand.access.fill and overhangs(op, operand)):
            return draft.load(operand)
        return draft.const(number, operand.value.dtype)

    return draft.finish(draft.copy(op, load=load), op.result, op.layers, op.useful)


class _Sweep:
    def __init__(self, graph: Graph, differentiable: bool) -> None:
        self.ops: list[Op] = []
        self.folded: list[Constant] = []
        self.renamed: dict[Value, Value] = {}
        self.statics = Statics(c for c in graph.constants if not (differentiable and c.trainable))
        self._differentiable = differentiable
        self._whole_dims = whole_dims(graph)
        self._unfolded = set(widening_ops(graph))  # Quantised weights stay narrow.
        self._namer = Namer(graph)
        self._views: dict[Value, Op] = {}
        self._seen: dict[Hashable, Value] = {}

    def visit(self, op: Op) -> None:
        result = op.result
        if any(operand.value in self.renamed for operand in op.operands):
            op = op.alike(result, [self.renamed.get(o.value, o.value) for o in op.operands], op.layers)
        op = self._tidy(op)
        # A view's factors are not split: its readers split their own, and only if the merge outlives the whole chain.
        whole = self._whole_dims[result]
        while not op.is_view and (split := split_merged_factor(op, whole)):
            op, whole = self._tidy(split[0]), {dim + (dim > split[1]) for dim in whole}
        if op.result.shape != result.shape:
            fine = self._namer.value(f"{result.name}.split", op.result.shape, result.dtype)
            self._unfolded.update([fine] * (result in self._unfolded))
            self._emit(replace(op, result=fine))
            merge = Operand(self.renamed.get(fine, fine), reshape_access(fine.shape, result.shape))
            op = Op(result, result.shape, (merge,), (Step("load", result.dtype, value=0),), op.layers)
        self._emit(op)

    def _tidy(self, op: Op) -> Op:
        op = absorb_views(op, self._views)
        if has_lookups(op):
            op = replace(op, operands=tuple(self._without_known_lookups(op, operand) for operand in op.operands))
            op = absorb_views(op, self._views)
        if op.is_view:
            return op
        elementwise = is_elementwise(op)
        splats = [self.statics.splat(o.value) if elementwise and not o.access.lookups else None for o in op.operands]
        keeps_detach = self._differentiable or all(step.fn != "detach" for step in op.body)
        return _redrafted([op], tuple([(number, repr(number)) for number in splats]), keeps_detach)

    def _without_known_lookups(self, op: Op, operand: Operand) -> Operand:
        """A lookup of evenly spaced constant positions, such as `x[:, 0]` or position ids, is a plain access."""

        def affine(index: Index) -> Index:
            if (
                index.lookup is None
                or (array := self.statics.known((source := op.operands[index.lookup]).value)) is None
            ):
                return index
            found = affine_view(array, source.access.indexes, op.sizes, source.access.fill).astype(np.int64)
            first = int(found.flat[0])
            moving = [factor for factor, length in enumerate(found.shape) if length > 1]
            terms = tuple((f, c) for f in moving if (c := int(found.take(1, f).flat[0]) - first))
            positions = np.indices(found.shape, sparse=True)
            plain = Index(index.dims, terms, first)
            even = (found == sum((c * positions[f] for f, c in terms), first)).all()
            return plain if even and not plain.overhangs(operand.value.shape, op.sizes) else index

        access = Access(tuple(map(affine, operand.access.indexes)), operand.access.fill)
        return normalize(Operand(operand.value, access), op.sizes)

    def _emit(self, op: Op) -> None:
        result = op.result
        if _is_identity(op):
            self.renamed[result] = op.operands[0].value
            return
        # Two weights that are filled alike stay two weights.
        if not is_full(op):
            key = (op.form, *[operand.value.name for operand in op.operands])
            if (earlier := self._seen.setdefault(key, result)) is not result:
                self.renamed[result] = earlier
                return
        if self.statics.add(op) and self._is_worth_folding(op):
            self.folded.append(self.statics.fold(result))
            return
        if op.is_view:
            self._views[result] = op
        self.ops.append(op)

    def _is_worth_folding(self, op: Op) -> bool:
        if op.is_view or is_full(op) or op.result in self._unfolded:
            return False
        dear = any(step.fn in FUNCTIONS and FUNCTIONS[step.fn].issues > _CHEAP_ISSUES for step in op.body)
        inflates = op.result.size > max(2 * self.statics.stored_elements(op.result), 1)
        random = any(step.fn == "uniform" for step in op.body)
        return not inflates or not is_elementwise(op) or has_lookups(op) or (dear and not random)
