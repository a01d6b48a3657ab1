"""Rewrites a graph to work on one part of its batch, with each reduction over the batch as an op of its own.

Parts are equal. If they do not divide the batch, it is padded with copies of its first samples, which keeps every value
and index valid, and reductions leave the copies out. Each part has its own scales for 8-bit floats, or every matmul
would wait for the whole batch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import prod
from typing import Any, TypeVar

from dojoc.analysis.op_classes import data_inputs
from dojoc.ir.graph import Graph, Op, Operand, Shape, Value
from dojoc.passes.accesses import identity_access, normalize, pinned_factors
from dojoc.passes.cfp8 import gives_scale
from dojoc.passes.legalize import legalize
from dojoc.passes.reductions import extract_reduction
from dojoc.passes.rewrite import Namer, with_live_ops
from dojort.dtypes import DType
from dojort.errors import OptionError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step, identity

T = TypeVar("T")

_REMEDY = "Use one replica and one microbatch (--microbatches 1); --stages still works"


@dataclass(frozen=True)
class SplitGraph:
    """Values in `dims` hold one part of the batch. Those in `totals` are complete once all parts are combined."""

    graph: Graph
    dims: Mapping[Value, int] = field(default_factory=dict)
    totals: Mapping[Value, str] = field(default_factory=dict)

    def per_part(self, value: Value) -> bool:
        return value in self.dims or value in self.totals


def batch_size(graph: Graph) -> int:
    """The first dimension that most inputs share."""
    lengths = Counter(value.shape[0] for value in data_inputs(graph) if value.shape and value.size)
    return max(lengths, key=lengths.__getitem__, default=1)


def split_batch(graph: Graph, replicas: int, microbatches: int) -> SplitGraph:
    if replicas * microbatches == 1:
        return SplitGraph(graph)
    if (batch := batch_size(graph)) < replicas * microbatches:
        raise OptionError(
            f"a batch of {batch} (the inputs' first dimension) has too few samples for {replicas} replica(s) x "
            f"{microbatches} micro-batch(es). Choose counts whose product is no more, or a larger batch"
        )
    return _Splitter(graph, batch, replicas, microbatches).run()


class _Splitter:
    def __init__(self, graph: Graph, batch: int, replicas: int, microbatches: int) -> None:
        self._graph, self._namer, self._batch = graph, Namer(graph), batch
        self._replicas, self._microbatches, parts = replicas, microbatches, replicas * microbatches
        self._is_padded = batch % parts > 0
        self._share = Fraction(-(-batch // parts), batch)  # Of each length along the batch
        self._ops: list[Op] = []
        self._whole: dict[Value, Op] = {}  # The ops that do not see the batch's parts
        self._batched: dict[Value, int] = {}  # By the uncut value
        self._cut: dict[tuple[Value, int], Value] = {}
        self._totals: dict[Value, str] = {}
        self._scales: set[Value] = set()  # And the largest magnitudes that they follow from
        self._reread: set[Value] = set()  # By ops that are made again, part by part, later than their originals
        self._known: dict[Hashable, Any] = {}

    def run(self) -> SplitGraph:
        graph = self._graph
        for value in data_inputs(graph):
            if value.shape[:1] == (self._batch,):
                self._mark(value, 0)
        for op in graph.ops:
            self._add(op)
        for state in graph.state:
            if state.update in self._batched:
                raise OptionError(
                    f"the batch cannot be split: the op {graph.producers[state.update].label!r} writes the state "
                    f"{state.value.name!r}, which has a batch dimension. {_REMEDY}"
                )
        now = {value: self._cut[value, dim] for value, dim in self._batched.items()}
        inputs = tuple(now.get(value, value) for value in graph.inputs)
        outputs = {name: now.get(value, value) for name, value in graph.outputs.items()}
        split = with_live_ops(replace(graph, inputs=inputs, outputs=outputs), self._ops)
        if any(state.value in self._reread for state in graph.state):
            split = legalize(split)  # An update in place must follow these readers too.
        totals = {value: combine for value, combine in self._totals.items() if value in split.producers}
        dims = {part: dim for (_, dim), part in self._cut.items()} | dict.fromkeys(self._scales, 0)
        return SplitGraph(split, dims, totals)

    def _once(self, find: Callable[..., T], op: Op, *args: Hashable) -> T:
        """For all ops that are alike."""
        if (key := (find.__name__, op.form, *args)) not in self._known:
            self._known[key] = find(op, *args)
        found: T = self._known[key]
        return found

    def _mark(self, value: Value, dim: int) -> Value:
        self._batched[value] = dim
        self._cut[value, dim] = Value(value.name, self._shrunk(value.shape, dim), value.dtype)
        return self._cut[value, dim]

    def _shrunk(self, shape: Shape, dim: int) -> Shape:
        return (*shape[:dim], shape[dim] * self._share.numerator // self._share.denominator, *shape[dim + 1 :])

    def _add(self, op: Op) -> None:
        factors = self._batch_factors(op)
        at = next((at for at, step in enumerate(op.body) if step.combine and factors.intersection(step.factors)), None)
        if at is not None and any(map(gives_scale, self._graph.consumers[op.result])):
            self._scales.add(op.result)
        if at is None or op.result in self._scales:
            self._add_simple(op, factors)
            return
        reduction, rest = extract_reduction(op, at, self._namer, keep_rest=op.result in self._graph.results)
        self._add_simple(reduction, self._batch_factors(reduction))
        if rest is not None:
            self._add(rest)

    def _add_simple(self, op: Op, factors: set[int]) -> None:
        """Only its last step may reduce the batch."""
        if not factors:
            self._ops.append(op)
            if self._scales.isdisjoint(operand.value for operand in op.operands):
                self._whole[op.result] = op
            else:
                self._scales.add(op.result)
            return
        factor = min(factors)
        if len(factors) > 1 or (dims := self._once(self._dims_along, op, factor)) is None:
            raise _mixes(op)
        if factor < op.rank:
            result = self._mark(op.result, factor)
        elif op.result in self._scales:
            result = op.result
        else:
            result, self._totals[op.result] = op.result, str(op.body[-1].combine)
        self._emit_part(op, factor, dims, result)

    def _batch_factors(self, op: Op) -> set[int]:
        return self._once(self._factors_along, op, *[self._batched.get(operand.value) for operand in op.operands])

    def _factors_along(self, op: Op, *dims: int | None) -> set[int]:
        factors = set()
        for operand, dim in zip(op.operands, dims):
            if dim is not None:
                index = next(index for index in normalize(operand, op.sizes).access.indexes if dim in index.dims)
                factor = max(index.terms, key=lambda term: term[1], default=(None,))[0]
                if factor is None or self._dim_along(operand, op.sizes, factor) != dim:
                    raise _mixes(op)
                factors.add(factor)
        return factors

    def _dim_along(self, operand: Operand, sizes: Shape, factor: int) -> int | None:
        """The dimension whose parts are read by the same parts of `factor`, and by no others."""
        shape = operand.value.shape
        index, *others = (i for i in normalize(operand, sizes).access.indexes if factor in dict(i.terms))
        stride = dict(index.terms)[factor]
        first, last = replace(index, terms=tuple(term for term in index.terms if term[0] != factor)).bounds(sizes)
        if others or first < 0 or last >= stride or stride * sizes[factor] != index.length(shape):
            return None
        dim = next(dim for dim in index.dims if shape[dim] > 1)
        unit = self._batch if self._is_padded else self._share.denominator
        return None if shape[dim] % unit or sizes[factor] % unit else dim

    def _dims_along(self, op: Op, factor: int) -> dict[int, int] | None:
        """Where to cut each operand that varies with `factor`; None if the op cannot be cut there."""
        dims = {}
        for number, operand in enumerate(op.operands):
            if factor in operand.access.factors:
                if (dim := self._dim_along(operand, op.sizes, factor)) is None:
                    return None
                dims[number] = dim
        return None if factor in pinned_factors(op) else dims

    def _emit_part(self, op: Op, factor: int, dims: Mapping[int, int], result: Value) -> None:
        values = [operand.value for operand in op.operands]
        for number, dim in dims.items():
            values[number] = self._part_of(values[number], dim, op.layers)
        self._ops.append(self._once(self._part, op, factor).alike(result, values, op.layers))

    def _part(self, op: Op, factor: int) -> Op:
        sizes = self._shrunk(op.sizes, factor)
        operands = list(op.operands)
        for number, dim in (self._dims_along(op, factor) or {}).items():
            whole = normalize(operands[number], op.sizes)
            indexes = (replace(i, terms=tuple(t for t in i.terms if sizes[t[0]] > 1)) for i in whole.access.indexes)
            part = replace(whole.value, shape=self._shrunk(whole.value.shape, dim))
            operands[number] = normalize(Operand(part, Access(tuple(indexes), whole.access.fill)), sizes)
        body: list[Step] = []
        moved: list[int] = []
        for step in op.body:
            body.append(replace(step, args=tuple(moved[arg] for arg in step.args)) if step.args else step)
            if step.fn == "index" and step.factors == (factor,):
                self._offset_last(body, sizes[factor], op.sizes[factor])
            moved.append(len(body) - 1)
        if self._is_padded and factor >= op.rank:
            self._mask_padding(body, op, factor, sizes[factor])
        result = replace(op.result, shape=sizes[: op.rank])
        return replace(op, result=result, sizes=sizes, operands=tuple(operands), body=tuple(body))

    def _mask_padding(self, body: list[Step], op: Op, factor: int, length: int) -> None:
        """The last step reduces the batch. Of a matmul's operands, it is enough to mask the smaller."""
        if (last := body.pop()).call:
            raise OptionError(
                f"the op {op.label!r} sums over the batch by itself, so it cannot leave padding out. Choose replicas "
                f"and micro-batches whose product divides the batch of {self._batch}"
            )
        elements = [prod(op.sizes[f] for f in op.step_factors[arg] | {factor}) for arg in op.body[-1].args]
        side = elements.index(min(elements)) if last.fn == "dot" else len(last.args) - 1
        body.append(Step("index", DType.I64, factors=(factor,)))
        self._offset_last(body, length)
        at, dtype = len(body), body[last.args[side]].dtype
        body += [Step("const", DType.I64, value=op.sizes[factor]), Step("lt", DType.BOOL, (at - 1, at))]
        body.append(Step("const", dtype, value=identity(str(last.combine), dtype)))
        body.append(Step("where", dtype, (at + 1, last.args[side], at + 2)))
        body.append(replace(last, args=(*last.args[:side], at + 3, *last.args[side + 1 :])))

    def _offset_last(self, body: list[Step], length: int, whole: int | None = None) -> None:
        """Counts the last step's position in the whole batch, which keeps random masks as they were.

        Given the `whole` length, padding counts as the sample that it copies.
        """
        dtype = body[-1].dtype
        body[-1] = replace(body[-1], dtype=DType.I64)
        counters = (
            ("microbatch", self._microbatches, length),
            ("replica", self._replicas, length * self._microbatches),
        )
        for counter, count, stride in counters:
            if count > 1:
                at = len(body)
                body += [Step(counter, DType.I64), Step("const", DType.I64, value=stride)]
                body += [Step("mul", DType.I64, (at, at + 1)), Step("add", DType.I64, (at - 1, at + 2))]
        if whole and self._is_padded:
            body += [Step("const", DType.I64, value=whole), Step("mod", DType.I64, (len(body) - 1, len(body)))]
        if dtype is not DType.I64:
            body.append(Step("cast", dtype, (len(body) - 1,)))

    def _part_of(self, value: Value, dim: int, layers: tuple[str, ...]) -> Value:
        """A value that does not come from the batch (a mask, say) is made part by part, or else looked up."""
        if (value, dim) in self._cut:
            return self._cut[value, dim]
        part = self._namer.value(f"{value.name}.part", self._shrunk(value.shape, dim), value.dtype)
        self._cut[value, dim] = part
        maker = self._whole.get(value)
        if maker is not None and (dims := self._once(self._dims_along, maker, dim)) is not None:
            self._reread.update(operand.value for operand in maker.operands)
            self._emit_part(maker, dim, dims, part)
            return part
        rows = self._namer.value(f"{value.name}.rows", (value.shape[dim],), DType.I64)
        self._whole[rows] = Op(rows, rows.shape, (), (Step("index", DType.I64, factors=(0,)),), layers)
        indexes = list(identity_access(part.shape).indexes)
        indexes[dim] = Index((dim,), lookup=0)
        along = Access.plain([dim if part.shape[dim] > 1 else None])
        operands = (Operand(self._part_of(rows, 0, layers), along), Operand(value, Access(tuple(indexes))))
        self._ops.append(Op(part, part.shape, operands, (Step("load", value.dtype, value=1),), layers))
        return part


def _mixes(op: Op) -> OptionError:
    return OptionError(
        f"the batch cannot be split: the op {op.label!r} mixes its samples, or does not keep them in order along one "
        f"dimension. {_REMEDY}"
    )
