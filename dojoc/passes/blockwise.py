"""Takes a softmax's maximum and its sum in one sweep over the scores, where a core cannot hold whole rows.

Each block of keys gives its own maximum m, and its sum t of exp(score - m). A row's statistics follow from those:

    max(scores) = max(m)        sum(exp(scores - shift)) = sum(t * exp(m - shift))
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import inf, prod

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.accesses import at_factor, identity_access
from dojoc.passes.draft import Draft
from dojoc.passes.inline import collective_steps, has_lookups
from dojoc.passes.rewrite import Namer, with_live_ops
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step, prune

# A core takes a whole block. Short ones leave many statistics to combine.
_FEWEST_KEYS, _MOST_KEYS = 32, 256
_SRAM_SHARE = 1 / 16  # For one block's keys


def sweep_blocks(graph: Graph, sram_bytes: int) -> Graph:
    """Takes a graph whose reductions recompute their scores."""
    namer = Namer(graph)
    maxima: dict[Hashable, Op] = {}
    instead: dict[Value, list[Op]] = {}
    for op in graph.ops:
        steps, last = collective_steps(op), op.body[-1]
        if len(steps) != 2 or steps[0].fn != "dot" or steps[1] is not last or len(last.factors) != 1:
            continue
        if last.fn == "reduce_max" and op.result.dtype is DType.F32:
            maxima[_described(op, last.args[0])] = op
        elif (parts := _shifted_exponentials(op)) and (keys := _block_size(op, sram_bytes)):
            scores, shift = parts
            if maximum := maxima.pop(_described(op, scores), None):
                blocks = _blocks(maximum, keys, namer)
                instead[maximum.result] = [blocks, _row_maximum(blocks, maximum)]
                instead[op.result] = [_row_sum(blocks, op, shift)]
    return with_live_ops(graph, (new for op in graph.ops for new in instead.get(op.result, [op]))) if instead else graph


def _described(op: Op, scores: int) -> Hashable:
    """A key that is equal for reductions over the same scores, along the same factor."""
    body = prune(op.body, scores)
    steps = tuple(op.operands[step.number] if step.fn == "load" else step for step in body)
    return op.sizes, op.result.shape, op.body[-1].factors, steps


def _shifted_exponentials(op: Op) -> tuple[int, int] | None:
    """The steps `scores` and `shift`, if the op sums exp(scores - shift) with one shift for each row."""
    last = op.body[-1]
    term = op.body[last.args[0]]
    if last.fn != "reduce_add" or term.fn != "exp" or op.body[term.args[0]].fn != "sub":
        return None
    scores, shift = op.body[term.args[0]].args
    is_shared = op.body[shift].fn == "load" and op.step_factors[shift].isdisjoint(last.factors)
    return (scores, shift) if is_shared and not has_lookups(op) else None


def _block_size(op: Op, sram_bytes: int) -> int | None:
    length = op.sizes[op.body[-1].factors[0]]
    key_bytes = prod(op.sizes[op.rank :]) // length * DType.F32.bytes
    most = min(_MOST_KEYS, int(_SRAM_SHARE * sram_bytes / key_bytes))
    return next((keys for keys in range(most, _FEWEST_KEYS - 1, -1) if length % keys == 0), None)


def _blocks(maximum: Op, keys: int, namer: Namer) -> Op:
    """The blocks' statistics. It has two more dimensions than the maximum: the block, and maximum or sum."""
    rank, along = maximum.rank, maximum.body[-1].factors[0]
    shape = (*maximum.result.shape, maximum.sizes[along] // keys, 2)
    draft = Draft((*shape, *(keys if f == along else maximum.sizes[f] for f in range(rank, len(maximum.sizes)))))
    places = {factor: at_factor(factor + 2 * (factor >= rank)) for factor in range(len(maximum.sizes))}
    places[along] = Index((), ((rank, keys), (along + 2, 1)))
    scores = draft.copy(replace(maximum, body=prune(maximum.body, maximum.body[-1].args[0])), places)
    largest = draft.add(Step("reduce_max", DType.F32, (scores,), factors=(along + 2,)))
    # A block that is wholly masked must sum to zero, and one with an infinite score to infinity, not to NaN.
    is_infinite = draft.apply("eq", DType.BOOL, draft.apply("abs", DType.F32, largest), draft.const(inf, DType.F32))
    shift = draft.apply("where", DType.F32, is_infinite, draft.const(0, DType.F32), largest)
    terms = draft.apply("exp", DType.F32, draft.apply("sub", DType.F32, scores, shift))
    total = draft.add(Step("reduce_add", DType.F32, (terms,), factors=(along + 2,)))
    is_first = draft.apply("eq", DType.BOOL, draft.position(at_factor(rank + 1)), draft.const(0, DType.I64))
    result = namer.value(f"{maximum.result.name}.blocks", shape, DType.F32)
    return draft.finish(draft.apply("where", DType.F32, is_first, largest, total), result, maximum.layers, 1.0)


def _statistic(blocks: Op, which: int) -> Operand:
    *rows, last = identity_access(blocks.result.shape).indexes
    return Operand(blocks.result, Access((*rows, Index(last.dims, offset=which))))


def _row_maximum(blocks: Op, maximum: Op) -> Op:
    draft = Draft(blocks.result.shape[:-1])
    last = draft.add(Step("reduce_max", DType.F32, (draft.load(_statistic(blocks, 0)),), factors=(maximum.rank,)))
    return draft.finish(last, maximum.result, maximum.layers, 1.0)


def _row_sum(blocks: Op, op: Op, shift: int) -> Op:
    draft = Draft(blocks.result.shape[:-1])
    largest, total = (draft.load(_statistic(blocks, which)) for which in (0, 1))
    excess = draft.apply("sub", DType.F32, largest, draft.load(op.operands[op.body[shift].number]))
    terms = draft.apply("mul", DType.F32, total, draft.apply("exp", DType.F32, excess))
    last = draft.add(Step("reduce_add", DType.F32, (terms,), factors=(op.rank,)))
    return draft.finish(last, op.result, op.layers, 1.0)
