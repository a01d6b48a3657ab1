"""Ranks the ways to spread a step over a machine, by closed forms on the graph's totals.

They only say which shapes are worth a real plan: `dojoc.mesh.shapes` decides.
"""

from __future__ import annotations

from itertools import product
from math import isqrt
from typing import NamedTuple

import numpy as np

from dojoc.analysis.op_classes import data_inputs
from dojoc.analysis.roofline import Roofline, multiplied_type, touched_bytes
from dojoc.ir.graph import Graph
from dojoc.mesh.pipeline.batch import SplitGraph, batch_size, split_batch
from dojoc.mesh.pipeline.cuts import cuts_at_branches, slowest_shares
from dojoc.mesh.pipeline.estimates import gathering_rate, region_sizes, too_many
from dojoc.mesh.pipeline.flow import Flow, sources
from dojoc.mesh.pipeline.partition import Recompute, chain_of
from dojoc.mesh.pipeline.phases import phases_of
from dojoc.mesh.pipeline.placement import Size
from dojoc.mesh.pipeline.recompute import Saved
from dojoc.mesh.pipeline.schedule import Pipeline
from dojoc.mesh.pipeline.tactics import Tactics
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.errors import OptionError
from dojort.machine.model import Machine


class Shape(NamedTuple):
    replicas: int
    stages: int
    microbatches: int
    size: Size  # Of each region
    seconds: float  # By the closed forms; infinite if it does not seem to fit in DRAM
    shares: tuple[float, ...]  # Of that: exchanges, and within the regions latency, links and DRAM. They may overlap.
    handicap: float  # By which it must promise to be faster than the plainest shape that the pins allow
    fullness: float = 0.0  # The least share of a region's DRAM that it seems to need


def ranked(
    graph: Graph,
    machine: Machine,
    stages: int | None = None,
    microbatches: int | None = None,
    replicas: int | None = None,
    recompute: Recompute = "auto",
    tactics: Tactics | None = None,
    fills: bool = False,
) -> list[Shape]:
    """Best first. If none seems to fit in DRAM, those that come closest are given.

    If it `fills` the machine, regions are as large as their number allows.
    """
    batch, pinned_parts = max(batch_size(graph), 1), (replicas or 1) * (microbatches or 1)
    try:
        split = split_batch(graph, 1, max(batch, pinned_parts))
    except OptionError:
        split, batch = split_batch(graph, replicas or 1, microbatches or 1), pinned_parts
    step = _Step(Flow(split), batch, machine, recompute, tactics := tactics or Tactics())
    # An interleaved pipeline has two stages or more, each with several chunks of layers.
    shallowest = stages or min(tactics.interleave or 1, 2)
    deepest = stages or max(step.layers // (tactics.interleave or 1), shallowest)
    depths = {-(-deepest // layers) for layers in range(1, deepest + 1)} | {2}
    # One more stage may take what follows the last layer.
    depths |= {depth + 1 for depth in depths if step.share(depth + 1) < (1 - tuning.SURPRISE) * step.share(depth)}
    depths |= step.side_by_side.keys()
    deepest = stages or max([deepest, *(depths if (tactics.interleave or 1) == 1 else ())])
    table = _shapes(machine, batch, range(shallowest, deepest + 1), depths, replicas, microbatches, fills)
    excess, seconds, spent, fullness = step.estimates(*table.T)
    parts = table[:, :3].prod(axis=1) / pinned_parts / shallowest
    handicap = parts**tuning.PLAINNESS * (1 + tuning.WORTH_A_ROUND * (parts > 1))
    handicap *= 1 + tuning.SLIGHT * (table[:, :2].min(axis=1) > 1)  # Replicas of a pipeline have both exchanges.
    handicap *= np.maximum(table[:, 3] * table[:, 4] / tuning.LARGE_REGION, 1) ** tuning.SMALLNESS
    # Regions that share rows also share the ways to their DRAM, which the closed forms take to cost nothing.
    shares_rows = (table[:, 0] * table[:, 1] > machine.height // table[:, 4]) & (not machine.dram.is_local)
    seconds *= 1 + tuning.SURPRISE * shares_rows
    order = np.lexsort((seconds * handicap, excess))
    order = order[: min(np.count_nonzero(excess == 0) or len(order), tuning.SHAPES_RANKED)]
    shares = np.minimum(spent[:, order] / seconds[order], 1).T * (excess[order, None] == 0)
    seconds = np.where(excess, np.inf, seconds)
    figures = zip(seconds[order].tolist(), map(tuple, shares.tolist()), handicap[order], fullness[order])
    return [Shape(r, s, m, (w, h), *rest) for (r, s, m, w, h), rest in zip(table[order].tolist(), figures)]


def _shapes(
    machine: Machine,
    batch: int,
    stages: range,
    depths: set[int],
    replicas: int | None,
    microbatches: int | None,
    fills: bool,
) -> Array:
    """Rows of replicas, stages, micro-batches, and each region's columns and rows."""
    die, least = machine.die, (replicas or 1) * stages[0]
    if not (rooms := {size: room for size, room in region_sizes(machine).items() if room >= least}):
        raise too_many(machine, least)
    rooms = {size: room for size, room in rooms.items() if _is_worthwhile(machine, *size)} or rooms
    found = set()
    for (columns, rows), room in rooms.items():
        room = min(room, max(tuning.MOST_REGIONS, least))
        # A die is divided only among several regions, since the ops of one can keep to its corner anyway.
        fewest = max(die.columns // columns, 1) * max(die.rows // rows, 1) // 2 + 1
        for depth in {*depths, room, room // 2}.intersection(stages):
            most = min(room // depth, batch // (microbatches or 1))
            # Without a pipeline, also the counts that would fill a slice of the machine
            powers = [2**power for power in range(most.bit_length())] * (depth == stages[0])
            limits = {*powers, *(max(most // share, 1) for share in (1, 2, 4, 16, batch))}
            counts = {replicas} if replicas else {_fewest_parts(batch, limit) for limit in limits}
            found |= {(n, depth, columns, rows) for n in counts if n <= most and n * depth >= fewest}
    if fills:
        needed = {n * depth for n, depth, *_ in found}
        largest = {count: max(w * h for (w, h), room in rooms.items() if room >= count) for count in needed}
        found = {(n, depth, w, h) for n, depth, w, h in found if w * h == largest[n * depth]}
    placed = np.array(sorted(found or {(replicas or 1, stages[0], *max(rooms, key=np.prod))}))
    samples = -(-batch // placed[:, :1])
    lengths = np.unique(np.outer([1, 3, 5], 2 ** np.arange(batch.bit_length())))
    each = np.full_like(samples, microbatches) if microbatches else -(-samples // lengths)
    is_new = np.diff(each, prepend=0) != 0
    at, _ = kept = np.nonzero(is_new & (each * placed[:, :1] <= batch) & (each <= (microbatches or tuning.MOST_RUNS)))
    return np.insert(placed[at], 2, each[kept], axis=1)


def _is_worthwhile(machine: Machine, columns: int, rows: int) -> bool:
    """A thin region has long ways and few links, and is of use only to fill the machine from side to side."""
    short, long = sorted((columns / machine.die.columns, rows / machine.die.rows))
    is_stout = long <= tuning.THINNEST_REGION * short and not short < 1 < long
    return is_stout or columns == machine.width or (rows == machine.height and short >= 1)


def _fewest_parts(batch: int, most: int) -> int:
    """That are no larger than so many would be."""
    return -(-batch // -(-batch // most))


class _Regions:
    """So many regions of each of these sizes, as arrays."""

    def __init__(self, machine: Machine, count: Array, columns: Array, rows: Array) -> None:
        die, tile, noc = machine.die, machine.tile, machine.noc
        self.columns, self.rows = columns, rows
        self.cores = columns * rows * die.live / (die.columns * die.rows)
        self.share = self.cores / machine.cores
        hop, sides = noc.hop_cycles / machine.core.clock, []
        rings = [axes[-1].kind == "ring" for axes in machine.setting.axes or ()] or machine.wraps
        for length, whole, side, other, per_tile, is_ring in (
            (rows, machine.height, die.rows, die.columns, tile.rows, rings[0]),
            (columns, machine.width, die.columns, die.rows, tile.columns, rings[1]),
        ):
            dies, ways = -(-length // side), 1 + is_ring * (length == whole)
            # Regions that do not divide a tile come to lie across its edges.
            leaves_tile = (dies > per_tile) | ((per_tile % dies > 0) & (count > 1) & (whole > per_tile * side))
            edge = np.select([leaves_tile, dies > 1], [tile.edge_bandwidth, die.edge_bandwidth], np.inf)
            seconds = length * hop + (dies - 1) * die.edge_latency + leaves_tile * tile.edge_latency
            sides.append((np.minimum(edge / other, noc.link_rate) * ways, seconds / ways))
        (line_down, down_seconds), (line_across, across_seconds) = sides
        self.down, self.across, self.seconds = line_down * columns, line_across * rows, down_seconds + across_seconds
        self.dram_share, self.dram_latency = self.share, machine.dram.latency
        if not machine.dram.is_local:  # Regions fill the edges first, and then share the rows' devices.
            deep, ends = -(-count // (machine.height // rows)), machine.dram_sides
            own = np.where(columns == machine.width, 1, 1 / np.maximum(deep, ends))
            self.dram_share = own * rows / machine.height
            further = (-(-deep // ends) - 1) * (across_seconds + die.edge_latency)
            self.dram_latency = machine.dram.latency + 2 * (further + down_seconds)
        dies = columns * rows / (die.columns * die.rows)
        spans_tiles = count * dies > tile.columns * tile.rows * tile.layers
        # Each device has a way of its own to a switch. Else the region's shorter side decides.
        ways = dies if tile.topology == "switch" else np.minimum(columns / die.columns, rows / die.rows)
        self.between = ways * np.where(spans_tiles, tile.edge_bandwidth, die.edge_bandwidth)
        self.summing = self.between
        if machine.is_network:  # Parts and totals take the same links.
            self.summing = gathering_rate(machine, count, columns, rows) / 2


class _Losses(NamedTuple):
    efficiency: float  # The share of the roofline that matmuls reach
    spreading: float  # The power of a region's cores by which its work grows
    links: float  # What shows of the time on its links,
    dram: float  # and in its DRAM


_OF_MESHES = _Losses(tuning.ROOFLINE_EFFICIENCY, 0, 1 / 2, 1 / 4)
_OF_DEVICES = _Losses(0.92, 0.02, 2, 3 / 4)  # Wide cores pad little. Several readers each gather, and little overlaps.


class _Step:
    """Totals over the whole batch, from a graph that is split into `parts`."""

    def __init__(self, flow: Flow, parts: int, machine: Machine, recompute: Recompute, tactics: Tactics) -> None:
        graph, split, self._rates = flow.graph, flow.split, Roofline(machine)
        self._machine, self._batch = machine, parts
        self._sram = 0 if machine.core.runs_kernels else machine.core.sram  # In which a tensor can outlast an op
        work = [op for op in graph.ops if op.result in flow.activations]
        self._ops = max(len(work), 1)
        matrix = sum(op.flops / self._rates.peaks[multiplied_type(op)] for op in work if op.flops)
        moved = sum(op.result.bytes * len(op.operands) for op in work if op.result not in split.totals)
        self._losses = _OF_DEVICES if machine.is_network else _OF_MESHES
        self._work = parts * (matrix / self._losses.efficiency + moved / self._rates.moving)
        read = {value for op in work for value in sources(op)}
        whole = {operand.value for op in work for operand in op.operands if not operand.access.lookups}
        fed = set(data_inputs(graph))
        self._weights = sum(value.bytes for value in read & whole - fed if value not in flow.activations)
        self._ports = parts * sum(
            value.bytes for value in (whole & fed) | (flow.activations & {*graph.outputs.values()})
        )
        self._gradients = sum(value.bytes for value in split.totals)
        self._largest_gradient = max((value.bytes for value in split.totals), default=0)
        # A matmul that is split by its features gathers or reduces the smallest of its activations, but for scales.
        batched = {value for value in (*flow.activations, *split.dims) if value.size > 1}
        sizes = ([v.bytes for v in (op.result, *sources(op)) if v in batched] for op in work if op.has_dot)
        self._gathered = parts * sum(min(each, default=0) for each in sizes)
        passing = sorted((op.result for op in work if op.result not in split.totals), key=lambda value: value.bytes)
        self._sizes = parts * np.array([value.bytes for value in passing], float)
        spilled = self._sizes * [1 + len(graph.consumers[value]) for value in passing]
        self._spilled = np.append(spilled[::-1].cumsum()[::-1], 0)  # If those from this size on go through DRAM
        self._once = sum(touched_bytes(op) for op in graph.ops if op.result not in flow.activations)
        casts = (value for value in read if value in graph.producers and value not in flow.activations)
        stored = [item.value for item in graph.constants] + [item.value for item in graph.state]
        self._stored = sum(value.bytes for value in (*casts, *stored))
        state = sum(item.value.bytes for item in graph.state) * bool(self._gradients)
        self._may_shard_all = machine.is_network and tactics.shard_state in (None, "all")
        self._shardable = {"none": 0, "all": self._stored}.get(tactics.shard_state or "", state)

        saved = Saved(flow, dict.fromkeys(graph.producers, 0), Pipeline())
        self._saved = parts * saved.peak_bytes(set())
        # The share of the forward matmuls that is recomputed, and the bytes that are then saved
        self._savings: list[tuple[float, float]] = [(0, self._saved)]
        if self._saved and recompute != "none":
            cheap = {value for value in saved.all_but_checkpoints() if not saved.ops[value].has_dot}
            most, least = (parts * saved.peak_bytes(each) for each in (cheap, saved.all_but_checkpoints()))
            some = [(share, most + share * (least - most)) for share in (0, 0.25, 0.5, 0.75, 1)]
            self._savings = some[-1:] if recompute == "all" else self._savings + some
        self._forward_share = sum(op.flops for op in work if op.result in flow.forward) / max(graph.flops, 1)
        self._crossing = parts * float(np.median(flow.crossing_bytes()))
        self._phases = _heavy_phases(split)
        self.side_by_side = _side_by_side(flow, machine)
        self.layers = max(len(flow.spine) // len(flow.repeats) if flow.repeats else isqrt(len(flow.spine)), 1)
        seconds = dict(zip(graph.producers, self._rates.of_ops(graph)))
        along = np.bincount([flow.positions[op.result] for op in work], [seconds[op.result] for op in work])
        along = np.pad(along, (0, max(len(flow.spine), 1) - len(along)))
        self._shares = slowest_shares(along + 1e-30, self.layers + 1, flow.repeats)

    def share(self, stages: Array | int) -> Array:
        """Of the model, on the slowest stage."""
        known = np.minimum(stages, len(self._shares))
        return np.asarray(self._shares[known - 1] * known / stages)

    def estimates(self, replicas: Array, stages: Array, count: Array, columns: Array, rows: Array) -> tuple[Array, ...]:
        """The factor by which the DRAM would have to grow, less one; the seconds; their shares; the fullness."""
        machine, region = self._machine, _Regions(self._machine, replicas * stages, columns, rows)
        dram, moving = machine.dram_rate * region.dram_share, self._rates.moving * region.share
        sram = tuning.SAVED_IN_SRAM * region.cores * self._sram
        share = self.share(stages)
        samples = -(-self._batch // (replicas * count)) / self._batch  # Of the batch, in one micro-batch
        part, weights, gradients = share * samples, share * self._weights, share * self._gradients
        sums = gradients * (replicas * count > 1)
        streamed = np.maximum(weights - sram, 0)
        if self._saved:
            streamed = (2 * weights + 2 * sums) * (weights + sums > sram)

        span = region.seconds
        if machine.dram.is_local and not self._gradients:  # Only the cores that share a sample wait for each other.
            span = span * (samples * self._batch < region.cores) / np.sqrt(samples * self._batch)
        waits = share * self._ops * (tuning.WAITING_SHARE * span + tuning.WAITING_CYCLES / machine.core.clock)
        links = self._link_seconds(region, weights, gradients, part * self._gathered)
        work = part * self._work / region.share * region.cores**self._losses.spreading
        compute = _overlapped(work + waits, links, self._losses.links)
        launches = share * self._ops * machine.core.kernel_cycles / machine.core.clock
        spilling = part * self._spilled[np.searchsorted(self._sizes, tuning.LARGEST_HELD * sram / samples)] / dram
        rings = samples * self._crossing * np.minimum(count, stages + 1 if self._saved else 2) * (stages > 1)
        via_dram = rings > tuning.HANDOVER_SHARE * region.cores * machine.core.sram
        passing = streamed + samples * (2 * self._crossing * via_dram + self._ports / np.minimum(stages, 2))
        # Nothing hides a link's read and write of DRAM.
        handover = 2 * region.dram_latency * via_dram + region.seconds
        handover += machine.software_seconds(samples * self._crossing / region.cores)
        handover *= (2 if self._saved else 1) * (stages > 1)
        chain = (replicas - 1) * (region.seconds / 2 + machine.die.edge_latency)
        chain = 2 * (chain + machine.software_seconds(self._largest_gradient / region.cores)) * self._phases
        # Gradients leave from where they are summed, and most of them while the last backward pass goes on.
        rate = np.minimum(region.summing, np.where(streamed, dram / 2, np.inf))
        # With the optimizer sharded, which seldom pays on a mesh, weights come back during the first forward pass.
        is_sharded = machine.is_network and self._shardable > 0 and self._gradients > 0
        summing = rate * (1 + is_sharded)
        showing = np.maximum(gradients - summing * compute / 2, np.maximum(gradients / 3, self._largest_gradient))
        showing = (showing + is_sharded * np.maximum(weights - summing * compute / 3, 0)) / summing
        reduce = (showing + chain) * (replicas > 1) * (self._gradients > 0)
        in_flight = count if self._phases > 1 else np.minimum(stages, count)
        runs = count + (1 / share - 1) * self._phases  # Of the slowest stage, that take as long as the step
        filling = (stages - 1) * self._phases  # The sends that nothing hides
        for depth, (path, slowest) in self.side_by_side.items():
            runs = np.where(stages == depth, np.minimum(runs, (path + (count - 1) * slowest) / share), runs)
        sending = samples * self._crossing / region.between * (stages > 1)
        outside = runs * handover + filling * sending + (count - 1) * np.maximum(sending - compute, 0) + reduce
        if machine.dram.is_local:  # It is fast enough for an op's own work to hide its spills.
            passing, spilling = passing + spilling * dram, np.zeros_like(spilling)
        once = share * self._once / np.where(streamed, dram, moving) / (replicas if is_sharded else 1)
        fixed = runs * (spilling + launches + 2 * region.dram_latency) + once

        excess, seconds, in_dram, fullness = np.full((4, len(count)), np.inf)
        kept = share * (self._stored - self._shardable * (1 - 1 / replicas)) + sums
        working = samples * self._sizes[-2:].sum()  # As at a loss, whose logits and their gradient are both alive
        # With all of it sharded, each micro-batch gathers the weights twice and scatters its gradients.
        shardings = [(kept, 0 * kept), ((share * self._stored + sums) / replicas, (weights + gradients / 2) / rate)]
        for (recomputed, saved), (state, gathering) in product(self._savings, shardings[: 1 + self._may_shard_all]):
            held = part * saved * in_flight
            traffic = (passing + 2 * part * saved * (held > sram)) / dram
            busy = _overlapped(compute * (1 + self._forward_share * recomputed), traffic, self._losses.dram)
            own = runs * _overlapped(busy, gathering, 1 / 2) + fixed + outside - reduce * (gathering > 0)
            stored = state + np.maximum(held + working - sram, 0)
            needed = stored / np.maximum(tuning.SAVED_IN_DRAM * machine.dram_bytes * region.dram_share, 1)
            over, fullness = np.maximum(needed - 1, 0), np.minimum(fullness, needed)
            is_better = (over < excess) | ((over == excess) & (own < seconds))
            excess, seconds, in_dram = np.where(is_better, [over, own, traffic], [excess, seconds, in_dram])
        return excess, seconds, np.array([outside, runs * waits, runs * links, runs * (in_dram + spilling)]), fullness

    def _link_seconds(self, region: _Regions, weights: Array, gradients: Array, activations: Array) -> Array:
        """Of one micro-batch, with its samples along one side of the mesh, along both or along neither.

        Weights go along the samples' sides, unless each core keeps its own, and activations along the others.
        """
        down, across, machine = region.down, region.across, self._machine
        ways: list[tuple[Array | float, ...]] = [
            (region.rows, across, down),
            (region.columns, down, across),
            (1, np.minimum(machine.noc.port_rate, np.minimum(down, across)), np.inf),
            (region.cores, np.inf, 1 / (1 / down + 1 / across)),
        ]
        seconds = [
            (
                (2 * weights + gradients) / along
                if self._saved
                else self._fetching(np.maximum(weights - shards * self._sram, 0), shards, along)
            )
            + activations / beside
            for shards, along, beside in ways
        ]
        return np.asarray(np.min(seconds, axis=0))

    def _fetching(self, weights: Array, shards: Array | float, rate: Array | float) -> Array:
        """Over links of that `rate`, or from each core's own DRAM if that has room for a copy of its shard."""
        machine, losses = self._machine, self._losses
        has_room = machine.dram.is_local & (weights / shards <= tuning.DRAM_FOR_SPEED * machine.dram_addresses)
        own_rate = has_room * shards * machine.dram_rate / machine.cores * losses.links / losses.dram
        return np.asarray(weights / np.maximum(rate, own_rate))


def _overlapped(one: Array, other: Array, showing: float) -> Array:
    """The shorter hides only partly behind the longer."""
    return np.asarray(np.maximum(one, other) + showing * np.minimum(one, other))


def _side_by_side(flow: Flow, machine: Machine) -> dict[int, tuple[float, float]]:
    """By the count of stages that branches can fill: the shares of the critical path and of the slowest stage."""
    if not len(ends := flow.branch_ends):
        return {}
    chain, found = chain_of(Flow(flow.split, side_by_side=True), machine, Pipeline()), {}
    for stages in range(2, len(ends) + 2):
        cuts = cuts_at_branches(chain, stages, ends)
        if (path := chain.critical_share(cuts)) < 1 - tuning.WORTH_UNEQUAL:
            found[stages] = path, float(np.add.reduceat(chain.work, [0, *cuts]).max() / chain.work.sum())
    return found


def _heavy_phases(split: SplitGraph) -> int:
    """How often the pipeline has to drain, because matmuls wait for a total over the batch."""
    phases = phases_of(split)
    return len({phases[op.result] for op in split.graph.ops if op.has_dot and split.per_part(op.result)}) or 1
