"""Builds the stages' graphs, links and rings from a split graph whose ops have their stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import partial

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.mesh.pipeline.batch import Split
from dojoc.mesh.pipeline.flow import sources
from dojoc.mesh.pipeline.phases import turns_of
from dojoc.mesh.pipeline.pipeline import Link, Partition, Total
from dojoc.mesh.pipeline.schedule import Precedence, Section, running_order
from dojoc.passes.accesses import identity_access
from dojoc.passes.inline import inline
from dojoc.passes.rewrite import Namer, copy_op
from dojort.dtypes import DType
from dojort.kernel.body import Step


def reading(op: Op, instead: Mapping[Value, Value]) -> Op:
    if not any(operand.value in instead for operand in op.operands):
        return op
    return replace(op, operands=tuple(Operand(instead.get(o.value, o.value), o.access) for o in op.operands))


def assemble(
    split: Split,
    stage_of: Mapping[Value, int],
    backward: Set[Value],
    replicas: int,
    stages: int,
    microbatches: int,
    fused_size: int | None,
) -> Partition:
    """A product of at least `fused_size` elements is added to its accumulator as it is made."""
    homes = _with_stored(split.graph, stage_of)
    split = _with_sendable_values(split, homes)
    turns = turns_of(split, homes, backward)
    if microbatches > 1:
        split, sums = _with_accumulators(split, fused_size)
        for total, state in sums.items():
            homes[state.value] = homes[state.update] = homes[total]
            turns[state.update] = turns[total]
    graph = split.graph

    ops: list[list[Op]] = [[] for _ in range(stages)]
    for op in sorted(graph.ops, key=lambda op: turns[op.result]):
        ops[homes[op.result]].append(op)
    stage_turns = [sorted({turns[op.result] for op in own}) for own in ops]
    numbers = [{turn: section for section, turn in enumerate(own)} for own in stage_turns]
    sections = {value: (homes[value], numbers[homes[value]][turn]) for value, turn in turns.items()}
    schedule = tuple(running_order(own, stages - 1 - at, microbatches) for at, own in enumerate(stage_turns))

    reads = [
        (value, sections[op.result])
        for own in ops
        for op in own
        for value in sources(op)
        if value in sections and sections[value] != sections[op.result]
    ]
    sent: dict[tuple[Value, int], None] = {}
    senders: dict[Section, set[Section]] = defaultdict(set)
    for value, reader in reads:
        if homes[value] != reader[0]:
            sent[value, reader[0]] = None
            senders[reader].add(sections[value])
    precedence = Precedence(schedule, senders)
    rings: list[dict[Value, int]] = [{} for _ in range(stages)]
    for value, reader in reads:
        if value in split.dims:
            rings[reader[0]][value] = max(rings[reader[0]].get(value, 1), precedence.ring(sections[value], reader))

    graphs = []
    for stage, own in enumerate(ops):
        part = _stage_graph(graph, own, homes, stage)
        ports = {value: microbatches for value in (*part.inputs, *part.outputs.values()) if value in split.dims}
        graphs.append(
            replace(
                part,
                inputs=(*part.inputs, *(value for value, target in sent if target == stage)),
                outputs={**part.outputs, **{op.result.name: op.result for op in _senders(own, graph, homes)}},
                sections=tuple(at for at in range(1, len(own)) if turns[own[at].result] != turns[own[at - 1].result]),
                copies={value: copies for value, copies in (rings[stage] | ports).items() if copies > 1},
            )
        )
    return Partition(
        replicas,
        microbatches,
        tuple(graphs),
        schedule,
        tuple(Link(value.name, homes[value], target) for value, target in sent),
        tuple(Total(*sections[value], value, combine) for value, combine in split.totals.items() if replicas > 1),
        {value.name: split.dims[value] for value in graph.inputs if value in split.dims},
        {name: split.dims[value] for name, value in graph.outputs.items() if value in split.dims},
    )


def _senders(ops: list[Op], graph: Graph, homes: Mapping[Value, int]) -> list[Op]:
    return [op for op in ops if any(homes[reader.result] != homes[op.result] for reader in graph.consumers[op.result])]


def _with_stored(graph: Graph, stage_of: Mapping[Value, int]) -> dict[Value, int]:
    """State lives where it is updated. Whatever else no op makes belongs to its first reader's stage."""
    homes = dict(stage_of)
    for value in (*graph.inputs, *(item.value for item in graph.constants), *(item.value for item in graph.state)):
        homes[value] = min((stage_of[op.result] for op in graph.consumers[value]), default=0)
    return homes | {state.value: homes[state.update] for state in graph.state}


def _with_sendable_values(split: Split, homes: dict[Value, int]) -> Split:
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


def _with_accumulators(split: Split, fused_size: int | None) -> tuple[Split, dict[Value, State]]:
    graph, namer = split.graph, Namer(split.graph)
    sums: dict[Value, State] = {}
    finished: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        ops.append(reading(op, finished))
        if (part := op.result) in split.totals:
            old, new = (namer.value(f"{part.name}.{suffix}", part.shape, part.dtype) for suffix in ("so_far", "sum"))
            zeros = partial(np.broadcast_to, np.zeros((), part.dtype.carrier), part.shape)
            sums[part], finished[part] = State(Constant(old, zeros), new, persistent=False), new
            add = _accumulate(part, old, new, split.totals[part], op.layers)
            is_fused = op.has_dot and fused_size is not None and part.size >= fused_size
            ops.append(inline(add, {part: ops.pop()}) if is_fused else add)
    graph = replace(graph, ops=tuple(ops), state=(*graph.state, *sums.values()))
    return Split(graph, split.dims, {finished[part]: combine for part, combine in split.totals.items()}), sums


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


def _stage_graph(graph: Graph, ops: list[Op], homes: Mapping[Value, int], stage: int) -> Graph:
    """With the model's own inputs and outputs only."""
    read = {operand.value for op in ops for operand in op.operands}
    inputs = tuple(value for value in graph.inputs if value in read or homes[value] == stage)
    return Graph(
        inputs,
        tuple(item for item in graph.constants if item.value in read or homes[item.value] == stage),
        tuple(ops),
        {name: value for name, value in graph.outputs.items() if homes[value] == stage},
        tuple(item for item in graph.state if homes[item.value] == stage),
        {value.name: graph.defaults[value.name] for value in inputs if value.name in graph.defaults},
        graph.weight_inputs.intersection(inputs),
        {key: value for key, value in graph.state_dict.items() if homes[value] == stage},
    )
