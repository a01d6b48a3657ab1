"""What each of a model's layers is, such as attention or a norm, judged by its ops before any are fused.

Names would not do: attention is often a bare function call within a block, and ONNX nodes may be merely numbered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from dojoc.analysis.caching import per_graph
from dojoc.ir.graph import Graph, Op, Value

# How many ops may lie between a norm's sum and its square root, and between the root and the division by it
_BEFORE_ROOT, _AFTER_ROOT = 5, 3


@per_graph
def layer_kinds(model: Graph) -> dict[str, tuple[str, ...]]:
    """The kinds of a layer's ops, where `other` stands for any that has none. Layers with only those are left out."""
    kinds = _Kinds(model).by_result
    found: dict[str, dict[str, None]] = {}
    for op in model.ops:
        if op.result in kinds or not op.is_view:
            found.setdefault(op.label, {})[kinds.get(op.result, "other")] = None
    return {layer: tuple(own) for layer, own in found.items() if list(own) != ["other"]}


class _Kinds:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._varying = {*graph.inputs, *(state.value for state in graph.state)} - graph.weight_inputs
        self.by_result: dict[Value, str] = {}
        for op in graph.ops:
            if any(operand.value in self._varying for operand in op.operands):
                self._varying.add(op.result)
                if kind := self._own_kind(op):
                    self.by_result[op.result] = kind
        for op in graph.ops:
            if op.result in self._varying and _applies(op, "sqrt"):
                self._mark_norm(op)
        self._mark_attention()

    def _own_kind(self, op: Op) -> str | None:
        weights = [operand for operand in op.operands if operand.value not in self._varying]
        has_window = any(len(index.terms) > 1 for operand in op.operands for index in operand.access.indexes)
        if op.call:
            return "user-defined"
        if op.has_dot:
            is_pointwise = any(len(each.value.shape) > 2 and each.value.shape[-1] == 1 for each in weights)
            return "convolution" if has_window or is_pointwise else "linear" if weights else "matmul"
        if any(each.access.lookups and each.value.dtype.is_float for each in weights):
            return "embedding"
        return "pooling" if has_window and op.body[-1].combine else None

    def _mark_norm(self, root: Op) -> None:
        before = list(self._reach([root], self._sources, _BEFORE_ROOT))
        if any(_applies(op, "reduce_add") for op in before):
            after = self._reach([root], self._readers, _AFTER_ROOT)
            sums = [op for op in before if _applies(op, "reduce_add")]
            between = {op.result for op in self._reach(sums, self._readers, _BEFORE_ROOT)}
            for op in (root, *sums, *(op for op in before if op.result in between), *after):
                self.by_result.setdefault(op.result, "norm")

    def _mark_attention(self) -> None:
        """A matmul of two activations, an exponential of its result, and a matmul that reads that."""
        matmuls = [op for op in self._graph.ops if self.by_result.get(op.result) == "matmul"]
        scores = {op.result for op in self._reach(matmuls, self._readers)}
        powers = [op for op in self._graph.ops if op.result in scores and _applies(op, "exp") and not op.has_dot]
        mixers = [op for op in self._reach(powers, self._readers) if self.by_result.get(op.result) == "matmul"]
        inner = [op for op in self._reach(mixers, self._sources) if op.result in scores or op.has_dot]
        core = [op for op in (*inner, *mixers) if self.by_result.get(op.result, "matmul") == "matmul"]
        self.by_result |= {op.result: "attention" for op in core}
        matmuls = [op for op in core if op.has_dot]
        for op in (*self._reach(matmuls, self._sources), *self._reach(mixers, self._readers)):
            if self.by_result.get(op.result) in ("linear", "convolution"):
                self.by_result[op.result] = "attention projection"

    def _sources(self, op: Op) -> list[Op]:
        values = (operand.value for operand in op.operands if operand.value in self._varying)
        return [self._graph.producers[value] for value in values if value in self._graph.producers]

    def _readers(self, op: Op) -> list[Op]:
        return self._graph.consumers[op.result]

    @staticmethod
    def _reach(starts: Iterable[Op], step: Callable[[Op], list[Op]], most_steps: int = 64) -> Iterator[Op]:
        """The ops that `step` leads to, each once, up to and including the next matmuls."""
        seen: set[Value] = set()
        front = list(starts)
        for _ in range(most_steps):
            found = {op.result: op for each in front for op in step(each) if op.result not in seen}
            seen.update(found)
            yield from found.values()
            front = [op for op in found.values() if not op.has_dot]


def _applies(op: Op, function: str) -> bool:
    return any(step.fn == function for step in op.body)
