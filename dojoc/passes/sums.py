"""Takes two sums over a large tensor in one pass, as batch norm needs both forward and backward.

a = sum(g);  b = sum(g * x)   becomes   both[k] = sum(g if k == 0 else g * x),  with a and b read from `both`
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.accesses import at_factor, identity_access
from dojoc.passes.draft import Draft
from dojoc.passes.fuse import MAX_OPERANDS
from dojoc.passes.inline import collective_steps, has_lookups, inline
from dojoc.passes.rewrite import Namer, with_live_ops
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step, prune

# Choosing between two summands takes vector work, which pays only for a tensor that is likely to lie in DRAM.
_LARGE_SHARE = 1 / 32
# Sums of fewer terms are windows of a pool rather than statistics, and their results are not small.
_FEWEST_TERMS = 64


def pair_sums(graph: Graph, cores: int, sram_bytes: int) -> Graph:
    """Takes a fused graph, whose types are final."""
    large_bytes = cores * sram_bytes * _LARGE_SHARE
    namer, turns = Namer(graph), {op.result: turn for turn, op in enumerate(graph.ops)}
    unpaired: dict[tuple[Operand, tuple[int, ...]], Op] = {}  # The latest sum that reads each large operand
    replaced: dict[Value, list[Op]] = {}
    parts: dict[Value, Op] = {}  # Each sum, as an elementwise op on its pair
    for second in filter(_is_statistic, graph.ops):
        keys = [(o, second.sizes) for o in second.operands if second.points(o) * o.value.dtype.bytes >= large_bytes]
        for first in (unpaired[key] for key in keys if key in unpaired and unpaired[key].result not in parts):
            squares = _squares_about(first, second)
            summed = squares or second
            if (place := _place(graph, turns, first, summed)) is None or not _match(first, summed):
                continue
            both = _stacked(first, summed, namer)
            parts[first.result] = _part(both, 0, first)
            parts[second.result] = _centred(both, second) if squares else _part(both, 1, second)
            replaced |= {first.result: [], second.result: []}
            replaced[place] += [both, parts[first.result]]
            replaced[second.result].append(parts[second.result])
            turns[first.result] = turns[place]
            break
        else:
            unpaired |= dict.fromkeys(keys, second)
    if not parts:
        return graph
    views = {value: op for value, op in parts.items() if op.is_view}
    return with_live_ops(graph, (_reading(new, views) for op in graph.ops for new in replaced.get(op.result, [op])))


def _is_statistic(op: Op) -> bool:
    is_sum = op.body[-1].fn == "reduce_add" and len(collective_steps(op)) == 1 and not has_lookups(op)
    return is_sum and op.result.dtype is DType.F32 and prod(op.sizes[op.rank :]) >= _FEWEST_TERMS


def _match(first: Op, second: Op) -> bool:
    return first.rank == second.rank and len({*first.operands, *second.operands}) <= MAX_OPERANDS


def _place(graph: Graph, turns: dict[Value, int], first: Op, second: Op) -> Value | None:
    """Which of the two sums can be replaced by their pair, if either. Then neither depends on the other."""
    if all(turns.get(operand.value, -1) < turns[first.result] for operand in second.operands):
        return first.result
    if all(turns[reader.result] > turns[second.result] for reader in graph.consumers[first.result]):
        return second.result
    return None


def _squares_about(first: Op, second: Op) -> Op | None:
    """The sum of x * x, if `first` sums x and `second` sums (x - m) ** 2, where m is the same for all the terms.

    The variance then follows without a second pass. That cancels digits where the mean is far above the deviation,
    but the 24 bits of a float32 sum outlast the 8 of a bfloat16 x.
    """
    body = second.body
    square = body[body[-1].args[0]]
    if square.fn != "mul" or square.args[0] != square.args[1] or body[square.args[0]].fn != "sub":
        return None
    x, centre = body[square.args[0]].args
    loaded = body[body[x].args[0]] if body[x].fn == "cast" and body[x].dtype is DType.F32 else body[x]
    is_variance = (
        (loaded.fn, loaded.dtype) == ("load", DType.BF16)
        and first.operands == (second.operands[loaded.number],)
        and all(step.fn == "load" or (step.fn, step.dtype) == ("cast", DType.F32) for step in first.body[:-1])
        and second.step_factors[centre].isdisjoint(body[-1].factors)
    )
    if not is_variance:
        return None
    terms = len(first.body) - 2
    squared = (Step("mul", DType.F32, (terms, terms)), replace(first.body[-1], args=(terms + 1,)))
    return replace(second, operands=first.operands, body=(*first.body[:-1], *squared))


def _stacked(first: Op, second: Op, namer: Namer) -> Op:
    draft = Draft((2, *first.sizes))
    places = {factor: at_factor(factor + 1) for factor in range(len(first.sizes))}
    terms = [draft.copy(replace(op, body=prune(op.body, op.body[-1].args[0])), places) for op in (first, second)]
    is_first = draft.apply("eq", DType.BOOL, draft.position(at_factor(0)), draft.const(0, DType.I64))
    chosen = draft.apply("where", DType.F32, is_first, *terms)
    factors = tuple(factor + 1 for factor in first.body[-1].factors)
    last = draft.add(Step("reduce_add", DType.F32, (chosen,), factors=factors))
    result = namer.value(f"{first.result.name}.pair", (2, *first.result.shape), DType.F32)
    return draft.finish(last, result, tuple(dict.fromkeys(first.layers + second.layers)), 1.0)


def _half(both: Op, half: int) -> Operand:
    moved = (replace(i, dims=(i.dims[0] + 1,)) for i in identity_access(both.result.shape[1:]).indexes)
    return Operand(both.result, Access((Index((0,), offset=half), *moved)))


def _part(both: Op, half: int, op: Op) -> Op:
    return Op(op.result, op.result.shape, (_half(both, half),), (Step("load", DType.F32, value=0),), op.layers)


def _centred(both: Op, op: Op) -> Op:
    """sum((x - m) ** 2) = sum(x * x) - m * (2 * sum(x) - n * m), which rounding must not take below zero."""
    draft, square = Draft(op.sizes), op.body[op.body[-1].args[0]]
    centre = draft.copy(replace(op, body=prune(op.body, op.body[square.args[0]].args[1])))
    total, squares = (draft.load(_half(both, half)) for half in (0, 1))

    def apply(fn: str, *args: int) -> int:
        return draft.apply(fn, DType.F32, *args)

    count = draft.const(prod(op.sizes[op.rank :]), DType.F32)
    excess = apply("mul", centre, apply("sub", apply("add", total, total), apply("mul", centre, count)))
    return draft.finish(apply("max", apply("sub", squares, excess), draft.const(0, DType.F32)), op.result, op.layers, 1)


def _reading(op: Op, views: dict[Value, Op]) -> Op:
    """Takes sums straight from their pairs, unless its body must begin with plain loads."""
    is_reader = any(operand.value in views for operand in op.operands)
    return inline(op, views) if is_reader and not (op.call or op.has_dot) else op
