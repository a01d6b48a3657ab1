"""Closed-form times of runs of ops as one section, from many starts and under every scheme at once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.catalog import Tiled
from dojoc.rdu.figures import Figures
from dojort.dtypes import Array
from dojort.machine.mesh import expand_ranges

_OUT_OF_MEMORY_PRICE = 1000


class Estimates:
    """For one size of the PMUs' store, which takes nothing `barred`. `spare` is the free DRAM before each op."""

    def __init__(
        self,
        figures: Figures,
        schemes: Sequence[Sequence[Tiled]],
        store_bytes: int,
        barred: Collection[Value],
        prices: Array,
        spare: Array,
    ) -> None:
        self.schemes, self.store_bytes, self.barred = schemes, store_bytes, barred
        self._figures, self._prices, self._spare = figures, prices, spare
        self.rows: dict[int, Array] = {}  # By start: (scheme, length - 1), and infinite where the ops do not fit

    def fill(self, starts: Sequence[int], longest: int) -> None:
        catalog = self._figures.catalog
        longest = min(longest, len(catalog.form_of) - min(starts))
        table = np.full((len(self.schemes), len(starts), longest), np.inf, np.float32)
        runs = _Runs(self._figures, np.array(starts), longest, catalog.floor.machine.core.sram - self.store_bytes)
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


class _Step(NamedTuple):
    """The edges of the ops that join the runs."""

    edge: Array
    run: Array  # Per edge, as are the rest but the last
    kind: Array
    offset: Array  # Of its source from the run's start; negative if it is outside
    source_form: Array
    groups: Array  # Per run, where its edges begin


class _Runs:
    """Sections that all grow by one op at a time. Arrays end with axes of schemes and runs, unless they say more."""

    def __init__(self, figures: Figures, starts: Array, longest: int, local_bytes: int) -> None:
        self._figures, self._starts, self._local_bytes = figures, starts, local_bytes
        self._form_of, self._capacity = figures.catalog.form_of, figures.catalog.floor.sites
        shape = (len(figures.sites), len(starts))
        self.alive, self.length = np.arange(len(starts)), 0
        # To each op, along the longest path: its start in the paced schedule, the roots of the work that fills the
        # pipeline, and the least time to fill it
        self._paths = np.zeros((3, *shape, longest), np.float32)
        self._peaks = np.zeros((3, *shape))  # The slowest op's least time, and the last two over all paths
        self._wanted = np.zeros((*shape, len(figures.periods)), np.int32)  # Sites, to keep up with each period
        self._work = np.zeros((2, *shape))  # All of it, and that of each op's first tile
        self._traffic = np.zeros((5, *shape))

    def grow(self, prices: Array) -> None:
        figures, starts = self._figures, self._starts[self.alive]
        ops = starts + self.length
        edge, run = expand_ranges(figures.first_edges[ops], degrees := figures.degrees[ops])
        source = figures.edges.source[edge]
        step = _Step(
            edge, run, figures.edges.kind[edge], source - starts[run], self._form_of[source], degrees.cumsum() - degrees
        )
        self._add_kernel(step, self._form_of[ops])
        self._add_traffic(step, ops, prices)
        self.length += 1

    def seconds(self, spare: Array) -> Array:
        """Loading overlaps the fill; then the slowest of the kernels and the streams sets the pace."""
        sites, periods, (work, first_tiles) = self._capacity, self._figures.periods, self._work
        (loading, streaming, storing, stored, store_room), (least, roots, least_fill) = self._traffic, self._peaks
        at = (self._wanted > sites).sum(axis=2).clip(0, len(periods) - 1)
        taken = np.take_along_axis(self._wanted, at[..., None], axis=2)[..., 0]
        period = np.maximum(periods[at] * taken / sites, periods[(at - 1).clip(0)])
        period = np.maximum(np.maximum(period, least), work / sites) * (1 - first_tiles / work)
        # Stages in series are fastest with sites in proportion to the roots of their work.
        fill = np.hypot(roots**2 / sites, least_fill)
        seconds = np.maximum(loading, fill) + np.maximum(period, streaming) + storing
        seconds *= np.where(stored > spare[self._starts[self.alive]], _OUT_OF_MEMORY_PRICE, 1)
        return np.where(self._wanted[..., -1] + store_room // self._local_bytes <= sites, seconds, np.inf)

    def drop_finished(self) -> None:
        goes_on = (self._wanted[..., -1] <= self._capacity).any(axis=0)
        goes_on &= self._starts[self.alive] + self.length < len(self._form_of)
        if not goes_on.all():
            self.alive, self._wanted = self.alive[goes_on], self._wanted[:, goes_on]
            self._peaks, self._work, self._traffic = (a[..., goes_on] for a in (self._peaks, self._work, self._traffic))

    def _add_kernel(self, step: _Step, form: Array) -> None:
        figures, kind, source, is_inside = self._figures, step.kind, step.source_form, step.offset >= 0
        kinds, forms, lead = figures.kinds, figures.forms, figures.kinds.lead[:, kind]
        delay = lead * forms.least[:, source] + figures.latencies[source]
        before = self._paths[:, :, self.alive[step.run], step.offset.clip(0)]
        reached = (before + np.array([kinds.gap[:, kind], np.sqrt(lead * forms.work[:, source]), delay])) * is_inside
        path = self._paths[:, :, self.alive, self.length] = np.maximum.reduceat(reached, step.groups, axis=2)

        whole, slack = kinds.whole[:, kind], (path[0][:, step.run] - reached[0]).clip(0)
        room = np.where(is_inside, np.minimum(kinds.room[:, kind] + slack * whole, whole), kinds.load_room[:, kind])
        held = np.add.reduceat(room, step.groups, axis=1) + forms.scratch[:, form]
        to_hold = np.ceil(held / self._local_bytes).clip(1, self._capacity + 1).astype(np.int32)
        self._wanted += np.maximum(figures.sites[:, form], to_hold[..., None])

        work, least, one_tile = forms.work[:, form], forms.least[:, form], 1 / forms.firings[:, form]
        self._work += [work, work * one_tile]
        np.maximum(
            self._peaks, [least, path[1] + np.sqrt(work * one_tile), path[2] + least * one_tile], out=self._peaks
        )

    def _add_traffic(self, step: _Step, ops: Array, prices: Array) -> None:
        """The seconds of one-tile loads, of streams and of one-tile stores; the bytes stored, and their buffers."""
        figures, edge, kind, is_inside = self._figures, step.edge, step.kind, step.offset >= 0
        edges, kinds, forms = figures.edges, figures.kinds, figures.forms
        is_shared = kinds.boxes[:, kind] == kinds.boxes[:, edges.kind[edges.earlier_edge[edge]]]
        is_shared &= edges.earlier_reader[edge] >= self._starts[self.alive][step.run]
        price = np.where(kinds.is_table[:, kind], prices[1, edge], prices[0, edge])
        loading, is_early = kinds.loaded[:, kind] * price * ~(is_inside | is_shared), kinds.is_one_tile[:, kind]
        # Every result counts as stored until its last reader joins the section.
        is_result = edge == (figures.first_edges[ops] + figures.degrees[ops] - 1)[step.run]
        sign = is_result - is_inside * edges.is_last_use[edge]
        maker = np.where(is_result, self._form_of[ops][step.run], step.source_form)
        stored, is_late = forms.stored[:, maker] * sign, forms.stores_one_tile[:, maker]
        storing = stored * prices[0, edge]
        streaming = loading * (1 - is_early) + storing * (1 - is_late)
        by_edge = [loading * is_early, streaming, storing * is_late, stored, forms.store_room[:, maker] * sign]
        self._traffic += np.add.reduceat(np.array(by_edge), step.groups, axis=2)
