"""States a graph's sharding as a problem, and reads a plan from the answer.

Each kind of op is a node whose options are a tiling and a home for its result. Each weight that it reads is a node too,
and so is the number of its results that are parked.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from dojoc.analysis.op_classes import Kind, makers_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.sharding.dram import DramBudget
from dojoc.mesh.sharding.layout import local_access, sharded_layout
from dojoc.mesh.sharding.offload import EXPOSED_SHARE, Visit
from dojoc.mesh.sharding.op_options import Menu, block_bytes
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.reshard_distance import Owners
from dojoc.plan.mesh import TRIPS, Home, OpPlan, Plan, Residence
from dojoc.search.problem import Picks, Problem, Table
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes
from dojort.mesh.split import Split, window

# Between none and all of a kind's tensors staying in SRAM lie steps of about this share of it, within these counts.
_STEP_SHARE, _FEWEST_STEPS, _MOST_STEPS = 0.03, 4, 32
# Tensors that together take less than this share of SRAM are not worth a decision each.
_SLIGHT_SHARE = 1 / 200


class Sharding:
    def __init__(
        self,
        graph: Graph,
        kinds: Mapping[Value, Kind],
        visits: Mapping[Value, Sequence[Visit]],
        leads: Mapping[Kind, Sequence[float]],
        rates: Rates,
        counts: Mapping[Kind, Array],
        pinned: Mapping[Kind, OpPlan],
    ) -> None:
        """A `pinned` kind has one tiling in `counts`, and each of its nodes gets one option."""
        self._graph, self._kinds, self._rates, self._pinned = graph, kinds, rates, pinned
        self._homes = {kind: decided.home for kind, decided in pinned.items()}
        self._visits, self.counts = visits, counts
        self._parkable = {kind: self._parkable_results(kind) for kind in counts}
        self._menus = {
            kind: Menu(kind, rates, each, leads[kind], bool(self._parkable[kind]), self._homes.get(kind))
            for kind, each in counts.items()
        }
        self._budget = DramBudget(graph, rates.machine, rates.shape)
        self._node = {kind: node for node, kind in enumerate(counts)}
        self._options = [len(menu.tiling) for menu in self._menus.values()]
        self._tables: list[Table] = []
        # The tables whose buffers a member holds while it runs; for an operand, by (operand, its producer's kind)
        self._running: dict[Kind, list[int]] = defaultdict(list)
        self._fetching: dict[tuple[Kind, int, Kind], int] = {}
        self._holding: dict[Kind, int] = {}
        self._residence: dict[tuple[Kind, int], tuple[int, list[int]]] = {}
        self._parking: dict[Kind, tuple[int, list[int], int]] = {}  # Its node, the counts on offer, and its table
        for menu in self._menus.values():
            self._add_op(menu)
            if self._parkable[menu.kind]:
                self._add_parking(menu)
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
        # What is pinned in SRAM is the allocator's to refuse.
        return picks, max(most, self.problem(most).usage(picks).max()) if self._pinned else most

    def plan(self, picks: Picks) -> Plan:
        ops = {}
        for kind, menu in self._menus.items():
            option = picks[self._node[kind]]
            node, counts, _ = self._parking.get(kind, (0, [], 0))
            # The first to be made wait longest, as in a stack.
            parked = set(self._parkable[kind][: counts[picks[node]] if counts else 0])
            for rank, op in enumerate(kind.members):
                home: Home = "dram" if menu.spilled[option] else "parked" if op.result in parked else "sram"
                weights = tuple(self._residence_of(kind, at, rank, picks) for at in range(len(op.operands)))
                tiling = menu.tilings[menu.tiling[option]]
                ops[op.result.name] = self._pinned.get(kind) or OpPlan(tiling, home, weights)
        return Plan(self._rates.shape, {op.result.name: ops[op.result.name] for op in self._graph.ops})

    def losses(self, picks: Picks) -> dict[Kind, float]:
        """The seconds by which each kind takes longer than its fastest tiling would, if it never waited."""
        kinds = list(self._menus)
        lost = {k: -k.runs * len(k.members) * float(menu.estimates.compute.min()) for k, menu in self._menus.items()}
        for table in self._tables:
            lost[kinds[table.nodes[-1]]] += float(table.seconds[table.entry(picks)])
        return lost

    def same_splits(self, picks: Picks, capacity: float) -> dict[Kind, Array]:
        """Per kind, the tilings that differ from the picked one only in loops, with one that fits `capacity`."""
        found = {}
        for kind, menu in self._menus.items():
            picked = menu.counts[menu.tiling[picks[self._node[kind]]]]
            kept = np.delete(menu.counts == picked, TRIPS, axis=1).all(axis=(1, 2))
            if menu.estimates.least_bytes[kept].min() > capacity:
                kept[menu.estimates.least_bytes.argmin()] = True
            found[kind] = menu.counts[kept]
        return found

    def _residence_of(self, kind: Kind, operand: int, rank: int, picks: Picks) -> Residence | None:
        if operand not in kind.weights:
            return None
        node, sharded = self._residence[kind, operand]
        if picks[node] >= len(sharded):
            return "resident" if picks[node] == len(sharded) else "replicated"
        # Those that are streamed are spread evenly, so that each has time to be prefetched.
        count, members = sharded[picks[node]], len(kind.members)
        return "sharded" if rank * count % members < count else "streamed"

    def _add(self, menu: Menu, nodes: tuple[int, ...], keys: tuple[Array, ...], *figures: Array | float) -> int:
        """`figures` are the seconds of one run, the passing bytes and the lasting bytes."""
        seconds, passing, lasting = np.broadcast_arrays(*figures)
        self._tables.append(Table(nodes, keys, seconds * menu.kind.runs, passing, lasting))
        return len(self._tables) - 1

    def _add_op(self, menu: Menu) -> None:
        kind, estimates, members = menu.kind, menu.estimates, len(menu.kind.members)
        seconds = estimates.compute[menu.tiling] + menu.by_home("store_seconds")
        work = menu.by_home("work_bytes")
        for operand in set(range(len(menu.op.operands))) - {*kind.weights, *(at for at, _ in kind.sources)}:
            stream = estimates.operands[operand]
            seconds = seconds + estimates.dram_seconds(stream)[menu.tiling]
            work = work + stream.buffer_bytes[menu.tiling]
        nodes, keys = (self._node[kind],), (np.arange(len(menu.tiling)),)
        lasting = (members - len(self._parkable[kind])) * menu.held * kind.copies
        self._running[kind].append(self._add(menu, nodes, keys, members * seconds, work, lasting))
        self._holding[kind] = self._add(menu, nodes, keys, 0.0, menu.held * (not kind.copies), 0.0)

    def _parkable_results(self, kind: Kind) -> list[Value]:
        results = [op.result for op in kind.members if op.result in self._visits]
        if kind in self._homes:
            return results if self._homes[kind] == "parked" else []
        machine, size = self._rates.machine, sum(result.bytes for result in results) * max(kind.copies, 1)
        return results if size >= _SLIGHT_SHARE * machine.cores * machine.core.sram else []

    def _steps(self, total_bytes: int) -> int:
        machine = self._rates.machine
        share = total_bytes / (machine.cores * machine.core.sram)
        return int(np.clip(np.ceil(share / _STEP_SHARE), _FEWEST_STEPS, _MOST_STEPS))

    def _add_parking(self, menu: Menu) -> None:
        """So many results are parked, and the rest stay in SRAM.

        The passing bytes are those of a result between its visits, or during them if the others always take memory.
        """
        kind, machine, results = menu.kind, self._rates.machine, self._parkable[menu.kind]
        steps = self._steps(len(results) * results[0].bytes * max(kind.copies, 1))
        counts = np.unique(np.linspace(0, len(results), steps + 1).round())[::-1, None]
        counts = counts[:1] if kind in self._pinned else counts
        held, keys = np.unique(menu.held, return_inverse=True)
        own_rate = min(self._rates.own_dram, self._rates.port) if machine.dram.is_local else self._rates.port
        transfer = np.maximum(held / own_rate, (held > 0) * results[0].bytes / machine.dram_rate)
        users = (self._kinds[self._graph.ops[visit.last].result] for visit in self._visits[results[0]])
        seconds = counts * EXPOSED_SHARE * transfer * sum(user.runs for user in users) / kind.runs
        staying = len(results) - counts
        passing = held * (counts > 0 if kind.copies else staying / len(results))
        nodes, options = (len(self._options), self._node[kind]), np.arange(len(counts))
        self._options.append(len(counts))
        table = self._add(menu, nodes, (options, keys), seconds, passing, staying * held * kind.copies)
        self._parking[kind] = (nodes[0], counts.ravel().astype(int).tolist(), table)

    def _add_edge(self, menu: Menu, operand: int, source: Menu) -> None:
        stream, access = menu.estimates.operands[operand], menu.op.operands[operand].access
        if self._rates.machine.dram.is_local:
            loaded = menu.estimates.fetch_seconds(operand, source.dram_owners, in_dram=True)
        else:
            loaded = np.tile(menu.estimates.dram_seconds(stream), (len(source.dram_layouts), 1))
        seconds = np.vstack([loaded, menu.estimates.fetch_seconds(operand, source.owners)])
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

    def _add_weight(self, menu: Menu, at: int) -> None:
        """So many members keep it sharded and the rest stream it; or all keep it whole, in SRAM or DRAM."""
        members, operand, stream = len(menu.kind.members), menu.op.operands[at], menu.estimates.operands[at]
        layouts = [sharded_layout(operand, split) for split in menu.splits]
        shard = np.array([block_bytes(layout.tile, operand.value.dtype) for layout in layouts])
        gathered = menu.estimates.fetch_seconds(at, Owners(layouts, operand.value.shape), paired=True)
        if is_local := self._rates.machine.dram.is_local:
            homes = Owners([self._budget.layout(operand, split) for split in menu.splits], operand.value.shape)
            streamed = menu.estimates.fetch_seconds(at, homes, paired=True, in_dram=True)
        else:
            streamed = menu.estimates.dram_seconds(stream)
        # Members that read a weight alike, as the steps of a recurrence do, keep one copy. So all keep it, or none.
        copies = len({op.operands[at] for op in menu.kind.members})
        is_slight = copies * shard.min() < _SLIGHT_SHARE * self._rates.machine.core.sram
        steps = 1 if is_slight or 2 * copies <= members else self._steps(copies * operand.value.bytes)
        counts = np.unique(np.linspace(0, members, steps + 1).round())[:, None]
        seconds, lasting = counts * gathered + (members - counts) * streamed, np.minimum(counts, copies) * shard
        passing = np.broadcast_to(stream.buffer_bytes, seconds.shape)
        if not operand.access.lookups:
            whole = [
                block_bytes(window(operand.access, split.block).shape, operand.value.dtype) for split in menu.splits
            ]
            seconds, passing = np.vstack([seconds, 0 * shard]), np.vstack([passing, 0 * shard])
            lasting = np.vstack([lasting, copies * np.array(whole)])
            if is_local:
                fits = np.array(whole) <= self._budget.allowance(operand.value)
                seconds = np.vstack([seconds, members * menu.estimates.replica_seconds(stream)])
                # Replicas that DRAM has no room for are ruled out by asking for more SRAM than there is.
                passing = np.vstack([passing, np.where(fits, stream.buffer_bytes, 2 * self._rates.machine.core.sram)])
                lasting = np.vstack([lasting, 0 * shard])
        if decided := self._pinned.get(menu.kind):
            rows = {"streamed": 0, "sharded": len(counts) - 1, "resident": len(counts), "replicated": -1}
            row = rows[decided.weights[at] or "streamed"]
            seconds, passing, lasting = seconds[[row]], passing[[row]], lasting[[row]]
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
        for op, changes in zip(graph.ops, self._holding_changes()):
            kind = self._kinds[op.result]
            alive.update(changes)
            alive = +alive
            sources = [
                (at, self._kinds[makers[o.value].result]) for at, o in enumerate(op.operands) if o.value in makers
            ]
            own = Counter([*self._running[kind], *(self._fetching[kind, at, source] for at, source in sources)])
            moments[tuple(sorted((alive + own).items()))] = None
        entries = np.array([(row, *item) for row, moment in enumerate(moments) for item in moment], int).reshape(-1, 3)
        shape = (len(moments), len(self._tables))
        return sparse.csc_array((entries[:, 2].astype(float), (entries[:, 0], entries[:, 1])), shape=shape)

    def _holding_changes(self) -> list[Counter[int]]:
        """Per op, by how many the results that each table holds change as it starts."""
        graph = self._graph
        position = {op.result: at for at, op in enumerate(graph.ops)}
        parkable = {value for results in self._parkable.values() for value in results}
        changes: list[Counter[int]] = [Counter() for _ in range(len(graph.ops) + 1)]
        for value, made in position.items():
            kind = self._kinds[value]
            last = max((position[reader.result] for reader in graph.consumers[value]), default=made)
            spans = [(self._holding[kind], made, last)]
            if value in parkable:
                waiting, visits = self._parking[kind][2], self._visits[value]
                spans = [(waiting if kind.copies else self._holding[kind], v.first, v.last) for v in visits]
                spans += [] if kind.copies else [(waiting, visits[0].last + 1, visits[1].first - 1)]
            for table, first, last in spans:
                changes[first][table] += 1
                changes[last + 1][table] -= 1
        return changes

    def _does_not_fit(self, menu: Menu) -> DoesNotFitError:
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
