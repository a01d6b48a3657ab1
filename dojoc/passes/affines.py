"""Collapses runs of constant scales and shifts, such as a batch norm's at inference.

((x - mean) * gain) * scale + bias   becomes   (x - mean) * s + bias

If x is a matmul with a weight, s goes into the weight, and one shift is left.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from dojoc.ir.graph import Constant, Graph, Op, Operand, Value
from dojoc.passes.accesses import at_factor, identity_access
from dojoc.passes.draft import Draft
from dojoc.passes.inline import has_lookups, overhangs
from dojoc.passes.rewrite import Namer, with_live_ops
from dojoc.passes.statics import Statics
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step


def fold_affines(graph: Graph) -> Graph:
    """Takes a simplified graph that will not be differentiated. Narrow floats keep their roundings."""
    folding = _Folding(graph)
    runs: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if (source := folding.source_of(op)) is not None:
            runs[op.result] = [*(runs.pop(source, []) if _is_private(graph, source) else []), op]
    instead: dict[Value, Op] = {}
    for run in runs.values():
        instead |= {op.result: op for op in folding.collapsed(run)}
    if not instead:
        return graph
    graph = replace(graph, constants=(*graph.constants, *folding.made))
    return with_live_ops(graph, (instead.get(op.result, op) for op in graph.ops))


def _is_private(graph: Graph, value: Value) -> bool:
    return value not in graph.results and len(graph.consumers[value]) == 1


def _factors_of(operand: Operand) -> list[int]:
    """The operand's factors, in the order of its elements."""
    terms = (term for index in operand.access.indexes for term in sorted(index.terms, key=lambda t: -abs(t[1])))
    return list(dict.fromkeys(factor for factor, _ in terms))


class _Folding:
    def __init__(self, graph: Graph) -> None:
        self.made: list[Constant] = []
        self._graph, self._namer, self._statics = graph, Namer(graph), Statics(graph.constants)
        self._constants = {constant.value for constant in graph.constants}

    def source_of(self, op: Op) -> Value | None:
        """The tensor that it scales or shifts by a constant, if that is all it does."""
        *leaves, last = op.body
        changing = [operand for operand in op.operands if operand.value not in self._constants]
        if last.fn not in ("add", "sub", "mul") or len(leaves) != 2 or len(changing) != 1:
            return None
        source, shape = changing[0].value, op.result.shape
        first = op.body[last.args[0]]
        is_negated = last.fn == "sub" and (first.fn != "load" or op.operands[first.number].value != source)
        is_plain = (
            all(step.fn in ("load", "const") and step.dtype is DType.F32 for step in leaves)
            and (source.shape, changing[0].access, op.result.dtype) == (shape, identity_access(shape), DType.F32)
            and not has_lookups(op)
        )
        return source if is_plain and not is_negated else None

    def collapsed(self, run: Sequence[Op]) -> list[Op]:
        """The ops that take the place of the run's last, and of the matmul before it. None, if nothing is saved."""
        source, last = self.source_of(run[0]), run[-1]
        assert source is not None
        scalings = [op for op in run if op.body[-1].fn == "mul"]
        scaled, shifted = self._varying(scalings), self._varying(run)
        is_shifted = len(scalings) < len(run)
        # Numbers alone cost no operand, and a merged constant must not outgrow its parts.
        largest = max((o.value.size for op in run for o in op.operands if o.value in self._constants), default=0)
        if not scaled or prod(last.sizes[factor] for factor in shifted) > largest:
            return []
        matmul = self._scaled_matmul(source, scalings)
        if matmul is None and run[0] not in scalings:  # Scaling first would round away what a large mean leaves.
            return self.collapsed(run[1:])
        if matmul is None and len(run) <= 1 + is_shifted:
            return []
        layers = tuple(dict.fromkeys(layer for op in run for layer in op.layers))
        draft = Draft(last.sizes)
        step = draft.load(Operand(source, identity_access(source.shape)))
        if matmul is None:
            scale = self._constant(f"{last.result.name}.scale", last.sizes, scaled, scalings, start=1)
            step = draft.apply("mul", DType.F32, step, draft.load(scale))
        if is_shifted:
            shift = self._constant(f"{last.result.name}.shift", last.sizes, shifted, run, start=0)
            step = draft.apply("add", DType.F32, step, draft.load(shift))
        elif matmul is not None:
            return [replace(matmul, result=last.result, layers=tuple(dict.fromkeys(matmul.layers + layers)))]
        return [*([matmul] if matmul else []), draft.finish(step, last.result, layers, 1.0)]

    def _varying(self, ops: Sequence[Op]) -> list[int]:
        return sorted({f for op in ops for o in op.operands if o.value in self._constants for f in o.access.factors})

    def _scaled_matmul(self, value: Value, scalings: Sequence[Op]) -> Op | None:
        """The matmul that gives `value`, with the scales in its weight, if nothing else needs either unscaled."""
        op = self._graph.producers.get(value)
        if op is None or [step.fn for step in op.body] != ["load", "load", "dot"] or has_lookups(op):
            return None
        for number, weight in enumerate(op.operands):
            factors, loading = _factors_of(weight), (Step("load", DType.F32, value=0),)
            if (
                weight.value in self._constants
                and weight.value.dtype is DType.F32
                and _is_private(self._graph, value)
                and _is_private(self._graph, weight.value)
                and set(self._varying(scalings)).issubset(factors)
                and prod(op.sizes[factor] for factor in factors) <= weight.value.size
                and not overhangs(op, weight)
            ):
                steps = [replace(op, operands=(weight,), body=loading), *scalings]
                scaled = self._constant(f"{weight.value.name}.scaled", op.sizes, factors, steps, start=1)
                return replace(op, operands=(*op.operands[:number], scaled, *op.operands[number + 1 :]))
        return None

    def _constant(self, name: str, sizes: Sequence[int], factors: list[int], ops: Sequence[Op], start: int) -> Operand:
        """What `ops` in turn make of the number `start`, with a dimension for each of `factors`."""
        draft = Draft([sizes[factor] for factor in factors])
        places = {f: at_factor(factors.index(f)) if f in factors else Index(()) for f in range(len(sizes))}
        step = draft.const(start, DType.F32)

        def load(operand: Operand) -> int:
            return draft.load(operand) if operand.value in self._constants else step

        for op in ops:
            step = draft.copy(op, places, load)
        result = self._namer.value(name, tuple(draft.sizes), DType.F32)
        self._statics.add(draft.finish(step, result, (), 1.0))
        self.made.append(self._statics.fold(result))
        return Operand(result, Access.plain(factors))
