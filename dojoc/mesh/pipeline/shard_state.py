"""Divides weights and optimizer state among the replicas, as ZeRO and FSDP do.

    before:  g = allreduce(part);      w = update(w, g);           y = x @ cast(w)
    after:   g' = reducescatter(part); w' = update(w', g');        y = x @ allgather(cast(w'))

Elementwise ops that lead to a sharded update, or follow from shards alone, work on shards. Any other reader gathers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial

from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.mesh.pipeline.batch import SplitGraph
from dojoc.mesh.pipeline.flow import descendants
from dojoc.mesh.pipeline.phases import Turn
from dojoc.passes.accesses import identity_access
from dojoc.passes.rewrite import Namer
from dojoc.plan.crossing import Crossing
from dojoc.plan.file import ShardState
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from dojort.mesh.instructions import When
from dojort.mesh.sharded import Cut


@dataclass(frozen=True)
class Sharding:
    """A shard keeps its tensor's name. A stored one's `read` still gives the whole array."""

    graph: Graph
    crossings: list[Crossing]  # Every collective between the replicas
    places: dict[Value, Value] = field(default_factory=dict)  # For each new value, an old one of its stage and section
    stored: dict[str, Cut] = field(default_factory=dict)


def shard(
    split: SplitGraph,
    turns: Mapping[Value, Turn],
    backward: Set[Value],
    gradients: Set[Value],
    replicas: int,
    mode: ShardState,
) -> Sharding:
    """With `optimizer`, a weight is gathered once in a step. With `all`, again for each pass that reads it, and each
    micro-batch's gradient is scattered at once.
    """
    if replicas == 1:
        return Sharding(split.graph, [])
    dims, scattered = _shard_dims(split, gradients, replicas, mode) if mode != "none" else ({}, {})
    sharding = Sharding(split.graph, [])
    if dims:
        sharding = _Rewriter(split, dims, scattered, replicas, mode == "all").run(turns, backward)
    whole = [Crossing("allreduce", v, "last", combine=each) for v, each in split.totals.items() if v not in scattered]
    return replace(sharding, crossings=[*whole, *sharding.crossings])


def _shard_dims(
    split: SplitGraph, gradients: Set[Value], replicas: int, mode: ShardState
) -> tuple[dict[Value, int], dict[Value, int]]:
    """The dimension along which each sharded value is cut, and each total that is needed only in shards."""
    graph, dims = split.graph, dict[Value, int]()
    trained, outputs = descendants(graph, gradients), set(graph.outputs.values())

    def is_free(op: Op) -> bool:
        return op.result not in dims and op.result not in graph.results and not split.per_part(op.result)

    def agreement(op: Op, factor: int) -> int:
        along = _dims_along(op, factor) or {}
        return sum(dims.get(op.operands[number].value) == dim for number, dim in along.items())

    # A weight comes after its moments, and is cut as they are.
    states = {state.update: state for state in graph.state if state.persistent and state.update in trained}
    for update in graph.ops:
        if (state := states.get(update.result)) and outputs.isdisjoint([state.value, state.update]):
            cuttable = [dim for dim in _best_dims(state.value.shape, replicas) if _dims_along(update, dim) is not None]
            if cuttable:
                dims[state.value] = dims[state.update] = max(cuttable, key=partial(agreement, update))
    for value in (constant.value for constant in graph.constants if mode == "all"):
        if value.dtype.is_float and value.shape[1:] and value not in outputs:
            dims.update(zip([value], _best_dims(value.shape, replicas)))

    wanted: dict[Value, set[int | None]] = defaultdict(set, {value: {None} for value in outputs})  # None: whole
    for op in reversed(graph.ops):
        dim = next(iter(wanted[op.result])) if len(wanted[op.result]) == 1 else None
        if dim is not None and is_free(op) and _dims_along(op, dim) is not None:
            dims[op.result] = dim
        along = _dims_along(op, dims[op.result]) if op.result in dims else None
        for number, operand in enumerate(op.operands):
            wanted[operand.value].add((along or {}).get(number))
    for op in filter(is_free, graph.ops):
        for factor in range(op.rank) if any(operand.value in dims for operand in op.operands) else ():
            cut = [(op.operands[number].value, dim) for number, dim in (_dims_along(op, factor) or {}).items()]
            if cut and all(dims.get(value) == dim and value.size == op.result.size for value, dim in cut):
                dims[op.result] = factor
    return dims, {v: dim for v in split.totals if len(wanted[v]) == 1 for dim in wanted[v] if dim is not None}


def _best_dims(shape: Shape, replicas: int) -> list[int]:
    """The dimensions that give every replica a part, with the least padding first."""
    long_enough = [dim for dim, length in enumerate(shape) if length >= replicas and all(shape)]
    return sorted(long_enough, key=lambda dim: -shape[dim] % replicas / shape[dim])


def _dims_along(op: Op, factor: int) -> dict[int, int] | None:
    """The dimension of each operand that varies with `factor`. None unless the op is elementwise along it."""
    if op.sizes != op.result.shape or op.call or any(factor in step.factors for step in op.body):
        return None
    dims = {}
    for number, operand in enumerate(op.operands):
        indexes = [index for index in operand.access.indexes if factor in dict(index.terms)]
        if operand.access.lookups or indexes[1:]:
            return None
        for index in indexes:
            dims[number] = dim = index.dims[0]
            if index != Index((dim,), ((factor, 1),)) or operand.value.shape[dim] != op.sizes[factor]:
                return None
    return dims


class _Rewriter:
    def __init__(
        self,
        split: SplitGraph,
        dims: Mapping[Value, int],
        scattered: Mapping[Value, int],
        replicas: int,
        gathers_at_each_use: bool,
    ) -> None:
        self._split, self._dims, self._replicas, self._gathers_at_each_use = split, dims, replicas, gathers_at_each_use
        self._namer, self._ops = Namer(split.graph), list[Op]()
        self._shards = {value: replace(value, shape=self._shrunk(value.shape, dim)) for value, dim in dims.items()}
        self._places = {new: old for old, new in self._shards.items()}
        self._gathered: dict[Hashable, Value] = {}
        self._scattered: dict[Value, Value] = {}
        self._crossings: list[Crossing] = []
        when: When = "every" if gathers_at_each_use else "last"
        for total, dim in scattered.items():
            own = self._scattered[total] = self._new(total, "shard", self._shrunk(total.shape, dim), total)
            combine = split.totals[total]
            self._crossings.append(Crossing("reducescatter", total, when, own, combine, dim, gathers_at_each_use))

    def run(self, turns: Mapping[Value, Turn], backward: Set[Value]) -> Sharding:
        graph, shards = self._split.graph, self._shards
        for op in graph.ops:
            if op.result in shards or any(operand.value in shards for operand in op.operands):
                op = self._rewritten(op, turns[op.result], op.result in backward)
            self._ops.append(op)
        constants = tuple(replace(each, value=shards.get(each.value, each.value)) for each in graph.constants)
        state = tuple(
            replace(s, initial=replace(s.initial, value=shards[s.value]), update=shards[s.update])
            if s.value in shards
            else s
            for s in graph.state
        )
        keys = {key: shards.get(value, value) for key, value in graph.state_dict.items()}
        stored = {v.name: Cut(self._dims[v], v.shape[self._dims[v]]) for v in graph.stored if v in shards}
        graph = replace(graph, ops=tuple(self._ops), constants=constants, state=state, state_dict=keys)
        return Sharding(graph, self._crossings, self._places, stored)

    def _rewritten(self, op: Op, turn: Turn, is_backward: bool) -> Op:
        factor = self._dims.get(op.result)
        along = {} if factor is None else _dims_along(op, factor) or {}
        sizes = op.sizes if factor is None else self._shrunk(op.sizes, factor)
        operands = []
        for number, operand in enumerate(op.operands):
            value, dim = operand.value, along.get(number)
            if value in self._scattered:
                value = self._scattered[value]
            elif dim is not None and dim == self._dims.get(value):
                value = self._shards[value]
            else:
                value = self._whole(value, op, turn, is_backward) if value in self._shards else value
                value = value if dim is None else self._own_part(value, dim, op)
            indexes = (replace(i, terms=tuple(t for t in i.terms if sizes[t[0]] > 1)) for i in operand.access.indexes)
            operands.append(Operand(value, Access(tuple(indexes), operand.access.fill)))
        return replace(op, result=self._shards.get(op.result, op.result), sizes=sizes, operands=tuple(operands))

    def _whole(self, value: Value, reader: Op, turn: Turn, is_backward: bool) -> Value:
        is_brief = self._gathers_at_each_use
        key = (value, turn, is_backward) if is_brief else (value, turn.chunk)
        if key not in self._gathered:
            whole = self._gathered[key] = self._new(value, "gathered", value.shape, reader.result)
            source, dim = self._shards[value], self._dims[value]
            self._crossings.append(
                Crossing("allgather", source, "every" if is_brief else "first", whole, None, dim, is_brief)
            )
        return self._gathered[key]

    def _own_part(self, whole: Value, dim: int, reader: Op) -> Value:
        """Looks up this replica's part of a tensor that all hold. Padding repeats the last row."""
        part = self._new(whole, "part", self._shrunk(whole.shape, dim), reader.result)
        rows = self._new(replace(whole, dtype=DType.I64), "rows", (part.shape[dim],), reader.result)
        body = (
            Step("index", DType.I64, factors=(0,)),
            Step("const", DType.I64, value=self._replicas),
            Step("mul", DType.I64, (0, 1)),
            Step("replica", DType.I64),
            Step("add", DType.I64, (2, 3)),
            Step("const", DType.I64, value=whole.shape[dim] - 1),
            Step("min", DType.I64, (4, 5)),
        )
        indexes = list(identity_access(part.shape).indexes)
        indexes[dim] = Index((dim,), lookup=0)
        along = Access.plain([dim if part.shape[dim] > 1 else None])
        operands = (Operand(rows, along), Operand(whole, Access(tuple(indexes))))
        self._ops.append(Op(rows, rows.shape, (), body, reader.layers))
        self._ops.append(Op(part, part.shape, operands, (Step("load", whole.dtype, value=1),), reader.layers))
        return part

    def _new(self, like: Value, suffix: str, shape: Shape, beside: Value) -> Value:
        value = self._namer.value(f"{like.name}.{suffix}", shape, like.dtype)
        self._places[value] = beside
        return value

    def _shrunk(self, shape: Shape, dim: int) -> Shape:
        return (*shape[:dim], -(-shape[dim] // self._replicas), *shape[dim + 1 :])
