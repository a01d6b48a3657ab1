"""Closed-form times of runs of ops as one section, from many starts and under every scheme at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dojoc.rdu.codegen.homes import STORE
from dojoc.rdu.sections.costs import Costs, Prices
from dojort.dtypes import Array
from dojort.machine.topology import expand_ranges


class _Joining(NamedTuple):
    """The edges of the ops that join some runs."""

    edge: Array
    run: Array  # Per edge, as are the next two
    offset: Array  # Of its source from the run's start; negative if it is outside
    was_read: Array  # Within the run
    groups: Array  # Per run, where its edges begin


class _Path(NamedTuple):
    """The most over all paths to an op. Its times are those of kernels that have as many sites as help."""

    paced: Array  # Its start in the schedule that sizes the buffers
    roots: Array  # The sum of the roots of the work that fills the pipeline
    fill: Array  # The seconds of that work
    latency: Array
    data_latency: Array  # Without the weights that a program's only section keeps
    barriers: Array  # Their count
    start: Array
    own: Array  # The op's own seconds, with its streams and its waits for credits
    end: Array


class _Transfers(NamedTuple):
    """In seconds of the memories, unless it says otherwise."""

    early: Array  # Loads of one tile
    early_weights: Array  # Among them
    streaming: Array
    late: Array  # Stores of one tile
    stored: Array  # Bytes
    stored_on_chip: Array  # Among them
    store_room: Array  # Bytes of the stores' buffers
    passed: Array  # Bytes from kernel to kernel, once for each op that they skip or reach


class Estimates:
    """Runs that all grow by one op at a time. Those that are alike so far are one class, which is worked out once.

    So the repeats of a layer add no work. Arrays end with axes of schemes and classes, unless they say more.
    """

    def __init__(self, costs: Costs, prices: Prices, local_bytes: int, starts: Array) -> None:
        self._costs, self._prices, self._starts, self._local_bytes = costs, prices, starts, local_bytes
        self._form_of, self._floor, shape = costs.catalog.form_of, costs.catalog.floor, (len(costs.schemes), 1)
        self.alive, self.length = np.arange(len(starts)), 0
        self._latest = np.zeros(len(starts), int)  # Per run that is alive, its class among those of this length
        self._classes = np.full((len(starts), 1), -1, np.int32)  # Per run and length, its class among all
        self._seconds, self._stored, self._count = np.zeros(shape), np.zeros((2, 1)), 0  # Of all classes
        self._paths = np.zeros((len(_Path._fields), *shape), np.float32)  # To its last op
        self._peaks = np.zeros((len(_Path._fields), *shape))  # The most over all its ops, with their results stored
        self._wanted = np.zeros((*shape, len(costs.periods)), np.int32)  # Sites, to keep up with each period
        self._work = np.zeros((2, *shape))  # All of it, and that of each op's first tile
        self._traffic = np.zeros((len(_Transfers._fields), *shape))
        # Barriers part the ops into phases, which run in turn: the roots of the earliest ones' work, and the work of
        # the last two
        self._phases = np.zeros((3, *shape))

    def class_of(self, run: int, length: int) -> int:
        """-1 if it did not grow so long."""
        return int(self._classes[run, length - 1]) if length <= self.length else -1

    def of(self, run: int, length: int) -> Array:
        """Per scheme, and infinite where the ops do not fit."""
        number = self.class_of(run, length)
        return self._seconds[:, number] if number >= 0 else np.full(len(self._seconds), np.inf)

    def all(self) -> tuple[Array, Array, Array, Array, Array]:
        """Every run's start, length and class, and each class's least seconds and bytes stored (all, on chip)."""
        runs, lengths = np.nonzero(self._classes >= 0)
        least = self._seconds[:, : self._count].min(axis=0)
        return self._starts[runs], lengths + 1, self._classes[runs, lengths], least, self._stored[:, : self._count]

    def grow(self) -> Array:
        """Gives the least seconds of each run that goes on."""
        edges, joining = self._costs.edges, self._joining(self.alive)
        code = (joining.offset >= 0) * (2 * joining.offset + 2 + edges.is_last_use[joining.edge]) * 8 + 1
        code += 2 * self._prices.space[joining.edge].astype(int) + (edges.is_weight[joining.edge] << 20)
        code += joining.was_read * (edges.kind[edges.earlier[joining.edge]] + 1) << 21
        hashes = np.add.reduceat(edges.salt[joining.edge] * code, joining.groups) + self._latest
        _, examples, latest = np.unique(hashes, return_index=True, return_inverse=True)
        runs, parents, new = (
            self.alive[examples],
            self._latest[examples],
            slice(self._count, self._count + len(examples)),
        )
        self._peaks, self._work, self._traffic, self._phases = (
            each[..., parents] for each in (self._peaks, self._work, self._traffic, self._phases)
        )
        self._classes = _at_least(self._classes, self.length + 1, -1)
        self._paths, self._seconds, self._stored = (
            _at_least(a, new.stop) for a in (self._paths, self._seconds, self._stored)
        )
        self._classes[self.alive, self.length], self._wanted = new.start + latest, self._wanted[:, parents]
        joining, forms = self._joining(runs), self._form_of[self._starts[runs] + self.length]
        up_to_source = self._classes[runs[joining.run], joining.offset.clip(0)]
        self._paths[..., new] = self._add_kernel(joining, forms, up_to_source, *self._add_traffic(joining, forms))
        self._latest, self._count, self.length = latest, new.stop, self.length + 1
        self._seconds[:, new], traffic = self._section_seconds(), _Transfers(*self._traffic)
        self._stored[:, new] = np.min([traffic.stored, traffic.stored_on_chip], axis=1)
        may_fit = self._wanted[..., -1].min(axis=0) <= self._floor.sites
        self.keep(may_fit[latest] & (self._starts[self.alive] + self.length < len(self._form_of)))
        return self._seconds[:, new].min(axis=0)[self._latest]

    def keep(self, goes_on: Array) -> None:
        self.alive, self._latest = self.alive[goes_on], self._latest[goes_on]

    def _joining(self, runs: Array) -> _Joining:
        edges, starts = self._costs.edges, self._starts[runs]
        edge, run = expand_ranges(edges.firsts[starts + self.length], degrees := edges.degrees[starts + self.length])
        offset, was_read = edges.source[edge] - starts[run], edges.earlier_reader[edge] >= starts[run]
        return _Joining(edge, run, offset, was_read, degrees.cumsum() - degrees)

    def _section_seconds(self) -> Array:
        """Loading overlaps the fill and the earlier phases; then the slowest kernel or stream sets the pace."""
        floor, sites, (work, first_tiles) = self._floor, self._floor.sites, self._work
        traffic, peaks, (earliest, *phases) = _Transfers(*self._traffic), _Path(*self._peaks), self._phases
        loading, latency = traffic.early, peaks.latency
        if self.length == len(self._form_of):  # The only section keeps its weights.
            loading, latency = loading - traffic.early_weights, peaks.data_latency
        # Few ops cannot be spread evenly over the stages, and a cut between two is crossed by about the usual bytes.
        used, socket = min(floor.stages, (self.length + 1) / 2), floor.machine.socket
        crowding, crossing = floor.stages / used, min(used - 1, 1) * traffic.passed / self.length / socket.bandwidth
        loading, streaming = loading * crowding, np.maximum(traffic.streaming * crowding, crossing)
        latency = latency + (used - 1) * (socket.latency + 2 * self._costs.memory_route)

        period, rest = np.maximum(self._period(), work / sites * crowding), 1 - first_tiles / work
        # Kernels in series, and phases, are fastest with sites in proportion to the roots of their work. The fill
        # shares some of what the period loses to whole sites.
        fill = np.hypot(np.maximum(peaks.roots**2, first_tiles) * np.sqrt(period / sites / work), peaks.fill)
        in_turn = period * ((earliest + np.sqrt(phases).sum(axis=0)) ** 2 / work - 1) * rest
        period = np.maximum(period, peaks.own) * rest
        pace = np.maximum(period, streaming)
        in_turn = np.minimum(in_turn, np.hypot(in_turn + period, streaming) - pace)  # Long streams hide most of it.
        seconds = np.maximum(np.maximum(loading, fill + in_turn) + pace, peaks.end)
        fits = self._wanted[..., -1] + traffic.store_room // self._local_bytes <= sites
        return np.where(fits, seconds + traffic.late * floor.stages + latency, np.inf)

    def _period(self) -> Array:
        """The least with which all kernels keep up on the sites that there are."""
        sites, periods = self._floor.sites, self._costs.periods
        at = np.minimum((self._wanted > sites).sum(axis=2), len(periods) - 1)
        ends = np.stack([at, np.maximum(at - 1, 0)], axis=-1)  # The first period that fits, and the one before
        enough, too_many = np.moveaxis(np.log(np.take_along_axis(self._wanted, ends, axis=2)), -1, 0)
        share = ((np.log(sites) - enough) / np.maximum(too_many - enough, 1e-9)).clip(0, 1)
        return periods[at] * (periods[ends[..., 1]] / periods[at]) ** share

    def _add_kernel(self, joining: _Joining, form: Array, up_to_source: Array, early: Array, streamed: Array) -> Array:
        """Gives the paths to it. `up_to_source` is, per edge, the class of the run as far as its source.

        Its first tile waits for `early` seconds of loads, and its own streams take `streamed` seconds.
        """
        costs, edges, is_inside = self._costs, self._costs.edges, joining.offset >= 0
        kind, source = edges.kind[joining.edge], self._form_of[edges.source[joining.edge]]
        kinds, forms, is_result = costs.kinds, costs.forms, edges.is_result[joining.edge]
        before, is_barrier = _Path(*self._paths[..., up_to_source] * is_inside), kinds.is_barrier[:, kind] * is_inside
        lead = np.where(is_barrier, 1 / forms.firings[:, source], kinds.lead[:, kind]) * is_inside  # See the phases.
        memory_latency = self._prices.latency[joining.edge] + costs.memory_route
        looking_up = memory_latency * kinds.is_table[:, kind] * ~is_inside
        arrival = np.where(is_inside, costs.route, memory_latency * ~is_result - looking_up)
        is_kept = edges.is_weight[joining.edge] * kinds.is_one_tile[:, kind]
        reached = _Path(
            paced=before.paced + kinds.gap[:, kind] * is_inside,
            roots=before.roots + np.sqrt(lead * forms.work[:, source]),
            fill=before.fill + lead * forms.least[:, source],
            latency=before.latency + arrival,
            data_latency=before.data_latency + arrival * (1 - is_kept),
            barriers=before.barriers + is_barrier,
            start=np.where(is_barrier, before.end, before.start + lead * before.own),
            own=np.zeros_like(lead),  # Known only from all edges
            end=before.end,
        )
        path = _Path(*(rows := np.maximum.reduceat(np.array(reached), joining.groups, axis=2)))

        whole, slack = kinds.whole[:, kind], (path.paced[:, joining.run] - reached.paced).clip(0)
        room = np.where(is_inside, np.minimum(kinds.room[:, kind] + slack * whole, whole), kinds.load_room[:, kind])
        held = np.add.reduceat(room, joining.groups, axis=1) + forms.scratch[:, form]
        to_hold = np.ceil(held / self._local_bytes)
        to_hold = np.where(to_hold > self._floor.stage_sites, self._floor.sites + 1, to_hold).astype(np.int32)
        self._wanted += np.maximum(costs.sites[:, form], to_hold[..., None])

        work, least, one_tile = forms.work[:, form], forms.least[:, form], 1 / forms.firings[:, form]
        # A stream has no more under way than its buffer holds, so each refill waits for a credit and then for its
        # tiles. One that skips some kernels waits for them too.
        refills = np.where(is_inside, 1 / (1 / kinds.refills[:, kind].clip(1) + slack), kinds.load_refills[:, kind]) - 1
        from_kernel = path.latency[:, joining.run] - before.latency + costs.route + 2 * costs.exchanges[source]
        round_trip = np.where(is_inside, from_kernel, arrival + costs.memory_route) + (least * one_tile)[:, joining.run]
        waiting = np.maximum.reduceat(refills * round_trip, joining.groups, axis=1)
        delay = np.maximum.reduceat(looking_up, joining.groups, axis=1) + costs.exchanges[form]
        path.latency[:], path.data_latency[:] = path.latency + delay, path.data_latency + delay
        path.own[:] = np.max([least, streamed, waiting + least * one_tile], axis=0)
        path.start[:] = np.maximum(path.start, early)
        tails = before.end + kinds.tail[:, kind] * is_inside * path.own[:, joining.run]
        path.end[:] = np.maximum(path.start + path.own, np.maximum.reduceat(tails, joining.groups, axis=1))

        self._work += [work, work * one_tile]
        (earliest, before_last, last), barriers = self._phases, _Path(*self._peaks).barriers
        moved_on = [earliest + np.sqrt(before_last), last, work]
        # An op that does not wait for the latest barrier runs beside those before it.
        joined = [earliest, before_last + work * (path.barriers < barriers), last + work * (path.barriers == barriers)]
        self._phases = np.where(path.barriers > barriers, moved_on, joined)
        leaving = memory_latency[is_result]
        stored = path._replace(
            roots=path.roots + np.sqrt(work * one_tile),
            fill=path.fill + least * one_tile,
            latency=path.latency + leaving,
            data_latency=path.data_latency + leaving,
        )
        np.maximum(self._peaks, stored, out=self._peaks)
        return rows

    def _add_traffic(self, joining: _Joining, form: Array) -> tuple[Array, Array]:
        """Gives the seconds of the op's own loads of one tile, but for weights, and of its own streams."""
        edges, kinds, forms, prices = self._costs.edges, self._costs.kinds, self._costs.forms, self._prices
        edge, is_inside = joining.edge, joining.offset >= 0
        kind, is_result = edges.kind[edge], edges.is_result[edge]
        is_shared = joining.was_read & (kinds.boxes[:, kind] == kinds.boxes[:, edges.kind[edges.earlier[edge]]])
        price = np.where(kinds.is_random[:, kind], prices.looked_up[edge], prices.streamed[edge])
        loading, is_early = kinds.loaded[:, kind] * price * ~(is_inside | is_shared), kinds.is_one_tile[:, kind]
        # Every result counts as stored until its last reader joins the section.
        sign = 1.0 * is_result - is_inside * edges.is_last_use[edge]
        maker = np.where(is_result, form[joining.run], self._form_of[edges.source[edge]])
        stored, is_late = forms.stored[:, maker] * sign, forms.stores_one_tile[:, maker]
        storing = stored * np.where(forms.stores_rows[:, maker], prices.looked_up[edge], prices.streamed[edge])
        early, surely_storing = loading * is_early, storing * is_result * edges.is_kept[edge]
        by_edge = _Transfers(
            early=early,
            early_weights=early * edges.is_weight[edge],
            streaming=loading - early + storing * (1 - is_late),
            late=storing * is_late,
            stored=stored,
            stored_on_chip=stored * (prices.space[edge] == STORE) * ~edges.is_kept[edge],
            store_room=forms.store_room[:, maker] * sign,
            passed=kinds.whole[:, kind] * is_inside * (self.length - joining.offset),
        )
        *sums, streamed = np.add.reduceat(
            [*by_edge, loading - early + surely_storing * (1 - is_late)], joining.groups, 2
        )
        own = _Transfers(*sums)
        self._traffic += own
        # An op has only its own stage's DRAM. Given a store, prefetches use the time for which it keeps others waiting.
        stages, has_store = self._floor.stages, self._local_bytes < self._floor.machine.core.sram
        return (own.early - own.early_weights) * stages, streamed * (0 if has_store and stages == 1 else stages)


def _at_least(array: Array, length: int, fill: int = 0) -> Array:
    """Along its last axis, which doubles when it must grow."""
    if length <= array.shape[-1]:
        return array
    return np.concatenate([array, np.full((*array.shape[:-1], length), fill, array.dtype)], axis=-1)
