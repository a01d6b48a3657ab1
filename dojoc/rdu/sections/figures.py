"""A graph's ops and operands under every scheme, as arrays for the estimates. Most start with an axis of schemes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dojoc.ir.graph import Value
from dojoc.rdu.codegen.kernels import Catalog, Form, Tiled
from dojort.dtypes import Array
from dojort.rdu.code import Space
from dojort.rdu.floor import Floor

_PERIODS = 64
_HOPS = 20  # Between two kernels, on a floor that is large enough


class Edges(NamedTuple):
    """Each op's operands in turn, followed by one edge that stands for its result and reads nothing."""

    kind: Array
    source: Array  # The op that makes the value, or -1
    is_last_use: Array
    is_weight: Array
    earlier_reader: Array  # The op that read the value before, or -1,
    earlier_edge: Array  # and by which edge


class EdgeKinds(NamedTuple):
    lead: Array  # These five apply if the source is in the section; see `Pace`.
    gap: Array
    is_barrier: Array
    room: Array
    whole: Array
    load_room: Array  # The rest apply if it is not.
    load_refills: Array
    loaded: Array  # Bytes
    is_one_tile: Array
    is_table: Array
    boxes: Array  # Equal where one load could serve both


class Forms(NamedTuple):
    least: Array  # Seconds, on as many sites as help
    work: Array  # Sites x seconds, at best
    firings: Array
    scratch: Array
    stored: Array  # Bytes
    store_room: Array
    stores_one_tile: Array


class Figures:
    def __init__(self, catalog: Catalog, schemes: Sequence[Sequence[Tiled]]) -> None:
        self.catalog, self.schemes, floor = catalog, schemes, catalog.floor
        self.degrees = np.array([len(op.operands) + 1 for op in catalog.graph.ops])
        self.first_edges = self.degrees.cumsum() - self.degrees
        self.edges, self._values, kinds = _edges(catalog)
        boxes: dict[Hashable, int] = {}
        by_kind = [[_edge_kind(scheme, *kind, boxes) for kind in kinds] for scheme in schemes]
        self.kinds = EdgeKinds(*np.array(by_kind, float).transpose(2, 0, 1))
        self.forms = Forms(*np.array([list(map(_form, scheme)) for scheme in schemes], float).transpose(2, 0, 1))
        slowest = max(tiled.menu.seconds[0] for scheme in schemes for tiled in scheme)
        self.periods = np.geomspace(self.forms.least.min(), slowest * 1.01, _PERIODS)
        self.sites = np.array([list(map(self._sites_to_keep_up, scheme)) for scheme in schemes], np.int32)
        self.route = _route_seconds(floor)
        self.exchanges = np.array([_rounds(form) for form in catalog.forms]) * (floor.peer_latency + 2 * self.route)

    def prices(self, spaces: Mapping[Value, Space]) -> Array:
        """Per edge, the seconds for a byte that streams and for one that is looked up, and the memory's latency."""
        floor, old = self.catalog.floor, self.catalog.state_of
        on_chip = 1 / (floor.height * floor.machine.noc.bandwidth)
        price: dict[Space, tuple[float, float, float]] = {"pmu": (on_chip, on_chip, 0)}
        for space, memory in floor.machine.memories.items():
            each = 1 / floor.memory_rate(space)
            price[space] = (max(each, on_chip), max(each / memory.random_share, on_chip), memory.latency)
        return np.array([price[spaces.get(old.get(value, value), "ddr")] for value in self._values]).T

    def _sites_to_keep_up(self, tiled: Tiled) -> Array:
        """For each of the periods, and more than there are if no number does."""
        menu = tiled.menu
        return np.append(menu.sites, self.catalog.floor.sites + 1)[np.searchsorted(-menu.seconds, -self.periods)]


def _route_seconds(floor: Floor) -> float:
    """A usual route goes part of the way across the floor, and over that share of the edges between tiles."""
    machine, across = floor.machine, floor.width + floor.height - 2
    hops = min(_HOPS, across / 2)
    edges = (floor.width / machine.die.columns + floor.height / machine.die.rows - 2) * hops / max(across, 1)
    return hops * machine.noc.hop_cycles / machine.core.clock + edges * machine.die.edge_latency


def _rounds(form: Form) -> int:
    """Of exchange among the ranks: one gathers, and two sum."""
    return 0 if form.shard is None or not form.shares else 1 + (form.shard >= form.profile.op.rank)


def _edges(catalog: Catalog) -> tuple[Edges, list[Value], list[tuple[int, int, int]]]:
    """With each edge's value, and each kind as (the reader's form, the operand, the source's form)."""
    graph, form_of, weights = catalog.graph, catalog.form_of, catalog.weights
    kinds: dict[tuple[int, int, int], int] = {}
    edges, values = [], []
    earlier: dict[Value, tuple[int, int]] = {}
    for reader, op in enumerate(graph.ops):
        read = [operand.value for operand in op.operands]
        for at, value in enumerate(read):
            source = catalog.position.get(value, -1)
            kind = kinds.setdefault((form_of[reader], at, form_of[source] if source >= 0 else -1), len(kinds))
            is_last = catalog.last_reader[value] == reader and value not in read[at + 1 :]
            is_last_use = is_last and value not in graph.results
            edges.append((kind, source, is_last_use, value in weights, *earlier.get(value, (-1, 0))))
            earlier[value] = (reader, len(edges) - 1)
        edges.append((kinds.setdefault((form_of[reader], -1, -1), len(kinds)), -1, False, False, -1, 0))
        values += [*read, op.result]
    return Edges(*np.array(edges, int).T), values, list(kinds)


def _edge_kind(scheme: Sequence[Tiled], form: int, at: int, source: int, boxes: dict[Hashable, int]) -> list[float]:
    if at < 0:
        return [0.0] * len(EdgeKinds._fields)
    tiled = scheme[form]
    loading, inside = tiled.loadings[at], [0.0] * 5
    if source >= 0:
        pace = tiled.pace_from(scheme[source], at)
        inside = [pace.lead, pace.gap, pace.is_barrier, pace.least_room, pace.bytes]
    if tiled.form.tables[at]:
        return [*inside, 0, 0, tiled.looked_up_bytes(at), False, True, boxes.setdefault(loading, len(boxes) + 1)]
    pace = loading.pace
    loaded = pace.bytes / tiled.form.dtypes[at].bytes * tiled.op.operands[at].value.dtype.bytes
    room = [pace.least_room, pace.bytes / max(pace.least_room, 1)]
    return [*inside, *room, loaded, pace.is_one_tile, False, boxes.setdefault(loading.boxes, len(boxes) + 1)]


def _form(tiled: Tiled) -> list[float]:
    menu, storing = tiled.menu, tiled.storing
    times = [menu.seconds[-1], (menu.sites * menu.seconds).min()]
    return [*times, tiled.firings, tiled.scratch_bytes, storing.bytes, storing.least_room, storing.is_one_tile]
