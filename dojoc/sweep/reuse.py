"""What a sweep's process keeps from one point to the next: the model's graph, and what the passes made of it.

Points that the passes cannot tell apart get the very same graph, and with it whatever the mappers have cached on it.
"""

from __future__ import annotations

from functools import lru_cache

from dojoc.compiler import compile_graph, run_passes
from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojoc.plan.file import Fusion
from dojoc.sweep.workload import unpack
from dojort.program.program import Program

# The passes see the machine only as a `Fusion`, and none of these. Any other option is taken to matter to them.
_FOR_THE_MAPPER = {
    *("target", "overrides", "slice", "devices", "resolved", "plan", "time_limit"),
    *("strategy", "replicas", "stages", "microbatches", "recompute", "mapping"),
    *("interleave", "schedule", "shard_state"),
}
_GRAPHS_KEPT = 8


class _Model:
    def __init__(self, workload: bytes) -> None:
        self.graph = unpack(workload)
        self._passed: dict[tuple[Fusion, str], tuple[Graph, Graph]] = {}  # The latest last

    def passes(self, graph: Graph, fusion: Fusion, options: Options) -> tuple[Graph, Graph]:
        key = fusion, repr(options.model_dump(exclude=_FOR_THE_MAPPER))
        self._passed[key] = self._passed.pop(key) if key in self._passed else run_passes(graph, fusion, options)
        if len(self._passed) > _GRAPHS_KEPT:
            del self._passed[next(iter(self._passed))]
        return self._passed[key]


# Only one, since unpacking a model replaces the user-defined operators of the one before.
_model = lru_cache(maxsize=1)(_Model)


def compiled(workload: bytes, options: Options) -> Program:
    model = _model(workload)
    return compile_graph(model.graph, options, model.passes)
