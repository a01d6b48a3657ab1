"""Keeps attention scores from ever being stored, by recomputing them inside each op that reduces them."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, field
from math import prod

from dojoc.ir.graph import Graph, Op, Value
from dojoc.passes.inline import collective_steps, has_lookups, inline, is_elementwise, overhangs
from dojoc.passes.rewrite import with_live_ops

_MAX_HEAD_SIZE = 256
_MAX_REGION_OPS = 64
_MAX_SIDE_OPS = 16  # For the row statistics, and along the chain that makes a mask
_MAX_SINK_OPERANDS = 12
_SCORE_ROWS = 4  # Held beside one head's keys and values
_SRAM_SHARE = 1 / 3


@dataclass
class _Region:
    """A matmul of two activations, everything elementwise that follows from it, and the reductions that end that."""

    scores: Op
    inner: dict[Value, Op] = field(default_factory=dict)
    sinks: dict[Value, Op] = field(default_factory=dict)


def fuse_attention(graph: Graph, sram_bytes: int) -> Graph:
    weights = _weights(graph)
    regions: list[_Region] = []
    inner: dict[Value, Op] = {}
    sinks: dict[Value, Op] = {}
    for op in graph.ops:
        if op.result not in sinks and _may_be_scores(op, weights) and (region := _grow(graph, op, weights)):
            regions.append(region)
            inner.update(region.inner)
            sinks.update(region.sinks)
    if not regions:
        return graph
    _add_private_producers(graph, inner)
    fused = {value: inline(sink, inner) for value, sink in sinks.items()}
    for region in regions:
        if whole := _with_whole_rows(graph, region, inner, fused, sram_bytes):
            fused[whole.result] = whole
    fused = {value: op for value, op in fused.items() if len(op.operands) <= _MAX_SINK_OPERANDS}
    return with_live_ops(graph, (fused.get(op.result, op) for op in graph.ops))


def _weights(graph: Graph) -> set[Value]:
    """State counts as a weight, but an updated cache, which also depends on the inputs, does not."""
    weights = {*graph.weight_inputs, *graph.stored}
    for op in graph.ops:
        if all(operand.value in weights for operand in op.operands):
            weights.add(op.result)
    return weights


def _may_be_scores(op: Op, weights: set[Value]) -> bool:
    return (
        op.has_dot
        and len(collective_steps(op)) == 1
        and prod(op.sizes[op.rank :]) <= _MAX_HEAD_SIZE
        and all(o.value not in weights and op.points(o) <= op.result.size for o in op.operands)
    )


def _may_be_sink(op: Op, weights: set[Value]) -> bool:
    if op.has_dot:
        return not any(operand.value in weights for operand in op.operands)
    return op.body[-1].fn.startswith("reduce")


def _grow(graph: Graph, scores: Op, weights: set[Value]) -> _Region | None:
    region = _Region(scores, {scores.result: scores})
    pending = [scores.result]
    while pending:
        value = pending.pop()
        if value in graph.results or len(region.inner) > _MAX_REGION_OPS:
            return None
        for reader in graph.consumers[value]:
            read = [operand for operand in reader.operands if operand.value == value]
            if has_lookups(reader) or any(overhangs(reader, o) or reader.points(o) > value.size for o in read):
                return None
            if is_elementwise(reader):
                if reader.result.size > value.size:
                    return None
                if reader.result not in region.inner:
                    region.inner[reader.result] = reader
                    pending.append(reader.result)
            elif _may_be_sink(reader, weights):
                region.sinks[reader.result] = reader
            else:
                return None
    return region


def _add_private_producers(graph: Graph, inner: dict[Value, Op]) -> None:
    """Dropout masks and biases as large as the scores, which nothing else reads, are not stored either."""
    depth: dict[Value, int] = {}
    for op in reversed(graph.ops):
        readers = graph.consumers[op.result]
        if op.result in inner or op.result in graph.results or not all(r.result in inner for r in readers):
            continue
        plain = all(
            is_elementwise(r) and op.result.size >= r.result.size and not any(overhangs(r, o) for o in r.operands)
            for r in readers
        )
        depth[op.result] = 1 + max((depth.get(reader.result, 0) for reader in readers), default=0)
        if plain and is_elementwise(op) and not has_lookups(op) and depth[op.result] <= _MAX_SIDE_OPS:
            inner[op.result] = op


def _with_whole_rows(
    graph: Graph, region: _Region, inner: dict[Value, Op], fused: dict[Value, Op], sram_bytes: int
) -> Op | None:
    """The region's one final dot with the row statistics inside it, if nothing else needs them and a head fits."""
    dots = [sink for sink in region.sinks.values() if sink.has_dot]
    if len(dots) != 1:
        return None
    matmul = dots[0]
    rows = {value: sink for value, sink in region.sinks.items() if sink is not matmul}
    pending = list(rows)
    while pending:
        value = pending.pop()
        if value in graph.results or len(rows) > _MAX_SIDE_OPS:
            return None
        for reader in graph.consumers[value]:
            if reader.result not in region.inner and reader.result not in rows:
                if not is_elementwise(reader) or has_lookups(reader):
                    return None
                rows[reader.result] = reader
                pending.append(reader.result)
    keys = [factor for factor in range(matmul.rank, len(matmul.sizes)) if matmul.sizes[factor] > 1]
    if not rows or _head_bytes(region, matmul) > _SRAM_SHARE * sram_bytes:
        return None
    whole = inline(matmul, ChainMap(rows, inner), keys)
    # More factors would mean that the scores are computed more than once.
    extra = prod(whole.sizes) > prod(fused[matmul.result].sizes)
    return None if extra or any(operand.value in rows for operand in whole.operands) else whole


def _head_bytes(region: _Region, matmul: Op) -> int:
    scores = region.scores
    weighted = {f for o in matmul.operands if o.value in region.inner for f in o.access.factors}
    value_size = prod(matmul.sizes[factor] for factor in range(matmul.rank) if factor not in weighted)
    per_key = prod(scores.sizes[scores.rank :]) + value_size + _SCORE_ROWS
    return prod(matmul.sizes[matmul.rank :]) * per_key * scores.result.dtype.bytes
