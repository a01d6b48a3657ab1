"""The facts about a stage's op classes that costs follow from, as arrays, so that one NumPy call can price them all.

Factors are padded to one width with factors of size 1, and come first in every array. A *stream* is an operand of a
class or, after those, its result. Columns are picked by `take`: indexing would leave the factors next to each other in
memory, and reducing over them several times as slow.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.analysis.probes import POINTS, unit_points
from dojoc.ir.update import updated_dim
from dojoc.mesh.sharding.gathers import may_gather
from dojoc.plan.mesh import ROWS
from dojort.dtypes import Array
from dojort.machine.topology import expand_ranges

# Per class, an array of (tiling, row, factor)
Tilings = Mapping[OpClass, Array]
ByOperand = Sequence[Sequence[float]]  # Of each class


def masks(sets: Iterable[Iterable[int]], width: int) -> Array:
    """(factor, set)"""
    bits = np.array([sum(1 << factor for factor in set(each)) for each in sets], np.int64)
    return np.asarray(bits >> np.arange(width)[:, None] & 1, bool)


def product(table: Array, mask: Array) -> Array:
    """Over the factors in `mask`. In both, factors are the last axis but one."""
    wide = table if table.shape[-mask.ndim :] == mask.shape else np.broadcast_arrays(table, mask)[0]
    return np.asarray(wide.prod(axis=-2, where=mask))


class Terms:
    """Sums of the form `weight * product of some factors' lengths`, one sum for each owner."""

    def __init__(self, by_owner: Sequence[Iterable[tuple[Iterable[int], float]]], width: int) -> None:
        lists = [list(terms) for terms in by_owner]
        self.counts = np.array([len(terms) for terms in lists], np.int64)
        self.starts = self.counts.cumsum() - self.counts
        self.masks = masks((factors for factors, _ in chain(*lists)), width)
        self.weights = np.array([weight for _, weight in chain(*lists)], float)

    def of(self, owners: Array) -> tuple[Array, Array]:
        """Every term of these owners, and whose it is among them."""
        return expand_ranges(self.starts[owners], self.counts[owners])

    def total(self, owners: Array, tile: Array, unit: int = 1) -> Array:
        """Each owner's sum, with each term counted in whole `unit`s."""
        term, row = self.of(owners)
        points = product(tile.take(row, -1), self.masks.take(term, -1))
        return np.bincount(row, self.weights[term] * np.ceil(points / unit), len(owners)).astype(float)


class OpTable:
    def __init__(self, classes: Sequence[OpClass], leads: ByOperand | None = None) -> None:
        """`leads` is how long before its op an operand can be fetched."""
        self.classes, self.number = classes, {each: number for number, each in enumerate(classes)}
        self._profiles = profiles = [each.profile.executed for each in classes]
        ops = [profile.op for profile in profiles]
        self.width = width = max([1, *(len(op.sizes) for op in ops)])
        self.sizes = self._padded([op.sizes for op in ops], 1).astype(float)
        self.whole_sizes = self._padded([each.profile.op.sizes for each in classes], 1)  # Larger only for an update
        self.is_kept = masks((range(op.rank) for op in ops), width)
        self.is_loopable = masks((np.flatnonzero(each.loopable).tolist() for each in profiles), width)
        self.mesh_order, loop_order = (
            self._padded([(*getattr(each, order), *range(len(each.op.sizes), width)) for each in profiles], 0)
            for order in ("mesh_order", "loop_order")
        )
        self.mesh_place, self.loop_place = self.mesh_order.argsort(0), loop_order.argsort(0)
        self.is_update = np.array([each.profile.executed is not each.profile for each in classes], bool)
        self.result_bytes = np.array([op.result.dtype.bytes for op in ops], float)
        self.partial_bytes = np.array([each.partial_dtype.bytes for each in profiles], float)

        works = [each.work for each in profiles]
        self.vector = Terms([work.vector.items() for work in works], width)
        epilogues = [[t for t in w.vector.items() if max(t[0], default=0) < op.rank] for w, op in zip(works, ops)]
        self.epilogue = Terms(epilogues, width)
        self.loads = Terms([work.loads.items() for work in works], width)
        self.scratch = Terms([[(factors, 1) for factors in work.kept] for work in works], width)
        self.dots = Terms([[(dot.batch, dot.stored_bytes) for dot in work.matmuls] for work in works], width)
        dots = [dot for work in works for dot in work.matmuls]
        self.dot_types = [dot.dtype for dot in dots]
        self.dot_sides = np.array([masks((getattr(d, s) for d in dots), width) for s in ("rows", "columns", "depth")])

        self.streams = Terms([[(f, 0) for f in (*op.operand_factors, range(op.rank))] for op in ops], width)
        self.results = self.streams.starts + self.streams.counts - 1
        self._operands = [each for op in ops for each in (*op.operands, None)]
        self.owner = np.repeat(np.arange(len(ops)), self.streams.counts)
        values = [value for op in ops for value in (*(operand.value for operand in op.operands), op.result)]
        self.element_bytes = np.array([value.dtype.bytes for value in values], float)
        self.tensor_bytes = np.array([value.bytes for value in values], float)
        self.is_lookup = np.array([bool(each and each.access.lookups) for each in self._operands], bool)
        self.may_gather = np.array([bool(each and may_gather(each)) for each in self._operands], float)
        self.is_weight = self.marked((each, at) for each in classes for at in each.weights)
        self.leads = self.by_stream(leads) if leads else np.zeros(len(values))
        # Fetches that start together wait together, so each pays only a share of its latency.
        is_late = (self.leads == 0) & ~self.is_lookup & np.array([each is not None for each in self._operands], bool)
        self.latency_shares = 1 / np.where(is_late, np.bincount(self.owner, is_late)[self.owner], 1)
        self._add_windows()

    def _add_windows(self) -> None:
        """The indexes along which a window is other than the product of its new factors: halos and diagonals."""
        windows: list[list[tuple[list[int], float]]] = [[] for _ in self._operands]
        coefficients = []
        for own, operand in zip(windows, self._operands):
            seen: set[int] = set()
            for terms in (dict(index.terms) for index in operand.access.indexes) if operand else ():
                if len(terms) > 1 or seen.intersection(terms):
                    own.append(([factor for factor in terms if factor not in seen], 0))
                    coefficients.append([abs(terms.get(factor, 0)) for factor in range(self.width)])
                seen.update(terms)
        self.windows, self.window_steps = Terms(windows, self.width), self._padded(coefficients, 0)

    def _padded(self, rows: Sequence[Sequence[int]], filler: int) -> Array:
        padded = [(*row, *(filler,) * (self.width - len(row))) for row in rows]
        return np.array(padded, np.int64).reshape(-1, self.width).T.copy()

    @staticmethod
    def by_stream(figures: ByOperand) -> Array:
        """The operands' figures, with 0 for each result."""
        return np.array([figure for own in figures for figure in (*own, 0)], float)

    def stream(self, of: OpClass, operand: int) -> int:
        return int(self.streams.starts[self.number[of]]) + operand

    def marked(self, operands: Iterable[tuple[OpClass, int]]) -> Array:
        """Per stream, whether it is one of those."""
        marks = np.zeros(len(self.owner), bool)
        marks[[self.stream(*each) for each in operands]] = True
        return marks

    @cached_property
    def transposes(self) -> tuple[Terms, Terms, Terms]:
        """For the vector unit by class, and by dot with its right operand held in a systolic array, and its left."""
        found = [each.transposes for each in self._profiles]
        held = ([turned[side] for each in found for turned in each.matmuls] for side in (0, 1))
        return Terms([each.vector for each in found], self.width), *(Terms(each, self.width) for each in held)  # type: ignore[return-value]

    @cached_property
    def probes(self) -> ProbeTable:
        return ProbeTable(self)

    def flat(self, tilings: Tilings) -> tuple[Array, Array]:
        """The class of each tiling, and all their counts, padded."""
        owners = np.repeat([self.number[each] for each in tilings], [len(each) for each in tilings.values()])
        counts, start = np.ones((len(owners), ROWS, self.width), np.int64), 0
        for each in tilings.values():
            counts[start : (start := start + len(each)), :, : each.shape[2]] = each
        return owners.astype(np.int64), counts


class ProbeTable:
    """Each stream's probes. Dimensions are padded as factors are."""

    def __init__(self, table: OpTable) -> None:
        operands = [(op, at) for op in table.classes for at in range(len(op.profile.op.operands))]
        self.rank = max([table.width, *(len(op.profile.op.operands[at].value.shape) for op, at in operands)])
        streams = len(table.owner)
        self.factors, self.element = (np.zeros((streams, count, POINTS)) for count in (table.width, self.rank))
        self.major, self.covered = np.full((self.rank, streams), -1), np.ones((self.rank, streams))
        self.is_direct = np.zeros((self.rank, streams), bool)  # The dimensions of a row, after all that are looked up
        self.looked_up = np.zeros((table.width, streams), bool)  # The factors that pick a row
        for op, at in operands:
            stream, probes, operand = table.stream(op, at), op.profile.executed.probes[at], op.profile.op.operands[at]
            rank = len(probes.major)
            self.factors[stream, : len(probes.factors)], self.element[stream, :rank] = probes.factors, probes.element
            self.major[:rank, stream], self.covered[:rank, stream] = probes.major, probes.covered
            last = max((i.dims[-1] for i in operand.access.indexes if i.lookup is not None), default=-1)
            row = [index for index in operand.access.indexes if index.dims[0] > last]
            self.is_direct[[dim for index in row for dim in index.dims], stream] = True
            within = {factor for index in row for factor, _ in index.terms}
            self.looked_up[list(op.profile.op.operand_factors[at] - within), stream] = True
        # A result's dimensions are its op's first factors.
        results, own, points = table.results, slice(table.width), unit_points(table.width)
        self.factors[results] = np.floor(table.sizes.T[..., None] * points)
        self.element[results, own] = np.floor(table.whole_sizes.T[..., None] * points)
        self.major[own, results] = np.where(table.is_kept, np.arange(table.width)[:, None], -1)
        updated = [-1 if (dim := updated_dim(op.profile.op)) is None else dim for op in table.classes]
        self.looked_up[:, results] = picks_row = np.arange(table.width)[:, None] <= updated
        self.is_direct[own, results] = table.is_kept & ~picks_row
