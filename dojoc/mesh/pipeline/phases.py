"""Sorts ops into phases, which run once (even) or per microbatch (odd), and sweeps down and up the stages."""

from __future__ import annotations

from collections.abc import Mapping, Set

from dojoc.ir.graph import Graph, Value
from dojoc.mesh.pipeline.batch import Split
from dojoc.mesh.pipeline.flow import sources

Turn = tuple[int, int]  # (phase, sweep). Even sweeps go from the first stage to the last, and odd ones back.


def _predecessors(graph: Graph) -> dict[Value, list[Value]]:
    """An update in place also waits for the readers of what it overwrites."""
    found = {op.result: [value for value in sources(op) if value in graph.producers] for op in graph.ops}
    for state in graph.state:
        if state.update != state.value:
            found[state.update] += [op.result for op in graph.consumers[state.value] if op.result != state.update]
    return found


def phases_of(split: Split) -> dict[Value, int]:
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


def turns_of(split: Split, stages: Mapping[Value, int], backward: Set[Value]) -> dict[Value, Turn]:
    """The last stage turns round within one sweep; on the others, `backward` ops wait for the second."""
    phases, last = phases_of(split), max(stages.values(), default=0)
    sweeps: dict[Value, int] = {}
    for value, before in _predecessors(split.graph).items():
        sweep = int(value in backward and stages[value] < last)
        for source in before:
            if phases[source] == phases[value]:
                onward = (stages[value] - stages[source]) * (-1) ** sweeps[source]
                sweep = max(sweep, sweeps[source] + (onward < 0))
        sweeps[value] = sweep
    return {value: (phases[value], sweep) for value, sweep in sweeps.items()}
