"""Builds the stages' graphs, links and rings from a split graph whose ops have their chunks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.mesh.pipeline.batch import SplitGraph
from dojoc.mesh.pipeline.flow import sources
from dojoc.mesh.pipeline.phases import turns_of
from dojoc.mesh.pipeline.pipeline import Partition
from dojoc.mesh.pipeline.schedule import Lockstep, Pipeline, Section
from dojoc.mesh.pipeline.shard_state import Sharding, shard
from dojoc.passes.accesses import identity_access
from dojoc.passes.inline import inline
from dojoc.passes.rewrite import Namer, copy_op
from dojoc.plan.crossing import Crossing, SectionRun
from dojoc.plan.file import ShardState
from dojort.dtypes import DType
from dojort.kernel.body import Step
from dojort.mesh.code import Link
from dojort.mesh.instructions import When


def reading(op: Op, instead: Mapping[Value, Value]) -> Op:
    if not any(operand.value in instead for operand in op.operands):
        return op
    return op.alike(op.result, [instead.get(o.value, o.value) for o in op.operands], op.layers)


def assemble(
    split: SplitGraph,
    chunk_of: Mapping[Value, int],
    backward: Set[Value],
    replicas: int,
    pipeline: Pipeline,
    fuses: Callable[[Op], bool],
    shard_state: ShardState,
) -> Partition:
    """A matmul that `fuses` is added to its accumulator as it is made."""
    chunks = _with_stored(split.graph, chunk_of)
    split = _with_sendable_values(split, chunks)
    turns = turns_of(split, chunks, backward, pipeline.defers_weight_gradients)
    gradients = split.totals.keys() & backward
    sharding = shard(split, turns, backward, gradients, replicas, shard_state)
    chunks |= {new: chunks[old] for new, old in sharding.places.items()}
    turns |= {new: turns[old] for new, old in sharding.places.items() if old in turns}
    if pipeline.microbatches > 1:
        sharding, sums = _with_accumulators(sharding, split.totals, fuses)
        for total, state in sums.items():
            chunks[state.value] = chunks[state.update] = chunks[total]
            turns[state.update] = turns[total]
    homes = {value: chunk % pipeline.stages for value, chunk in chunks.items()}
    graph = sharding.graph

    ops: list[list[Op]] = [[] for _ in range(pipeline.stages)]
    for op in sorted(graph.ops, key=lambda op: turns[op.result].rank):
        ops[homes[op.result]].append(op)
    stage_turns = [list(dict.fromkeys(turns[op.result] for op in own)) for own in ops]
    numbers = {turn: (stage, section) for stage, own in enumerate(stage_turns) for section, turn in enumerate(own)}
    sections = {value: numbers[turns[value]] for value in graph.producers}
    schedule = tuple(map(pipeline.order, stage_turns))

    gathered = {each.result: each.value for each in sharding.crossings if each.action == "allgather"}
    reads = [
        (value, sections[op.result])
        for own in ops
        for op in own
        for value in (gathered.get(source, source) for source in sources(op))
        if value in sections and sections[value] != sections[op.result]
    ]
    sent = list(dict.fromkeys((value, stage) for value, (stage, _) in reads if homes[value] != stage))
    rings = _rings(reads, sections, schedule, split.dims)
    crossings: list[list[Crossing]] = [[] for _ in ops]
    for value, target in sent:
        when: When = "every" if turns[value].is_per_microbatch else "first"
        crossings[homes[value]].append(Crossing("send", value, when))
        crossings[target].append(Crossing("receive", value, when))
    for each in sharding.crossings:
        crossings[homes[each.result or each.value]].append(each)

    graphs = []
    for stage, own in enumerate(ops):
        part = _stage_graph(graph, own, homes, stage, crossings[stage])
        ports = {v: pipeline.microbatches for v in (*graph.inputs, *graph.outputs.values()) if v in split.dims}
        ports = {value: count for value, count in ports.items() if value in part.inputs or homes[value] == stage}
        cuts = tuple(at for at in range(1, len(own)) if turns[own[at].result] != turns[own[at - 1].result])
        graphs.append(replace(part, sections=cuts, copies={v: n for v, n in (rings[stage] | ports).items() if n > 1}))
    return Partition(
        replicas,
        pipeline.microbatches,
        tuple(graphs),
        schedule,
        tuple(Link(value.name, homes[value], target) for value, target in sent),
        {stage: tuple(dict.fromkeys(own)) for stage, own in enumerate(crossings)},
        sharding.stored,
        {value.name: split.dims[value] for value in graph.inputs if value in split.dims},
        {name: split.dims[value] for name, value in graph.outputs.items() if value in split.dims},
    )


def _rings(
    reads: Sequence[tuple[Value, Section]],
    sections: Mapping[Value, Section],
    schedule: Sequence[Sequence[SectionRun]],
    batched: Container[Value],
) -> list[dict[Value, int]]:
    """Per stage, the slots for each value of a micro-batch that one section leaves for another."""
    senders: dict[Section, set[Section]] = defaultdict(set)
    for value, reader in reads:
        if sections[value][0] != reader[0]:
            senders[reader].add(sections[value])
    lockstep = Lockstep(schedule, senders)
    rings: list[dict[Value, int]] = [{} for _ in schedule]
    for value, reader in reads:
        if value in batched:
            rings[reader[0]][value] = max(rings[reader[0]].get(value, 1), lockstep.ring(sections[value], reader))
    return rings


def _with_stored(graph: Graph, stage_of: Mapping[Value, int]) -> dict[Value, int]:
    """State lives where it is updated. Whatever else no op makes belongs to its first reader's stage."""
    homes = dict(stage_of)
    for value in (*graph.inputs, *(item.value for item in graph.constants), *(item.value for item in graph.state)):
        homes[value] = min((stage_of[op.result] for op in graph.consumers[value]), default=0)
    return homes | {state.value: homes[state.update] for state in graph.state}


def _with_sendable_values(split: SplitGraph, homes: dict[Value, int]) -> SplitGraph:
    """Other stages read a copy of what changes in place, or has an output's name. The copies are added to `homes`."""
    graph, namer = split.graph, Namer(split.graph)
    for name in graph.outputs:
        namer.value(name, (), DType.BOOL)  # Reserves the name
    stored = [state.value for state in graph.state]
    in_place = {*stored, *(state.update for state in graph.state), *split.totals}
    copies: dict[Value, Op] = {}
    for value in (*stored, *graph.producers):
        is_sent = any(homes[op.result] != homes[value] for op in graph.consumers[value])
        if is_sent and (value in in_place or value.name in graph.outputs):
            layers = graph.producers[value].layers if value in graph.producers else (value.name,)
            copies[value] = copy_op(value, namer.value(f"{value.name}.sent", value.shape, value.dtype), layers)
            homes[copies[value].result] = homes[value]
    ops = [copies[value] for value in stored if value in copies]
    for op in graph.ops:
        distant = (value for value in sources(op) if value in copies and homes[value] != homes[op.result])
        ops.append(reading(op, {value: copies[value].result for value in distant}))
        if op.result in copies:
            ops.append(copies[op.result])
    dims = {copy.result: split.dims[value] for value, copy in copies.items() if value in split.dims}
    return replace(split, graph=replace(graph, ops=tuple(ops)), dims={**split.dims, **dims})


def _with_accumulators(
    sharding: Sharding, totals: Mapping[Value, str], fuses: Callable[[Op], bool]
) -> tuple[Sharding, dict[Value, State]]:
    """Each total is summed over the micro-batches. If it is scattered after each of them, its shard is."""
    graph, namer = sharding.graph, Namer(sharding.graph)
    shards = {each.value: each.result for each in sharding.crossings if each.value in totals and each.is_brief}
    sums: dict[Value, State] = {}
    finished: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        ops.append(reading(op, finished))
        if (total := op.result) in totals:
            part = shards.get(total) or total
            old, new = (namer.value(f"{part.name}.{suffix}", part.shape, part.dtype) for suffix in ("so_far", "sum"))
            zeros = partial(np.broadcast_to, np.zeros((), part.dtype.carrier), part.shape)
            sums[total], finished[part] = State(Constant(old, zeros), new, persistent=False), new
            add = _accumulate(part, old, new, totals[total], op.layers)
            is_fused = part == total and op.has_dot and fuses(op)
            ops.append(inline(add, {part: ops.pop()}) if is_fused else add)
    graph = replace(graph, ops=tuple(ops), state=(*graph.state, *sums.values()))
    crossings = [replace(each, value=finished.get(each.value, each.value)) for each in sharding.crossings]
    return replace(sharding, graph=graph, crossings=crossings), sums


def _accumulate(part: Value, old: Value, new: Value, combine: str, layers: tuple[str, ...]) -> Op:
    body = (
        Step("microbatch", DType.I64),
        Step("const", DType.I64, value=0),
        Step("eq", DType.BOOL, (0, 1)),
        Step("load", part.dtype, value=0),
        Step("load", part.dtype, value=1),
        Step(combine, part.dtype, (4, 3)),
        Step("where", part.dtype, (2, 3, 5)),
    )
    access = identity_access(part.shape)
    return Op(new, part.shape, (Operand(part, access), Operand(old, access)), body, layers)


def _stage_graph(
    graph: Graph, ops: list[Op], homes: Mapping[Value, int], stage: int, crossings: Sequence[Crossing]
) -> Graph:
    """What arrives from other regions follows the model's own inputs, and what leaves follows its outputs."""
    read = {operand.value for op in ops for operand in op.operands}.union(each.value for each in crossings)
    inputs = tuple(value for value in graph.inputs if value in read or homes[value] == stage)
    arriving = [each.result or each.value for each in crossings if each.result or each.action == "receive"]
    made = {op.result for op in ops} - {state.update for state in graph.state}
    leaving = [each.value for each in crossings if each.value in made and each.action != "allreduce"]
    return Graph(
        (*inputs, *arriving),
        tuple(item for item in graph.constants if item.value in read or homes[item.value] == stage),
        tuple(ops),
        {name: v for name, v in graph.outputs.items() if homes[v] == stage} | {v.name: v for v in leaving},
        tuple(item for item in graph.state if homes[item.value] == stage),
        {value.name: graph.defaults[value.name] for value in inputs if value.name in graph.defaults},
        graph.weight_inputs.intersection(inputs),
        {key: value for key, value in graph.state_dict.items() if homes[value] == stage},
        gathered=frozenset(each.whole for each in crossings if each.action == "allgather"),
    )
