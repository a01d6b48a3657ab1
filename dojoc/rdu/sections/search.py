"""The three mappings. Closed forms propose sections, and the clock judges them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from dojoc.ir.graph import Value
from dojoc.progress import progress
from dojoc.rdu.codegen.configure import Run, Sections, Timed
from dojoc.rdu.codegen.homes import Homes, lifetimes
from dojoc.rdu.codegen.kernels import Catalog
from dojoc.rdu.sections.cuts import Range, cheapest, cover
from dojoc.rdu.sections.estimate import Estimates
from dojoc.rdu.sections.tables import LONG, SHORT, Tables
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes
from dojort.rdu.code import Home

_STORE_SHARES = (0, 0.5, 0.75)
_MORE_SHARES, _NEAR_SHARE = (0.25, 0.625, 0.875, 0.9375), 0.25
_WIDENED, _PROMISING = 2, 0.985  # So many stores get more tile sizes, and are timed below that share of the estimate.
_MOST_OPS_WIDENED = 2000
_SCHEMES_TIMED = 3
_ROUNDS, _PATIENCE = 8, 3
_REPRICINGS = 2
_HOPE = 0.97  # The clock corrects an estimate that is too low, but never sees a section whose estimate is too high.
_KERNELS_PER_EFFORT = 100
_CLOSE = 1.3  # A scheme that is estimated to be further behind than this is not timed.
_BELIED = 1.2  # A plan that takes so many times another store's estimate may have the wrong store.
_WITHIN_REACH = 2  # The solvers do not bring a plan back from further behind.


@dataclass(frozen=True, eq=False)
class Mapped:
    store_bytes: int
    runs: list[Run]
    timed: list[Timed]
    homes: dict[Value, Home]
    seconds: float
    predicted_seconds: float | None

    @property
    def cuts(self) -> list[int]:
        return [0, *(run.stop for run in self.runs)]


def _fastest(plans: Iterable[Mapped]) -> Mapped:
    return min(plans, key=lambda plan: plan.seconds)


class Search:
    """`joined` holds the positions of the ops that were one with the op before them."""

    def __init__(self, catalog: Catalog, joined: Collection[int], effort: float) -> None:
        self._catalog, self._joined, self._effort = catalog, joined, effort
        self._graph, self._count = catalog.graph, len(catalog.graph.ops)
        self._reconfiguration = catalog.floor.machine.socket.reconfiguration
        self._sections = Sections(catalog, effort)
        self._homes = Homes(catalog.graph, catalog.sharding.dims, catalog.floor)
        self._tables = Tables(catalog, self._homes)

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
        best = _fastest(plans)
        if not with_solvers:
            return best
        if mapping == "auto" and self._count <= _MOST_OPS_WIDENED:
            progress.info("trying more sizes of tile and of store")
            plans += self._widened()
        progress.info("allocating, placing and routing")
        solved = (self._solved(plan) for plan in plans if plan.seconds <= _WITHIN_REACH * best.seconds)
        return _fastest(solved)

    def _temporal(self) -> Mapped:
        cuts = [at for at in range(self._count + 1) if at not in self._joined]
        ranges, weights = list(pairwise(cuts)), self._catalog.weights
        options = [self._tables.empty(share, self._tables.op_spans.keys() - weights) for share in _STORE_SHARES]
        for tables in options:
            tables.fill(range(self._count), 2)
        options.sort(key=lambda tables: sum(tables.of(*each).min() for each in ranges))
        return self._first_that_fits(options, lambda tables: self._planned(tables, ranges))

    def _spatial(self) -> Mapped:
        tables, ranges, start = self._tables.empty(0), [], 0
        if self._count > LONG:
            tables.fill(range(self._count), SHORT)
        while start < self._count:
            if start not in tables.rows or np.isfinite(tables.rows[start][:, SHORT // 2 :]).any():
                tables.fill([start], self._catalog.floor.sites)
            lengths = (1 + np.flatnonzero(np.isfinite(tables.rows[start]).any(axis=0))).tolist()
            while lengths and not self._candidates(tables, start, start + lengths[-1]):
                del lengths[len(lengths) * 15 // 16 :]
            ranges.append((start, start := start + (lengths[-1] if lengths else 1)))
        return self._planned(tables, ranges)

    def _mixed(self) -> Mapped:
        """Where the clock belies the estimates for one size of store, the next is tried too."""
        options = sorted(map(self._tables.filled, _STORE_SHARES), key=lambda tables: tables.least_seconds)
        plan = self._first_that_fits(options, self._repriced)
        for tables in options:
            if tables.store_bytes != plan.store_bytes and _BELIED * tables.least_seconds < plan.seconds:
                with suppress(DoesNotFitError):
                    return _fastest([plan, self._repriced(tables)])
        return plan

    def _widened(self) -> Iterator[Mapped]:
        """More sizes of store, and at the best of them more sizes of tile, where the estimates promise a gain."""
        promise = {share: self._tables.filled(share).least_seconds for share in _STORE_SHARES}
        best, least = min(promise.items(), key=lambda item: item[1])
        promise |= {s: self._tables.filled(s).least_seconds for s in _MORE_SHARES if abs(s - best) <= _NEAR_SHARE}
        for share in sorted(promise, key=promise.__getitem__)[:_WIDENED]:
            tables = self._tables.filled(share, is_wide=True)
            if tables.least_seconds < _PROMISING * least:
                if promise[share] >= _PROMISING * least:  # The gain is from the tiles, so the next would repeat it.
                    least = tables.least_seconds
                with suppress(DoesNotFitError):
                    yield self._repriced(tables)

    def _repriced(self, tables: Estimates) -> Mapped:
        """The first estimates guess each tensor's home. Where a plan shows them wrong, they are made again."""
        plans = [self._refined(tables)]
        with suppress(DoesNotFitError):
            for _ in range(_REPRICINGS):
                if not (again := self._tables.repriced(tables, plans[-1].cuts, plans[-1].seconds)):
                    break
                plans.append(self._refined(tables := again))
        return _fastest(plans)

    def _refined(self, tables: Estimates) -> Mapped:
        """Each round times the sections that the estimates favour. Their times replace the estimates of their like."""
        rows, known, plans = tables.best_rows(), dict[Range, float](), list[Mapped]()
        limit = self._sections.kernels_timed + self._effort * _KERNELS_PER_EFFORT
        while len(plans) < _ROUNDS and self._sections.kernels_timed < limit:
            ranges, _ = cheapest(rows)
            is_stale = len(plans) > _PATIENCE and _fastest(plans) not in plans[-_PATIENCE:]
            if is_stale or known.keys() >= set(ranges):
                break
            try:
                plans.append(plan := self._planned(tables, ranges))
            except DoesNotFitError:
                if not plans:
                    raise
                break
            if len(plans) == 1 and plan.predicted_seconds and np.isfinite(plan.predicted_seconds):
                rows = [row * _HOPE * (plan.seconds / plan.predicted_seconds) ** 0.5 for row in rows]
            times = {(r.start, r.stop): t.seconds + self._reconfiguration for r, t in zip(plan.runs, plan.timed)}
            known |= times
            settled = set[Range]()
            for start, stop in ranges:
                length, seconds = stop - start, times.get((start, stop), np.inf)
                rows[start][length - 1] = seconds
                for other in tables.alike(start, stop) if (start, stop) not in settled else ():
                    settled.add(like := (other, other + length))
                    if like not in known and length <= len(rows[other]):
                        rows[other][length - 1] = seconds
        if len(plans) > 1 and (best := cover(known, self._count)):
            with suppress(DoesNotFitError):
                plans.append(self._planned(tables, best))
        return _fastest(plans)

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
