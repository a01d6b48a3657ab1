"""A graph's ops with the ways to stream each. Equal ops share one entry, so depth adds little work."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import prod

import numpy as np

from dojoc.analysis.liveness import Liveness
from dojoc.analysis.op_classes import profiles_of, weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Operand
from dojoc.ir.update import BASE, updated_dim, work_done
from dojoc.rdu.axes import Axes, cuttable
from dojoc.rdu.codegen.scaling import Scaling, scaling_of
from dojoc.rdu.codegen.streams import Dependence
from dojoc.rdu.codegen.tilings import Tilings
from dojoc.rdu.prepare import Prepared
from dojoc.rdu.ranks import exchange_seconds
from dojoc.search import tuning
from dojort.dtypes import DType
from dojort.rdu import tiles
from dojort.rdu.code import Nest, Origins, block_of
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import Task, scratch_bytes

Corner = tuple[int, ...]  # Empty for a tensor's own


@dataclass(eq=False)
class Form:
    """All of an op but its names."""

    number: int  # Its place in a scheme
    profile: Profile
    axes: Axes
    shard: int | None
    shares: bool
    dtypes: tuple[DType, ...]  # Of the operands, in their buffers
    tables: tuple[bool, ...]  # The operands whose rows are looked up in memory, unless the section makes them
    is_made: tuple[bool, ...]  # By an op
    readers: int  # Of the first such op. Each gets a stream of its own.
    tilings: Tilings
    updated_dim: int | None = None  # Set if its result is some rows of its base
    tiled: dict[Nest, Tiled] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Loading:
    """How an operand comes from memory."""

    nest: Nest
    dependence: Dependence
    boxes: Hashable  # Equal for loads that bring the same tiles


class Tiled:
    """A form, with its tiles chosen."""

    def __init__(self, form: Form, nest: Nest, floor: Floor) -> None:
        self.form, self.nest, self._floor = form, nest, floor
        self.op = op = form.profile.op
        self.task = Task(
            op.body, tuple(each.access for each in op.operands), op.sizes, nest.tile, op.rank, op.result.dtype
        )
        self.firings, self.result = prod(nest.trips(floor.ranks)), tiles.result_nest(nest, self.op.rank)
        self.scratch_bytes = scratch_bytes(self.task)
        self._dependences: dict[tuple[Tiled, int], Dependence] = {}

    @cached_property
    def loadings(self) -> list[Loading]:
        found = []
        for operand, dtype in zip(self.op.operands, self.form.dtypes):
            nest = tiles.loading_nest(self.nest, operand.access, self._floor.ranks)
            boxes, first = tiles.loaded(nest, operand.access, operand.value.shape, self._floor.ranks)
            dependence = Dependence(
                tiles.needs_of_load(boxes, first, self.firings), dtype.bytes, boxes.count, self.firings
            )
            found.append(Loading(nest, dependence, (boxes.start.tobytes(), boxes.stop.tobytes(), first.tobytes())))
        return found

    @cached_property
    def storing(self) -> Dependence:
        elements = tiles.result_elements(self.result, self.form.shares, self._floor.ranks)
        return Dependence(tiles.Needs.in_turn(elements), self.op.result.dtype.bytes, self.firings, len(elements))

    def dependence_on(self, source: Tiled, at: int) -> Dependence:
        if (source, at) not in self._dependences:
            access, ranks = self.op.operands[at].access, self._floor.ranks
            needs = tiles.needs_of_result(source.result, source.form.shares, self.nest, access, ranks)
            self._dependences[source, at] = Dependence(
                needs, source.op.result.dtype.bytes, source.firings, self.firings
            )
        return self._dependences[source, at]

    def looked_up_bytes(self, at: int) -> int:
        block = block_of(self.nest.sizes, self.nest.shard, self._floor.ranks)
        return prod(block[factor] for factor in self.op.operand_factors[at]) * self.op.operands[at].value.dtype.bytes

    @cached_property
    def scaling(self) -> Scaling:
        floor, form, op = self._floor, self.form, self.op
        arriving = sum(
            self.looked_up_bytes(at) if form.tables[at] else each.dependence.bytes
            for at, each in enumerate(self.loadings)
            if form.is_made[at] or form.tables[at] or not each.dependence.is_one_tile
        )
        least = exchange_seconds(op, form.shard, floor) if form.shares and form.shard is not None else 0.0
        return scaling_of(
            self.task,
            cuttable(form.profile),
            self.firings,
            max(arriving, self.storing.bytes * form.readers),
            least,
            floor,
        )


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A run of ops without its names. A source of 0 or more is another op, and ~source is else a tensor."""

    forms: tuple[Form, ...]
    sources: tuple[tuple[int, ...], ...]
    stored: tuple[int | None, ...]  # The tensor that each result goes to
    kept: frozenset[int]  # The tensors that may stay in their buffers: the weights of a program's only section


@dataclass(frozen=True)
class Segment:
    """The ops from `start` to `stop`. An update is stored into its state's tensor."""

    start: int
    stop: int
    subgraph: Subgraph
    values: tuple[int, ...]  # Per tensor
    origins: Origins


class Catalog:
    """A form reads any one row of a tensor as the first, so the steps of a recurrence share theirs."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._ops, self.floor = prepared, prepared.graph.ops, prepared.floor
        self.ample_bytes = prepared.fusion.sram_bytes  # What one buffer may take to spare memory traffic
        self.liveness = live = Liveness(prepared.graph)
        self.is_weight, self._forms = live.among(weights_of(prepared.graph)), dict[Hashable, Form]()
        is_near = live.reader - live.read <= tuning.NEAR_READER
        self._readers = np.bincount(live.read[is_near & (live.read < live.ops)], minlength=live.ops).clip(1)
        changing = {value for each in prepared.graph.state for value in (each.value, each.update)}
        self.corners = [[() if o.value in changing else _corner(o) for o in op.operands] for op in self._ops]
        self.form_of = np.array([self._form(at, corners).number for at, corners in enumerate(self.corners)], int)
        self.forms, self._subgraph, self.segment = list(self._forms.values()), cache(Subgraph), cache(self._segment)

    def tiled(self, form: Form, nest: Nest) -> Tiled:
        return form.tiled.get(nest) or form.tiled.setdefault(nest, Tiled(form, nest, self.floor))

    def tilings(self, subgraph: Subgraph, scheme: Sequence[Tiled]) -> tuple[Tiled, ...]:
        like = ((form, scheme[form.number]) for form in subgraph.forms)
        return tuple(tiled if tiled.form is form else self.tiled(form, tiled.nest) for form, tiled in like)

    def schemes(self, room: int, is_fine: bool) -> list[list[Tiled]]:
        """Each gives every form a tiling, such that they stream well together: by rows, by columns, or in blocks.

        A fine search has more sizes of tile, and some that are rounded to the sides of a PCU's array.
        """
        pcu, dims, ops = self.floor.machine.pcu, self._prepared.sharding.dims, [form.profile.op for form in self.forms]
        read = (o.value for form, op in zip(self.forms, ops) for o, table in zip(op.operands, form.tables) if not table)
        values = (*read, *(op.result for op in ops))
        largest = max(prod(block_of(v.shape, dims.get(v), self.floor.ranks)) * v.dtype.bytes for v in values)
        # Smaller tiles than this would spend their time starting.
        for_speed = min(max(prod(op.sizes) for op in ops) / pcu.lanes / max(pcu.issue_cycles, 1), tuning.USEFUL_TILES)
        most = max(for_speed, tuning.USEFUL_TILES * largest / max(room, 1), 1)
        lists: list[tuple[str, Sequence[int], int]] = [
            ("rows", tuning.ROW_TILES, 1),
            ("columns", tuning.COLUMN_TILES, 1),
        ]
        if is_fine:
            lists += [(order, counts, 1) for order, counts in zip(("rows", "columns"), tuning.MORE_TILES)]
            lists += [("rows", tuning.ROUNDED_TILES, side) for side in (pcu.lanes, pcu.stages)]
        ways = [(order, count, side) for order, counts, side in lists for count in counts if count <= most]
        by_form = []
        for form in self.forms:
            nests = [form.tilings.streamed(getattr(form.axes, order), count, side) for order, count, side in ways]
            block, fits = form.tilings.blocked(room * tuning.USABLE_SHARE), form.tilings.may_fit(nests, room)
            by_form.append([*(nest if may else block for nest, may in zip(nests, fits)), block])
        return [list(map(self.tiled, self.forms, nests)) for nests in dict.fromkeys(zip(*by_form))]

    def _segment(self, start: int, stop: int) -> Segment:
        live, tensors = self.liveness, dict[tuple[int, Corner], int]()

        def tensor(value: int, corner: Corner = ()) -> int:
            return tensors.setdefault((int(live.place[value]), corner), len(tensors))

        forms, sources, stored = [], [], []
        for at in range(start, stop):
            read = [live.number[operand.value] for operand in self._ops[at].operands]
            # Only a load can count from a corner.
            corners = [() if start <= value < stop else corner for value, corner in zip(read, self.corners[at])]
            forms.append(self.forms[self.form_of[at]] if corners == self.corners[at] else self._form(at, corners))
            sources.append(tuple(v - start if start <= v < stop else ~tensor(v, c) for v, c in zip(read, corners)))
            stored.append(tensor(at) if live.is_result[at] or live.last_reader[at] >= stop else None)
        values, is_all = tuple(value for value, _ in tensors), stop - start == live.ops
        kept = frozenset(at for at, value in enumerate(values) if is_all and self.is_weight[value])
        origins = tuple((at, corner) for (_, corner), at in tensors.items() if corner)
        return Segment(start, stop, self._subgraph(tuple(forms), tuple(sources), tuple(stored), kept), values, origins)

    def _form(self, at: int, corners: Sequence[Corner]) -> Form:
        op, prepared = self._ops[at], self._prepared
        if any(corners):
            op = replace(op, operands=tuple(map(_counted_from, op.operands, corners)))
        shard, axes = prepared.sharding.factors.get(op.result), prepared.axes[op.result]
        shares = shard is not None and op.result not in prepared.sharding.dims
        is_made = tuple(operand.value in prepared.graph.producers for operand in op.operands)
        offsets = tuple(index.offset for operand in op.operands for index in operand.access.indexes)
        constants = tuple(repr(step.value) for step in op.body if step.fn == "const")
        key = (profiles_of(prepared.graph)[op.result], offsets, constants, is_made, axes, shard, shares)
        if key not in self._forms:
            dim, op = updated_dim(op), work_done(op)
            shard = None if shard == dim else shard  # Any row may be any rank's.
            loaded = {step.number: step.dtype for step in op.body if step.fn == "load"}
            dtypes = tuple(loaded.get(at, operand.value.dtype) for at, operand in enumerate(op.operands))
            tables = tuple(
                bool(o.access.lookups)
                and (o.value.size > prod(op.sizes[f] for f in factors) or o.value.bytes > self.ample_bytes)
                for o, factors in zip(op.operands, op.operand_factors)
            )
            tables = tables if dim is None else (*tables[:BASE], True)
            profile, sizes = Profile(op), [0 if is_table else dtype.bytes for dtype, is_table in zip(dtypes, tables)]
            number = len(self._forms) if corners == self.corners[at] else int(self.form_of[at])
            tilings, readers = Tilings(profile, sizes, shard, self.floor.ranks), int(self._readers[at])
            self._forms[key] = Form(
                number, profile, axes, shard, shares, dtypes, tables, is_made, readers, tilings, dim
            )
        return self._forms[key]


def _corner(operand: Operand) -> Corner:
    """Of the one row that it reads."""
    shape, access = operand.value.shape, operand.access
    rows = {
        i.dims[0]: i.offset
        for i in access.indexes
        if not i.terms and len(i.dims) == 1 and 0 < i.offset < i.length(shape)
    }
    return tuple(rows.get(dim, 0) for dim in range(len(shape))) if rows and not access.lookups else ()


def _counted_from(operand: Operand, corner: Corner) -> Operand:
    indexes = (replace(i, offset=0) if corner and i.dims and corner[i.dims[0]] else i for i in operand.access.indexes)
    return replace(operand, access=replace(operand.access, indexes=tuple(indexes)))
