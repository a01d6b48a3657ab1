"""Chooses the forward values that the backward pass computes again, and adds the ops that do so."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set
from dataclasses import replace
from functools import cached_property
from math import inf, isqrt

import numpy as np

from dojoc.analysis.roles import RECOMPUTED_SUFFIX
from dojoc.analysis.roofline import Roofline
from dojoc.ir.graph import Op, Value
from dojoc.mesh.pipeline.assemble import reading
from dojoc.mesh.pipeline.batch import SplitGraph
from dojoc.mesh.pipeline.flow import Flow, signature, sources
from dojoc.mesh.pipeline.phases import phases_of
from dojoc.mesh.pipeline.saving import CHOICES, DRAM, DROP, OFFLOAD, RECOMPUTE, SRAM, Saving, solve
from dojoc.mesh.pipeline.schedule import Pipeline
from dojoc.passes.rewrite import Namer, with_live_ops
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.kernel.body import Step, prune
from dojort.machine.model import Machine


class Saved:
    """The forward activations of each stage, and what the backward pass needs of them."""

    def __init__(
        self,
        flow: Flow,
        chunk_of: Mapping[Value, int],
        pipeline: Pipeline,
        state_shards: int = 1,
        weight_shards: int = 1,
    ) -> None:
        self._flow, self._graph, self._chunk_of = flow, flow.graph, chunk_of
        self._stage_of = {value: chunk % pipeline.stages for value, chunk in chunk_of.items()}
        self._stages, self._microbatches, self._state_shards = pipeline.stages, pipeline.microbatches, state_shards
        self._weight_shards = weight_shards  # Of rounded weights and of gradients
        self._in_flight = list(map(pipeline.in_flight, range(pipeline.chunks)))
        made = (op for op in flow.graph.ops if op.result in flow.forward and op.result in flow.activations)
        self.ops = {op.result: op for op in made if op.result not in flow.split.totals}
        self.wanted = {value for value in self.ops if self._backward_readers(value)}

    def _backward_readers(self, value: Value) -> list[Value]:
        readers = (op.result for op in self._graph.consumers[value])
        return [v for v in readers if v not in self._flow.forward and self._chunk_of[v] == self._chunk_of[value]]

    def _local_sources(self, value: Value) -> list[Value]:
        return [v for v in sources(self.ops[value]) if v in self.ops and self._chunk_of[v] == self._chunk_of[value]]

    @cached_property
    def compared(self) -> set[Value]:
        """What is tested for equality, as with a pool's maximum. In other tiles, its last bits may differ."""
        found: set[Value] = set()
        for op in self._graph.ops:
            for step in op.body:
                if step.fn in ("eq", "ne") and all(_has_last_bits(op.body[arg]) for arg in step.args):
                    loads = (each for arg in step.args for each in prune(op.body, arg) if each.fn == "load")
                    found.update(op.operands[load.number].value for load in loads if load.dtype.is_float)
        return found & self.ops.keys()

    @cached_property
    def checkpoints(self) -> set[Value]:
        """What passes between layers is never recomputed, which bounds how much is brought back at a time."""
        flow, crossing = self._flow, self._flow.crossing_bytes(forward_only=True)
        if flow.repeats:
            boundaries = min(flow.repeats, key=lambda at: float(np.median(crossing[at])))
        else:
            inner = np.arange(1, len(flow.spine))
            groups = np.array_split(inner, isqrt(len(inner))) if len(inner) else []
            boundaries = np.array([group[crossing[group].argmin()] for group in groups], int)
        layer = np.searchsorted(boundaries, np.arange(len(flow.spine) + 1), side="right")
        found = set(self.compared)
        for value in self.ops:
            readers = (op.result for op in self._graph.consumers[value] if op.result in flow.forward)
            if any(layer[flow.positions[reader]] != layer[flow.positions[value]] for reader in readers):
                found.add(value)
        return found

    def needed(self, recomputed: Set[Value]) -> set[Value]:
        needed = set(self.wanted)
        for value in reversed(self.ops):
            if value in needed and value in recomputed:
                needed.update(self._local_sources(value))
        return needed

    def all_but_checkpoints(self) -> set[Value]:
        return self.ops.keys() - self.checkpoints

    @cached_property
    def _held_bytes(self) -> dict[Value, int]:
        """Each value's bytes, with the copies of all the micro-batches in flight."""
        phases = phases_of(self._flow.split) if self._microbatches > 1 else {}
        held = {}
        for value in self.ops:
            waits = any(phases.get(op.result) != phases.get(value) for op in self._graph.consumers[value])
            in_flight = self._in_flight[self._chunk_of[value]]
            held[value] = value.bytes * (self._microbatches if waits else in_flight)
        return held

    def _per_stage(self, sizes: Mapping[Value, float]) -> Array:
        return np.bincount([self._stage_of[value] for value in sizes], list(sizes.values()), self._stages)

    def peak_bytes(self, recomputed: Set[Value]) -> int:
        """The most that any stage saves for its backward pass."""
        return int(
            self._per_stage({value: self._held_bytes[value] for value in self.needed(recomputed) - recomputed}).max()
        )

    def _fixed_bytes(self) -> Array:
        """Per stage: weights and their casts, optimizer state, accumulators, inputs, and the rings that links fill."""
        flow, graph = self._flow, self._graph
        held: dict[tuple[Value, int], int] = {}
        state = {item.value for item in graph.state}
        for op in graph.ops:
            stage = self._stage_of[op.result]
            for value in sources(op):
                if value in state and op.result not in flow.activations:
                    held.setdefault((value, stage), value.bytes // self._state_shards)
                elif value not in graph.producers:
                    held[value, stage] = value.bytes * (self._microbatches if value in flow.split.dims else 1)
                elif value in flow.split.totals or (value in flow.forward and value not in flow.activations):
                    held[value, stage] = value.bytes // self._weight_shards
                elif value in flow.activations and self._stage_of[value] != stage:
                    held[value, stage] = value.bytes * min(
                        self._in_flight[self._chunk_of[op.result]] + 1, self._microbatches
                    )
        return np.bincount([stage for _, stage in held], list(held.values()), self._stages)

    @cached_property
    def _kinds(self) -> dict[Value, int]:
        """Values share a decision if their ops, and those just before and after, are alike."""
        numbers: dict[Hashable, int] = {}
        own = {op.result: numbers.setdefault(signature(op), len(numbers)) for op in self._graph.ops}
        keys: dict[Hashable, int] = {}
        kinds = {}
        for value, op in self.ops.items():
            readers = frozenset(own[reader.result] for reader in self._graph.consumers[value])
            roles = (value in self.wanted, value in self.checkpoints)
            kinds[value] = keys.setdefault((own[value], tuple(map(own.get, sources(op))), readers, roles), len(keys))
        return kinds

    def _problem(self, region: Machine) -> Saving:
        kinds, rates = self._kinds, Roofline(region)
        count = max(kinds.values()) + 1
        fixed, room = self._fixed_bytes(), tuning.SAVED_IN_SRAM * region.cores * region.core.sram
        seconds, (sizes, written) = np.zeros((count, len(CHOICES))), np.zeros((2, self._stages, count))
        for value, kind in kinds.items():
            # What is too large for SRAM goes through DRAM whether it is saved or not.
            moved = value.bytes * (value.bytes <= room)
            seconds[kind, DROP] = np.inf if value in self.wanted else 0
            seconds[kind, DRAM] += 2 * moved / rates.dram
            seconds[kind, OFFLOAD] += tuning.OFFLOAD_SHOWING * 2 * moved / rates.dram
            seconds[kind, RECOMPUTE] += np.inf if value in self.checkpoints else rates.seconds(self.ops[value])
            sizes[self._stage_of[value], kind] += self._held_bytes[value]
            written[self._stage_of[value], kind] += moved
        reads = sorted(
            {(kind, kinds[source]) for value, kind in kinds.items() for source in self._local_sources(value)}
        )

        hidden = {value: rates.seconds(op) / tuning.ROOFLINE_EFFICIENCY * rates.dram for value, op in self.ops.items()}
        limits: list[tuple[list[int], Array, Array]] = [
            # Weights that leave too little SRAM are streamed instead.
            ([SRAM], sizes, np.maximum(room - fixed, room / 4)),
            ([DRAM, OFFLOAD], sizes, np.maximum(tuning.SAVED_IN_DRAM * region.dram_bytes - fixed, 0)),
            # The forward pass hides only what DRAM can take while it runs.
            ([OFFLOAD], written, self._per_stage(hidden)),
        ]
        held = np.concatenate([each[:, :, None] * np.isin(CHOICES, choices) for choices, each, _ in limits])
        return Saving(seconds, np.array(reads, int).reshape(-1, 2), held, np.concatenate([c for *_, c in limits]))

    def cheapest(self, region: Machine) -> tuple[set[Value], tuple[str, ...]]:
        """What to recompute, and notes for the user."""
        if not self.wanted:
            return set(), ()
        picks, proven = solve(self._problem(region))
        if picks is not None:
            notes = () if proven else ("The recomputation solver ran out of effort; its best choice so far is used.",)
            return {value for value, kind in self._kinds.items() if picks[kind] == RECOMPUTE}, notes
        note = "No recomputation was found that fits the estimated memory, so every layer is recomputed."
        return self.all_but_checkpoints(), (note,)


def _has_last_bits(step: Step) -> bool:
    """A test for infinity, as in a softmax's guard, comes out the same however its operand was rounded."""
    return step.dtype.is_float and not (step.fn == "const" and step.value in (inf, -inf))


def with_clones(
    flow: Flow, stage_of: Mapping[Value, int], recomputed: Set[Value]
) -> tuple[SplitGraph, dict[Value, Value]]:
    """Recomputes each value just before its stage's backward pass first reads it. Also gives each original's clone.

    A clone reads the same old state as its original, so updates in place must be ordered again afterwards.
    """
    graph, namer = flow.graph, Namer(flow.graph)
    clones: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in graph.ops:
        if op.result in flow.forward:
            ops.append(op)
            continue
        pending = [op]
        while pending:
            top = pending[-1]
            local = [value for value in sources(top) if value in recomputed and stage_of[value] == stage_of[op.result]]
            if missing := [value for value in local if value not in clones]:
                pending.append(graph.producers[missing[0]])
                continue
            ready = reading(pending.pop(), {value: clones[value] for value in local})
            if pending:
                name = top.result.name + RECOMPUTED_SUFFIX
                clones[top.result] = namer.value(name, top.result.shape, top.result.dtype)
                ready = replace(ready, result=clones[top.result])
            ops.append(ready)
    dims = {clone: flow.split.dims[value] for value, clone in clones.items() if value in flow.split.dims}
    return replace(flow.split, graph=with_live_ops(graph, ops), dims={**flow.split.dims, **dims}), clones
