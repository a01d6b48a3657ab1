"""Closed-form times of runs of ops as one section, from many starts and under every scheme at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from math import isclose
from typing import NamedTuple

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.sections.cuts import cheapest
from dojoc.rdu.sections.figures import Figures
from dojort.dtypes import Array
from dojort.machine.mesh import expand_ranges
from dojort.rdu.code import Space

_OUT_OF_MEMORY_PRICE = 1000
_SAME = 1e-4


class Estimates:
    """For one size of the PMUs' store, which takes nothing `barred`. `spare` is the free DRAM before each op."""

    def __init__(
        self, figures: Figures, store_bytes: int, barred: Collection[Value], spaces: Mapping[Value, Space], spare: Array
    ) -> None:
        self.figures, self.store_bytes, self.barred, self.spaces = figures, store_bytes, barred, spaces
        self.schemes, self._prices, self._spare = figures.schemes, figures.prices(spaces), spare
        self.rows: dict[int, Array] = {}  # By start: (scheme, length - 1), and infinite where the ops do not fit

    def fill(self, starts: Sequence[int], longest: int) -> None:
        catalog = self.figures.catalog
        longest = min(longest, len(catalog.form_of) - min(starts))
        table = np.full((len(self.schemes), len(starts), longest), np.inf, np.float32)
        runs = _Runs(self.figures, np.array(starts), longest, catalog.floor.machine.core.sram - self.store_bytes)
        while len(runs.alive) and runs.length < longest:
            runs.grow(self._prices)
            table[:, runs.alive, runs.length - 1] = runs.seconds(self._spare)
            runs.drop_finished()
        self.rows |= {start: table[:, at, : runs.length] for at, start in enumerate(starts)}

    def of(self, start: int, stop: int) -> Array:
        """Per scheme."""
        if start not in self.rows or self.rows[start].shape[1] < stop - start:
            self.fill([start], stop - start)
        row = self.rows[start]
        return row[:, stop - start - 1] if row.shape[1] >= stop - start else np.full(len(row), np.inf)

    def alike(self, start: int, stop: int) -> list[int]:
        """The starts of the runs that have the same ops and the same estimates, as in the repeats of a layer."""
        forms, length = self.figures.catalog.form_of, stop - start
        starts = np.flatnonzero(forms[: len(forms) - length + 1] == forms[start])
        starts = starts[(forms[starts[:, None] + np.arange(length)] == forms[start:stop]).all(axis=1)].tolist()
        seconds = {at: self.rows[at][:, length - 1].min() for at in starts if self.rows[at].shape[1] >= length}
        return [at for at, each in seconds.items() if isclose(each, seconds.get(start, 0), rel_tol=_SAME)]

    def best_rows(self) -> list[Array]:
        """By start and length, under the best scheme and with a reconfiguration. All starts must be filled in."""
        reconfiguration = self.figures.catalog.floor.machine.socket.reconfiguration
        return [self.rows[start].min(axis=0).astype(float) + reconfiguration for start in range(len(self.rows))]

    @cached_property
    def least_seconds(self) -> float:
        return cheapest(self.best_rows())[1]


class _Step(NamedTuple):
    """The edges of the ops that join the runs."""

    edge: Array
    run: Array  # Per edge, as are the rest but the last
    kind: Array
    offset: Array  # Of its source from the run's start; negative if it is outside
    source_form: Array
    is_result: Array
    groups: Array  # Per run, where its edges begin


class _Runs:
    """Sections that all grow by one op at a time. Arrays end with axes of schemes and runs, unless they say more."""

    def __init__(self, figures: Figures, starts: Array, longest: int, local_bytes: int) -> None:
        self._figures, self._starts, self._local_bytes = figures, starts, local_bytes
        self._form_of, self._capacity = figures.catalog.form_of, figures.catalog.floor.sites
        shape = (len(figures.sites), len(starts))
        self.alive, self.length = np.arange(len(starts)), 0
        # To each op, along the longest path: its start in the paced schedule, the roots of the work that fills the
        # pipeline, the least time to fill it, the latencies, and the count of barriers
        self._paths = np.zeros((5, *shape, longest), np.float32)
        self._peaks = np.zeros((5, *shape))  # The slowest op's least time, and the last four over all paths
        self._wanted = np.zeros((*shape, len(figures.periods)), np.int32)  # Sites, to keep up with each period
        self._work = np.zeros((2, *shape))  # All of it, and that of each op's first tile
        self._traffic = np.zeros((6, *shape))
        # Barriers part the ops into phases, which run in turn: the roots of the earlier ones' work, and the last's work
        self._phases = np.zeros((2, *shape))

    def grow(self, prices: Array) -> None:
        figures, starts = self._figures, self._starts[self.alive]
        ops = starts + self.length
        edge, run = expand_ranges(figures.first_edges[ops], degrees := figures.degrees[ops])
        source = figures.edges.source[edge]
        is_result, groups = edge == (figures.first_edges[ops] + degrees - 1)[run], degrees.cumsum() - degrees
        step = _Step(
            edge, run, figures.edges.kind[edge], source - starts[run], self._form_of[source], is_result, groups
        )
        self._add_kernel(step, self._form_of[ops], prices[2])
        self._add_traffic(step, ops, prices)
        self.length += 1

    def seconds(self, spare: Array) -> Array:
        """Loading overlaps the fill and the earlier phases; then the slowest kernel or stream sets the pace."""
        sites, periods, (work, first_tiles) = self._capacity, self._figures.periods, self._work
        loading, weights, streaming, storing, stored, store_room = self._traffic
        (least, roots, least_fill, latency, _), (earlier, last) = self._peaks, self._phases
        if self.length == len(self._form_of):  # The only section keeps its weights.
            loading = loading - weights
        at = (self._wanted > sites).sum(axis=2).clip(0, len(periods) - 1)
        taken = np.take_along_axis(self._wanted, at[..., None], axis=2)[..., 0]
        period = np.maximum(periods[at] * taken / sites, periods[(at - 1).clip(0)])
        period, rest = np.maximum(period, work / sites), 1 - first_tiles / work
        # Stages in series, and phases, are fastest with sites in proportion to the roots of their work.
        fill = np.hypot(roots**2 / sites, least_fill)
        in_turn = period * ((earlier + np.sqrt(last)) ** 2 / work - 1) * rest
        period = np.maximum(period, least) * rest
        pace = np.maximum(period, streaming)
        in_turn = np.minimum(in_turn, np.hypot(in_turn + period, streaming) - pace)  # Long streams hide most of it.
        seconds = np.maximum(loading, fill + in_turn) + pace + storing + latency
        seconds *= np.where(stored > spare[self._starts[self.alive]], _OUT_OF_MEMORY_PRICE, 1)
        return np.where(self._wanted[..., -1] + store_room // self._local_bytes <= sites, seconds, np.inf)

    def drop_finished(self) -> None:
        goes_on = (self._wanted[..., -1] <= self._capacity).any(axis=0)
        goes_on &= self._starts[self.alive] + self.length < len(self._form_of)
        if not goes_on.all():
            self.alive, self._wanted = self.alive[goes_on], self._wanted[:, goes_on]
            self._peaks, self._work = self._peaks[..., goes_on], self._work[..., goes_on]
            self._traffic, self._phases = self._traffic[..., goes_on], self._phases[..., goes_on]

    def _add_kernel(self, step: _Step, form: Array, memory_latencies: Array) -> None:
        figures, kind, source, is_inside = self._figures, step.kind, step.source_form, step.offset >= 0
        kinds, forms, is_barrier = figures.kinds, figures.forms, figures.kinds.is_barrier[:, kind]
        lead = np.where(is_barrier, 1 / forms.firings[:, source], kinds.lead[:, kind])  # Its phase has the rest.
        filling = [np.sqrt(lead * forms.work[:, source]), lead * forms.least[:, source]]
        added = np.array([kinds.gap[:, kind], *filling, np.zeros_like(lead), is_barrier])
        before = self._paths[:, :, self.alive[step.run], step.offset.clip(0)]
        reached = (before + added) * is_inside
        from_memory = memory_latencies[step.edge] * ~(is_inside | step.is_result)
        reached[3] += from_memory
        path = np.maximum.reduceat(reached, step.groups, axis=2)
        path[3] += figures.route + figures.exchanges[form]
        self._paths[:, :, self.alive, self.length] = path

        whole, slack = kinds.whole[:, kind], (path[0][:, step.run] - reached[0]).clip(0)
        room = np.where(is_inside, np.minimum(kinds.room[:, kind] + slack * whole, whole), kinds.load_room[:, kind])
        held = np.add.reduceat(room, step.groups, axis=1) + forms.scratch[:, form]
        to_hold = np.ceil(held / self._local_bytes).clip(1, self._capacity + 1).astype(np.int32)
        self._wanted += np.maximum(figures.sites[:, form], to_hold[..., None])

        work, least, one_tile = forms.work[:, form], forms.least[:, form], 1 / forms.firings[:, form]
        # A stream has no more under way than its buffer holds, so each refill costs its latency.
        refills = np.where(is_inside, whole / room.clip(1), kinds.load_refills[:, kind]) - 1
        waiting = refills * (figures.route + from_memory + figures.exchanges[source] * is_inside)
        slowest = np.maximum(least, np.maximum.reduceat(waiting, step.groups, axis=1))
        self._work += [work, work * one_tile]
        (earlier, last), is_new_phase = self._phases, path[4] > self._peaks[4]
        self._phases = np.array([earlier + np.sqrt(last) * is_new_phase, last * ~is_new_phase + work])
        filled = [path[1] + np.sqrt(work * one_tile), path[2] + least * one_tile]
        stored = path[3] + figures.route + memory_latencies[step.edge[step.is_result]]
        np.maximum(self._peaks, [slowest, *filled, stored, path[4]], out=self._peaks)

    def _add_traffic(self, step: _Step, ops: Array, prices: Array) -> None:
        """Seconds of one-tile loads, the weights among them, streams and one-tile stores; bytes stored and held."""
        figures, edge, kind, is_inside = self._figures, step.edge, step.kind, step.offset >= 0
        edges, kinds, forms = figures.edges, figures.kinds, figures.forms
        is_shared = kinds.boxes[:, kind] == kinds.boxes[:, edges.kind[edges.earlier_edge[edge]]]
        is_shared &= edges.earlier_reader[edge] >= self._starts[self.alive][step.run]
        price = np.where(kinds.is_table[:, kind], prices[1, edge], prices[0, edge])
        loading, is_early = kinds.loaded[:, kind] * price * ~(is_inside | is_shared), kinds.is_one_tile[:, kind]
        # Every result counts as stored until its last reader joins the section.
        sign = step.is_result - is_inside * edges.is_last_use[edge]
        maker = np.where(step.is_result, self._form_of[ops][step.run], step.source_form)
        stored, is_late = forms.stored[:, maker] * sign, forms.stores_one_tile[:, maker]
        storing = stored * prices[0, edge]
        streaming = loading * (1 - is_early) + storing * (1 - is_late)
        early, room = loading * is_early, forms.store_room[:, maker] * sign
        by_edge = [early, early * edges.is_weight[edge], streaming, storing * is_late, stored, room]
        self._traffic += np.add.reduceat(np.array(by_edge), step.groups, axis=2)
