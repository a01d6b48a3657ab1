"""Chooses, for one shape, how chunks are interleaved, which schedule runs them and what state the replicas shard.

These are closed forms for one stage. Each departure from the plainest tactics must promise a clear gain.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from math import ceil

import numpy as np

from dojoc.analysis.roofline import Roofline, touched_bytes
from dojoc.mesh.pipeline.estimates import gathering_rate
from dojoc.mesh.pipeline.flow import Flow, sources
from dojoc.mesh.pipeline.recompute import Saved
from dojoc.mesh.pipeline.schedule import Pipeline
from dojoc.options import Options
from dojoc.plan.file import ShardState
from dojoc.schedules import PLAINEST, SCHEDULES
from dojoc.search import tuning
from dojort.machine.model import Machine


@dataclass(frozen=True)
class Tactics:
    """None is left to the compiler."""

    interleave: int | None = 1
    schedule: str | None = PLAINEST
    shard_state: ShardState | None = "none"

    @staticmethod
    def of(options: Options) -> Tactics:
        schedule, shard_state = options.schedule, options.shard_state
        return Tactics(
            options.interleave, None if schedule == "auto" else schedule, None if shard_state == "auto" else shard_state
        )

    @property
    def plainest(self) -> Tactics:
        return Tactics(self.interleave or 1, self.schedule or PLAINEST, self.shard_state or "none")


def chosen(
    asked: Tactics, flow: Flow, machine: Machine, region: Machine, replicas: int, stages: int, microbatches: int
) -> tuple[Pipeline, ShardState]:
    plain = Pipeline(stages, microbatches, asked.interleave or 1, asked.schedule or PLAINEST)
    is_piped = stages > 1 and microbatches > 1 and None in (asked.interleave, asked.schedule)
    is_shared = replicas > 1 and asked.shard_state is None
    if not (is_piped or is_shared) or len(flow.spine) < plain.chunks:
        return plain, asked.shard_state or "none"
    stage = _Stage(flow, machine, region, replicas, plain)
    mode = asked.shard_state or (stage.shard_state() if is_shared else "none")
    if not is_piped:
        return plain, mode
    counts = [asked.interleave] if asked.interleave else [n for n in tuning.INTERLEAVES if n * stages <= stage.layers]
    schedules = [asked.schedule] if asked.schedule else list(SCHEDULES)
    others = (replace(plain, interleave=n, schedule=name) for n, name in product(counts or [1], schedules))
    best = min((each for each in others if stage.fits(each, mode)), key=stage.seconds, default=plain)
    return best if stage.seconds(best) < (1 - tuning.WORTH_A_ROUND) * stage.seconds(plain) else plain, mode


class _Stage:
    """An even share of the model, on one replica."""

    def __init__(self, flow: Flow, machine: Machine, region: Machine, replicas: int, plain: Pipeline) -> None:
        graph, totals, rates, share = flow.graph, flow.split.totals, Roofline(region), 1 / plain.stages
        self._region, self._rates, self._replicas, self._plain = region, rates, replicas, plain
        self._sram = tuning.SAVED_IN_SRAM * region.cores * region.core.sram
        tile, dies = machine.tile, replicas * plain.stages * region.die_columns * region.die_rows
        edge = tile if dies > tile.columns * tile.rows * tile.layers else machine.die  # The slowest that is crossed
        link_rate, self._latency = min(rates.dram, region.die_columns * edge.edge_bandwidth), edge.edge_latency
        self._gathering_rate = link_rate
        if machine.is_network:
            self._gathering_rate = gathering_rate(machine, *np.array([[replicas], [region.width], [region.height]]))[0]
        self.layers = len(flow.spine) // len(flow.repeats) if flow.repeats else 1
        seconds = dict(zip(graph.producers, rates.of_ops(graph)))
        gradients = [graph.producers[value] for value in totals if value not in flow.forward]
        matmuls = [op for op in gradients if op.has_dot]
        once = [op for op in graph.ops if op.result not in flow.activations]
        # Of one micro-batch
        self._work = share * sum(seconds[value] for value in flow.activations) / tuning.ROOFLINE_EFFICIENCY
        self._deferrable = share * sum(seconds[op.result] for op in matmuls) / tuning.ROOFLINE_EFFICIENCY
        self._deferred_bytes = share * sum(value.bytes for op in matmuls for value in sources(op))
        crossing = float(np.median(flow.crossing_bytes()))
        self._handover = crossing / link_rate + (2 if gradients else 1) * self._latency
        saved = Saved(flow, dict.fromkeys(graph.producers, 0), Pipeline())
        cheap = {value for value in saved.all_but_checkpoints() if not saved.ops[value].has_dot}
        self._saved, self._least_saved = (
            share * saved.peak_bytes(each) for each in (cheap, saved.all_but_checkpoints())
        )
        # Of the step
        self._update_bytes = share * sum(map(touched_bytes, once))
        self._state = share * sum(item.value.bytes for item in graph.state)
        self._constants = share * sum(item.value.bytes for item in graph.constants)
        self._gradients = share * sum(op.result.bytes for op in gradients)
        read = {value for op in flow.spine for value in sources(op)} - flow.activations - set(graph.inputs)
        self._weights = share * sum(value.bytes for value in read) - self._constants

    def shard_state(self) -> ShardState:
        """The first that fits, unless sharding the optimizer is faster."""
        room, least = tuning.SAVED_IN_DRAM * self._region.dram_bytes, self._least_saved * self._plain.in_flight(0)
        if self._held("none") + least > room:
            return "optimizer" if self._gradients and self._held("optimizer") + least <= room else "all"
        if self._gradients and self._held("none") + self._activations(self._plain) > room:
            return "optimizer"  # The room that it frees saves recomputing matmuls.
        rates, microbatches, others = self._rates, self._plain.microbatches, 1 - 1 / self._replicas
        stays = self._state + self._gradients + self._weights <= self._sram
        saved = others * self._update_bytes / (rates.moving if stays else rates.dram)
        # The gathers hide behind the first forward pass, if that is long enough. Gathered weights may have to stream.
        gathering = self._weights / self._gathering_rate + self._replicas * self._latency
        lost = max(gathering - self._work / 3, tuning.CONTENTION * gathering)
        lost += tuning.CONTENTION * 2 * microbatches * self._weights / rates.dram * (self._weights <= self._sram)
        is_faster = self._gradients and saved - lost > tuning.WORTH_A_ROUND * microbatches * self._work
        return "optimizer" if is_faster else "none"

    def _held(self, mode: ShardState) -> float:
        if mode == "all":
            return (self._state + self._constants + self._gradients) / self._replicas
        state = self._state / (self._replicas if mode == "optimizer" else 1)
        return state + self._constants + self._weights + self._gradients

    def fits(self, pipeline: Pipeline, mode: ShardState) -> bool:
        """Without recomputing any more matmuls."""
        held = self._held(mode) + self._activations(pipeline)
        return pipeline == self._plain or held <= tuning.SAVED_IN_DRAM * self._region.dram_bytes

    def _activations(self, pipeline: Pipeline) -> float:
        in_flight = np.mean([pipeline.in_flight(chunk) for chunk in range(0, pipeline.chunks, pipeline.stages)])
        return float((self._saved + self._deferred_bytes * pipeline.defers_weight_gradients) * in_flight)

    def seconds(self, pipeline: Pipeline) -> float:
        stages, microbatches, visits = pipeline.stages, pipeline.microbatches, pipeline.interleave
        uneven = ceil(self.layers / pipeline.chunks) * visits / ceil(self.layers / stages)
        work, deferred = self._work * uneven, self._deferrable * uneven * pipeline.defers_weight_gradients
        # Unless the schedule is eager, a stage needs a gradient that its neighbour has only just sent.
        is_hidden = SCHEDULES[pipeline.schedule].lead > 1 or not self._gradients
        each = work + visits * self._handover * (tuning.CONTENTION if is_hidden else 1)
        if self._activations(pipeline) > self._sram:
            spilled = self._saved + self._deferred_bytes * pipeline.defers_weight_gradients
            each += tuning.CONTENTION * 2 * spilled / self._rates.dram
        bubble = (stages - 1) * ((work - deferred * (1 + (microbatches >= stages))) / visits + self._handover)
        return microbatches * each + bubble + (visits - 1) * (-microbatches % stages) * work / visits
