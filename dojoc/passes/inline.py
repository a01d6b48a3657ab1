"""Substitutes the bodies of producers for the loads of their results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from dojoc.ir.graph import Op, Operand, Value
from dojoc.passes.accesses import Places, align, at_factor, pinned_factors
from dojoc.passes.draft import Draft
from dojoc.passes.memo import by_form, with_producers
from dojort.dtypes import DType
from dojort.kernel.access import Index
from dojort.kernel.body import Step


def is_collective(step: Step) -> bool:
    """Whether it combines several positions: a dot, reduction, scatter or scan. A user-defined operator may."""
    return step.fn.startswith(("dot", "reduce", "scatter", "cumsum", "argsort", "call"))


def collective_steps(op: Op) -> list[Step]:
    return [step for step in op.body if is_collective(step)]


def is_elementwise(op: Op) -> bool:
    return not collective_steps(op)


def has_lookups(op: Op) -> bool:
    return any(operand.access.lookups for operand in op.operands)


def overhangs(op: Op, operand: Operand) -> bool:
    return operand.access.overhangs(operand.value.shape, op.sizes)


def is_concatenation(op: Op) -> bool:
    is_filled = sum(operand.value.size for operand in op.operands) == op.result.size
    return is_filled and len(op.operands) > 1 and len(op.sizes) == op.rank


def evaluations(op: Op, operand: Operand) -> int:
    """How many elements of `operand` would be computed if it were inlined in `op`, however `op` is split."""
    return prod(size for factor, size in enumerate(op.sizes) if factor < op.rank or factor in operand.access.factors)


def inline(op: Op, producers: Mapping[Value, Op], shared_factors: Sequence[int] = ()) -> Op:
    """`op` with the bodies of `producers` in place of their loads, recursively. A load stays where that is not affine.

    An inlined reduction gets new factors, except that a plain one of just the sizes of `shared_factors` takes those.
    """
    return _inlined(with_producers(op, producers), tuple(shared_factors))


@by_form
def _inlined(ops: Sequence[Op], shared_factors: tuple[int, ...]) -> Op:
    op, producers = ops[0], {producer.result: producer for producer in ops[1:]}
    draft = Draft(op.sizes)
    loaded: dict[Operand, int] = {}
    inlined = [op]

    def load(operand: Operand) -> int:
        if operand.value not in producers:
            return draft.load(operand)
        if operand not in loaded:
            loaded[operand] = expand(operand)
        return loaded[operand]

    def expand(operand: Operand) -> int:
        aligned = None if operand.access.lookups else align(producers[operand.value], operand.access)
        if aligned is None or not _keeps_pinned_factors(*aligned, draft.sizes):
            return draft.load(operand)
        producer, places = aligned
        reduced = [factor for factor in range(producer.rank, len(producer.sizes)) if producer.sizes[factor] > 1]
        fits = [producer.sizes[f] for f in reduced] == [op.sizes[f] for f in shared_factors]
        if fits and not producer.has_dot and operand.access.factors.isdisjoint(shared_factors):
            places.update({old: at_factor(new) for old, new in zip(reduced, shared_factors)})
        for factor in range(producer.rank, len(producer.sizes)):
            if factor not in places:
                places[factor] = at_factor(draft.new_factor(producer.sizes[factor]))
        inlined.append(producer)
        last = draft.copy(producer, places, load)
        # A float16 matmul is rounded as if it had been stored, so the model gives the bits that its own type does.
        if draft.steps[last].dtype != operand.value.dtype or (producer.has_dot and operand.value.dtype is DType.F16):
            last = draft.apply("cast", operand.value.dtype, last)
        return _guarded(draft, last, operand)

    last = draft.copy(op, load=load)
    return draft.finish(last, op.result, _layers(inlined), min(part.useful for part in inlined))


def _keeps_pinned_factors(producer: Op, places: Places, sizes: Sequence[int]) -> bool:
    for pinned in pinned_factors(producer):
        place = places[pinned]
        if len(place.terms) != 1 or place.offset:
            return False
        factor, coefficient = place.terms[0]
        users = sum(factor in dict(other.terms) for other in places.values())
        if (coefficient, sizes[factor], users) != (1, producer.sizes[pinned], 1):
            return False
    return True


def _guarded(draft: Draft, step: int, operand: Operand) -> int:
    """`step` where `operand` is in range, and its fill elsewhere."""
    dtype = operand.value.dtype

    def unless(lower: Index, upper: Index) -> int:
        inside = draft.apply("le", DType.BOOL, draft.position(lower), draft.position(upper))
        return draft.apply("where", dtype, inside, step, draft.const(operand.access.fill, dtype))

    for index in operand.access.indexes:
        (first, last), length = index.bounds(draft.sizes), index.length(operand.value.shape)
        moving = Index((), index.terms)
        if first < 0:
            step = unless(Index((), offset=-index.offset), moving)
        if last >= length:
            step = unless(moving, Index((), offset=length - 1 - index.offset))
    return step


def _layers(ops: Iterable[Op]) -> tuple[str, ...]:
    """The first names the op in reports, so it comes from the heaviest part."""
    ranked = sorted(ops, key=lambda op: (not op.has_dot, len(op.sizes) == op.rank))
    return tuple(dict.fromkeys(layer for op in ranked for layer in op.layers))
