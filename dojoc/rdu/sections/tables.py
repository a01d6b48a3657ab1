"""Makes the estimates of one graph, for each size of store and each guess at where its tensors lie."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.codegen.homes import Homes, Span, lifetimes
from dojoc.rdu.codegen.kernels import Catalog
from dojoc.rdu.sections.estimate import Estimates
from dojoc.rdu.sections.figures import Figures
from dojort.dtypes import Array
from dojort.rdu.code import Space

SHORT, LONG = 40, 400  # The ops in a section. A long one starts only where little crosses the cut.
_LONG_STARTS = 48
_MISPRICED = 0.03  # Of a plan's time


class Tables:
    def __init__(self, catalog: Catalog, homes: Homes) -> None:
        self._catalog, self._homes, self._count = catalog, homes, len(catalog.graph.ops)
        self.op_spans = lifetimes(catalog.graph, range(self._count + 1))
        self._figures: dict[tuple[int, bool], Figures] = {}
        self._filled: dict[tuple[float, bool], Estimates] = {}

    def empty(self, share: float, barred: Collection[Value] = (), is_wide: bool = False) -> Estimates:
        """With that share of each PMU in the store, and the schemes that suit the rest."""
        floor = self._catalog.floor
        sram, row = floor.machine.core.sram, floor.machine.pmu.row_bytes
        store_bytes = int(sram * share) // row * row
        if (key := (store_bytes, is_wide)) not in self._figures:
            schemes = self._catalog.schemes((sram - store_bytes) * floor.sites, is_wide)
            self._figures[key] = Figures(self._catalog, schemes)
        spaces = self._homes.spaces(self.op_spans, store_bytes, barred)
        return Estimates(self._figures[key], store_bytes, barred, spaces, self._spare)

    def filled(self, share: float, is_wide: bool = False) -> Estimates:
        if (key := (share, is_wide)) not in self._filled:
            self._filled[key] = self._fill(self.empty(share, is_wide=is_wide))
        return self._filled[key]

    def repriced(self, tables: Estimates, cuts: Sequence[int], seconds: float) -> Estimates | None:
        """With the homes that these cuts lead to. None if that changes little of their `seconds`."""
        spans = lifetimes(self._catalog.graph, cuts)
        # What stays within a section has no traffic, and so takes only the room that is left there.
        sections = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts)).tolist()
        inside = {v: Span(sections[s.first], sections[s.first]) for v, s in self.op_spans.items() if v not in spans}
        spaces = self._homes.spaces(spans | inside, tables.store_bytes, tables.barred)
        if self._change(spans, tables.spaces, spaces) < _MISPRICED * seconds:
            return None
        return self._fill(Estimates(tables.figures, tables.store_bytes, tables.barred, spaces, self._spare))

    def _change(self, spans: Mapping[Value, Span], old: Mapping[Value, Space], new: Mapping[Value, Space]) -> float:
        """In the seconds of the memories' traffic."""
        rate = self._catalog.floor.memory_rate
        return sum(
            span.traffic * self._homes.bytes(value) / value.bytes * abs(1 / rate(old[value]) - 1 / rate(new[value]))
            for value, span in spans.items()
            if old[value] != new[value] and value.bytes
        )

    def _fill(self, tables: Estimates) -> Estimates:
        tables.fill(range(self._count), SHORT)
        narrowest = np.argsort(self._crossing, kind="stable")[: max(_LONG_STARTS, self._count // 24)].tolist()
        roomy = [at for at in sorted({0, *narrowest}) if np.isfinite(tables.rows[at][:, SHORT // 2 :]).any()]
        if self._count > SHORT and roomy:
            tables.fill(roomy, LONG)
        return tables

    @cached_property
    def _spare(self) -> Array:
        """The DRAM that is free at the cut before each op."""
        floor = self._catalog.floor
        return sum(floor.capacity(space, 0) for space in floor.machine.memories) - self._crossing

    @cached_property
    def _crossing(self) -> Array:
        """The bytes that are live at the cut before each op."""
        changes = np.zeros(self._count + 2)
        for value, span in self.op_spans.items():
            size = self._homes.bytes(value)
            changes[span.first + 1 if value in self._catalog.position else 0] += size
            changes[span.last + 1] -= size
        return changes.cumsum()[: self._count]
