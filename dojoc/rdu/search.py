"""The three mappings. Closed forms propose sections, and the clock judges them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from dojoc.ir.graph import Value
from dojoc.plan.kinds import weights_of
from dojoc.progress import progress
from dojoc.rdu.catalog import Catalog, Tiled
from dojoc.rdu.cuts import Range, cheapest, cover
from dojoc.rdu.estimate import Estimates
from dojoc.rdu.figures import Figures
from dojoc.rdu.homes import Homes, lifetimes
from dojoc.rdu.sections import Run, Sections, Timed
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes
from dojort.rdu.code import Home

_STORE_SHARES = (0, 0.5, 0.75)
_SHORT, _LONG = 40, 400  # The ops in a section. A long one starts only where little crosses the cut.
_LONG_STARTS = 48
_SCHEMES_TIMED = 3
_ROUNDS, _PATIENCE = 8, 3
_KERNELS_PER_EFFORT = 100
_CLOSE = 1.3  # A scheme that is estimated to be further behind than this is not timed.
_WITHIN_REACH = 2  # The solvers do not bring a plan back from further behind.


@dataclass(frozen=True, eq=False)
class Mapped:
    store_bytes: int
    runs: list[Run]
    timed: list[Timed]
    homes: dict[Value, Home]
    seconds: float
    predicted_seconds: float | None


class Search:
    """`joined` holds the positions of the ops that were one with the op before them."""

    def __init__(self, catalog: Catalog, joined: Collection[int], effort: float) -> None:
        self._catalog, self._joined, self._effort = catalog, joined, effort
        self._graph, self._count = catalog.graph, len(catalog.graph.ops)
        self._reconfiguration = catalog.floor.machine.socket.reconfiguration
        self._sections = Sections(catalog, effort)
        self._homes = Homes(catalog.graph, catalog.sharding.dims, catalog.floor)
        self._op_spans = lifetimes(catalog.graph, range(self._count + 1))
        self._figures: dict[float, tuple[Figures, list[list[Tiled]]]] = {}

    def mapped(self, mapping: str, with_solvers: bool = True) -> Mapped:
        """`auto` also makes both pure mappings, so it is never slower than they are."""
        if not self._count:
            return self._evaluated([], 0, (), None)
        ways = {"auto": self._mixed, "spatial": self._spatial, "temporal": self._temporal}
        plans, refusals = [], []
        for name, way in ways.items():
            if mapping in (name, "auto"):
                progress.info(f"cutting {self._count:,} ops into sections ({name})")
                try:
                    plans.append(way())
                except DoesNotFitError as error:
                    refusals.append(error)
        if not plans:
            raise refusals[0]
        best = min(plans, key=lambda plan: plan.seconds)
        if not with_solvers:
            return best
        progress.info("allocating, placing and routing")
        solved = (self._solved(plan) for plan in plans if plan.seconds <= _WITHIN_REACH * best.seconds)
        return min(solved, key=lambda plan: plan.seconds)

    def _estimates(self, share: float, barred: Collection[Value] = ()) -> Estimates:
        """With that share of each PMU in the store, and the schemes that suit the rest."""
        floor = self._catalog.floor
        sram, row = floor.machine.core.sram, floor.machine.pmu.row_bytes
        store_bytes = int(sram * share) // row * row
        if share not in self._figures:
            schemes = self._catalog.schemes((sram - store_bytes) * floor.sites)
            self._figures[share] = (Figures(self._catalog, schemes), schemes)
        figures, schemes = self._figures[share]
        prices = figures.prices(self._homes.spaces(self._op_spans, store_bytes, barred))
        spare = sum(floor.capacity(space, 0) for space in floor.machine.memories) - self._crossing
        return Estimates(figures, schemes, store_bytes, barred, prices, spare)

    @cached_property
    def _crossing(self) -> Array:
        """The bytes that are live at the cut before each op."""
        changes = np.zeros(self._count + 2)
        for value, span in self._op_spans.items():
            size = self._homes.bytes(value)
            changes[span.first + 1 if value in self._catalog.position else 0] += size
            changes[span.last + 1] -= size
        return changes.cumsum()[: self._count]

    def _temporal(self) -> Mapped:
        cuts = [at for at in range(self._count + 1) if at not in self._joined]
        ranges, weights = list(pairwise(cuts)), weights_of(self._graph)
        options = [self._estimates(share, self._op_spans.keys() - weights) for share in _STORE_SHARES]
        for tables in options:
            tables.fill(range(self._count), 2)
        options.sort(key=lambda tables: sum(tables.of(*each).min() for each in ranges))
        return self._first_that_fits(options, lambda tables: self._planned(tables, ranges))

    def _spatial(self) -> Mapped:
        tables, ranges, start = self._estimates(0), [], 0
        if self._count > _LONG:
            tables.fill(range(self._count), _SHORT)
        while start < self._count:
            if start not in tables.rows or np.isfinite(tables.rows[start][:, _SHORT // 2 :]).any():
                tables.fill([start], self._catalog.floor.sites)
            lengths = (1 + np.flatnonzero(np.isfinite(tables.rows[start]).any(axis=0))).tolist()
            while lengths and not self._candidates(tables, start, start + lengths[-1]):
                del lengths[len(lengths) * 15 // 16 :]
            ranges.append((start, start := start + (lengths[-1] if lengths else 1)))
        return self._planned(tables, ranges)

    def _mixed(self) -> Mapped:
        options = [self._estimates(share) for share in _STORE_SHARES]
        narrowest = np.argsort(self._crossing, kind="stable")[: max(_LONG_STARTS, self._count // 24)].tolist()
        for tables in options:
            tables.fill(range(self._count), _SHORT)
            roomy = [at for at in sorted({0, *narrowest}) if np.isfinite(tables.rows[at][:, _SHORT // 2 :]).any()]
            if self._count > _SHORT and roomy:
                tables.fill(roomy, _LONG)
        options.sort(key=lambda tables: cheapest(self._rows(tables))[1])
        return self._first_that_fits(options, self._refined)

    def _rows(self, tables: Estimates) -> list[Array]:
        return [tables.rows[start].min(axis=0).astype(float) + self._reconfiguration for start in range(self._count)]

    def _refined(self, tables: Estimates) -> Mapped:
        """Each round times the sections that the estimates favour, and puts those times in the estimates' place."""
        rows, known, plans = self._rows(tables), dict[Range, float](), list[Mapped]()
        limit = self._sections.kernels_timed + self._effort * _KERNELS_PER_EFFORT
        while len(plans) < _ROUNDS and self._sections.kernels_timed < limit:
            ranges, _ = cheapest(rows)
            is_stale = len(plans) > _PATIENCE and min(plans, key=lambda plan: plan.seconds) not in plans[-_PATIENCE:]
            if is_stale or known.keys() >= set(ranges):
                break
            try:
                plans.append(plan := self._planned(tables, ranges))
            except DoesNotFitError:
                if not plans:
                    raise
                break
            if len(plans) == 1 and plan.predicted_seconds and np.isfinite(plan.predicted_seconds):
                rows = [row * (plan.seconds / plan.predicted_seconds) ** 0.5 for row in rows]
            times = {(r.start, r.stop): t.seconds + self._reconfiguration for r, t in zip(plan.runs, plan.timed)}
            known |= times
            for start, stop in ranges:
                rows[start][stop - start - 1] = times.get((start, stop), np.inf)
        if len(plans) > 1 and (best := cover(known, self._count)):
            with suppress(DoesNotFitError):
                plans.append(self._planned(tables, best))
        return min(plans, key=lambda plan: plan.seconds)

    def _first_that_fits(self, options: Sequence[Estimates], plan: Callable[[Estimates], Mapped]) -> Mapped:
        for tables in options[:-1]:
            with suppress(DoesNotFitError):
                return plan(tables)
        return plan(options[-1])

    def _candidates(self, tables: Estimates, start: int, stop: int) -> list[Run]:
        """The most promising schemes under which these ops fit."""
        estimates, found = tables.of(start, stop), dict[object, Run]()
        for scheme in estimates.argsort(kind="stable").tolist():
            is_worse = found and (len(found) == _SCHEMES_TIMED or estimates[scheme] > _CLOSE * estimates.min())
            if is_worse or (np.isinf(estimates[scheme]) and stop - start > 2):
                break
            tilings = [tables.schemes[scheme][form] for form in self._catalog.form_of[start:stop]]
            if run := self._sections.run(start, tilings, tables.store_bytes):
                found[run.fitted] = run
        return list(found.values())

    def _fitting(self, tables: Estimates, start: int, stop: int) -> Iterator[list[Run]]:
        if runs := self._candidates(tables, start, stop):
            yield runs
        elif stop - start > 1:
            yield from self._fitting(tables, start, (start + stop) // 2)
            yield from self._fitting(tables, (start + stop) // 2, stop)
        else:
            op, floor = self._graph.ops[start], self._catalog.floor
            room = format_bytes(floor.sites * (floor.machine.core.sram - tables.store_bytes))
            raise DoesNotFitError(
                f"no tile of the op {op.label!r} (factors {list(op.sizes)}) fits in the {room} that the PMUs have for "
                "buffers. Use more tiles, or raise core.sram"
            )

    def _planned(self, tables: Estimates, ranges: Sequence[Range]) -> Mapped:
        choices = [runs for each in ranges for runs in self._fitting(tables, *each)]
        estimates = [float(tables.of(runs[0].start, runs[0].stop).min()) for runs in choices]
        predicted = self._total(estimates)
        return self._evaluated(
            choices, tables.store_bytes, tables.barred, predicted if np.isfinite(predicted) else None
        )

    def _evaluated(
        self, choices: Sequence[Sequence[Run]], store_bytes: int, barred: Collection[Value], predicted: float | None
    ) -> Mapped:
        spans = lifetimes(self._graph, [0, *(runs[0].stop for runs in choices)])
        homes = self._homes.placed(spans, self._homes.spaces(spans, store_bytes, barred), store_bytes)
        runs, timed = [], []
        for each in choices:
            tensors = tuple(homes[value].tensor for value in each[0].values)
            runs.append(min(each, key=lambda run: self._sections.timed(run, tensors).seconds))
            timed.append(self._sections.timed(runs[-1], tensors))
        return Mapped(store_bytes, runs, timed, homes, self._total([each.seconds for each in timed]), predicted)

    def _solved(self, plan: Mapped) -> Mapped:
        timed = [
            self._sections.timed(run, each.configuration.tensors, True) for run, each in zip(plan.runs, plan.timed)
        ]
        return replace(plan, timed=timed, seconds=self._total([each.seconds for each in timed]))

    def _total(self, seconds: Sequence[float]) -> float:
        return sum(seconds) + self._reconfiguration * len(seconds) * (len(seconds) > 1)
