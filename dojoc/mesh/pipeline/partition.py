"""From one fused, legal graph to the graphs of its pipeline stages."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from dojoc.analysis.roofline import Roofline
from dojoc.ir.graph import Graph, Op, Value
from dojoc.mesh.pipeline.assemble import assemble
from dojoc.mesh.pipeline.batch import split_batch
from dojoc.mesh.pipeline.branches import reads_of
from dojoc.mesh.pipeline.cuts import Chain, choose_cuts, cuts_at_branches
from dojoc.mesh.pipeline.estimates import weakest_region
from dojoc.mesh.pipeline.flow import Flow
from dojoc.mesh.pipeline.order import with_late_updates
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.pipeline.recompute import Saved, with_clones
from dojoc.mesh.pipeline.schedule import Pipeline
from dojoc.mesh.pipeline.tactics import Tactics, chosen
from dojoc.passes.legalize import legalize
from dojoc.plan.file import PartitionEntry, ShardState
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.errors import OptionError
from dojort.machine.model import Machine

Recompute = Literal["auto", "none", "all"]
NameOf = Callable[[Value], str]


def partition(
    graph: Graph,
    machine: Machine,
    replicas: int,
    stages: int,
    microbatches: int,
    recompute: Recompute = "auto",
    pinned: Mapping[str, Any] | None = None,
    *,
    tactics: Tactics | None = None,
    region: Machine | None = None,
    name_of: NameOf = lambda value: value.name,
    undecided: Set[Value] = frozenset(),
) -> Partition:
    """Each stage gets a part of `machine` like `region`: by default, as large as it can be.

    `pinned` is an earlier result's `decisions`, which call values by `name_of`. Whether the `undecided` values are
    recomputed is chosen afresh all the same. Without `tactics`, it gives those too.
    """
    if min(replicas, stages, microbatches) < 1:
        raise OptionError("replicas, stages and microbatches must each be 1 or more")
    decided = PartitionEntry.model_validate(pinned or {})
    region = region or weakest_region(machine, replicas * stages)
    flow = Flow(split_batch(graph, replicas, microbatches), decided.side_by_side)
    tactics = tactics or Tactics(decided.interleave, decided.schedule, decided.shard_state)
    pipeline, shard_state = chosen(tactics, flow, machine, region, replicas, stages, microbatches)
    if stages == 1 and pipeline.interleave > 1:
        raise OptionError(f"--interleave {pipeline.interleave} needs a pipeline. Add --stages 2 or more")

    if decided.cuts is None:
        flow, cuts = _estimated_cuts(flow, region, pipeline)
    else:
        cuts = _pinned_cuts(flow, decided.cuts, pipeline.chunks, name_of)
    chunk_of = {value: bisect_right(cuts, flow.positions[value]) if cuts else 0 for value in flow.graph.producers}

    saved = Saved(
        flow, chunk_of, pipeline, 1 if shard_state == "none" else replicas, replicas if shard_state == "all" else 1
    )
    asked = None if decided.redone is None else _pinned_recomputed(saved, decided.redone, name_of)
    recomputed, notes = _recomputed(saved, asked, undecided & saved.ops.keys(), recompute, region)

    # Accumulating in a product's epilogue hides the accumulator's traffic, but keeps the batch from being split.
    # Beside the cores, a sum that is apart can be cut along the batch. A GPU's matmul adds to its result for nothing.
    is_apart = machine.dram.is_local and not machine.core.runs_kernels
    fused_size = None if is_apart else tuning.ELEMENTS_TO_ACCUMULATE * region.cores
    fused_size = decided.fused_size if "fused_size" in decided.model_fields_set else fused_size
    if replicas * stages * microbatches == 1 and not recomputed:
        result = Partition(1, 1, (graph,), (((0, 0),),))
    else:
        fuses = partial(_fuses, fused_size, region)
        result = _build(flow, chunk_of, recomputed, replicas, pipeline, fuses, shard_state)
    if shard_state != "none" and not result.sharded:
        cause = "no weight has a dimension as long as the count of replicas" if replicas > 1 else "there is one replica"
        notes += (f"--shard-state {shard_state} divides nothing, since {cause}.",)
    decisions = PartitionEntry(
        cuts=[name_of(flow.spine[cut].result) for cut in cuts],
        redone=[name_of(v) for v in saved.ops if v in recomputed],
        fused_size=fused_size,
        interleave=pipeline.interleave,
        schedule=pipeline.schedule,
        shard_state=shard_state,
        side_by_side=flow.side_by_side,
    )
    ordered = tuple(with_late_updates(stage, result.crossings.get(at, ())) for at, stage in enumerate(result.stages))
    return replace(result, stages=ordered, decisions=decisions.model_dump(), notes=notes)


def _fuses(fused_size: int | None, region: Machine, matmul: Op) -> bool:
    """Among several GPUs, a sum that is far smaller than its operands is cheaper to reduce than they are to gather."""
    larger = sum(operand.value.size >= tuning.FAR_LARGER * matmul.result.size for operand in matmul.operands)
    is_best_split = region.core.runs_kernels and region.cores > 1 and larger > 1
    return fused_size is not None and matmul.result.size >= fused_size and not is_best_split


def _build(
    flow: Flow,
    chunk_of: Mapping[Value, int],
    recomputed: set[Value],
    replicas: int,
    pipeline: Pipeline,
    fuses: Callable[[Op], bool],
    shard_state: ShardState,
) -> Partition:
    split, clones = with_clones(flow, chunk_of, recomputed)
    split = replace(split, graph=legalize(split.graph))
    known = {**chunk_of, **{clone: chunk_of[value] for value, clone in clones.items()}}
    for op in split.graph.ops:
        if op.result not in known:  # A copy by which legalize delays an update
            known[op.result] = known[op.operands[0].value]
    backward = (flow.activations - flow.forward) | set(clones.values())
    return assemble(split, known, backward, replicas, pipeline, fuses, shard_state)


def _estimated_cuts(flow: Flow, region: Machine, pipeline: Pipeline) -> tuple[Flow, list[int]]:
    """With the flow that they cut, which takes its branches side by side if that is faster."""
    if (chunks := pipeline.chunks) == 1:
        return flow, []
    if chunks > len(flow.spine):
        most, each = max(len(flow.spine), 1), f" of {pipeline.interleave} chunks" * (pipeline.interleave > 1)
        remedy = "Use a smaller --interleave" if each else f"Use --stages {most} or less"
        raise OptionError(f"the model's forward pass has too few ops for {pipeline.stages} stages{each}. {remedy}")
    chain = chain_of(flow, region, pipeline)
    if flow.side_by_side:
        return flow, cuts_at_branches(chain, chunks, flow.branch_ends)
    cuts = choose_cuts(chain, chunks, flow.repeats)
    if len(flow.branch_ends) and pipeline.interleave == 1:
        other = chain_of(branched := Flow(flow.split, side_by_side=True), region, pipeline)
        its = cuts_at_branches(other, chunks, flow.branch_ends)
        is_faster = other.seconds(its) < (1 - tuning.SURPRISE) * chain.seconds(cuts)
        if is_faster and other.excess(its) <= chain.excess(cuts):
            return branched, its
    return flow, cuts


def chain_of(flow: Flow, region: Machine, pipeline: Pipeline) -> Chain:
    rates, work, microbatches = Roofline(region), np.zeros(len(flow.spine)), pipeline.microbatches
    fixed = (tuning.OP_CYCLES + region.core.kernel_cycles) / region.core.clock
    for value, seconds in zip(flow.graph.producers, rates.of_ops(flow.graph)):
        work[flow.positions[value]] += (seconds + fixed) / (1 if value in flow.activations else microbatches)
    # With one micro-batch the time alone would favour one stage that holds everything, and so spread no memory.
    return Chain(
        work,
        flow.crossing_bytes() / rates.dram,
        max(microbatches, 2),
        _held_bytes(flow),
        tuning.WEIGHTS_IN_DRAM * region.dram_bytes / pipeline.interleave,
        reads_of(flow.spine) if flow.side_by_side else (),
    )


def _held_bytes(flow: Flow) -> Array:
    """Per place in the forward pass: weights, their casts, optimizer state and accumulators."""
    graph, held = flow.graph, np.zeros(len(flow.spine))
    casts = (value for value in graph.producers if value in flow.forward and value not in flow.activations)
    for value in {*casts, *flow.split.totals, *(state.update for state in graph.state)} & graph.producers.keys():
        held[flow.positions[value]] += value.bytes
    for constant in graph.constants:
        for reader in graph.consumers[constant.value][:1]:
            held[flow.positions[reader.result]] += constant.value.bytes
    return held


def _pinned_cuts(flow: Flow, names: Sequence[str], stages: int, name_of: NameOf) -> list[int]:
    if len(names) != stages - 1:
        raise OptionError(f"the plan has {len(names)} cuts, but {stages} chunks of layers need {stages - 1}")
    boundaries = {name_of(op.result): at for at, op in enumerate(flow.spine)}
    cuts = [0]
    for name in names:
        if name not in boundaries:
            raise OptionError(f"the plan cuts at {name!r}, which the forward pass does not compute from the inputs")
        if boundaries[name] <= cuts[-1]:
            raise OptionError(f"the plan's cut at {name!r} leaves a stage empty: cuts must follow the forward pass")
        cuts.append(boundaries[name])
    return cuts[1:]


def _recomputed(
    saved: Saved, pinned: set[Value] | None, undecided: Set[Value], recompute: Recompute, region: Machine
) -> tuple[set[Value], tuple[str, ...]]:
    """With notes for the user."""
    notes: tuple[str, ...] = ()
    if recompute != "auto":
        recomputed = saved.all_but_checkpoints() if recompute == "all" and saved.wanted else set()
    elif pinned is None or undecided:
        recomputed, notes = saved.cheapest(region)
        recomputed = recomputed if pinned is None else pinned | (recomputed & undecided)
    else:
        recomputed = set(pinned)
    recomputed &= saved.needed(recomputed)
    if recompute != "auto" and pinned is not None and pinned != recomputed:
        raise OptionError(f"its 'redone' values are not those of --recompute {recompute}. Leave out one of the two")
    return recomputed, notes


def _pinned_recomputed(saved: Saved, names: Sequence[str], name_of: NameOf) -> set[Value]:
    values = {name_of(value): value for value in saved.ops}
    for name in names:
        if name not in values:
            raise OptionError(f"the plan recomputes {name!r}, which is not an activation of the forward pass")
        if values[name] in saved.compared:
            raise OptionError(f"the plan recomputes {name!r}, which is tested for equality and so must be kept exactly")
    return {values[name] for name in names}
