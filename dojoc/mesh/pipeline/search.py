"""Ranks the ways to spread a step over a machine, by closed forms on the graph's totals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, isqrt, log2, sqrt
from typing import NamedTuple

import numpy as np

from dojoc.analysis.roofline import Roofline, multiplied_type, touched_bytes
from dojoc.ir.graph import Graph
from dojoc.mesh.pipeline.batch import Split, batch_size, split_batch
from dojoc.mesh.pipeline.estimates import OP_CYCLES, region_sizes, too_many
from dojoc.mesh.pipeline.flow import Flow, sources
from dojoc.mesh.pipeline.partition import Recompute
from dojoc.mesh.pipeline.phases import phases_of
from dojoc.mesh.pipeline.placement import Size, packed
from dojoc.mesh.pipeline.recompute import DRAM_SHARE, SRAM_SHARE, Saved
from dojoc.mesh.pipeline.schedule import Pipeline
from dojoc.mesh.pipeline.tactics import Tactics
from dojoc.mesh.sharding.rates import Rates
from dojoc.search import tuning
from dojort.errors import OptionError
from dojort.machine.model import Machine
from dojort.machine.region import Floorplan

# These estimates are rough. The plainest shape that the pins allow is taken unless another gains the first of these
# factors, and both are compiled unless it gains the second.
_POSSIBLE_GAIN, _CLEAR_GAIN = 1.1, 1.3
_LIMIT_PER_SHAPE = 60  # Of --time-limit, for each further one that is compiled
# A result of more than this share of the SRAM for data goes to DRAM, and each of its readers waits for it.
_LARGEST_HELD = 0.6
# Ops may keep to a corner of a region, with sides of these shares. Only some of them wait for its far end.
_CORNERS = 0.5 ** np.arange(6)
_WAITING_SHARE = 0.5
_MOST_MICROBATCHES = 2**12  # That are chosen, not pinned. Each is scheduled and timed on its own.


class Candidate(NamedTuple):
    replicas: int
    stages: int
    microbatches: int
    seconds: float
    size: Size


def ranked(
    graph: Graph,
    machine: Machine,
    stages: int | None = None,
    microbatches: int | None = None,
    replicas: int | None = None,
    recompute: Recompute = "auto",
    tactics: Tactics | None = None,
) -> list[Candidate]:
    """Best first. If none seems to fit in DRAM, those that come closest are given, with infinite times."""
    batch, pinned_parts = batch_size(graph), (replicas or 1) * (microbatches or 1)
    if (replicas or 1) * (stages or 1) > (most_regions := max(region_sizes(machine).values())):
        raise too_many(machine, (replicas or 1) * (stages or 1))
    try:
        split = split_batch(graph, 1, batch if batch % pinned_parts == 0 else pinned_parts)
    except OptionError:
        split, batch = split_batch(graph, replicas or 1, microbatches or 1), pinned_parts
    step = _Step(Flow(split), batch, machine, recompute, tactics := tactics or Tactics())
    least = 2 if (tactics.interleave or 1) > 1 else 1  # Stages

    most_regions = max(min(most_regions, machine.height), (replicas or 1) * (stages or 1))
    found: list[tuple[float, Candidate]] = []
    for copies in [replicas] if replicas else _divisors(batch // (microbatches or 1), most_regions):
        for depth in (
            [stages]
            if stages
            else range(least, min(max(step.layers // (tactics.interleave or 1), least), most_regions // copies) + 1)
        ):
            if copies * depth <= most_regions:
                counts = [microbatches] if microbatches else _divisors(batch // copies, _MOST_MICROBATCHES)
                found += step.estimates(copies, depth, counts)

    plainest = (replicas or 1, stages or 1, microbatches or 1)

    def rank(entry: tuple[float, Candidate]) -> tuple[float, float]:
        excess, candidate = entry
        return excess, candidate.seconds / (_POSSIBLE_GAIN if candidate[:3] == plainest else 1)

    found.sort(key=rank)
    return [candidate for excess, candidate in found if not excess] or [candidate for _, candidate in found]


def rivals_of(best: Candidate, others: Sequence[Candidate], time_limit: float) -> list[Candidate]:
    """Of the `others` that the estimates cannot tell from the `best`: the plainest, and more if there is time.

    Each further one has other regions.
    """
    close = [shape for shape in others if shape.seconds < _CLEAR_GAIN * best.seconds]
    plainest = min([best, *others], key=lambda shape: shape.replicas * shape.stages * shape.microbatches)
    by_regions = {shape[:2]: shape for shape in reversed(close) if shape[:2] != best[:2] and shape != plainest}
    further = sorted(by_regions.values(), key=lambda shape: shape.seconds)[: int(time_limit // _LIMIT_PER_SHAPE)]
    return [plainest] * (plainest in close) + further


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


class _Step:
    """Totals over the whole batch, from a graph that is split into `parts`."""

    def __init__(self, flow: Flow, parts: int, machine: Machine, recompute: Recompute, tactics: Tactics) -> None:
        self._shard_state = tactics.shard_state
        graph, split = flow.graph, flow.split
        self._machine, self._rooms = machine, region_sizes(machine)
        self._regions: dict[Size, tuple[Machine, Roofline, Rates]] = {}
        work = [op for op in graph.ops if op.result in flow.activations]
        self._ops = max(len(work), 1)
        self._flops = dict.fromkeys(map(multiplied_type, work), 0)
        for op in work:
            self._flops[multiplied_type(op)] += op.flops * parts
        read = {value for op in work for value in sources(op)}
        whole = {operand.value for op in work for operand in op.operands if not operand.access.lookups}
        self._weights = sum(value.bytes for value in read & whole if value not in flow.activations)
        self._gradients = sum(value.bytes for value in split.totals)
        self._moved = parts * sum(op.result.bytes * len(op.operands) for op in work if op.result not in split.totals)
        multiplied = [(op.result, *sources(op)) for op in work if op.has_dot]
        # A product that is split by its features gathers or reduces the smallest of its activations.
        smallest = (min(v.bytes for v in each if v in flow.activations or v in split.dims) for each in multiplied)
        self._gathered = parts * sum(smallest)
        passing = [op.result for op in work if op.result not in split.totals]
        self._sizes = parts * np.array([value.bytes for value in passing], float)
        self._trips = np.array([1 + len(graph.consumers[value]) for value in passing])
        self._once = sum(touched_bytes(op) for op in graph.ops if op.result not in flow.activations)
        casts = (value for value in read if value in graph.producers and value not in flow.activations)
        stored = [item.value for item in graph.constants] + [item.value for item in graph.state]
        self._stored = sum(value.bytes for value in (*casts, *stored))
        self._state = sum(item.value.bytes for item in graph.state) * bool(self._gradients)

        saved = Saved(flow, dict.fromkeys(graph.producers, 0), Pipeline())
        cheap = {value for value in saved.all_but_checkpoints() if not saved.ops[value].has_dot}
        self._saved, products, least = (
            parts * saved.peak_bytes(r) for r in (set(), cheap, saved.all_but_checkpoints())
        )
        # The share of the forward products that is redone, and the bytes that are then saved
        some = [(redo, products + redo * (least - products)) for redo in np.linspace(0, 1, 9)]
        self._savings = {"none": [(0, self._saved)], "all": some[-1:], "auto": [(0, self._saved), *some]}[recompute]
        self._forward_share = sum(op.flops for op in work if op.result in flow.forward) / max(graph.flops, 1)
        self._crossing = parts * float(np.median(flow.crossing_bytes()))
        self._phases = _heavy_phases(split)
        self.layers = max(len(flow.spine) // len(flow.repeats) if flow.repeats else isqrt(len(flow.spine)), 1)

    def estimates(self, replicas: int, stages: int, counts: list[int]) -> Iterator[tuple[float, Candidate]]:
        """Each with the factor by which the DRAM would have to grow, less one."""
        fitting = [size for size, room in self._rooms.items() if room >= replicas * stages]
        if not self._machine.dead_dies:
            fitting = [(w, h) for w, h in fitting if w == self._machine.width and w * h <= 25_500] or fitting
        rows = max(fitting, key=lambda size: (size[0] * size[1], size[0]))
        if rows not in self._regions:
            areas = packed(self._machine, [rows]) or []
            region = Floorplan(self._machine, areas).weakest(areas)
            height = min(region.die.rows, region.die.live)
            self._regions[rows] = region, Roofline(region), Rates(region, (height, region.die.live // height))
        region, rates, mesh = self._regions[rows]
        share = ceil(self.layers / stages) / self.layers if stages <= self.layers else 1 / stages
        matrix = sum(flops / rates.peaks[dtype] for dtype, flops in self._flops.items()) / tuning.ROOFLINE_EFFICIENCY
        hops = (region.die_columns + region.die_rows - 2) * region.die.edge_latency
        fixed = OP_CYCLES / region.core.clock
        latency = fixed + hops + 2 * sqrt(region.cores) * region.noc.hop_cycles / region.core.clock
        sram = SRAM_SHARE * region.cores * region.core.sram
        # Nothing hides a link's four DRAM accesses: the store, the link's read and write, and the fetch.
        handover = 4 * region.dram.latency * (2 if self._saved else 1) * (stages > 1)
        reduce, shardable = 0.0, {"none": 0, "all": self._stored}.get(self._shard_state or "", self._state)
        if replicas > 1:
            edge = min(rates.dram, region.die_columns * region.tile.edge_bandwidth)
            reduce = 4 * share * self._gradients / edge + self._phases * log2(replicas) * (
                latency + region.dram.latency
            )
        for count in counts:
            part = share / (replicas * count)
            sums = share * self._gradients * (replicas * count > 1)
            weights = share * self._weights
            streamed = 0.0 if weights + sums <= sram else (2 if self._saved else 1) * weights + 2 * sums
            work = part * (matrix + self._moved / rates.moving)
            waits = share * self._ops * (_WAITING_SHARE * (latency - fixed) * _CORNERS + fixed)
            compute = float((work / _CORNERS**2 + waits).min())
            links = self._link_seconds(mesh, weights, share * self._gradients, part * self._gathered)
            compute = max(compute, links) + min(compute, links) / 2
            in_flight = count if self._phases > 1 else min(stages, count)
            too_large = self._sizes / (replicas * count) > _LARGEST_HELD * sram
            spilling = part * float(self._sizes @ (self._trips * too_large)) / rates.dram
            options = []
            for redo, saved in ((redo, part * saved) for redo, saved in self._savings):
                traffic = streamed + 2 * saved * (saved * in_flight > sram)
                traffic += 2 * self._crossing / (replicas * count) * (stages > 1)
                busy = compute * (1 + self._forward_share * redo * bool(self._saved))
                # Transfers hide only partly behind work.
                each = max(busy, traffic / rates.dram) + min(busy, traffic / rates.dram) / 4 + spilling + handover
                updates = share * self._once / (rates.dram if streamed else rates.moving)
                seconds = (count + (stages - 1) * self._phases) * each + updates + reduce
                held = share * (self._stored - shardable * (1 - 1 / replicas)) + sums + max(saved * in_flight - sram, 0)
                options.append((max(held / max(DRAM_SHARE * region.dram_bytes, 1) - 1, 0), seconds))
            excess, seconds = min(options)
            yield excess, Candidate(replicas, stages, count, np.inf if excess else float(seconds), rows)

    def _link_seconds(self, mesh: Rates, weights: float, gradients: float, activations: float) -> float:
        """Of one micro-batch, with its samples along one side of the mesh, along both or along neither.

        Weights go along the samples' sides, unless each core keeps its own, and activations along the others.
        """
        down, across = mesh.columns * mesh.y, mesh.rows * mesh.x
        narrowest = min(down, across)
        ways = [(mesh.rows, across, down), (mesh.columns, down, across), (1, min(mesh.port, narrowest), np.inf)]
        ways.append((mesh.rows * mesh.columns, np.inf, 1 / (1 / down + 1 / across)))
        return min(
            (2 * weights + gradients if self._saved else max(weights - shards * mesh.machine.core.sram, 0)) / along
            + activations / beside
            for shards, along, beside in ways
        )


def _heavy_phases(split: Split) -> int:
    """How often the pipeline has to drain, because products wait for a total over the batch."""
    phases = phases_of(split)
    return len({phases[op.result] for op in split.graph.ops if op.has_dot and split.per_part(op.result)}) or 1
