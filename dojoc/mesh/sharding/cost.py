"""Closed-form estimates of time and memory, for many tilings of an op at once.

They only rank choices. The time that users see comes from the emitted program, by other formulas.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dojoc.analysis.profile import Profile
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.reshard_distance import Owners, Readers, travel
from dojoc.plan.mesh import FIRST
from dojort.dtypes import Array
from dojort.kernel.order import Turned
from dojort.mesh.instructions import ALIGNMENT

# The share of a line's bytes that cross its middle when every core sends to every other
_ALL_TO_ALL = 0.25
# The share of an early transfer's time that still shows, since it slows others and may find no room to start
_CONTENTION = 0.25
# A buffer of more than this share of SRAM is unlikely to find room before its op.
_ROOM_TO_LEAD = 0.15
# Of loops that are yet to be chosen: their trips, and the share of the compute that they add
_TYPICAL_TRIPS, _LOOP_TOLL = 6, 0.01


def _aligned(count: Array) -> Array:
    return np.ceil(count / ALIGNMENT) * ALIGNMENT


def _product(table: Array, factors: Iterable[int]) -> Array:
    return np.multiply.reduce(table[list(factors)])


@dataclass(frozen=True)
class Stream:
    """The tiles of one tensor on their way to, or from, an op's cores. Arrays have an entry per tiling."""

    tile_bytes: Array
    count: Array  # Transfers in the whole op
    row_groups: Array  # How many different tiles go down a column at once
    column_groups: Array
    multicast: tuple[Array, Array]  # Down and across: the share of a line's tiles that replication puts on one link
    down_rate: Array | float  # What a column gets of the links down the mesh
    lead: float  # How long before the op its first transfer can start
    is_lookup: bool = False  # Its transfers go one at a time, and nothing overlaps them.

    @property
    def buffer_bytes(self) -> Array:
        return _aligned(self.tile_bytes) * np.minimum(self.count, 2)

    @property
    def distinct_bytes(self) -> Array:
        return self.tile_bytes * self.row_groups * self.column_groups


class Estimates:
    """Of the tilings in `counts`. `leads` is, per operand, how long before the op it can be fetched.

    Tilings that `will_loop` have no loops yet, and are credited with the overlap that good ones would bring.
    """

    def __init__(
        self, profile: Profile, rates: Rates, counts: Array, leads: Sequence[float] = (), will_loop: bool = False
    ) -> None:
        self._will_loop = will_loop
        self._leads = leads or [0.0] * len(profile.op.operands)
        self.profile, self.rates, self.op = profile, rates, profile.op
        rows = np.ascontiguousarray(counts.transpose(1, 2, 0), float)
        self.y, self.x, self.trips, order = rows
        self.tile = np.ceil(np.array(self.op.sizes, float)[:, None] / (self.y * self.x * self.trips))
        self.rows, self.columns, self.iterations = self.y.prod(0), self.x.prod(0), self.trips.prod(0)
        self._readers = Readers(rows[:2], order == FIRST, self.tile * self.trips, profile.mesh_order)
        # Neighbours are taken to agree on the outer cuts, so data mostly moves within their parts.
        self._inner_hops = self._readers.inner_extents.astype(int) - 1
        self.latency = rates.latency_within(self._inner_hops, self._readers.extents)
        rank = self.op.rank
        self.parts = (self.y[rank:] * self.x[rank:]).prod(0)
        self.results = self.tile[:rank].prod(0)

    @cached_property
    def compute(self) -> Array:
        """Seconds in which the core computes."""
        machine, work = self.rates.machine, self.profile.work
        unit, core = machine.matrix, machine.core
        issues = {f: n * np.ceil(_product(self.tile, f) / core.vector_lanes) for f, n in work.vector.items()}
        steps = self.trips[self.op.rank :].prod(0)
        # A reduction over time is followed by one more pass for what comes after it, which nothing overlaps.
        is_finished = (steps > 1) & (self.parts == 1)
        after = is_finished * sum(n for f, n in issues.items() if max(f, default=0) < self.op.rank)
        vector = sum(issues.values()) - after
        loaded = sum(n * _product(self.tile, f) for f, n in work.loads.items())
        matrix, ramp = np.zeros((2, len(self.rows)))
        turning = self._turning(self.profile.transposes.vector)
        for dot, turned in zip(work.products, self.profile.transposes.products):
            batch, m, n, k = (_product(self.tile, f) for f in (dot.batch, dot.rows, dot.columns, dot.depth))
            lanes = batch * m * n * k / machine.lanes(dot.dtype)
            turns, fill = self._turning(turned[0]), 0
            if load := unit.weight_load_cycles:
                (padded, fed), (swapped, fed_swapped) = self._streamed(batch, m, n, k), self._streamed(batch, n, m, k)
                swaps = np.maximum(swapped, self._turning(turned[1])) < np.maximum(padded, turns)
                padded, fed = np.where(swaps, swapped, padded), np.where(swaps, fed_swapped, fed)
                turns, fill = np.where(swaps, self._turning(turned[1]), turns), load + unit.depth + unit.columns
            else:
                passes = batch * np.ceil(m / unit.rows) * np.ceil(n / unit.columns) * np.ceil(k / unit.depth)
                padded, fed = passes / unit.units, passes * (unit.rows + unit.columns) * unit.depth
            on_matrix = (padded + fill <= lanes) & (dot.dtype in unit.formats)
            matrix, vector = matrix + padded * on_matrix, vector + lanes * core.vector_slots * ~on_matrix
            turning, ramp = turning + turns * on_matrix, ramp + fill * on_matrix
            loaded = loaded + np.where(on_matrix, fed, batch * (m + n) * k) * dot.stored_bytes
        written = self.results * np.where(
            steps > 1, self.profile.partial_dtype.bytes, self.result.tile_bytes / self.results
        )
        loaded = loaded + written * (steps > 1) + self.scratch_bytes
        ports = np.maximum(loaded / core.load_width, (written + self.scratch_bytes) / core.store_width)
        finish = (
            is_finished * (np.maximum(after / core.vector_slots, written / core.load_width) + core.issue_cycles) / steps
        )
        busiest = np.maximum(
            np.maximum(matrix / unit.efficiency, vector / core.vector_slots), np.maximum(ports, turning)
        )
        return (busiest + ramp + core.issue_cycles + finish) * self.iterations / core.clock

    def _streamed(self, batch: Array, m: Array, n: Array, k: Array) -> tuple[Array, Array]:
        """The cycles of `m` rows passing systolic arrays that hold the other operand, and the elements read."""
        unit = self.rates.machine.matrix
        held = batch * np.ceil(n / unit.columns) * np.ceil(k / unit.depth)
        loading = np.ceil(held / unit.units) * (unit.weight_load_cycles or 0)
        return np.maximum(held * m / unit.rows / unit.units, loading), held * unit.depth * (m + unit.columns)

    def _turning(self, turned: Turned) -> Array | float:
        width = self.rates.machine.core.transpose_width
        return sum(count * _product(self.tile, factors) for factors, count in turned) / width if width else 0.0

    @cached_property
    def scratch_bytes(self) -> Array:
        sizes = [_product(self.tile, factors) for factors in self.profile.work.kept]
        return _aligned(4 * np.max([0 * self.rows, *sizes], axis=0))

    @cached_property
    def operands(self) -> list[Stream]:
        streams = []
        for operand, factors, lead in zip(self.op.operands, self.op.operand_factors, self._leads):
            elements = _product(self.tile, factors - operand.access.factors)
            for index in operand.access.indexes:
                packed = _product(self.tile, (factor for factor, _ in index.terms))
                hull = 1 + sum(abs(coefficient) * (self.tile[factor] - 1) for factor, coefficient in index.terms)
                elements = elements * np.minimum(packed, hull)
            stream = self._stream(elements * operand.value.dtype.bytes, factors, lead)
            streams.append(replace(stream, is_lookup=True) if operand.access.lookups else stream)
        return streams

    @cached_property
    def result(self) -> Stream:
        element = np.where(self.parts > 1, self.profile.partial_dtype.bytes, self.op.result.dtype.bytes)
        return self._stream(self.results * element, frozenset(range(self.op.rank)))

    def _stream(self, tile_bytes: Array, factors: frozenset[int], lead: float = 0.0) -> Stream:
        count = outer = np.ones_like(self.rows)
        for factor in self.profile.loop_order:
            outer = outer * self.trips[factor]
            if factor in factors:
                count = np.where(self.trips[factor] > 1, outer, count)
        rates = self.rates
        down, across = self._readers.multicast_share(factors)
        multicast = (down * rates.relief(0, down * self.rows), across * rates.relief(1, across * self.columns))
        down_rate: Array | float = rates.y
        if rates.columns_per_link > 1:  # Neighbours that read the same tile have their shared link to themselves.
            alike = np.ones(len(self.rows), bool)
            for factor, cuts in enumerate(self.x):
                alike = np.where(cuts > 1, factor not in factors, alike)
            down_rate = rates.y * np.where(alike, rates.columns_per_link, 1)
        return Stream(
            tile_bytes, count, _product(self.y, factors), _product(self.x, factors), multicast, down_rate, lead
        )

    def work_bytes(self, spilled: bool) -> Array:
        """SRAM that the op needs beside its operands and its result's home."""
        accumulates = (self.trips[self.op.rank :].prod(0) > 1) & (self.parts == 1)
        accumulator = accumulates * _aligned(self.results * self.profile.partial_dtype.bytes)
        return accumulator + self.scratch_bytes + self.result.buffer_bytes * ((self.parts > 1) | spilled)

    @cached_property
    def least_bytes(self) -> Array:
        """SRAM that the op needs when everything comes from DRAM and goes back there."""
        return self.work_bytes(spilled=True) + sum(stream.buffer_bytes for stream in self.operands)

    def store_seconds(self, spilled: bool) -> Array:
        """What reducing the result, or sending it to DRAM, adds to the op."""
        if spilled:
            return self.dram_seconds(self.result)
        rates, rank = self.rates, self.op.rank
        moved = np.maximum(self.result.tile_bytes, np.minimum(self.parts, self.results) * rates.machine.noc.packet)
        # The tiles that one link carries: more than one where the parts of different sums are interleaved
        down = self.result.multicast[0] * self.result.row_groups / self.result.down_rate
        across = self.result.multicast[1] * self.result.column_groups / rates.x / self.y[rank:].prod(0)
        slowest = np.maximum(1 / rates.port, np.maximum(down, across))
        latency = rates.latency_within(self._readers.reach(frozenset(range(rank))), self._readers.extents)
        return (self.parts > 1) * self._exposed(self.result, moved * slowest, latency, self._share(self.result))

    def dram_seconds(self, stream: Stream) -> Array:
        """What moving `stream` from or to DRAM adds to the op."""
        rates, distinct = self.rates, stream.distinct_bytes
        if rates.machine.dram.is_local:  # One copy lies among the cores that use it.
            drain = self._drain(stream, self.rows, self.columns, stream.multicast, in_dram=True)
            far = [np.where(share > 0, side, 1) for share, side in zip(stream.multicast, (self.rows, self.columns))]
            return self._exposed(
                stream, drain, rates.machine.dram.latency + rates.latency(*far), self._dram_share(stream)
            )
        # It enters on all rows, and each column's part climbs to the rows in use.
        climbs = np.minimum(np.maximum(1 - self.rows / rates.rows, _ALL_TO_ALL) + stream.multicast[0], 1)
        links = np.maximum(
            distinct / rates.rows / rates.machine.dram_sides / rates.x,
            distinct / stream.column_groups * climbs / rates.y,
        )
        drain = np.maximum(np.maximum(distinct / rates.machine.dram_rate, stream.tile_bytes / rates.port), links)
        latency = rates.machine.dram.latency + rates.latency(np.array(rates.rows), self.columns)
        total = sum(each.distinct_bytes * each.count for each in (*self.operands, self.result) if each is not stream)
        # Other operands may well be on chip, so this one is never given less than half of the overlap.
        return self._exposed(stream, drain, latency, np.maximum(0.5, 1 / (1 + total / (distinct * stream.count))))

    def replica_seconds(self, stream: Stream) -> Array:
        """What streaming an operand adds when each core has all that it reads in its own DRAM."""
        rates = self.rates
        latency = rates.machine.dram.latency + rates.latency(np.array(1), np.array(1))
        drain = stream.tile_bytes / min(rates.own_dram, rates.port)
        return self._exposed(stream, drain, latency, self._dram_share(stream))

    def _dram_share(self, stream: Stream) -> Array:
        """A core's own DRAM is slow beside its units, so all the op's streams contend for the overlap."""
        return stream.tile_bytes * stream.count / (self._fetched_bytes + self.result.tile_bytes * self.result.count)

    def typical_seconds(self, operand: int) -> Array:
        """What fetching an operand adds, when nothing is known of its layout."""
        stream, factors, readers = self.operands[operand], self.op.operand_factors[operand], self._readers
        own, inner = sorted(factors), readers.inner_extents
        is_cut = ((readers.cuts[:, own] > 1) & ~readers.is_outer[own]).any(1)
        shuffled = _ALL_TO_ALL * is_cut * inner / readers.extents
        crossing = [stream.multicast[side] + shuffled[side] * self.rates.relief(side, inner[side]) for side in (0, 1)]
        drain = self._drain(stream, self.rows, self.columns, crossing)
        latency = self.rates.latency_within(np.maximum(readers.reach(factors), self._inner_hops), readers.extents)
        return self._exposed(stream, drain, latency, self._share(stream))

    def fetch_seconds(self, operand: int, owners: Owners, paired: bool = False, in_dram: bool = False) -> Array:
        """What fetching an operand from its owners adds: (layout, tiling), or per tiling if `paired` with a layout."""
        stream, probes, rates = self.operands[operand], self.profile.probes[operand], self.rates
        way = travel(probes, self.op.operand_factors[operand], owners, self._readers, rates.arrivals, paired)
        cuts = np.ceil(owners.cuts * probes.covered[:, None])
        cuts = cuts[:, :, None] if paired else cuts[..., None]
        parts = np.vstack([self.y * self.x * self.trips, np.ones(len(self.rows))])[probes.major, None]
        # Every position that is looked up is a message of its own, from each owner of a part of its row.
        access = self.op.operands[operand].access
        along = [dim for index in access.indexes if index.lookup is None for dim in index.dims]
        looked_up = _product(self.tile, self.op.operand_factors[operand] - access.factors)
        messages = looked_up * np.ceil(cuts.prod(0) / parts)[along].prod(0)
        per_byte = np.minimum(messages / stream.tile_bytes, 1 / self.op.operands[operand].value.dtype.bytes)
        packets = np.maximum(per_byte * rates.machine.noc.packet, 1)
        crossing = [way.share[side] * rates.relief(side, way.hops[side] + 1) for side in (0, 1)]
        rows, columns = cuts.prod(1)
        drain = self._drain(stream, rows, columns, crossing, in_dram) * packets
        latency = rates.latency_of(way, self._readers) + in_dram * rates.machine.dram.latency
        seconds = self._exposed(stream, drain, latency, self._dram_share(stream) if in_dram else self._share(stream))
        if self._will_loop and not in_dram:  # Otherwise the caller knows exactly what is read where it lies.
            seconds = seconds * way.hops.any(0)
        return seconds[0] if paired else seconds

    def _drain(
        self, stream: Stream, rows: Array, columns: Array, crossing: Sequence[Array], in_dram: bool = False
    ) -> Array:
        """Seconds for one transfer to leave owners of that extent."""
        rates, distinct = self.rates, stream.distinct_bytes
        ports = np.maximum(stream.tile_bytes, distinct / (rows * columns)) / rates.port
        if in_dram:
            ports = np.maximum(ports, distinct / (rows * columns) / rates.own_dram)
        down = distinct / stream.column_groups * np.minimum(crossing[0], 1) / stream.down_rate
        across = distinct / rows * np.minimum(crossing[1], 1) / rates.x
        return np.maximum(ports, np.maximum(down, across) + rates.shared_wires * np.minimum(down, across))

    def _share(self, stream: Stream) -> Array:
        """Streams overlap the op's compute in proportion to their bytes."""
        own = stream.tile_bytes * stream.count
        return own / (self._fetched_bytes + own if stream is self.result else self._fetched_bytes)

    @cached_property
    def _fetched_bytes(self) -> Array:
        return sum((each.tile_bytes * each.count for each in self.operands), np.zeros(len(self.rows)))

    def _exposed(self, stream: Stream, drain: Array, latency: Array, share: Array) -> Array:
        """The first transfer is waited for, unless it has a lead. The others run beside compute, two at a time."""
        hidden = self.compute / stream.count
        first = drain + latency
        if stream.is_lookup:
            return stream.count * first
        if stream.lead:
            has_room = stream.buffer_bytes <= _ROOM_TO_LEAD * self.rates.machine.core.sram
            first = np.where(has_room, np.maximum(drain - stream.lead, _CONTENTION * first), first)
        if self._will_loop:
            looped = latency + drain / _TYPICAL_TRIPS + np.maximum(drain - hidden * share, 0) + _LOOP_TOLL * hidden
            return np.minimum(first, looped)
        later = np.maximum(np.maximum(drain - hidden * share, (drain + latency - hidden) / 2), 0)
        return first + (stream.count - 1) * later
