"""A graph's ops with the ways to stream each. Equal ops share one entry, so depth adds little work."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from dojoc.analysis.op_classes import weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Op, Value
from dojoc.rdu.axes import Axes
from dojoc.rdu.codegen.scaling import Menu, menu_of
from dojoc.rdu.codegen.streams import Pace
from dojoc.rdu.codegen.tilings import Nests
from dojoc.rdu.ranks import Sharding, exchange_seconds
from dojort.dtypes import DType
from dojort.rdu import tiles
from dojort.rdu.code import Nest, block_of
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import Task, scratch_bytes

_ROW_COUNTS = (1, 4, 8, 16, 32, 64, 128, 256, *(4**power for power in range(5, 10)))
_COLUMN_COUNTS = (8, 64, 512, 4096)
_MORE_ROW_COUNTS, _MORE_COLUMN_COUNTS = (2, 12, 24, 48, 96), (16, 32, 128, 256)
_ROUNDED_COUNTS = (8, 16, 32, 64)
_TILES_FOR_SPEED = 256  # More than this only save memory.
_TILES_IN_ROOM = 128  # Of the largest tensor, at the finest. A long pipeline holds several in each of its buffers.
_BLOCKED_ROOM = 0.8


@dataclass(eq=False)
class Form:
    """All of an op but its names."""

    profile: Profile
    axes: Axes
    shard: int | None
    shares: bool
    dtypes: tuple[DType, ...]  # Of the operands, in their buffers
    tables: tuple[bool, ...]  # The operands whose rows are looked up in memory, unless the section makes them
    is_made: tuple[bool, ...]  # By an op
    nests: Nests
    tilings: dict[Nest, Tiled] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Loading:
    """How an operand comes from memory."""

    nest: Nest
    pace: Pace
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
        self._paces: dict[tuple[Tiled, int], Pace] = {}

    @cached_property
    def loadings(self) -> list[Loading]:
        found = []
        for operand, dtype in zip(self.op.operands, self.form.dtypes):
            nest = tiles.loading_nest(self.nest, operand.access, self._floor.ranks)
            boxes, first = tiles.loaded(nest, operand.access, operand.value.shape, self._floor.ranks)
            pace = Pace(tiles.needs_of_load(boxes, first, self.firings), dtype.bytes, boxes.count, self.firings)
            found.append(
                Loading(nest, pace, (dtype, hash((boxes.start.tobytes(), boxes.stop.tobytes(), first.tobytes()))))
            )
        return found

    @cached_property
    def storing(self) -> Pace:
        elements = tiles.result_elements(self.result, self.form.shares, self._floor.ranks)
        return Pace(tiles.Needs.in_turn(elements), self.op.result.dtype.bytes, self.firings, len(elements))

    def pace_from(self, source: Tiled, at: int) -> Pace:
        if (source, at) not in self._paces:
            access, ranks = self.op.operands[at].access, self._floor.ranks
            needs = tiles.needs_of_result(source.result, source.form.shares, self.nest, access, ranks)
            self._paces[source, at] = Pace(needs, source.op.result.dtype.bytes, source.firings, self.firings)
        return self._paces[source, at]

    def looked_up_bytes(self, at: int) -> int:
        block = block_of(self.nest.sizes, self.nest.shard, self._floor.ranks)
        return prod(block[factor] for factor in self.op.operand_factors[at]) * self.op.operands[at].value.dtype.bytes

    @cached_property
    def menu(self) -> Menu:
        floor, form, op = self._floor, self.form, self.op
        arriving = sum(
            self.looked_up_bytes(at) if form.tables[at] else each.pace.bytes
            for at, each in enumerate(self.loadings)
            if form.is_made[at] or form.tables[at] or not each.pace.is_one_tile
        )
        least = exchange_seconds(op, form.shard, floor) if form.shares and form.shard is not None else 0.0
        return menu_of(
            self.task, form.profile.splittable, self.firings, max(arriving, self.storing.bytes), least, floor
        )


class Catalog:
    """`ample_bytes` is what one buffer may take to spare memory traffic."""

    def __init__(
        self, graph: Graph, axes: Mapping[Value, Axes], sharding: Sharding, floor: Floor, ample_bytes: int
    ) -> None:
        self.graph, self.sharding, self.floor, self.ample_bytes = graph, sharding, floor, ample_bytes
        numbers: dict[Hashable, int] = {}
        self.forms: list[Form] = []
        numbered = []
        for op in graph.ops:
            shard = sharding.factors.get(op.result)
            shares = shard is not None and op.result not in sharding.dims
            operands = tuple((o.value.shape, o.value.dtype, o.access, o.value in graph.producers) for o in op.operands)
            key = (op.sizes, op.rank, op.result.dtype, operands, repr(op.body), axes[op.result], shard, shares)
            if numbers.setdefault(key, len(numbers)) == len(self.forms):
                self.forms.append(self._form(op, axes[op.result], shard, shares))
            numbered.append(numbers[key])
        self.form_of = np.array(numbered, int)  # Per op
        self.position = {op.result: at for at, op in enumerate(graph.ops)}
        self.weights = weights_of(graph)
        self.state_of = {state.update: state.value for state in graph.state}
        self.last_reader = {value: self.position[ops[-1].result] for value, ops in graph.consumers.items() if ops}

    def tiled(self, form: Form, nest: Nest) -> Tiled:
        return form.tilings.get(nest) or form.tilings.setdefault(nest, Tiled(form, nest, self.floor))

    def bytes_on_a_rank(self, value: Value) -> int:
        return prod(block_of(value.shape, self.sharding.dims.get(value), self.floor.ranks)) * value.dtype.bytes

    def schemes(self, room: int, is_wide: bool = False) -> list[list[Tiled]]:
        """Each gives every form a tiling, such that they stream well together: by rows, by columns, or in blocks.

        A wide search has more sizes of tile, and some that are rounded to the sides of a PCU's array.
        """
        machine = self.floor.machine
        ops = [form.profile.op for form in self.forms]
        read = (o.value for form in self.forms for o, table in zip(form.profile.op.operands, form.tables) if not table)
        largest = max(self.bytes_on_a_rank(value) for value in (*read, *(op.result for op in ops))) / max(room, 1)
        points = max(prod(op.sizes) for op in ops)
        # Smaller tiles than this would spend their time starting.
        for_speed = min(points / machine.pcu.lanes / max(machine.pcu.issue_cycles, 1), _TILES_FOR_SPEED)
        most = max(for_speed, _TILES_IN_ROOM * largest)
        menus: list[tuple[str, Sequence[int], int]] = [("rows", _ROW_COUNTS, 1), ("columns", _COLUMN_COUNTS, 1)]
        if is_wide:
            menus += [("rows", _MORE_ROW_COUNTS, 1), ("columns", _MORE_COLUMN_COUNTS, 1)]
            menus += [("rows", _ROUNDED_COUNTS, side) for side in (machine.pcu.lanes, machine.pcu.stages)]
        ways = [(order, count, side) for order, counts, side in menus for count in counts if count <= max(most, 1)]
        by_form = []
        for form in self.forms:
            nests = [form.nests.streamed(getattr(form.axes, order), count, side) for order, count, side in ways]
            block = form.nests.blocked(room * _BLOCKED_ROOM)
            by_form.append(
                [*(nest if may else block for nest, may in zip(nests, form.nests.may_fit(nests, room))), block]
            )
        return [list(map(self.tiled, self.forms, nests)) for nests in dict.fromkeys(zip(*by_form))]

    def _form(self, op: Op, axes: Axes, shard: int | None, shares: bool) -> Form:
        loaded = {step.number: step.dtype for step in op.body if step.fn == "load"}
        dtypes = tuple(loaded.get(at, operand.value.dtype) for at, operand in enumerate(op.operands))
        tables = tuple(
            bool(o.access.lookups)
            and (o.value.size > prod(op.sizes[f] for f in factors) or o.value.bytes > self.ample_bytes)
            for o, factors in zip(op.operands, op.operand_factors)
        )
        is_made = tuple(operand.value in self.graph.producers for operand in op.operands)
        profile, sizes = Profile(op), [0 if is_table else dtype.bytes for dtype, is_table in zip(dtypes, tables)]
        nests = Nests(profile, sizes, shard, self.floor.ranks)
        return Form(profile, axes, shard, shares, dtypes, tables, is_made, nests)
