"""Lets pinned replicas share one copy of the experts where each has no room for its own.

The replicas that share become one region. That still splits their samples, and spreads the experts over its cores.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from math import isfinite

from dojoc.analysis.experts import derived_weights, expert_matmuls
from dojoc.mesh.pipeline.search import ranked
from dojoc.mesh.pipeline.tactics import Tactics
from dojoc.mesh.system import Job, map_graph
from dojort.errors import DoesNotFitError, OptionError
from dojort.mesh.code import Code


def map_sharing_experts(job: Job) -> Code:
    """As it was asked for if that fits, and otherwise with the fewest replicas to a copy that do."""
    asked, graph = job.effort.options, job.graph
    try:
        return map_graph(job)
    except DoesNotFitError:
        if not (asked.train and asked.replicas and expert_matmuls(graph, derived_weights(graph))):
            raise
        for copies in (count for count in range(asked.replicas // 2, 0, -1) if asked.replicas % count == 0):
            job.effort.options = asked.model_copy(update={"replicas": copies})
            pins = asked.stages, asked.microbatches, copies, asked.recompute
            with suppress(DoesNotFitError, OptionError):
                if copies == 1 or isfinite(ranked(graph, job.machine, *pins, Tactics.of(asked), True)[0].seconds):
                    note = (
                        f"The {asked.replicas} replicas have no room for all the experts each, so every "
                        f"{asked.replicas // copies} share them (expert parallelism), and count as one in the plan."
                    )
                    return map_graph(replace(job, facts=replace(job.facts, notes=(*job.facts.notes, note))))
        raise
