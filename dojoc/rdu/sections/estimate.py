"""Closed-form times of runs of ops as one section, from many starts and under every scheme at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dojoc.rdu.sections.costs import Costs
from dojort.dtypes import Array
from dojort.machine.topology import expand_ranges


class _Step(NamedTuple):
    """The edges of the ops that join some runs."""

    edge: Array
    run: Array  # Per edge, as are the next two
    offset: Array  # Of its source from the run's start; negative if it is outside
    was_read: Array  # Within the run
    groups: Array  # Per run, where its edges begin


class Estimates:
    """Runs that all grow by one op at a time. Those that are alike so far are one class, which is worked out once.

    So the repeats of a layer add no work. Arrays end with axes of schemes and classes, unless they say more.
    """

    def __init__(self, costs: Costs, prices: Array, local_bytes: int, starts: Array) -> None:
        self._costs, self._prices, self._starts, self._local_bytes = costs, prices, starts, local_bytes
        self._form_of, self._floor, shape = costs.catalog.form_of, costs.catalog.floor, (len(costs.schemes), 1)
        self.alive, self.length = np.arange(len(starts)), 0
        self._latest = np.zeros(len(starts), int)  # Per run that is alive, its class among those of this length
        self._classes = np.full((len(starts), 1), -1, np.int32)  # Per run and length, its class among all
        self._seconds, self._stored, self._count = np.zeros(shape), np.zeros(1), 0  # Of all classes, as are the paths
        # To its last op, along the longest path: the start in the paced schedule, the roots of the work that fills the
        # pipeline, the least time to fill it, the latencies, the count of barriers, and the least time until its phase
        # starts and ends
        self._paths = np.zeros((7, *shape), np.float32)
        self._peaks = np.zeros((6, *shape))  # The slowest op's least time, and over all paths the rest but two starts
        self._wanted = np.zeros((*shape, len(costs.periods)), np.int32)  # Sites, to keep up with each period
        self._work = np.zeros((2, *shape))  # All of it, and that of each op's first tile
        self._traffic = np.zeros((7, *shape))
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
        """Every run's start, length and class, and every class's least seconds and the bytes that it stores."""
        runs, lengths = np.nonzero(self._classes >= 0)
        least = self._seconds[:, : self._count].min(axis=0)
        return self._starts[runs], lengths + 1, self._classes[runs, lengths], least, self._stored[: self._count]

    def grow(self) -> Array:
        """Gives the least seconds of each run that goes on."""
        edges, step = self._costs.edges, self._step(self.alive)
        code = (step.offset >= 0) * (2 * step.offset + 2 + edges.is_last_use[step.edge]) * 8 + 1
        code += 2 * self._prices[3, step.edge].astype(int) + (edges.is_weight[step.edge] << 20)
        code += step.was_read * (edges.kind[edges.earlier[step.edge]] + 1) << 21
        hashes = np.add.reduceat(edges.salt[step.edge] * code, step.groups) + self._latest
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
        step, forms = self._step(runs), self._form_of[self._starts[runs] + self.length]
        self._paths[..., new] = self._add_kernel(step, forms, self._classes[runs[step.run], step.offset.clip(0)])
        self._add_traffic(step, forms)
        self._latest, self._count, self.length = latest, new.stop, self.length + 1
        self._seconds[:, new], self._stored[new] = self._section_seconds(), self._traffic[4].min(axis=0)
        may_fit = self._wanted[..., -1].min(axis=0) <= self._floor.sites
        self.keep(may_fit[latest] & (self._starts[self.alive] + self.length < len(self._form_of)))
        return self._seconds[:, new].min(axis=0)[self._latest]

    def keep(self, goes_on: Array) -> None:
        self.alive, self._latest = self.alive[goes_on], self._latest[goes_on]

    def _step(self, runs: Array) -> _Step:
        edges, starts = self._costs.edges, self._starts[runs]
        edge, run = expand_ranges(edges.firsts[starts + self.length], degrees := edges.degrees[starts + self.length])
        offset, was_read = edges.source[edge] - starts[run], edges.earlier_reader[edge] >= starts[run]
        return _Step(edge, run, offset, was_read, degrees.cumsum() - degrees)

    def _section_seconds(self) -> Array:
        """Loading overlaps the fill and the earlier phases; then the slowest kernel or stream sets the pace."""
        sites, periods, (work, first_tiles) = self._floor.sites, self._costs.periods, self._work
        loading, weights, streaming, storing, _, store_room, heaviest = self._traffic
        (least, roots, least_fill, latency, _, least_end), (earliest, *phases) = self._peaks, self._phases
        if self.length == len(self._form_of):  # The only section keeps its weights.
            loading = loading - weights
        at = np.minimum((self._wanted > sites).sum(axis=2), len(periods) - 1)
        taken = np.take_along_axis(self._wanted, at[..., None], axis=2)[..., 0]
        period = np.maximum(periods[at] * taken / sites, periods[np.maximum(at - 1, 0)])
        period, rest = np.maximum(period, work / sites), 1 - first_tiles / work
        # Stages in series, and phases, are fastest with sites in proportion to the roots of their work.
        fill = np.hypot(roots**2 / sites, least_fill)
        in_turn = period * ((earliest + np.sqrt(phases).sum(axis=0)) ** 2 / work - 1) * rest
        period = np.maximum(period, least) * rest
        pace = np.maximum(period, streaming)
        in_turn = np.minimum(in_turn, np.hypot(in_turn + period, streaming) - pace)  # Long streams hide most of it.
        seconds = np.maximum(np.maximum(loading, fill + in_turn) + pace, least_fill + least_end) + storing
        seconds = np.maximum(seconds, heaviest * self._floor.stages) + latency  # An op has only its own stage's DRAM.
        return np.where(self._wanted[..., -1] + store_room // self._local_bytes <= sites, seconds, np.inf)

    def _add_kernel(self, step: _Step, form: Array, up_to_source: Array) -> Array:
        """Gives the paths to it. `up_to_source` is, per edge, the class of the run as far as its source."""
        costs, edges, is_inside, memory_latencies = self._costs, self._costs.edges, step.offset >= 0, self._prices[2]
        kind, source, is_result = (
            edges.kind[step.edge],
            self._form_of[edges.source[step.edge]],
            edges.is_result[step.edge],
        )
        kinds, forms, is_barrier = costs.kinds, costs.forms, costs.kinds.is_barrier[:, kind]
        lead = np.where(is_barrier, 1 / forms.firings[:, source], kinds.lead[:, kind])  # Its phase has the rest.
        filling = [np.sqrt(lead * forms.work[:, source]), lead * forms.least[:, source]]
        added = np.array([kinds.gap[:, kind], *filling, np.zeros_like(lead), is_barrier])
        reached = self._paths[..., up_to_source] * is_inside
        reached[:5] += added * is_inside
        reached[5] = np.where(is_barrier, reached[6], reached[5])
        from_memory = memory_latencies[step.edge] * ~(is_inside | is_result)
        reached[3] += from_memory
        path = np.maximum.reduceat(reached, step.groups, axis=2)
        path[3] += costs.route + costs.exchanges[form]

        whole, slack = kinds.whole[:, kind], (path[0][:, step.run] - reached[0]).clip(0)
        room = np.where(is_inside, np.minimum(kinds.room[:, kind] + slack * whole, whole), kinds.load_room[:, kind])
        held = np.add.reduceat(room, step.groups, axis=1) + forms.scratch[:, form]
        to_hold = np.ceil(held / self._local_bytes)
        to_hold = np.where(to_hold > self._floor.stage_sites, self._floor.sites + 1, to_hold).astype(np.int32)
        self._wanted += np.maximum(costs.sites[:, form], to_hold[..., None])

        work, least, one_tile = forms.work[:, form], forms.least[:, form], 1 / forms.firings[:, form]
        # A stream has no more under way than its buffer holds, so each refill waits for a credit and then for its
        # tiles. One that skips some kernels waits for them too.
        refills = np.where(is_inside, 1 / (1 / kinds.refills[:, kind].clip(1) + slack), kinds.load_refills[:, kind]) - 1
        way = np.where(is_inside, path[3][:, step.run] - reached[3], from_memory + costs.route)
        waiting = refills * (way + costs.route + 2 * costs.exchanges[source] * is_inside)
        slowest = np.maximum(least, np.maximum.reduceat(waiting, step.groups, axis=1))
        self._work += [work, work * one_tile]
        earliest, before, last = self._phases
        moved_on = [earliest + np.sqrt(before), last, work]
        # An op that does not wait for the latest barrier runs beside those before it.
        joined = [earliest, before + work * (path[4] < self._peaks[4]), last + work * (path[4] == self._peaks[4])]
        self._phases = np.where(path[4] > self._peaks[4], moved_on, joined)
        filled = [path[1] + np.sqrt(work * one_tile), path[2] + least * one_tile]
        stored = path[3] + costs.route + memory_latencies[step.edge[is_result]]
        path[6] = np.maximum(path[6], path[5] + slowest - least * one_tile)
        np.maximum(self._peaks, [slowest, *filled, stored, path[4], path[6]], out=self._peaks)
        return path

    def _add_traffic(self, step: _Step, form: Array) -> None:
        """Seconds of one-tile loads, the weights among them, streams and one-tile stores; bytes stored and held.

        Last, the most seconds that one op is sure to take of its memories.
        """
        edges, kinds, forms, prices = self._costs.edges, self._costs.kinds, self._costs.forms, self._prices
        edge, kind, is_inside, is_result = (
            step.edge,
            edges.kind[step.edge],
            step.offset >= 0,
            edges.is_result[step.edge],
        )
        is_shared = step.was_read & (kinds.boxes[:, kind] == kinds.boxes[:, edges.kind[edges.earlier[edge]]])
        price = np.where(kinds.is_random[:, kind], prices[1, edge], prices[0, edge])
        loading, is_early = kinds.loaded[:, kind] * price * ~(is_inside | is_shared), kinds.is_one_tile[:, kind]
        # Every result counts as stored until its last reader joins the section.
        sign = 1.0 * is_result - is_inside * edges.is_last_use[edge]
        maker = np.where(is_result, form[step.run], self._form_of[edges.source[edge]])
        stored, is_late = forms.stored[:, maker] * sign, forms.stores_one_tile[:, maker]
        storing = stored * prices[0, edge]
        streaming = loading * (1 - is_early) + storing * (1 - is_late)
        early, room = loading * is_early, forms.store_room[:, maker] * sign
        by_edge = [early, early * edges.is_weight[edge], streaming, storing * is_late, stored, room]
        self._traffic[:-1] += np.add.reduceat(np.array(by_edge), step.groups, axis=2)
        own = loading - early * edges.is_weight[edge] + storing * is_result * edges.is_kept[edge]
        np.maximum(self._traffic[-1], np.add.reduceat(own, step.groups, axis=1), out=self._traffic[-1])


def _at_least(array: Array, length: int, fill: int = 0) -> Array:
    """Along its last axis, which doubles when it must grow."""
    if length <= array.shape[-1]:
        return array
    return np.concatenate([array, np.full((*array.shape[:-1], length), fill, array.dtype)], axis=-1)
