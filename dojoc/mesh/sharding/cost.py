"""Closed-form estimates of time and memory, for many tilings of many ops at once.

They rank choices, and `dojoc.mesh.estimate` puts them together for a whole plan.
The time that users see comes from the emitted program, by other formulas.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.mesh.sharding.compute_cost import aligned, compute_seconds
from dojoc.mesh.sharding.op_table import OpTable, Tilings, product
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.reshard_distance import Owners, Readers, Travel, travel
from dojoc.plan.mesh import FIRST
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.mesh.split import Split

# The share of a line's bytes that cross its middle when every core sends to every other
_ALL_TO_ALL = 0.25
_EVERY: Any = slice(None)


class Transit(NamedTuple):
    """The seconds of one transfer of each of some flows, with the machine to itself."""

    at_ends: Array  # Ports and DRAM
    on_links: Array
    latency: Array
    signal: Array | float = 0.0  # The part of the latency that an early ready signal saves

    @property
    def drain(self) -> Array:
        return np.asarray(np.maximum(self.at_ends, self.on_links))


class Estimates:
    """Arrays have an entry for each tiling, or for each *flow*: one stream of one tiling.

    Tilings that `will_loop` have no loops yet, and are credited with the overlap that good ones would bring. Operands
    are fetched ahead of their op only `with_leads`. Each stream pays its `gather_shares` of a gather, or else all.
    """

    def __init__(
        self,
        table: OpTable,
        rates: Rates,
        owners: Array,
        counts: Array,
        will_loop: bool = False,
        with_leads: bool = False,
        gather_shares: Array | None = None,
    ) -> None:
        self.table, self.rates, self.owners, self.counts = table, rates, owners, counts
        self._will_loop, self._with_leads = will_loop, with_leads
        self._gather_shares = table.may_gather if gather_shares is None else gather_shares
        rows = np.ascontiguousarray(counts.transpose(1, 2, 0), float)
        self.cuts, self.trips, self._is_outer = rows[:2], rows[2], rows[3] == FIRST
        self.spread = rows[0] * rows[1]
        self.tile = np.ceil(table.sizes.take(owners, -1) / (self.spread * self.trips))
        is_kept = table.is_kept.take(owners, -1)
        self.parts, self.steps = product(self.spread, ~is_kept), product(self.trips, ~is_kept)
        self.results = product(self.tile, is_kept)
        self.is_stored = (self.parts > 1) | table.is_update[owners]  # Even if its home is in SRAM

    @staticmethod
    def of(table: OpTable, rates: Rates, tilings: Tilings, **settings: Any) -> Estimates:
        return Estimates(table, rates, *table.flat(tilings), **settings)

    @cached_property
    def ranges(self) -> dict[OpClass, slice]:
        """The tilings of each class, which must lie together."""
        bounds = np.flatnonzero(np.diff(self.owners, prepend=-1, append=-1)).tolist()
        return {self.table.classes[self.owners[a]]: slice(a, b) for a, b in pairwise(bounds)}

    @cached_property
    def result_element_bytes(self) -> Array:
        return np.where(self.parts > 1, self.table.partial_bytes[self.owners], self.table.result_bytes[self.owners])

    @cached_property
    def scratch_bytes(self) -> Array:
        term, row = self.table.scratch.of(self.owners)
        largest = np.zeros(len(self.owners))
        np.maximum.at(largest, row, product(self.tile.take(row, -1), self.table.scratch.masks.take(term, -1)))
        return aligned(4 * largest)

    @cached_property
    def compute(self) -> Array:
        """Seconds in which the core computes."""
        return compute_seconds(self)

    @cached_property
    def flows(self) -> Flows:
        return Flows(self)

    @cached_property
    def readers(self) -> Readers:
        orders = self.table.mesh_order.take(self.owners, -1), self.table.mesh_place.take(self.owners, -1)
        return Readers(self.cuts, self._is_outer, self.tile * self.trips, *orders)

    @cached_property
    def latency(self) -> Array:
        """Neighbours are taken to agree on the outer cuts, so data mostly moves within their parts."""
        return self.rates.latency_within(self.readers.inner_hops, self.readers.extents)

    def flows_of(self, of: OpClass, operand: int) -> Array:
        return self.flows.firsts[self.ranges[of]] + operand

    def total(self, by_flow: Array) -> Array:
        return np.bincount(self.flows.row, by_flow, len(self.owners))

    def work_bytes(self, spilled: bool) -> Array:
        """SRAM that the op needs beside its operands and its result's home."""
        accumulates = (self.steps > 1) & (self.parts == 1)
        accumulator = accumulates * aligned(self.results * self.table.partial_bytes[self.owners])
        stored = self.flows.buffer_bytes[self.flows.results] * (self.is_stored | spilled)
        return accumulator + self.scratch_bytes + stored

    @cached_property
    def least_bytes(self) -> Array:
        """SRAM that the op needs when everything comes from DRAM and goes back there."""
        return self.work_bytes(spilled=True) + self.total(self.flows.buffer_bytes * ~self.flows.is_result)

    @cached_property
    def typical_seconds(self) -> Array:
        """Per flow: what fetching an operand from an unknown layout adds to the op, or reducing the result."""
        flows, rates, readers = self.flows, self.rates, self.readers
        inner, extents = readers.inner_extents.take(flows.row, -1), flows.extents
        is_cut = (readers.is_cut_within.take(flows.row, -1) & flows.varies).any(1)
        shuffled = _ALL_TO_ALL * is_cut * inner / extents
        crossing = [flows.multicast[side] + shuffled[side] * rates.relief(side, inner[side]) for side in (0, 1)]
        drain = np.maximum(*self._drains(_EVERY, extents, crossing))
        hops = np.maximum(flows.reach, readers.inner_hops.take(flows.row, -1) * ~flows.is_result)

        at = flows.results
        drain[at] = np.maximum(*self.reducing)
        signal = rates.early_signal(latency := rates.latency_within(hops, extents))
        # A store's signal is sent as its op starts.
        signal[at] = np.minimum(signal[at], self.compute) * (flows.count[at] == 1)
        seconds = self._exposed(_EVERY, drain, latency, flows.share, signal)
        seconds[at] *= self.is_stored
        return seconds

    @cached_property
    def reducing(self) -> tuple[Array, Array]:
        """Seconds to sum the parts of one tile of the result: at the cores, and on the links."""
        flows, rates, at = self.flows, self.rates, self.flows.results
        moved = np.maximum(
            flows.tile_bytes[at] * flows.narrowing[at], np.minimum(self.parts, self.results) * rates.machine.noc.packet
        )
        # The tiles that one link carries: more than one where the parts of different sums are interleaved
        down = flows.multicast[0, at] * flows.groups[0, at] / flows.down_rate[at]
        across = flows.multicast[1, at] * flows.groups[1, at] / rates.x * flows.groups[0, at] / flows.extents[0, at]
        return moved / rates.port, moved * np.maximum(down, across)

    @cached_property
    def dram_seconds(self) -> Array:
        """Per flow: what moving it from or to DRAM adds to the op."""
        flows, rates, machine = self.flows, self.rates, self.rates.machine
        if machine.dram.is_local:  # One copy lies among the cores that use it.
            drains = self._drains(_EVERY, flows.extents, [*flows.multicast], in_dram=True)
            latency = rates.latency(*np.where(flows.multicast > 0, flows.extents, 1))
            return self._carried(_EVERY, Transit(*drains, machine.dram.latency + latency), flows.dram_share)
        # Other operands may well be on chip, so this one is never given less than half of the overlap.
        moved = flows.distinct_bytes * flows.count
        return self._carried(_EVERY, self.from_edge, np.maximum(0.5, moved / self.total(moved)[flows.row]))

    @cached_property
    def from_edge(self) -> Transit:
        """Every flow, from or to DRAM at the edge."""
        flows, rates, machine = self.flows, self.rates, self.rates.machine
        distinct, (rows, columns) = flows.distinct_bytes, flows.extents
        # It enters on all rows, and each column's part climbs to the rows in use.
        climbs = np.minimum(np.maximum(1 - rows / rates.rows, _ALL_TO_ALL) + flows.multicast[0], 1)
        entering = 1 / rates.rows / machine.dram_sides / rates.x
        if any(machine.setting.dram_ends):  # From the east it crosses the whole mesh.
            columns = np.full_like(columns, rates.columns)
        return Transit(
            np.maximum(distinct / machine.dram_rate, flows.tile_bytes / rates.port),
            distinct * np.maximum(entering, climbs / flows.groups[1] / rates.y),
            machine.dram.latency + rates.latency(np.array(rates.rows), columns),
        )

    @cached_property
    def replica_seconds(self) -> Array:
        """Per flow: what streaming it adds when each core has all that it reads in its own DRAM."""
        rates = self.rates
        latency = rates.machine.dram.latency + rates.latency(np.array(1), np.array(1))
        drain = self.flows.tile_bytes / min(rates.own_dram, rates.port)
        return self._exposed(_EVERY, drain, latency, self.flows.dram_share)

    def paired_seconds(self, flows: Array, layouts: Sequence[Split], which: Array, in_dram: Array | bool) -> Array:
        """What fetching each of the `flows` adds, from the layout that `which` names for it."""
        return self._fetch_seconds(flows, *self.paired(flows, layouts, which), in_dram)

    def paired(self, flows: Array, layouts: Sequence[Split], which: Array) -> tuple[Owners, Travel]:
        owners = Owners(layouts, which, self.table.probes, self.flows.stream[flows])
        return owners, travel(owners, self.readers, self.flows, flows, self.rates.arrivals)

    def crossed_seconds(self, edges: Sequence[tuple[OpClass, int, Sequence[Split], int]]) -> list[tuple[Array, Array]]:
        """For each class, operand and layouts, of which so many lie in DRAM: (layout, tiling), the seconds that its
        fetch adds, and whether it makes any hop.
        """
        if not edges:
            return []
        flows = [self.flows_of(reader, operand) for reader, operand, _, _ in edges]
        shapes = [(len(layouts), len(each)) for (_, _, layouts, _), each in zip(edges, flows)]
        layouts = [layout for _, _, each, _ in edges for layout in each]
        heights, widths = np.array(shapes).T
        streams = np.repeat([self.flows.stream[each[0]] for each in flows], heights)
        owners, readers = Owners(layouts, np.arange(len(layouts)), self.table.probes, streams), np.concatenate(flows)
        way = travel(owners, self.readers, self.flows, readers, self.rates.arrivals, shapes)
        in_dram = np.concatenate([np.arange(len(each)) < count for _, _, each, count in edges])
        seconds = self._fetch_seconds(readers[way.reader], owners, way, in_dram[way.owner])
        moves, bounds = np.asarray(way.hops.any(0)), pairwise(accumulate((heights * widths).tolist(), initial=0))
        return [(seconds[a:b].reshape(shape), moves[a:b].reshape(shape)) for (a, b), shape in zip(bounds, shapes)]

    def _fetch_seconds(self, at: Array, owners: Owners, way: Travel, in_dram: Array | bool) -> Array:
        share = np.where(in_dram, self.flows.dram_share[at], self.flows.share[at])
        seconds = self._carried(at, self.transit(at, owners, way, in_dram), share)
        # With loops, the caller knows exactly what is read where it lies.
        return seconds * (way.hops.any(0) | in_dram) if self._will_loop else seconds

    def transit(self, at: Array, owners: Owners, way: Travel, in_dram: Array | bool) -> Transit:
        """Those flows, between their owners and their ops' cores."""
        rates, owner, padding = self.rates, way.owner, self.padding(at, owners.read_parts.take(way.owner, -1))
        crossing = [way.share[side] * rates.relief(side, way.hops[side] + 1) for side in (0, 1)]
        at_ends, on_links = (
            each * padding for each in self._drains(at, owners.read_extents.take(owner, -1), crossing, in_dram)
        )
        to_cross = self.readers.hops_to_cross(rates.shape).take(self.flows.row[at], -1)
        latency = rates.latency_of(way, to_cross, self.flows.sharers.take(at, -1))
        return Transit(at_ends, on_links, latency + in_dram * rates.machine.dram.latency, rates.early_signal(latency))

    def padding(self, at: Array, owners_parts: Array) -> Array:
        """The factor by which whole packets lengthen those flows, if their owners cut each dimension so."""
        flows, probes, stream = self.flows, self.table.probes, self.flows.stream[at]
        # Every position that is looked up is a message of its own, from each owner of a part of its row.
        cuts = np.vstack([self.spread * self.trips, np.ones(len(self.owners))])
        parts = cuts[probes.major.take(stream, -1), flows.row[at]]
        messages = flows.looked_up[at] * product(np.ceil(owners_parts / parts), probes.is_direct.take(stream, -1))
        per_byte = np.minimum(messages / flows.tile_bytes[at], 1 / self.table.element_bytes[stream])
        return np.asarray(np.maximum(per_byte * self.rates.machine.noc.packet, 1))

    def _drains(self, at: Array, extents: Array, crossing: Any, in_dram: Array | bool = False) -> tuple[Array, Array]:
        """Seconds for one transfer from owners of that extent: at its two ends, and on the links between."""
        rows, columns = extents
        flows, rates, distinct = self.flows, self.rates, self.flows.distinct_bytes[at] * self.flows.narrowing[at]
        each = distinct / (rows * columns)
        ports = np.maximum(np.maximum(flows.tile_bytes[at], each) / rates.port, each / rates.own_dram * in_dram)
        for side in np.flatnonzero(rates.is_switched):  # A link carries only what its own device gives or takes.
            crossing[side] = np.minimum(crossing[side], 1 / np.minimum(flows.groups[side][at], (rows, columns)[side]))
        down = distinct / flows.groups[1][at] * np.minimum(crossing[0], 1) / flows.down_rate[at]
        across = distinct / rows * np.minimum(crossing[1], 1) / rates.x
        return ports, np.maximum(down, across) + rates.shared_wires * np.minimum(down, across)

    def _carried(self, at: Array, transit: Transit, share: Array) -> Array:
        """What a flow adds to its op. Where kernels run, its time on the links overlaps nothing."""
        flows, machine, (at_ends, on_links, latency, signal) = self.flows, self.rates.machine, transit
        if not machine.core.runs_kernels:
            return self._exposed(at, transit.drain, latency, share, signal)
        tile_bytes = flows.tile_bytes[at] * flows.narrowing[at]
        is_remote = (
            on_links * machine.die.edge_bandwidth * machine.noc.efficiency >= tuning.WORTH_GATHERING * tile_bytes
        )
        gathered = self._gather_shares[flows.stream[at]] * is_remote
        # Only readers on the same devices share a copy, which is likely only if they are on all.
        gathered = np.where(flows.extents[:, at].prod(0) == machine.cores, gathered, gathered > 0)
        tiles = np.where(gathered, product(self.trips.take(flows.row[at], -1), flows.varies[:, at]), flows.count[at])
        starting = latency + machine.software_seconds(tile_bytes * np.where(gathered, tiles, 1))
        # Tiles that are read where they lie each wait, two at a time, for what the compute does not hide.
        starting += (
            (gathered == 0) * (tiles - 1) * np.maximum(starting - on_links - self.compute[flows.row[at]] / tiles, 0) / 2
        )
        copying = (tiles * on_links + starting) * np.where(gathered, gathered, on_links > 0)
        streaming = np.where(gathered, tile_bytes / self.rates.own_dram, at_ends)
        return np.asarray(copying + self._exposed(at, streaming, np.array(machine.dram.latency), share))

    def _exposed(self, at: Array, drain: Array, latency: Array, share: Array, signal: Array | float = 0.0) -> Array:
        """The first transfer is waited for, but for its `signal`, unless it has a lead.

        The others run beside compute, two at a time.
        """
        flows, stream = self.flows, self.flows.stream[at]
        count, alone, latency = flows.count[at], drain + latency, latency - signal
        hidden, first = self.compute[flows.row[at]] / count, drain + latency
        if self._with_leads:
            lead, first = self.table.leads[stream], drain + latency * self.table.latency_shares[stream]
            leads = (lead > 0) & (flows.buffer_bytes[at] <= tuning.ROOM_TO_LEAD * self.rates.machine.core.sram)
            first = np.where(leads, np.maximum(drain - lead, tuning.CONTENTION * (drain + latency / 3)), first)
        unhidden = np.maximum(drain - hidden * share, 0)
        if self._will_loop:
            seconds = np.minimum(first, latency + drain / tuning.TYPICAL_TRIPS + unhidden + tuning.SLIGHT * hidden)
        else:
            seconds = first + (count - 1) * np.maximum(unhidden, (alone - hidden) / 2)
        # Lookups go one at a time, and nothing overlaps them.
        return np.where(self.table.is_lookup[stream], count * alone, seconds)


class Flows:
    """The tiles of each stream of each tiling, on their way to or from the op's cores."""

    def __init__(self, estimates: Estimates) -> None:
        table, owners = estimates.table, estimates.owners
        self._table = table  # Not the estimates: a cycle would keep all their arrays until Python collects it.
        self.stream, self.row = stream, row = table.streams.of(owners)
        self.results = table.streams.counts[owners].cumsum() - 1
        self.firsts = self.results + 1 - table.streams.counts[owners]
        self.is_result = stream == table.results[owners][row]
        self.varies = table.streams.masks.take(stream, -1)

        self._tile = tile = estimates.tile.take(row, -1)
        self.tile_bytes = product(tile, self.varies) * table.element_bytes[stream]
        self.tile_bytes[self.results] = estimates.results * estimates.result_element_bytes
        index, flow = table.windows.of(stream)
        lengths, steps = tile.take(flow, -1), table.window_steps.take(index, -1)
        held = np.minimum(product(lengths, steps > 0), 1 + (steps * (lengths - 1)).sum(0))
        np.multiply.at(self.tile_bytes, flow, held / product(lengths, table.windows.masks.take(index, -1)))
        self.tile_bytes = self.tile_bytes.round()
        self.narrowing = np.ones(len(row))  # Its bytes on the way, over those in its buffer
        if estimates.rates.machine.noc.narrow_sums:
            self.narrowing[self.results] = table.result_bytes[owners] / estimates.result_element_bytes

        self.count = np.ones(len(row))  # Transfers in the whole op
        if (estimates.trips > 1).any():
            trips, place = estimates.trips.take(row, -1), table.loop_place.take(owners[row], -1)
            self.count = product(trips, place < ((place + 1) * (self.varies & (trips > 1))).max(0))
        self.buffer_bytes = aligned(self.tile_bytes) * np.minimum(self.count, 2)

        rates, readers = estimates.rates, estimates.readers
        self.extents = readers.extents.take(row, -1)
        self.groups = product(estimates.cuts.take(row, -1), self.varies)  # The different tiles along a line at once
        self.distinct_bytes = self.tile_bytes * self.groups[0] * self.groups[1]
        # From the first to the last of the cores that have the same tile
        self.reach = (readers.spans.take(row, -1) * ~self.varies).sum(1, dtype=np.int32)
        # The share of a line's tiles that replication puts on one link. Faster groups are interleaved, and share it.
        widest = (readers.widths.take(row, -1) * ~self.varies).max(1)
        self.multicast = np.array([widest[s] / self.extents[s] * rates.relief(s, widest[s]) for s in (0, 1)])
        self.down_rate = np.full(len(row), rates.y)  # What a column gets of the links down the mesh
        if rates.columns_per_link > 1:  # Neighbours that read the same tile have their shared link to themselves.
            last = (np.arange(1, table.width + 1)[:, None] * (estimates.cuts[1] > 1)).max(0)[row]
            self.down_rate[(last == 0) | ~self.varies[last - 1, np.arange(len(row))]] *= rates.columns_per_link

        # Streams overlap the op's compute in proportion to their bytes. For a core's own DRAM, all contend.
        moved = self.tile_bytes * self.count
        self.dram_share = moved / np.bincount(row, moved)[row]
        fetched = np.bincount(row, moved * ~self.is_result)[row]
        self.share = moved / (fetched + moved * self.is_result)

    @cached_property
    def sharers(self) -> Array:
        """(side, flow): the cores along a line that have the same tile."""
        return np.asarray(self.extents / self.groups)

    @cached_property
    def looked_up(self) -> Array:
        """The positions that one tile looks up, or 1."""
        return product(self._tile, self._table.probes.looked_up.take(self.stream, -1))
