"""Finds the ops that change few rows of a state or an input, and computes only those rows.

However it was spelled, such an op has a *trigger*: a step with one known value everywhere but at a few positions, and
with that value the op gives back its base. Its own body, evaluated at those positions, gives the new rows.

    y = where(i == p, k, cache)                  becomes   y = update(cache, at p, k)
    y = table - lr * scatter_add(ids, g)         becomes   y = update(table, at ids, table[ids] - lr * totals)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import le, mul

import numpy as np

from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.ir.interpret import run_op
from dojoc.ir.update import update_op, updated_dim
from dojoc.passes.accesses import at_factor, identity_access, normalize
from dojoc.passes.draft import Draft
from dojoc.passes.inline import collective_steps, has_lookups, inline, is_elementwise, overhangs
from dojoc.passes.partial import Same, settle
from dojoc.passes.reductions import extract_reduction
from dojoc.passes.rewrite import Namer, with_live_ops
from dojoc.passes.statics import Statics
from dojort.dtypes import DType, Scalar
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step, identity, prune

_MOST_ROWS = 1 / 2
_MOST_INLINED = 16
_I64 = DType.I64


def update_rows(graph: Graph, least_bytes: float, is_batch_whole: bool = True) -> Graph:
    """Takes a legalized graph without repeats. Tensors of under `least_bytes` are still written whole.

    If it `is_batch_whole`, gradients are summed for just the rows that have any. The batch can then no longer be split.
    """
    rewriter, ops = _Rewriter(graph, is_batch_whole), []
    bases = _bases(graph, least_bytes)
    for op in graph.ops:
        ops += (op.result in bases and rewriter.rewritten(op, bases[op.result])) or [op]
    is_same = len(ops) == len(graph.ops) and all(new is old for new, old in zip(ops, graph.ops))
    return graph if is_same else with_live_ops(graph, ops)


def _bases(graph: Graph, least_bytes: float) -> dict[Value, Operand]:
    """What each result may overwrite: a state, or for an output an input that nothing else needs."""
    states, shown = {item.update: item.value for item in graph.state}, set(graph.outputs.values())
    spare = {v for v in graph.inputs if len(graph.consumers[v]) == 1 and v not in shown} - graph.weight_inputs
    found = {}
    for result in graph.results:
        if result.bytes >= least_bytes and (op := graph.producers.get(result)) and updated_dim(op) is None:
            for operand in op.operands:
                value = operand.value
                is_free = value == states[result] if result in states else value in spare
                is_part = len(value.shape) == op.rank and all(map(le, value.shape, result.shape))
                is_aligned = normalize(operand, op.sizes).access.indexes == identity_access(result.shape).indexes
                if is_free and is_part and is_aligned and value.dtype == result.dtype and 2 * value.size >= result.size:
                    found[result] = operand
    return found


@dataclass(frozen=True)
class _Trigger:
    step: int
    elsewhere: Scalar
    dim: int
    count: int
    positions: Callable[[], Operand]  # Read as if the factor `dim` ran over them
    there: Scalar | None = None  # Its value at all of the positions, if it has one
    first: int | None = None  # Set if they are known, and follow each other from here
    scatter: Op | None = None  # What the step loads, if that is too large to make whole


class _Rewriter:
    def __init__(self, graph: Graph, is_batch_whole: bool) -> None:
        self._graph, self._is_batch_whole, self._namer = graph, is_batch_whole, Namer(graph)
        self._statics = Statics(constant for constant in graph.constants if not constant.trainable)
        self._shared: dict[Hashable, Value] = {}  # All layers write at the same positions.
        self._made: list[Op] = []

    def rewritten(self, old: Op, base: Operand) -> list[Op] | None:
        if not self._may_have_trigger(old):
            return None
        op, self._old, self._made = inline(old, self._conditions(old)), old, []
        producers = self._graph.producers
        if [step.fn[:7] for step in collective_steps(op)] == ["scatter"]:
            scatter, rest = extract_reduction(op, op.body.index(collective_steps(op)[0]), self._namer, keep_rest=True)
            assert rest
            op, producers, self._made = rest, producers | {scatter.result: scatter}, [scatter]
        if not is_elementwise(op):
            return None
        for trigger in self._triggers(op, producers):
            kept, dim = settle(op.body, {trigger.step: trigger.elsewhere})[-1], trigger.dim
            load = op.body[kept.step] if isinstance(kept, Same) else None
            is_base = load and load.fn == "load" and op.operands[load.number] == normalize(base, op.sizes)
            grown = [d for d, length in enumerate(base.value.shape) if length < op.sizes[d]]
            is_covered = not grown or (
                grown == [dim] and trigger.first == base.value.shape[dim] == op.sizes[dim] - trigger.count
            )
            # An input's first dimension may be the batch.
            is_batch = dim == 0 and base.value in self._graph.inputs and not self._is_batch_whole
            is_few = trigger.count <= _MOST_ROWS * op.sizes[dim]
            if is_base and is_covered and is_few and not is_batch and _can_move(op, trigger):
                positions = trigger.positions()
                rows = self._rows(op, trigger, positions)
                return [*self._made, update_op(old, dim, trigger.count, positions, rows, base)]
        return None

    def _may_have_trigger(self, op: Op) -> bool:
        """Most updates are an optimizer's, and are passed over quickly."""
        makers = filter(None, (self._graph.producers.get(operand.value) for operand in op.operands))
        scatters = any(step.fn.startswith("scatter") for each in (op, *makers) for step in each.body)
        return scatters or any(step.fn == "where" for step in op.body)

    def _conditions(self, op: Op) -> dict[Value, Op]:
        """The producers in which a trigger may lie."""
        found: dict[Value, Op] = {}
        pending = [op]
        while pending and len(found) < _MOST_INLINED:
            reader = pending.pop()
            for value in (operand.value for operand in reader.operands):
                if (maker := self._graph.producers.get(value)) and value not in found and self._is_current(maker, op):
                    is_condition = not value.dtype.is_float and is_elementwise(maker) and not has_lookups(maker)
                    scatters = [step.fn[:7] for step in collective_steps(maker)] == ["scatter"]
                    if (is_condition and value.size > 1) or (scatters and not maker.body[-1].combine):
                        found[value] = maker
                        pending.append(maker)
        return found

    def _is_current(self, maker: Op, op: Op) -> bool:
        """Whether all that `maker` reads is still there when `op` runs, which a state's old value may not be."""
        graph = self._graph
        read = {operand.value for operand in maker.operands}
        overwritten = [item.update for item in graph.state if item.value in read and item.update != item.value]
        order = list(graph.producers) if overwritten else []
        return maker.result not in graph.results and all(order.index(v) >= order.index(op.result) for v in overwritten)

    def _triggers(self, op: Op, producers: dict[Value, Op]) -> Iterator[_Trigger]:
        for at in reversed(range(len(op.body))):
            step = op.body[at]
            if step.dtype is DType.BOOL:
                yield from self._known_range(op, at)
            if step.fn == "eq":
                yield from self._equality(op, at)
            maker = producers.get(op.operands[step.number].value) if step.fn == "load" else None
            if maker and maker.body[-1].fn.startswith("scatter") and self._is_current(maker, op):
                yield from self._scattered(op, at, maker)

    def _known_range(self, op: Op, at: int) -> Iterator[_Trigger]:
        """A slice, a concatenation, or positions that are constants."""
        if len(op.step_factors[at]) != 1:
            return
        (dim,) = op.step_factors[at]
        condition = _narrowed(op.sizes, lambda draft: draft.copy(replace(op, body=prune(op.body, at))))
        arrays = [array for o in condition.operands if (array := self._statics.known(o.value)) is not None]
        if len(arrays) < len(condition.operands):
            return
        values = run_op(condition, arrays).ravel()
        for there in (True, False):
            if (hits := np.flatnonzero(values == there)).size:
                first, count = int(hits[0]), int(hits[-1] - hits[0]) + 1

                def positions(first: int = first, count: int = count) -> Operand:
                    place = Index((), ((dim, 1),), first)
                    return self._emit("positions", _resized(op, dim, count), lambda draft: draft.position(place))

                yield _Trigger(at, not there, dim, count, positions, there if hits.size == count else None, first)

    def _equality(self, op: Op, at: int) -> Iterator[_Trigger]:
        """`a == b`, where their difference moves in step with one dimension."""
        left, right = op.body[at].args
        for dim in sorted(op.step_factors[at]):
            slopes = _slopes(op, dim)
            if (rise := slopes[left]) is None or (fall := slopes[right]) is None or abs(rise - fall) != 1:
                continue

            def solved(draft: Draft, dim: int = dim, is_rising: bool = rise > fall) -> int:
                places = {f: Index(()) if f == dim else at_factor(f) for f in range(op.rank)}
                sides = [draft.copy(replace(op, body=prune(op.body, side)), places) for side in (left, right)]
                wide = [draft.apply("cast", _I64, side) for side in sides]
                return draft.apply("sub", _I64, *(wide[::-1] if is_rising else wide))

            def positions(dim: int = dim, solved: Callable[[Draft], int] = solved) -> Operand:
                return self._emit("positions", _resized(op, dim, 1), solved)

            yield _Trigger(at, False, dim, 1, positions, True)

    def _scattered(self, op: Op, at: int, scatter: Op) -> Iterator[_Trigger]:
        """The bins of a scatter that something is aimed at."""
        last, operand = scatter.body[-1], op.operands[op.body[at].number]
        indexes, aim = operand.access.indexes, replace(scatter, body=prune(scatter.body, last.args[0]))
        is_plain = all(len(index.dims) == 1 for index in indexes) and not operand.access.lookups
        if not is_plain or overhangs(op, operand) or len(collective_steps(scatter)) > 1:
            return
        places = {index.dims[0]: index for index in indexes}
        bins, lengths = places[last.number], scatter.sizes[scatter.rank :]
        dim = next((factor for factor, coefficient in bins.terms if coefficient == 1), None)
        if dim is None or sum(dim in dict(index.terms) for index in indexes) > 1:
            return
        rest = replace(bins, terms=tuple(term for term in bins.terms if term[0] != dim))
        is_large = 4 * scatter.result.size > op.result.size
        aims_rows = not rest.terms and scatter.step_factors[last.args[0]] <= set(last.factors)
        if is_large and not (self._is_batch_whole and aims_rows):
            return
        places |= {scatter.rank + number: at_factor(op.rank + number) for number in range(len(lengths))}

        def aimed(draft: Draft) -> int:
            return draft.apply("sub", _I64, draft.apply("cast", _I64, draft.copy(aim, places)), draft.position(rest))

        def positions() -> Operand:
            listed = range(op.rank, op.rank + len(lengths))
            found = self._emit("positions", (*_resized(op, dim, 1), *lengths), aimed, listed)
            merged = Index(tuple(listed), ((dim, 1),) if prod(lengths) > 1 else ())
            return Operand(found.value, Access((*found.access.indexes[: op.rank], merged)))

        assert last.combine
        empty = identity(last.combine, last.dtype)
        yield _Trigger(at, empty, dim, prod(lengths), positions, scatter=scatter if is_large else None)

    def _rows(self, op: Op, trigger: _Trigger, positions: Operand) -> Operand:
        dim, sizes, body = trigger.dim, _resized(op, trigger.dim, trigger.count), list(op.body)
        if trigger.there is not None:
            body[trigger.step] = Step("const", body[trigger.step].dtype, value=trigger.there)
        if trigger.first is not None:
            places = {f: Index((), ((f, 1),), trigger.first * (f == dim)) for f in range(op.rank)}
            return self._emit(
                "rows", sizes, lambda d: d.copy(replace(op, body=tuple(body)), places), None, op.result.dtype
            )
        summed = op.operands[body[trigger.step].number] if trigger.scatter else None
        operands = list(op.operands)
        for number, operand in enumerate(operands):
            if trigger.scatter and operand == summed:
                operands[number] = self._totals(trigger.scatter, operand, dim, sizes, positions)
            elif dim in operand.access.factors:
                operands[number] = self._gathered(operand, dim, sizes, positions)
        along = Step("load", positions.value.dtype, value=len(operands))
        body = [along if step.fn == "index" and step.factors == (dim,) else step for step in body]
        moved = replace(op, operands=(*operands, positions), body=tuple(body))
        return self._emit("rows", sizes, lambda draft: draft.copy(moved), None, op.result.dtype)

    def _gathered(self, operand: Operand, dim: int, sizes: Shape, positions: Operand) -> Operand:
        """What `operand` reads at the positions. Those outside the result read anything, since they are dropped."""

        def clamped(index: Index) -> Operand:
            def build(draft: Draft) -> int:
                others = draft.position(replace(index, terms=tuple(term for term in index.terms if term[0] != dim)))
                scaled = draft.apply("mul", _I64, draft.load(positions), draft.const(dict(index.terms)[dim], _I64))
                low = draft.apply("max", _I64, draft.apply("add", _I64, scaled, others), draft.const(0, _I64))
                return draft.apply("min", _I64, low, draft.const(index.length(operand.value.shape) - 1, _I64))

            return self._emit("places", sizes, build)

        return self._looked_up(operand, sizes, {i: clamped(i) for i in operand.access.indexes if dim in dict(i.terms)})

    def _looked_up(self, operand: Operand, sizes: Shape, instead: dict[Index, Operand]) -> Operand:
        def build(draft: Draft) -> int:
            numbers = {index: draft.steps[draft.load(places)].number for index, places in instead.items()}
            indexes = (Index(i.dims, lookup=numbers[i]) if i in numbers else i for i in operand.access.indexes)
            return draft.load(Operand(operand.value, Access(tuple(indexes))))

        return self._emit("old_rows", sizes, build)

    def _totals(self, scatter: Op, operand: Operand, dim: int, sizes: Shape, positions: Operand) -> Operand:
        """The scatter's bins at the positions. It is made with one for each, and equal positions share the last."""
        last, count = scatter.body[-1], sizes[dim]
        slots = self._last_equals(positions, count, scatter.sizes[last.number])
        lengths = scatter.sizes[scatter.rank :]
        terms = [(scatter.rank + at, prod(lengths[at + 1 :])) for at, length in enumerate(lengths) if length > 1]
        body = (*scatter.body[:-1], Step("load", _I64, value=len(scatter.operands)))
        narrow = replace(
            scatter,
            operands=(*scatter.operands, Operand(slots, Access((Index((0,), tuple(terms)),)))),
            body=(*body, replace(last, args=(len(body) - 1, last.args[1]))),
        )
        draft = Draft((*_resized(scatter, last.number, count), *lengths))
        made = draft.finish(
            draft.copy(narrow), Value("", tuple(draft.sizes[: scatter.rank]), scatter.result.dtype), (), 1
        )
        bins = next(index for index in operand.access.indexes if index.dims == (last.number,))
        each = Operand(slots, Access.plain([dim if count > 1 else None]))
        return self._looked_up(Operand(self._add("totals", made), operand.access), sizes, {bins: each})

    def _last_equals(self, positions: Operand, count: int, length: int) -> Value:
        """For each position, the number of the last one that equals it: by all pairs, or through a table if less."""

        def at(draft: Draft, factor: int) -> int:
            dims = tuple(range(len(positions.value.shape)))
            return draft.load(Operand(positions.value, Access((Index(dims, ((factor, 1),) * (count > 1)),))))

        def inside(draft: Draft, factor: int) -> int:
            """Positions that are out of range share a bin of their own."""
            low = draft.apply("lt", DType.BOOL, at(draft, factor), draft.const(0, _I64))
            high = draft.apply("min", _I64, at(draft, factor), draft.const(length, _I64))
            return draft.apply("where", _I64, low, draft.const(length, _I64), high)

        if count**2 <= 8 * length:
            draft = Draft((count, count))
            is_equal = draft.apply("eq", DType.BOOL, at(draft, 0), at(draft, 1))
            number = draft.apply("where", _I64, is_equal, draft.position(at_factor(1)), draft.const(0, _I64))
            last = draft.add(Step("reduce_max", _I64, (number,), factors=(1,)))
            return self._add("slots", draft.finish(last, Value("", (count,), _I64), (), 1))
        bins, draft = self._emit("bins", (count,), lambda draft: inside(draft, 0)), Draft((length + 1, count))
        aim = draft.load(Operand(bins.value, Access.plain([1])))
        last = draft.add(Step("scatter_max", _I64, (aim, draft.position(at_factor(1))), 0, (1,)))
        table = Operand(self._add("last", draft.finish(last, Value("", (length + 1,), _I64), (), 1)), Access.plain([0]))
        return self._looked_up(table, (count,), {table.access.indexes[0]: bins}).value

    def _emit(
        self,
        role: str,
        sizes: Shape,
        build: Callable[[Draft], int],
        whole: Sequence[int] | None = None,
        dtype: DType | None = None,
    ) -> Operand:
        """What `build` computes over `sizes`, as an operand. With `whole`, it is a new value with those factors."""
        op = _narrowed(sizes, build, whole or (), dtype)
        if op.is_view and whole is None and not overhangs(op, op.operands[0]):
            return op.operands[0]
        return Operand(self._add(role, op), identity_access(op.result.shape))

    def _add(self, role: str, op: Op) -> Value:
        if (key := (op.form, *(operand.value for operand in op.operands))) not in self._shared:
            self._shared[key] = self._namer.value(f"{self._old.result.name}.{role}", op.result.shape, op.result.dtype)
            self._made.append(replace(op, result=self._shared[key], layers=self._old.layers))
        return self._shared[key]


def _narrowed(sizes: Shape, build: Callable[[Draft], int], whole: Sequence[int] = (), dtype: DType | None = None) -> Op:
    """A nameless op, of length 1 along the factors that it does not vary with."""
    draft = Draft(sizes)
    last = build(draft)
    op = draft.finish(last, Value("", sizes, dtype or draft.steps[last].dtype), (), 1.0)
    shape = tuple(size if f in op.step_factors[-1] or f in whole else 1 for f, size in enumerate(sizes))
    return replace(op, result=replace(op.result, shape=shape), sizes=shape)


def _resized(op: Op, dim: int, length: int) -> Shape:
    return (*op.sizes[:dim], length, *op.sizes[dim + 1 : op.rank])


def _can_move(op: Op, trigger: _Trigger) -> bool:
    """A lookup reads no fill, and takes no positions that are looked up themselves."""
    moving = [operand for operand in op.operands if trigger.dim in operand.access.factors]
    is_wide = all(step.dtype is _I64 for step in op.body if step.fn == "index")
    return trigger.first is not None or (is_wide and not any(o.access.lookups or overhangs(op, o) for o in moving))


def _slopes(op: Op, dim: int) -> list[int | None]:
    """By how much each integer step grows along `dim`. None where that is not one number."""
    slopes: list[int | None] = []
    for step, factors in zip(op.body, op.step_factors):
        args = [slopes[arg] for arg in step.args]
        known = [slope for slope in args if slope is not None]
        if step.dtype.is_float or step.dtype is DType.BOOL:
            slopes.append(None)
        elif dim not in factors:
            slopes.append(0)
        elif step.dtype not in (_I64, DType.I32) or len(known) < len(args):
            slopes.append(None)
        else:
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(step.fn)
            slopes.append(1 if step.fn == "index" else sum(map(mul, signs, known)) if signs else None)
    return slopes
