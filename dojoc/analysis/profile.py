"""What an op's factors allow: which may be split, how its loops nest, and what a core has to hold."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from dojoc.analysis.caching import per_graph
from dojoc.analysis.probes import Probes
from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.ir.update import work_done
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.kernel.body import Body, Step
from dojort.kernel.order import Transposes, transposes_of
from dojort.kernel.work import Work, work_of


@dataclass(frozen=True, eq=False)
class Profile:
    op: Op

    @cached_property
    def executed(self) -> Profile:
        """The profile of the work that is done. An update is cut like its whole result, but moves only its rows."""
        return self if (op := work_done(self.op)) is self.op else Profile(op)

    @cached_property
    def reduction(self) -> int | None:
        """The step that may be computed in parts: the largest reduction that no other one waits for."""
        body = self.op.body
        awaited: set[int] = set()
        for position in reversed(range(len(body))):
            if position in awaited or body[position].factors:
                awaited.update(body[position].args)
        outermost = [position for position, step in enumerate(body) if step.combine and position not in awaited]
        return max(outermost, key=lambda at: prod(self.op.sizes[f] for f in body[at].factors), default=None)

    @cached_property
    def _separable(self) -> tuple[bool, ...]:
        op = self.op
        uses = Counter(f for step in op.body if step.fn != "index" for f in step.factors)
        partial = () if self.reduction is None else op.body[self.reduction].factors
        # Traffic is counted one index at a time, which a diagonal (a factor in two indexes) would defeat.
        indexed = (Counter(f for index in o.access.indexes for f, _ in index.terms) for o in op.operands)
        diagonal = {f for counts in indexed for f, count in counts.items() if count > 1}
        whole = diagonal.union(op.call.factors(op.call.whole) if op.call else ())
        return tuple(
            f not in whole and uses[f] == (f in partial) and (f < op.rank or f in partial) for f in range(len(op.sizes))
        )

    @cached_property
    def loopable(self) -> tuple[bool, ...]:
        """Per factor: whether it can be cut over time."""
        return tuple(size > 1 and can for size, can in zip(self.op.sizes, self._separable))

    @cached_property
    def idle_factors(self) -> tuple[int, ...]:
        """The result's dimensions of length 1. Cutting one only leaves idle cores between the busy ones."""
        return tuple(f for f in range(self.op.rank) if self.op.sizes[f] == 1 and self._separable[f])

    @cached_property
    def splittable(self) -> tuple[bool, ...]:
        """Per factor: whether it can be cut across cores. Nothing may follow a reduction whose parts lie apart."""
        is_last = self.reduction == len(self.op.body) - 1
        return tuple(allowed and (f < self.op.rank or is_last) for f, allowed in enumerate(self.loopable))

    @cached_property
    def loop_order(self) -> tuple[int, ...]:
        """Reduced factors innermost. Before them, those of larger operands go further out, to be fetched less often."""
        op = self.op

        def weight(factor: int) -> int:
            return sum(o.value.bytes for o, factors in zip(op.operands, op.operand_factors) if factor in factors)

        return (*sorted(range(op.rank), key=weight, reverse=True), *range(op.rank, len(op.sizes)))

    @cached_property
    def mesh_order(self) -> tuple[int, ...]:
        """The factors from slowest to fastest along a side of the mesh.

        The parts of a reduction lie next to each other. But a sum over the leading dimensions of large operands, as in
        a weight's gradient, comes first, since that is how those operands lie.
        """
        op = self.op
        leading = set(range(op.rank, len(op.sizes)))
        for operand in op.operands:
            factors = [factor for index in operand.access.indexes for factor, _ in index.terms]
            first_kept = next((at for at, factor in enumerate(factors) if factor < op.rank), len(factors))
            is_vector = op.has_dot and first_kept == len(factors)
            leading -= set(factors[0 if is_vector else first_kept :])
        if not any(operand.value.size > op.result.size for operand in op.operands):
            leading = set()
        return tuple(sorted(range(len(op.sizes)), key=lambda factor: factor not in leading))

    @cached_property
    def partial_dtype(self) -> DType:
        """Partial sums of narrow floats are kept in fp32."""
        return (self.op.result.dtype if self.reduction is None else self.op.body[self.reduction].dtype).wide

    @cached_property
    def probes(self) -> list[Probes]:
        return [Probes.of(self.op, operand) for operand in range(len(self.op.operands))]

    @cached_property
    def work(self) -> Work:
        return work_of(self.op.body, self.op.operand_factors, self.op.sizes)

    @cached_property
    def transposes(self) -> Transposes:
        op = self.op
        accesses = [operand.access for operand in op.operands]
        return transposes_of(op.body, self.work, accesses, op.operand_factors, op.rank, op.sizes)


@per_graph
def profiles_of(graph: Graph) -> dict[Value, Profile]:
    """Each op's profile, by its result. Ops that cost the same share one, also across graphs."""
    by_form = {form: _profile_of(op) for form, op in {op.form: op for op in graph.ops}.items()}
    return {op.result: by_form[op.form] for op in graph.ops}


def _profile_of(op: Op) -> Profile:
    nameless = tuple(Operand(replace(o.value, name=f"${at}"), _at_first_row(o)) for at, o in enumerate(op.operands))
    return _profile(Op(replace(op.result, name=""), op.sizes, nameless, _without_numbers(op.body)))


_profile = lru_cache(maxsize=4096)(Profile)


def _without_numbers(body: Body) -> Body:
    return tuple(Step("const", step.dtype, value=0) if step.fn == "const" else step for step in body)


def _at_first_row(operand: Operand) -> Access:
    """Any one row costs as much to read as the first, so the steps of a recurrence are alike."""
    access, shape = operand.access, operand.value.shape
    indexes = (i if i.terms or i.overhangs(shape, ()) else replace(i, offset=0) for i in access.indexes)
    return replace(access, indexes=tuple(indexes)) if any(i.offset and not i.terms for i in access.indexes) else access
