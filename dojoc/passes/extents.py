"""Leaves out the work that a causal or sliding mask removes.

A reduction whose terms are masked is cut into bands, each over just the range that it can see. A band is an op of its
own on all the cores, which balances the triangle over them.

    keys ->          [#..]
    queries          [##.]      three ops, over one, two and three thirds of the keys
                     [###]
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import inf, prod

import numpy as np

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.accesses import at_factor, identity_access, normalize, pinned_factors
from dojoc.passes.draft import Draft
from dojoc.passes.inline import collective_steps, inline, is_collective, is_elementwise
from dojoc.passes.intervals import Interval, Intervals
from dojoc.passes.partial import settle
from dojoc.passes.rewrite import Namer
from dojort.dtypes import Array, DType, Scalar
from dojort.kernel.access import Access, Index
from dojort.kernel.body import identity

_MOST_BANDS = 16  # They leave 53% of a triangle's square. Each adds ops to plan.
FEWEST_ROWS = 2048
# The scores of an average band, per byte of SRAM, that repay spreading its operands over the cores again
_LEAST_SCORES, _LEAST_SCORES_WITH_LOCAL_DRAM = 1 / 32, 1 / 2
KEY_BLOCK = 256  # The softmax's statistics are taken in blocks of keys.
_MOST_LEFT = 7 / 8
_VERY_NEGATIVE = -1e30  # What models add in place of minus infinity is at most this.


@dataclass(frozen=True)
class Mask:
    """A step of `op`, and the value with which it hides a point."""

    op: Op
    step: int
    hiding: Scalar
    intervals: Intervals

    def visible(self, row: int | None, column: int) -> tuple[Array, Array]:
        """For each position along the factor `row`, the start and the end of the range of `column` that may be seen."""
        count, length = 1 if row is None else self.op.sizes[row], self.op.sizes[column]
        ends = []
        for is_start in (True, False):
            hidden, open_ = np.zeros(count), np.full(count, length + 1.0)  # Bisects for the longest hidden stretch.
            for _ in range(length.bit_length() + 1):
                tried = np.maximum((hidden + open_) // 2, 1)
                span = (0 * tried, tried - 1) if is_start else (length - tried, 0 * tried + length - 1)
                is_hidden = self._hides(self._values(row, column, span))
                hidden, open_ = np.where(is_hidden, tried, hidden), np.where(is_hidden, open_, tried)
            ends.append(hidden.astype(np.int64))
        return ends[0], length - ends[1]

    def may_hide(self) -> bool:
        """False for most of what a model adds, which is no mask at all."""
        low, high = self._values(None, 0, (np.zeros(()), np.array(self.op.sizes[0] - 1.0)))
        return self.hiding != -inf or bool(low <= _VERY_NEGATIVE and high < inf)

    def shows_all_rows(self, row: int | None, column: int) -> bool:
        """A finite mask hides nothing in a row that it covers wholly, so each must be sure to have a visible point."""
        if self.hiding != -inf:
            return True
        last = np.maximum(self.visible(row, column)[1] - 1.0, 0)
        return bool((self._values(row, column, (last, last))[0] > _VERY_NEGATIVE).all())

    def _values(self, row: int | None, column: int, span: Interval) -> Interval:
        boxes: list[Interval] = [(np.zeros(()), np.array(size - 1.0)) for size in self.op.sizes]
        boxes[column] = span
        if row is not None:
            boxes[row] = (np.arange(self.op.sizes[row], dtype=float),) * 2
        return self.intervals.of(self.op, self.step, boxes)

    def _hides(self, values: Interval) -> Array:
        if self.hiding == -inf:
            return values[1] <= _VERY_NEGATIVE
        return np.asarray((values[0] == self.hiding) & (values[1] == self.hiding))


def masks_of(op: Op, intervals: Intervals) -> Iterator[Mask]:
    """The conditions that it selects by, and what it adds."""
    follows_dot: list[bool] = []
    for step in op.body:
        follows_dot.append(is_collective(step) or any(follows_dot[arg] for arg in step.args))
        if step.fn == "where" and not follows_dot[step.args[0]]:
            yield from (Mask(op, step.args[0], hiding, intervals) for hiding in (False, True))
        elif step.fn == "add" and step.dtype.is_float:
            added = (arg for arg in step.args if not follows_dot[arg] and op.step_factors[arg])
            yield from (Mask(op, arg, -inf, intervals) for arg in added)


def skip_masked(graph: Graph, sram_bytes: int, local_dram: bool) -> Graph:
    """Takes a graph whose reductions recompute their scores. `sram_bytes` is that of all cores."""
    intervals, namer, ops = Intervals(graph), Namer(graph), list[Op]()
    least_points = sram_bytes * (_LEAST_SCORES_WITH_LOCAL_DRAM if local_dram else _LEAST_SCORES)
    for op in graph.ops:
        is_large = op.has_dot and sum(size >= 2 * FEWEST_ROWS for size in op.sizes) >= 2
        cuts = (_banded(mask, least_points, namer) for mask in masks_of(op, intervals)) if is_large else ()
        ops += next(filter(None, cuts), [op])
    return replace(graph, ops=tuple(ops)) if len(ops) > len(graph.ops) else graph


def _banded(mask: Mask, least_points: float, namer: Namer) -> list[Op] | None:
    op = mask.op
    factors = sorted(op.step_factors[mask.step] - pinned_factors(op), key=lambda factor: -op.sizes[factor])[:2]
    if len(factors) < 2 or not min(factors) < op.rank <= max(factors):
        return None
    row, column = sorted(factors)
    affordable = int(_masked_points(mask, column) / (2 * least_points))
    count = min(_MOST_BANDS, op.sizes[row] // FEWEST_ROWS, affordable)
    if count < 2 or not mask.may_hide():
        return None
    starts, ends = mask.visible(row, column)
    bands = []
    for first, end in pairwise(np.linspace(0, op.sizes[row], count + 1).astype(int).tolist()):
        low = min(int(starts[first:end].min()), op.sizes[column] - 1) // KEY_BLOCK * KEY_BLOCK
        high = min(max(-(-int(ends[first:end].max()) // KEY_BLOCK) * KEY_BLOCK, low + KEY_BLOCK), op.sizes[column])
        bands.append({row: range(first, end), column: range(low, high)})
    left = sum(len(band[row]) * len(band[column]) for band in bands) / (op.sizes[row] * op.sizes[column])
    if left > _MOST_LEFT or not (mask.shows_all_rows(row, column) and mask.shows_all_rows(column, row)):
        return None
    parts = [within(op, band, f"{op.result.name}.band{at}", namer) for at, band in enumerate(bands)]
    return [*parts, _joined(op, parts, row)]


def _masked_points(mask: Mask, column: int) -> int:
    """How many terms the reductions along `column` have, if those that are hidden change none of them. Else 0."""
    op, points = mask.op, 0
    values = settle(op.body, {mask.step: mask.hiding})
    for step in op.body:
        if column in step.factors and step.fn != "index":
            is_plain = step.combine and step.fn.startswith(("dot", "reduce"))
            neutral = [arg for arg in step.args if is_plain and values[arg] == identity(str(step.combine), step.dtype)]
            if not neutral:
                return 0
            points = max(points, prod(op.sizes[factor] for factor in op.step_factors[neutral[0]]))
    return points


def skip_unseen(graph: Graph) -> Graph:
    """Leaves out the keys and values that no query can see, so a cache of known length is read only so far.

    It follows `fuse_attention`, so scores are either recomputed in each reduction or, as for one token, stored.
    """
    intervals, namer, seen, instead = Intervals(graph), Namer(graph), set[Value](), dict[Value, list[Op]]()
    for op in graph.ops:
        if op.has_dot and len(collective_steps(op)) > 1:
            instead[op.result] = _fewer_terms(op, {}, intervals, namer, KEY_BLOCK)
        elif op.rank and op.result not in seen and max(op.sizes) > KEY_BLOCK and any(s.fn == "exp" for s in op.body):
            region, dots = _around(graph, op)
            seen.update(region)
            for dot in dots.values() if any(any(masks_of(each, intervals)) for each in region.values()) else ():
                if any(operand.value in region for operand in dot.operands):
                    instead[dot.result] = _fewer_terms(dot, region, intervals, namer)
                else:
                    instead[dot.result] = _fewer_scores(graph, dot, region, intervals, namer)
    if not any(instead.values()):
        return graph
    return replace(graph, ops=tuple(new for op in graph.ops for new in instead.get(op.result) or [op]))


def _seen(mask: Mask, column: int, block: int = 1) -> range | None:
    """What any query may see, if that is much less than all."""
    length = mask.op.sizes[column]
    if length <= KEY_BLOCK or column not in mask.op.step_factors[mask.step] or not mask.may_hide():
        return None
    start, end = (int(each[0]) for each in mask.visible(None, column))
    start, end = start // block * block, min(-(-end // block) * block, length)
    return range(start, end) if 0 < end - start <= _MOST_LEFT * length and mask.shows_all_rows(None, column) else None


def _fewer_terms(dot: Op, region: Mapping[Value, Op], intervals: Intervals, namer: Namer, block: int = 1) -> list[Op]:
    whole = inline(dot, region) if region else dot
    for mask, column in product(masks_of(whole, intervals), range(dot.rank, len(dot.sizes))):
        if whole.sizes == dot.sizes and _masked_points(mask, column) and (seen := _seen(mask, column, block)):
            return [replace(within(dot, {column: seen}, dot.result.name, namer), result=dot.result)]
    return []


def _fewer_scores(graph: Graph, dot: Op, region: Mapping[Value, Op], intervals: Intervals, namer: Namer) -> list[Op]:
    """Scores that go nowhere but into the mask are computed in part, and padded."""
    value, chain = dot.result, dict[Value, Op]()
    while len(readers := graph.consumers[value]) == 1 and readers[0].result in region and value not in graph.results:
        whole, value = inline(readers[0], chain), readers[0].result
        chain[value] = readers[0]
        read = [operand.access for operand in whole.operands if operand.value == dot.result]
        for mask in masks_of(whole, intervals) if len(read) == 1 else ():
            for index in read[0].indexes if settle(whole.body, {mask.step: mask.hiding})[-1] == -inf else ():
                is_plain = len(index.dims) == 1 and not index.offset and [c for _, c in index.terms] == [1]
                if is_plain and (seen := _seen(mask, index.terms[0][0])):
                    part = within(dot, {index.dims[0]: seen}, f"{dot.result.name}.seen", namer)
                    return [part, _joined(dot, [part], index.dims[0], seen.start)]
    return []


def within(op: Op, ranges: Mapping[int, range], name: str, namer: Namer) -> Op:
    """`op` with those factors over just those ranges."""
    sizes = [len(ranges[f]) if f in ranges else size for f, size in enumerate(op.sizes)]
    places = {f: Index((), ((f, 1),), ranges[f].start if f in ranges else 0) for f in range(len(sizes))}
    draft, result = Draft(sizes), namer.value(name, tuple(sizes[: op.rank]), op.result.dtype)
    return draft.finish(draft.copy(op, places), result, op.layers, op.useful)


def _joined(op: Op, parts: list[Op], dim: int, start: int = 0) -> Op:
    draft, last = Draft(op.result.shape), 0
    for part in parts:
        indexes = list(identity_access(op.result.shape).indexes)
        indexes[dim] = replace(indexes[dim], offset=-start)
        loaded = draft.load(normalize(Operand(part.result, Access(tuple(indexes))), op.result.shape))
        is_earlier = draft.apply("lt", DType.BOOL, draft.position(at_factor(dim)), draft.const(start, DType.I64))
        last = draft.apply("where", op.result.dtype, is_earlier, last, loaded) if part is not parts[0] else loaded
        start += part.result.shape[dim]
    return draft.finish(last, op.result, op.layers, 1.0)


def masked_flops(graph: Graph) -> int:
    """The FLOPs that an unfused graph's matmuls spend on scores that a known mask hides from a softmax."""
    intervals, shares, seen, removed = Intervals(graph), dict[Hashable, float](), set[Value](), 0.0
    for op in graph.ops:
        if op.rank > 1 and op.result not in seen and any(step.fn == "exp" for step in op.body):
            region, dots = _around(graph, op)
            seen.update(region)
            share = 0.0
            for each in region.values() if dots else ():
                outside = (o.value for o in each.operands if o.value not in region and o.value not in dots)
                if (key := (each.form, *outside)) not in shares:
                    shares[key] = max(map(_hidden_share, masks_of(each, intervals)), default=0.0)
                share = max(share, shares[key])
            removed += share * sum(dot.flops for dot in dots.values())
    return round(removed)


def _hidden_share(mask: Mask) -> float:
    op, factors = mask.op, sorted(mask.op.step_factors[mask.step])
    masked = settle(op.body, {mask.step: mask.hiding})[-1]
    if not factors or not isinstance(masked, float) or masked > _VERY_NEGATIVE or not mask.may_hide():
        return 0.0
    starts, ends = mask.visible(factors[-2] if factors[1:] else None, factors[-1])
    return 1 - float(np.maximum(ends - starts, 0).mean()) / op.sizes[factors[-1]]


def _around(graph: Graph, first: Op) -> tuple[dict[Value, Op], dict[Value, Op]]:
    """The elementwise ops that are linked to `first` by floats of its size, and the matmuls at their edge."""
    size, region, dots = first.result.size, dict[Value, Op](), dict[Value, Op]()
    found, pending = {first.result}, [first.result]
    while pending:
        value = pending.pop()
        for op in filter(None, (graph.producers.get(value), *graph.consumers[value])):
            if op.has_dot:
                dots[op.result] = op
            elif is_elementwise(op) and op.result.size == size and op.operands:
                region[op.result] = op
                linked = (op.result, *(operand.value for operand in op.operands))
                pending += (new := {v for v in linked if v.size == size and v.dtype.is_float} - found)
                found |= new
    return region, dots
