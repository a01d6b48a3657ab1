"""Sorts ops into phases, which run once (even) or per microbatch (odd), and sweeps down and up the stages."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple

from dojoc.analysis.roles import RECOMPUTED_SUFFIX
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.pipeline.batch import SplitGraph
from dojoc.mesh.pipeline.flow import sources


class Turn(NamedTuple):
    """What the ops of one section have in common."""

    phase: int
    sweep: int  # Even ones go from the first chunk of layers to the last, and odd ones back.
    is_deferred: bool  # Weight gradients, which no other chunk waits for
    chunk: int

    @property
    def is_per_microbatch(self) -> bool:
        return self.phase % 2 == 1

    @property
    def is_backward(self) -> bool:
        return self.sweep % 2 == 1

    @property
    def rank(self) -> tuple[int, int, bool, int]:
        """Every op follows its operands in this order."""
        return self.phase, self.sweep, self.is_deferred, -self.chunk if self.is_backward else self.chunk


def _predecessors(graph: Graph) -> dict[Value, list[Value]]:
    """An update in place also waits for the readers of what it overwrites."""
    found = {op.result: [value for value in sources(op) if value in graph.producers] for op in graph.ops}
    for state in graph.state:
        if state.update != state.value:
            found[state.update] += [op.result for op in graph.consumers[state.value] if op.result != state.update]
    return found


def phases_of(split: SplitGraph) -> dict[Value, int]:
    """As few phases as the totals allow. Work on the batch runs late, so that little is held from phase to phase."""
    before = _predecessors(split.graph)
    parity = {value: int(split.per_part(value)) for value in before}

    def earliest(value: Value, phases: Mapping[Value, int]) -> int:
        phase = max((phases[source] + (source in split.totals) for source in before[value]), default=0)
        return phase + (phase + parity[value]) % 2

    phases: dict[Value, int] = {}
    for value in before:
        phases[value] = earliest(value, phases)
    end = max((phases[value] + 1 for value in before if parity[value]), default=0)
    latest = {value: end - parity[value] for value in before}
    for value in reversed(before):
        for source in before[value]:
            phase = latest[value] - (source in split.totals)
            latest[source] = min(latest[source], phase - (phase + parity[source]) % 2)
    for value in before:
        phases[value] = latest[value] if value in split.dims else earliest(value, phases)
    return phases


def turns_of(split: SplitGraph, chunks: Mapping[Value, int], backward: Set[Value], defers: bool) -> dict[Value, Turn]:
    """The last chunk turns round within one sweep; in the others, `backward` ops wait for the second."""
    phases, last = phases_of(split), max(chunks.values(), default=0)
    deferred = _weight_gradients(split, backward) if defers else set()
    sweeps: dict[Value, int] = {}
    for value, before in _predecessors(split.graph).items():
        sweep = int(value in deferred or (value in backward and chunks[value] < last))
        for source in before:
            if phases[source] == phases[value]:
                onward = (chunks[value] - chunks[source]) * (-1) ** sweeps[source]
                sweep = max(sweep, sweeps[source] + (onward < 0))
        sweeps[value] = sweep + (value in deferred and sweep % 2 == 0)
    return {value: Turn(phases[value], sweep, value in deferred, chunks[value]) for value, sweep in sweeps.items()}


def _weight_gradients(split: SplitGraph, backward: Set[Value]) -> set[Value]:
    """The backward matmuls that sum over the batch, with what is recomputed for them alone."""
    found: set[Value] = set()
    for op in reversed(split.graph.ops):
        if op.result in split.totals:
            is_deferred = op.has_dot and op.result in backward
        else:
            readers = (reader.result for reader in split.graph.consumers[op.result])
            is_deferred = op.result.name.endswith(RECOMPUTED_SUFFIX) and found.issuperset(readers)
        found.update([op.result] * is_deferred)
    return found
