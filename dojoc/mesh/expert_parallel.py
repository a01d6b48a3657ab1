"""Lets pinned replicas share one copy of the experts where each has no room for its own.

The replicas that share become one region. That still splits their samples, and spreads the experts over its cores.
"""

from __future__ import annotations

from dataclasses import replace
from math import isfinite

from dojoc.analysis.experts import derived_weights, expert_matmuls
from dojoc.mesh.pipeline.search import ranked
from dojoc.mesh.pipeline.tactics import Tactics
from dojoc.mesh.system import Job, map_graph
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.model import Machine
from dojort.mesh.code import Code


def map_sharing_experts(job: Job) -> Code:
    """With the most copies that fit. A plan that fails is dear, so the closed forms go first."""
    asked, graph = job.effort.options, job.graph
    if not (asked.train and asked.replicas and expert_matmuls(graph, derived_weights(graph))):
        return map_graph(job)
    refusals: list[DoesNotFitError | OptionError] = []
    for copies in _counts_of_copies(job.machine, asked.replicas, asked.stages or 1):
        job.effort.options = asked.model_copy(update={"replicas": copies})
        note = (
            f"The {asked.replicas} replicas have no room for all the experts each, so every "
            f"{asked.replicas // copies} share them (expert parallelism), and count as one in the plan."
        )
        notes = (*job.facts.notes, *[note] * (copies < asked.replicas))
        try:
            if copies == 1 or (_holds_gradients(job) if copies == asked.replicas else _seems_to_fit(job)):
                return map_graph(replace(job, facts=replace(job.facts, notes=notes)))
        except (DoesNotFitError, OptionError) as refusal:
            if copies == asked.replicas and not isinstance(refusal, DoesNotFitError):
                raise
            refusals.append(refusal)
    raise refusals[0]


def _counts_of_copies(machine: Machine, replicas: int, stages: int) -> list[int]:
    """One for each replica, and then fewer. Links within a tile are fast, so those that share fill one at least."""
    tiles = machine.die_rows * machine.die_columns / (machine.tile.rows * machine.tile.columns)
    counts = [count for count in range(replicas - 1, 0, -1) if replicas % count == 0]
    most = min((count for count in counts if count * stages >= tiles), default=replicas)
    return [replicas, *(count for count in counts if count <= most)]


def _holds_gradients(job: Job) -> bool:
    """False only if it cannot fit: each replica sums its gradients and reads a byte a weight, beside the state."""
    options, state = job.effort.options, {each.value for each in job.graph.state}
    if options.shard_state not in ("none", "optimizer") or (options.microbatches or 1) == 1:
        return True
    own = sum(weight.bytes + weight.size for weight in state.intersection(job.graph.state_dict.values()))
    return (options.replicas or 1) * own + sum(value.bytes for value in state) <= job.machine.dram_bytes


def _seems_to_fit(job: Job) -> bool:
    options = job.effort.options
    pins = options.stages, options.microbatches, options.replicas, options.recompute
    return isfinite(ranked(job.graph, job.machine, *pins, Tactics.of(options), fills=True)[0].seconds)
