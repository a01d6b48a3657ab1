"""States a graph's sharding as a problem, and reads a plan from the answer.

Each kind of op is a node whose options are a tiling and a home for its result. Each weight that it reads is a node too.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from dojoc.ir.graph import Graph, Value
from dojoc.plan.candidates import as_tiling
from dojoc.plan.cost import Estimates, Rates
from dojoc.plan.dram import DramBudget
from dojoc.plan.kinds import Kind, makers_of
from dojoc.plan.layout import local_access, result_layout, sharded_layout, split_of
from dojoc.plan.plan import OpPlan, Plan, Residence
from dojoc.plan.problem import Picks, Problem, Table
from dojort.dtypes import Array, DType
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes
from dojort.program.instructions import aligned
from dojort.program.split import Split, window

# A kind's members may keep a weight sharded in SRAM in this many steps between none of them and all.
_RESIDENCE_STEPS = 4


def _block_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return aligned(prod(shape) * dtype.bytes)


def _numbered(layouts: list[Split]) -> tuple[list[Split], Array]:
    """The distinct ones, and each layout's place among them."""
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
    return list(numbers), np.array([numbers[layout] for layout in layouts], int)


class _Menu:
    """The options of one kind: every tiling with its result in DRAM, and then those whose result can stay in SRAM."""

    def __init__(self, kind: Kind, rates: Rates, counts: Array) -> None:
        self.kind, self.op = kind, kind.profile.op
        self.estimates = estimates = Estimates(kind.profile, rates, counts)
        self.tilings = [as_tiling(row) for row in counts]
        self.splits = [split_of(kind.profile, tiling) for tiling in self.tilings]
        sram = rates.machine.core.sram
        homes = [result_layout(self.op.result.shape, split) for split in self.splits]
        held = np.array([_block_bytes(home.tile, self.op.result.dtype) for home in homes])
        spilled = np.flatnonzero(estimates.work_bytes(spilled=True) <= sram)
        staying = np.flatnonzero(
            (held * max(kind.copies, 1) + estimates.work_bytes(spilled=False) <= sram) & (not kind.is_output)
        )
        self.tiling = np.concatenate([spilled, staying])
        self.spilled = np.arange(len(self.tiling)) < len(spilled)
        self.held = held[self.tiling] * ~self.spilled
        # The result's homes are numbered through those in DRAM, and then those in SRAM.
        # Of a home in DRAM only the axes matter to the estimates, and at the edge not even those.
        whole = Split.whole(self.op.result.shape)
        in_dram = [replace(whole, axes=homes[at].axes) if rates.machine.dram.is_local else whole for at in spilled]
        self.dram_layouts, dram_numbers = _numbered(in_dram)
        self.layouts, numbers = _numbered([homes[at] for at in staying])
        self.layout = np.concatenate([dram_numbers, len(self.dram_layouts) + numbers])

    def by_home(self, figure: str) -> Array:
        """A method of the estimates, for each option."""
        spilled, staying = (getattr(self.estimates, figure)(spilled)[self.tiling] for spilled in (True, False))
        return np.where(self.spilled, spilled, staying)


class Sharding:
    def __init__(self, graph: Graph, kinds: Mapping[Value, Kind], rates: Rates, counts: Mapping[Kind, Array]) -> None:
        self._graph, self._kinds, self._rates = graph, kinds, rates
        self._menus = {kind: _Menu(kind, rates, each) for kind, each in counts.items()}
        self._budget = DramBudget(graph, rates.machine, rates.shape)
        self._node = {kind: node for node, kind in enumerate(counts)}
        self._options = [len(menu.tiling) for menu in self._menus.values()]
        self._tables: list[Table] = []
        # The tables whose buffers a member holds while it runs; for an operand, by (operand, its producer's kind)
        self._running: dict[Kind, list[int]] = defaultdict(list)
        self._fetching: dict[tuple[Kind, int, Kind], int] = {}
        self._holding: dict[Kind, int] = {}
        self._residence: dict[tuple[Kind, int], tuple[int, list[int]]] = {}
        for menu in self._menus.values():
            self._add_op(menu)
            for operand, source in menu.kind.sources:
                self._add_edge(menu, operand, self._menus[source])
            for operand in menu.kind.weights:
                self._add_weight(menu, operand)

    def problem(self, capacity: float) -> Problem:
        return Problem(tuple(self._options), tuple(self._tables), self._rows, capacity)

    def frugal(self) -> tuple[Picks, float]:
        """Everything in DRAM and each op in its smallest tiles, and the SRAM that takes. If this fails, all does."""
        picks, most = [0] * len(self._options), 0.0
        for node, menu in enumerate(self._menus.values()):
            needed = menu.estimates.least_bytes
            most = max(most, needed.min())
            if most > self._rates.machine.core.sram:
                raise self._does_not_fit(menu)
            picks[node] = int(np.where(menu.spilled, needed[menu.tiling], np.inf).argmin())
        return picks, most

    def plan(self, picks: Picks) -> Plan:
        ops = {}
        for kind, menu in self._menus.items():
            option = picks[self._node[kind]]
            for rank, op in enumerate(kind.members):
                weights = tuple(self._residence_of(kind, at, rank, picks) for at in range(len(op.operands)))
                tiling = menu.tilings[menu.tiling[option]]
                ops[op.result.name] = OpPlan(tiling, "dram" if menu.spilled[option] else "sram", weights)
        return Plan(self._rates.shape, {op.result.name: ops[op.result.name] for op in self._graph.ops})

    def _residence_of(self, kind: Kind, operand: int, rank: int, picks: Picks) -> Residence | None:
        if operand not in kind.weights:
            return None
        node, sharded = self._residence[kind, operand]
        if picks[node] >= len(sharded):
            return "resident" if picks[node] == len(sharded) else "replicated"
        # Those that are streamed are spread evenly, so that each has time to be prefetched.
        count, members = sharded[picks[node]], len(kind.members)
        return "sharded" if rank * count % members < count else "streamed"

    def _add(self, menu: _Menu, nodes: tuple[int, ...], keys: tuple[Array, ...], *figures: Array | float) -> int:
        """`figures` are the seconds of one run, the passing bytes and the lasting bytes."""
        seconds, passing, lasting = np.broadcast_arrays(*figures)
        self._tables.append(Table(nodes, keys, seconds * menu.kind.runs, passing, lasting))
        return len(self._tables) - 1

    def _add_op(self, menu: _Menu) -> None:
        kind, estimates, members = menu.kind, menu.estimates, len(menu.kind.members)
        seconds = estimates.compute[menu.tiling] + menu.by_home("store_seconds")
        work = menu.by_home("work_bytes")
        for operand in set(range(len(menu.op.operands))) - {*kind.weights, *(at for at, _ in kind.sources)}:
            stream = estimates.operands[operand]
            seconds = seconds + estimates.dram_seconds(stream)[menu.tiling]
            work = work + stream.buffer_bytes[menu.tiling]
        nodes, keys = (self._node[kind],), (np.arange(len(menu.tiling)),)
        self._running[kind].append(
            self._add(menu, nodes, keys, members * seconds, work, members * menu.held * kind.copies)
        )
        self._holding[kind] = self._add(menu, nodes, keys, 0.0, menu.held * (not kind.copies), 0.0)

    def _add_edge(self, menu: _Menu, operand: int, source: _Menu) -> None:
        stream, access = menu.estimates.operands[operand], menu.op.operands[operand].access
        if self._rates.machine.dram.is_local:
            loaded = menu.estimates.fetch_seconds(operand, source.dram_layouts, in_dram=True)
        else:
            loaded = np.tile(menu.estimates.dram_seconds(stream), (len(source.dram_layouts), 1))
        seconds = np.vstack([loaded, menu.estimates.fetch_seconds(operand, source.layouts)])
        moves = np.ones(seconds.shape, bool)
        by_grid: dict[object, list[tuple[int, Split]]] = defaultdict(list)
        for row, layout in enumerate(source.layouts, len(loaded)):
            by_grid[layout.grid].append((row, layout))
        for column, split in enumerate(menu.splits):
            for row, layout in by_grid[split.grid]:
                moves[row, column] = local_access(layout, split, access) is None
        seconds = seconds * moves * menu.kind.sources[operand, source.kind]
        buffers = stream.buffer_bytes * moves
        if source is menu:
            entries = (menu.layout, menu.tiling)
            keys: tuple[Array, ...] = (np.arange(len(menu.tiling)),)
            table = self._add(menu, (self._node[menu.kind],), keys, seconds[entries], buffers[entries], 0.0)
        else:
            nodes = (self._node[source.kind], self._node[menu.kind])
            table = self._add(menu, nodes, (source.layout, menu.tiling), seconds, buffers, 0.0)
        self._fetching[menu.kind, operand, source.kind] = table

    def _add_weight(self, menu: _Menu, at: int) -> None:
        """So many members keep it sharded and the rest stream it; or all keep it whole, in SRAM or DRAM."""
        members, operand, stream = len(menu.kind.members), menu.op.operands[at], menu.estimates.operands[at]
        layouts = [sharded_layout(operand, split) for split in menu.splits]
        shard = np.array([_block_bytes(layout.tile, operand.value.dtype) for layout in layouts])
        streamed, gathered = menu.estimates.dram_seconds(stream), menu.estimates.fetch_seconds(at, layouts, paired=True)
        if is_local := self._rates.machine.dram.is_local:
            homes = [self._budget.layout(operand, split) for split in menu.splits]
            streamed = menu.estimates.fetch_seconds(at, homes, paired=True, in_dram=True)
        is_slight = members * shard.min() < self._rates.machine.core.sram / 200
        counts = np.unique(np.linspace(0, members, 2 if is_slight else _RESIDENCE_STEPS + 1).round())[:, None]
        seconds, lasting = counts * gathered + (members - counts) * streamed, counts * shard
        passing = np.broadcast_to(stream.buffer_bytes, seconds.shape)
        if not operand.access.lookups:
            whole = [
                _block_bytes(window(operand.access, split.block).shape, operand.value.dtype) for split in menu.splits
            ]
            seconds, passing = np.vstack([seconds, 0 * shard]), np.vstack([passing, 0 * shard])
            lasting = np.vstack([lasting, members * np.array(whole)])
            if is_local:
                fits = np.array(whole) <= self._budget.allowance(operand.value)
                seconds = np.vstack([seconds, members * menu.estimates.replica_seconds(stream)])
                # Replicas that DRAM has no room for are ruled out by asking for more SRAM than there is.
                passing = np.vstack([passing, np.where(fits, stream.buffer_bytes, 2 * self._rates.machine.core.sram)])
                lasting = np.vstack([lasting, 0 * shard])
        node = len(self._options)
        self._options.append(len(seconds))
        self._residence[menu.kind, at] = (node, counts.ravel().astype(int).tolist())
        nodes, keys = (node, self._node[menu.kind]), (np.arange(len(seconds)), menu.tiling)
        self._running[menu.kind].append(self._add(menu, nodes, keys, seconds, passing, lasting))

    @cached_property
    def _rows(self) -> sparse.csc_array:
        """What is alive while each op runs. Equal moments are one row."""
        graph, makers = self._graph, makers_of(self._graph)
        alive: Counter[int] = Counter()
        moments: dict[tuple[tuple[int, int], ...], None] = {}
        for op in graph.ops:
            kind = self._kinds[op.result]
            alive[self._holding[kind]] += 1
            sources = [
                (at, self._kinds[makers[o.value].result]) for at, o in enumerate(op.operands) if o.value in makers
            ]
            own = Counter([*self._running[kind], *(self._fetching[kind, at, source] for at, source in sources)])
            moments[tuple(sorted((alive + own).items()))] = None
            for value in {op.result, *(operand.value for operand in op.operands)} & graph.producers.keys():
                if (graph.consumers[value] or [op])[-1] is op:
                    alive[self._holding[self._kinds[value]]] -= 1
            alive = +alive
        entries = np.array([(row, *item) for row, moment in enumerate(moments) for item in moment], int).reshape(-1, 3)
        shape = (len(moments), len(self._tables))
        return sparse.csc_array((entries[:, 2].astype(float), (entries[:, 0], entries[:, 1])), shape=shape)

    def _does_not_fit(self, menu: _Menu) -> DoesNotFitError:
        estimates, op = menu.estimates, menu.kind.members[0]
        best = int(estimates.least_bytes.argmin())
        needed, sram = estimates.least_bytes[best], self._rates.machine.core.sram
        values = [*(operand.value for operand in op.operands), op.result]
        shares = [stream.buffer_bytes[best] for stream in (*estimates.operands, estimates.result)]
        largest = sorted(zip(shares, values), key=lambda entry: -entry[0])[:3]
        listed = ", ".join(f"{v.name} {v.dtype}{list(v.shape)} ({format_bytes(share)} a core)" for share, v in largest)
        return DoesNotFitError(
            f"the model does not fit: the op {op.label!r} needs {format_bytes(needed)} of SRAM on a core even in "
            f"its smallest tiles, and core.sram is {format_bytes(sram)}: {format_bytes(needed - sram)} short. "
            f"Its largest tensors: {listed}. Raise it with --set core.sram={needed:.0f} or more."
        )
