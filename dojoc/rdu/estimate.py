"""Closed-form times of every run of ops as one section, under every scheme, all at once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.catalog import Catalog, Tiled
from dojort.dtypes import Array
from dojort.machine.mesh import expand_ranges
from dojort.rdu.code import Space

_PERIODS = 64
_HOPS = 20  # Between two kernels
_OUT_OF_MEMORY_PRICE = 1000


class Estimator:
    """Arrays start with an axis over the schemes. An edge is an operand; each op has one more, which reads nothing."""

    def __init__(self, catalog: Catalog, schemes: Sequence[Sequence[Tiled]], local_bytes: int) -> None:
        self._catalog, self._local_bytes = catalog, local_bytes
        graph, floor, form_of = catalog.graph, catalog.floor, catalog.form_of
        self._degree = np.array([len(op.operands) + 1 for op in graph.ops])
        self._first_edge = self._degree.cumsum() - self._degree
        self._values: list[Value] = []
        kinds: dict[tuple[int, int, int], int] = {}
        edges = []
        earlier: dict[Value, tuple[int, int]] = {}
        for reader, op in enumerate(graph.ops):
            last_operand = {operand.value: at for at, operand in enumerate(op.operands)}
            for at, value in [*enumerate(operand.value for operand in op.operands), (-1, op.result)]:
                source = catalog.position.get(value, -1) if at >= 0 else -1
                key = (form_of[reader], at, form_of[source] if source >= 0 else -1)
                ends = at >= 0 and catalog.last_reader[value] == reader and last_operand[value] == at
                before = earlier.get(value, (-1, 0)) if at >= 0 else (-1, 0)
                edges.append((kinds.setdefault(key, len(kinds)), source, ends and value not in graph.results, *before))
                self._values.append(value)
                if at >= 0:
                    earlier[value] = (reader, len(edges) - 1)
        self._kind, self._source, self._ends, self._earlier_reader, self._earlier_edge = np.array(edges, int).T
        boxes: dict[Hashable, int] = {}
        figures = np.array([[_edge(scheme, *key, boxes) for key in kinds] for scheme in schemes])
        (self._lead, self._gap, self._room, self._whole, self._load_room, self._loaded, self._is_early,
         self._is_table, self._boxes) = figures.transpose(2, 0, 1)  # fmt: skip

        menus = [[tiled.menu for tiled in scheme] for scheme in schemes]
        self._least = np.array([[menu.seconds[-1] for menu in row] for row in menus])
        self._work = np.array([[(menu.sites * menu.seconds).min() for menu in row] for row in menus])
        self._periods = np.geomspace(
            self._least.min(), max(menu.seconds[0] for row in menus for menu in row) * 1.01, _PERIODS
        )
        self._sites = np.array(
            [
                [np.append(m.sites, floor.sites + 1)[np.searchsorted(-m.seconds, -self._periods)] for m in row]
                for row in menus
            ],
            np.int32,
        )
        self._firings, self._scratch, self._stored, self._store_room, self._stores_once = np.array(
            [
                [
                    (t.firings, t.scratch_bytes, t.storing.bytes, t.storing.least_room, t.storing.is_one_tile)
                    for t in scheme
                ]
                for scheme in schemes
            ],
            float,
        ).transpose(2, 0, 1)
        hop = _HOPS * floor.machine.noc.hop_cycles / floor.machine.core.clock
        self._latency = np.array([hop + form.shares * floor.peer_latency for form in catalog.forms])

    def prices(self, spaces: Mapping[Value, Space]) -> Array:
        """Per edge, the seconds for a byte that streams and for one that is looked up."""
        floor = self._catalog.floor
        on_chip = 1 / (floor.height * floor.machine.noc.bandwidth)
        price: dict[Space, tuple[float, float]] = {"pmu": (on_chip, on_chip)}
        for space, memory in floor.machine.memories.items():
            price[space] = (1 / floor.memory_rate(space), 1 / floor.memory_rate(space) / memory.random_share)
        old = self._catalog.state_of
        return np.array([price[spaces.get(old.get(value, value), "ddr")] for value in self._values]).T

    def seconds(self, starts: Array, longest: int, prices: Array, spare: Array) -> Array:
        """(scheme, start, length - 1), and infinite where it does not fit. `spare` is the free DRAM before each op."""
        form_of, sites, schemes = self._catalog.form_of, self._catalog.floor.sites, len(self._work)
        longest = min(longest, len(form_of) - int(starts.min()))
        table = np.full((schemes, len(starts), longest), np.inf, np.float32)
        # Along the longest path to each op: its place in the paced schedule, the root of its work, and its least time
        paths = np.zeros((3, schemes, len(starts), longest), np.float32)
        wanted = np.zeros((schemes, len(starts), _PERIODS), np.int32)
        sums = np.zeros((7, schemes, len(starts)))
        peaks = np.zeros((3, schemes, len(starts)))
        rows = np.arange(len(starts))
        for length in range(longest):
            ops = starts[rows] + length
            form, own = form_of[ops], self._first_edge[ops] + self._degree[ops] - 1
            edge, which = expand_ranges(self._first_edge[ops], self._degree[ops])
            groups, kind, start = self._degree[ops].cumsum() - self._degree[ops], self._kind[edge], starts[rows][which]
            is_inside, source = self._source[edge] >= start, form_of[self._source[edge]]

            lead, before = self._lead[:, kind], paths[:, :, rows[which], (self._source[edge] - start).clip(0)]
            steps = [
                self._gap[:, kind],
                np.sqrt(lead * self._work[:, source]),
                lead * self._least[:, source] + self._latency[source],
            ]
            reached = (before + np.array(steps)) * is_inside
            path = paths[:, :, rows, length] = np.maximum.reduceat(reached, groups, axis=2)
            whole = self._whole[:, kind]
            room = np.minimum(self._room[:, kind] + (path[0][:, which] - reached[0]).clip(0) * whole, whole)
            held = np.add.reduceat(np.where(is_inside, room, self._load_room[:, kind]), groups, axis=1)
            least_sites = np.ceil((held + self._scratch[:, form]) / self._local_bytes).clip(1, sites + 1)
            wanted += np.maximum(self._sites[:, form], least_sites.astype(np.int32)[..., None])

            same = self._boxes[:, kind] == self._boxes[:, self._kind[self._earlier_edge[edge]]]
            is_loaded = ~is_inside & ~(same & (self._earlier_reader[edge] >= start))
            loading = (
                self._loaded[:, kind] * np.where(self._is_table[:, kind], prices[1, edge], prices[0, edge]) * is_loaded
            )
            # Every result counts as stored until its last reader joins the section.
            sign = (edge == own[which]).astype(float) - is_inside * self._ends[edge]
            maker = np.where(edge == own[which], form[which], source)
            stored, once, early = self._stored[:, maker] * sign, self._stores_once[:, maker], self._is_early[:, kind]
            storing = stored * prices[0, edge]
            by_edge = [
                loading * early,
                loading * (1 - early) + storing * (1 - once),
                storing * once,
                stored,
                self._store_room[:, maker] * sign,
            ]
            work, tile_share = self._work[:, form], 1 / self._firings[:, form]
            sums[:5] += np.add.reduceat(np.array(by_edge), groups, axis=2)
            sums[5:] += [work, work * tile_share]
            own_path = [
                self._least[:, form],
                path[1] + np.sqrt(work * tile_share),
                path[2] + self._least[:, form] * tile_share,
            ]
            np.maximum(peaks, own_path, out=peaks)

            first, streams, last, stored, store_room, work, unpipelined = sums
            fits = wanted[..., -1] + store_room // self._local_bytes <= sites
            at = (wanted > sites).sum(axis=2).clip(0, _PERIODS - 1)
            taken = np.take_along_axis(wanted, at[..., None], axis=2)[..., 0]
            period = np.maximum(self._periods[at] * taken / sites, self._periods[(at - 1).clip(0)])
            period = np.maximum(np.maximum(period, peaks[0]), work / sites) * (1 - unpipelined / work)
            fill = np.hypot(peaks[1] ** 2 / sites, peaks[2])
            seconds = np.maximum(first, fill) + np.maximum(period, streams) + last
            seconds *= np.where(stored > spare[starts[rows]], _OUT_OF_MEMORY_PRICE, 1)
            table[:, rows, length] = np.where(fits, seconds, np.inf)

            goes_on = (wanted[..., -1] <= sites).any(axis=0) & (ops + 1 < len(form_of))
            if not goes_on.any():
                return table[..., : length + 1]
            if not goes_on.all():
                rows, wanted, sums, peaks = rows[goes_on], wanted[:, goes_on], sums[..., goes_on], peaks[..., goes_on]
        return table


def _edge(scheme: Sequence[Tiled], form: int, at: int, source: int, boxes: dict[Hashable, int]) -> list[float]:
    if at < 0:
        return [0.0] * 9
    tiled = scheme[form]
    loading, inside = tiled.loadings[at], [0.0] * 4
    if source >= 0:
        pace = tiled.pace_from(scheme[source], at)
        inside = [pace.lead, pace.gap, pace.least_room, pace.bytes]
    if tiled.form.tables[at]:
        return [*inside, 0, tiled.looked_up_bytes(at), False, True, boxes.setdefault(loading, len(boxes) + 1)]
    pace = loading.pace
    loaded = pace.bytes / tiled.form.dtypes[at].bytes * tiled.op.operands[at].value.dtype.bytes
    return [*inside, pace.least_room, loaded, pace.is_one_tile, False, boxes.setdefault(loading.boxes, len(boxes) + 1)]
