"""A graph's ops and operands under every scheme, as arrays for the estimates. Most start with an axis of schemes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dojoc.analysis.repeats import numbered
from dojoc.rdu.codegen.kernels import Catalog, Form, Tiled
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.rdu.floor import Floor

_NO_ROOM = 2.0**60  # Bytes of a buffer that no section can hold: the result of an update in place does not stream.
_ROUTE_SHARES = (0.4, 0.7)  # Of the diagonal: the longest route between two patches, and that from one to a memory


class Prices(NamedTuple):
    """Per edge, of the memory in which its value lies."""

    streamed: Array  # Seconds a byte, as is the next
    looked_up: Array
    latency: Array
    space: Array


class Edges:
    """Each op's operands in turn, followed by one edge that stands for its result and reads nothing."""

    def __init__(self, catalog: Catalog) -> None:
        live, self._floor = catalog.liveness, catalog.floor
        self.degrees = np.bincount(live.reader, minlength=live.ops) + 1
        self.firsts, ops = self.degrees.cumsum() - self.degrees, np.repeat(np.arange(live.ops), self.degrees)
        at = np.arange(len(ops)) - self.firsts[ops]
        self.is_result, self._value = at == self.degrees[ops] - 1, ops.copy()
        self._value[~self.is_result], at[self.is_result] = live.read, -1
        self.source = np.where((self._value < live.ops) & ~self.is_result, self._value, -1)  # The op that makes it
        keys = np.c_[catalog.form_of[ops], at, np.append(catalog.form_of, -1)[self.source]]
        self.kinds, self.kind = np.unique(keys, axis=0, return_inverse=True)  # (reader's form, operand, source's form)
        self.is_weight, latest = catalog.is_weight[self._value], np.zeros(len(live.values), int)
        np.maximum.at(latest, self._value, np.arange(len(ops)))
        self.is_kept = live.is_result[self._value]  # Beyond the step
        self.is_last_use = (latest[self._value] == np.arange(len(ops))) & ~self.is_kept
        # The edge that read the same before, and its op or -1
        rows = numbered(zip(self._value.tolist(), (each for corners in catalog.corners for each in (*corners, None))))
        order, self.earlier = np.argsort(rows, kind="stable"), np.full(len(ops), -1)
        self.earlier[order[1:]] = np.where(np.diff(rows[order]) == 0, order[:-1], -1)
        self.earlier_reader = np.append(ops, -1)[self.earlier]
        # A random number for each operand of each form, for hashing runs of ops
        _, operand = np.unique(keys[:, :2], axis=0, return_inverse=True)
        self.salt = np.random.default_rng(0).integers(2**63, size=len(ops))[operand]
        # Rows of `EdgeKinds` and `Forms`, most of which the tables for all sizes of store share
        self.kind_row, self.form_row = cache(partial(_edge_kind, {})), cache(_form)

    def prices(self, spaces: Array) -> Prices:
        floor = self._floor
        on_chip = 1 / (floor.stages * floor.height * floor.machine.noc.bandwidth)
        prices = [(on_chip, on_chip, 0.0, 0)]
        for space, memory in floor.machine.memories.items():
            each = 1 / floor.memory_rate(space) / floor.stages
            prices.append((max(each, on_chip), max(each / memory.random_share, on_chip), memory.latency, len(prices)))
        return Prices(*np.array(prices)[spaces[self._value]].T)


class EdgeKinds(NamedTuple):
    lead: Array  # These seven apply if the source is in the section; see `Dependence`.
    tail: Array
    gap: Array
    is_barrier: Array
    room: Array
    whole: Array
    refills: Array
    load_room: Array  # The rest apply if it is not.
    load_refills: Array
    loaded: Array  # Bytes
    is_one_tile: Array
    is_table: Array  # Whether the kernel asks for it as it fires
    is_random: Array  # Whether it looks rows up
    boxes: Array  # Equal where one load could serve both


class Forms(NamedTuple):
    least: Array  # Seconds, on as many sites as help
    work: Array  # Sites x seconds, at best
    firings: Array
    scratch: Array
    stored: Array  # Bytes
    store_room: Array
    stores_one_tile: Array
    stores_rows: Array  # Whether it updates a tensor in place


class Costs:
    def __init__(self, catalog: Catalog, edges: Edges, schemes: Sequence[Sequence[Tiled]]) -> None:
        self.catalog, self.edges, self.schemes, floor = catalog, edges, schemes, catalog.floor
        kinds = edges.kinds.tolist()
        by_kind = [
            [edges.kind_row(own[form], at, own[source] if source >= 0 else None) for form, at, source in kinds]
            for own in schemes
        ]
        self.kinds = EdgeKinds(*np.array(by_kind, float).transpose(2, 0, 1))
        self.forms = Forms(
            *np.array([list(map(edges.form_row, scheme)) for scheme in schemes], float).transpose(2, 0, 1)
        )
        slowest = max(tiled.scaling.seconds[0] for scheme in schemes for tiled in scheme)
        self.periods = np.geomspace(self.forms.least.min(), slowest * 1.01, tuning.PERIODS)
        to_keep_up = cache(self._sites_to_keep_up)
        self.sites = np.array([list(map(to_keep_up, scheme)) for scheme in schemes], np.int32)
        self.route, self.memory_route = np.multiply(_ROUTE_SHARES, _diagonal_seconds(floor))
        self.exchanges = np.array([_rounds(form) for form in catalog.forms]) * (
            floor.peer_latency + 2 * self.memory_route
        )

    def _sites_to_keep_up(self, tiled: Tiled) -> Array:
        """For each of the periods, and more than there are if no number does."""
        scaling = tiled.scaling
        return np.append(scaling.sites, self.catalog.floor.sites + 1)[np.searchsorted(-scaling.seconds, -self.periods)]


def _diagonal_seconds(floor: Floor) -> float:
    """From corner to corner of a stage."""
    machine, hops = floor.machine, floor.stage_width + floor.height - 2
    edges = floor.stage_width / machine.die.columns + floor.height / machine.die.rows - 2
    return hops * machine.noc.hop_cycles / machine.core.clock + edges * machine.die.edge_latency


def _rounds(form: Form) -> int:
    """Of exchange among the ranks: one gathers, and two sum."""
    return 0 if form.shard is None or not form.shares else 1 + (form.shard >= form.profile.op.rank)


def _edge_kind(boxes: dict[Hashable, int], tiled: Tiled, at: int, source: Tiled | None) -> list[float]:
    if at < 0:
        return [0.0] * len(EdgeKinds._fields)
    loading, inside = tiled.loadings[at], [0.0] * 7
    if source and source.form.updated_dim is not None:
        inside = [1, 1, 1, True, _NO_ROOM, _NO_ROOM, 1]
    elif source:
        stream = tiled.dependence_on(source, at)
        inside = [stream.lead, stream.tail, stream.gap, stream.is_barrier]
        inside += [stream.least_room, stream.bytes, stream.refills]
    if tiled.form.tables[at]:
        is_random, size = tiled.op.operands[at].access.looks_up_rows, tiled.looked_up_bytes(at)
        return [*inside, 0, 0, size, False, True, is_random, boxes.setdefault(loading, len(boxes) + 1)]
    stream = loading.dependence
    loaded = stream.bytes / tiled.form.dtypes[at].bytes * tiled.op.operands[at].value.dtype.bytes
    room = [stream.least_room, stream.refills]
    return [*inside, *room, loaded, stream.is_one_tile, False, False, boxes.setdefault(loading.boxes, len(boxes) + 1)]


def _form(tiled: Tiled) -> list[float]:
    scaling, storing = tiled.scaling, tiled.storing
    times = [scaling.seconds[-1], (scaling.sites * scaling.seconds).min()]
    stores = [storing.bytes, storing.least_room, storing.is_one_tile, tiled.form.updated_dim is not None]
    return [*times, tiled.firings, tiled.scratch_bytes, *stores]
