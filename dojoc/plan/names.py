"""The names that a plan gives to ops: `layer:role:place`, which changes elsewhere in the model leave alone."""

from __future__ import annotations

import re
from collections import Counter

from dojoc.analysis.roles import RECOMPUTED_SUFFIX, roles_of
from dojoc.ir.graph import Graph, Value

_NAME = re.compile(r"(.*):(forward|backward|update|recomputed):(\d+.*)", re.DOTALL)


def parts_of(name: str) -> tuple[str, str, str] | None:
    """The layer, the role and the place, if `name` is an op's."""
    found = _NAME.fullmatch(name)
    return (found[1], found[2], found[3]) if found else None


class Names:
    """A plan's names for the values of a fused graph, and for those that a mapper adds to it.

    A mapper names what it adds after a value of the graph, with a suffix such as `.sum`. The plan keeps that suffix, so
    no choice of stages or micro-batches moves another op's place.
    """

    def __init__(self, graph: Graph) -> None:
        self._names: dict[str, str] = {}
        places, layers, roles = Counter[str](), dict[Value, str](), roles_of(graph)
        for op in graph.ops:
            inherited = (layers[operand.value] for operand in op.operands if operand.value in layers)
            layers[op.result] = op.layers[0] if op.layers else next(inherited, "")
            group = f"{layers[op.result]}:{roles[op.result]}"
            self._names[op.result.name] = name = f"{group}:{places[group]}"
            places[group] += 1
            for at, operand in enumerate(op.operands):
                if (own := operand.value.name) not in self._names:
                    # Inputs and weights have the user's names, but a folded constant has only a serial number.
                    self._names[own] = f"{name}.operand{at}" if own.startswith("#") else own

    def of(self, value: Value) -> str:
        if value.name not in self._names:
            self._names[value.name] = self._added(value.name)
        return self._names[value.name]

    def _added(self, name: str) -> str:
        origin, dot, suffix = name.rpartition(".")
        if not dot:
            return name
        origin = self._names.get(origin) or self._added(origin)
        if dot + suffix == RECOMPUTED_SUFFIX and (parts := parts_of(origin)):
            return f"{parts[0]}:recomputed:{parts[2]}"
        return f"{origin}.{suffix}"
