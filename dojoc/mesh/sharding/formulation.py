"""States a stage's sharding as a choice problem, and reads a plan from the answer.

Each op class is a node whose options are a tiling and a home for its result. Each weight that it reads is a node too,
and so is the number of its results that are offloaded.
"""

from __future__ import annotations

from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from dojoc.analysis.kernels import launching
from dojoc.analysis.op_classes import OpClass
from dojoc.ir.update import BASE
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import is_in_place, sharded_layout, window_bytes
from dojoc.mesh.sharding.op_options import OpOptions, block_bytes
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.plan.mesh import TRIPS, Home, OpPlan, Plan, Residence
from dojoc.search import tuning
from dojoc.search.problem import Picks, Problem, Table
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes


class Formulation:
    def __init__(self, facts: StageFacts, tilings: Tilings, gather_shares: Array | None = None) -> None:
        """A pinned class has one tiling, and each of its nodes gets one option."""
        self._facts, self._machine, self._offloadable = facts, facts.machine, facts.liveness.offloadable
        self._estimates = estimates = Estimates.of(
            facts.table, facts.rates, tilings, with_leads=True, gather_shares=gather_shares
        )
        self._node, self._at = facts.table.number, estimates.ranges
        self.described = (
            f"{len(estimates.owners):,} tilings proposed for {len(tilings):,} distinct op{'s' * (len(tilings) != 1)}"
        )
        self._work = np.array([estimates.work_bytes(spilled) for spilled in (False, True)])
        homes = {each: decided.home for each, decided in facts.pinned.items()}
        self._ops = {
            c: OpOptions(c, facts.machine, tilings[c], self._work[:, at], bool(self._offloadable[c]), homes.get(c))
            for c, at in self._at.items()
        }
        for each, at in self._at.items():
            if each not in homes and estimates.least_bytes[at].min() > facts.machine.core.sram:
                raise self._does_not_fit(each)
        self._launching = launching(facts.graph, facts.machine.core)
        self._options = [len(options.tiling) for options in self._ops.values()]
        self._tables: list[Table] = []
        self._alive: list[Array] = []  # Per table: how many of its passing buffers are alive in each row
        self._own = facts.liveness.running.T
        self._residence: dict[tuple[OpClass, int], tuple[int, list[int]]] = {}  # Its node, and the counts on offer
        self._offloading: dict[OpClass, tuple[int, list[int]]] = {}
        for each in self._ops:
            self._add_op(each)
        self._add_edges()
        self._add_weights()
        rows = sparse.csc_array(np.array(self._alive).T)
        self.problem = Problem(tuple(self._options), tuple(self._tables), rows, facts.machine.core.sram)

    @cached_property
    def frugal(self) -> tuple[Picks, float]:
        """Everything in DRAM and each op in its smallest tiles, and the SRAM that takes. If this fails, all does."""
        picks = [0] * len(self._options)
        for node, (each, options) in enumerate(self._ops.items()):
            needed = self._estimates.least_bytes[self._at[each]][options.tiling]
            picks[node] = int(np.where(options.spilled, needed, np.inf).argmin())
        return picks, float(self.problem.usage(picks).max())

    def decisions(self, picks: Picks) -> dict[OpClass, OpPlan]:
        """What was decided for each class's last member."""
        return {each: self._decided(each, len(each.members) - 1, picks) for each in self._ops}

    def plan(self, picks: Picks) -> Plan:
        ops, shared = {}, dict[OpPlan, OpPlan]()
        for each in self._ops:
            first, last = (self._decided(each, rank, picks) for rank in (0, len(each.members) - 1))
            for rank, op in enumerate(each.members):
                decided = first if first == last and each not in self._offloading else self._decided(each, rank, picks)
                ops[op.result.name] = shared.setdefault(decided, decided)
        return Plan(self._facts.rates.shape, {op.result.name: ops[op.result.name] for op in self._facts.graph.ops})

    def seconds(self, picks: Picks) -> dict[OpClass, float]:
        """What each class takes, with the transfers that it waits for."""
        flat = self.problem.flat
        found = np.bincount([table.nodes[-1] for table in self._tables], flat.seconds[flat.entries(picks)])
        return dict(zip(self._ops, found.tolist()))

    def losses(self, picks: Picks) -> dict[OpClass, float]:
        """The seconds by which each class takes longer than its fastest tiling would, if it never waited."""
        compute, spent = self._estimates.compute, self.seconds(picks)
        return {c: spent[c] - c.runs * len(c.members) * float(compute[at].min()) for c, at in self._at.items()}

    def same_splits(self, picks: Picks, capacity: float) -> dict[OpClass, Array]:
        """Per class, the tilings that differ from the picked one only in loops, with one that fits `capacity`."""
        found = {}
        for (each, options), pick in zip(self._ops.items(), picks):
            kept = np.delete(options.counts == options.counts[options.tiling[pick]], TRIPS, axis=1).all(axis=(1, 2))
            least = self._estimates.least_bytes[self._at[each]]
            kept[least.argmin()] |= least[kept].min() > capacity
            found[each] = options.counts[kept]
        return found

    def _decided(self, of: OpClass, rank: int, picks: Picks) -> OpPlan:
        """The first members keep their weights in SRAM and offload their results, so that runs of layers are alike."""
        if of in self._facts.pinned:
            return self._facts.pinned[of]
        options, pick = self._ops[of], picks[self._node[of]]
        home: Home = "dram" if options.spilled[pick] else "sram"
        if home == "sram" and of in self._offloading:
            node, counts = self._offloading[of]
            # The first to be made wait longest, as in a stack.
            home = "parked" if of.members[rank].result in self._offloadable[of][: counts[picks[node]]] else home
        weights: list[Residence | None] = [None] * len(of.profile.op.operands)
        for at in of.weights:
            node, sharded = self._residence[of, at]
            if picks[node] >= len(sharded):
                weights[at] = "resident" if picks[node] == len(sharded) else "replicated"
            else:
                weights[at] = "sharded" if rank < sharded[picks[node]] else "streamed"
        return OpPlan(options.tilings[options.tiling[pick]], home, tuple(weights))

    def _add(
        self, of: OpClass, nodes: tuple[int, ...], keys: tuple[Array, ...], alive: Array, *figures: Array | float
    ) -> None:
        """`figures` are the seconds of one run, the passing bytes and the lasting bytes."""
        zeros = np.zeros(np.broadcast(*figures).shape)
        seconds, passing, lasting = (figure + zeros for figure in figures)
        self._tables.append(Table(nodes, keys, seconds * of.runs, passing, lasting))
        self._alive.append(alive)

    def _new_node(self, options: int) -> tuple[int, Array]:
        self._options.append(options)
        return len(self._options) - 1, np.arange(options)

    def _add_op(self, of: OpClass) -> None:
        estimates, options, at, node = self._estimates, self._ops[of], self._at[of], self._node[of]
        results, members = estimates.flows.results[at], len(of.members)
        launches, core = sum(op.result in self._launching for op in of.members) / members, self._machine.core
        seconds, work = estimates.compute[at] + launches * core.kernel_cycles / core.clock, self._work[:, at]
        for operand in set(range(len(of.profile.op.operands))) - {*of.weights, *(number for number, _ in of.sources)}:
            flows = estimates.flows_of(of, operand)
            seconds, work = seconds + estimates.dram_seconds[flows], work + estimates.flows.buffer_bytes[flows]
        seconds = options.by_home(
            seconds + estimates.typical_seconds[results], seconds + estimates.dram_seconds[results]
        )
        keys, lasting = (np.arange(len(seconds)),), (members - len(self._offloadable[of])) * options.held * of.copies
        self._add(of, (node,), keys, self._own[node], members * seconds, options.by_home(*work), lasting)
        if not of.copies:
            self._add(of, (node,), keys, self._facts.liveness.in_use[:, node], 0.0, options.held, 0.0)
        if self._offloadable[of]:
            self._add_offloading(of)

    def _counts(self, members: int, total_bytes: int) -> Array:
        """The numbers of members, from none to all, among which to choose."""
        steps = total_bytes / (self._machine.cores * self._machine.core.sram) / tuning.RESIDENCE_STEP
        return _spaced(members, min(max(int(np.ceil(steps)), 4), 32))

    def _add_offloading(self, of: OpClass) -> None:
        """So many results are offloaded, and the rest stay in SRAM."""
        facts, machine, results, node = self._facts, self._machine, self._offloadable[of], self._node[of]
        counts = self._counts(len(results), len(results) * results[0].bytes * max(of.copies, 1))[::-1]
        counts = counts[:1] if of in facts.pinned else counts
        held, keys = np.unique(self._ops[of].held, return_inverse=True)
        own_rate = min(facts.rates.own_dram, facts.rates.port) if machine.dram.is_local else facts.rates.port
        transfer = np.maximum(held / own_rate, (held > 0) * results[0].bytes / machine.dram_rate)
        users = (facts.class_of[facts.graph.ops[visit.last].result] for visit in facts.liveness.visits[results[0]])
        seconds = counts * tuning.OFFLOAD_SHOWING * transfer * sum(user.runs for user in users) / of.runs
        staying, waiting = len(results) - counts, facts.liveness.waiting[:, node]
        # Of as many as wait at once, all may be among those that stay.
        passing = held * (counts > 0 if of.copies else np.minimum(staying / max(waiting.max(), 1), 1))
        own, options = self._new_node(len(counts))
        self._add(of, (own, node), (options, keys), waiting, seconds, passing, staying * held * of.copies)
        self._offloading[of] = (own, counts.ravel().astype(int).tolist())

    def _add_edges(self) -> None:
        estimates, is_local = self._estimates, self._machine.dram.is_local
        edges = [(each, at, source) for each in self._ops for at, source in each.sources]
        in_dram = {source: options.dram_layouts * is_local for source, options in self._ops.items()}
        homes = {source: in_dram[source] + options.layouts for source, options in self._ops.items()}
        fetches = iter(
            estimates.crossed_seconds([(c, at, homes[s], len(in_dram[s])) for c, at, s in edges if homes[s]])
        )
        for each, at, source in edges:
            reader, maker, flows = self._ops[each], self._ops[source], estimates.flows_of(each, at)
            seconds = np.tile(estimates.dram_seconds[flows], (len(maker.dram_layouts) + len(maker.layouts), 1))
            moves, access = np.ones(seconds.shape, bool), each.profile.op.operands[at].access
            if homes[source]:
                seconds[-len(homes[source]) :], travels = next(fetches)
                for row, column in np.argwhere(~travels[len(in_dram[source]) :]).tolist():
                    in_place = is_in_place(maker.layouts[row], reader.splits[column].unlooped, access)
                    moves[len(maker.dram_layouts) + row, column] = not in_place
            moves &= not (at == BASE and each.profile.executed is not each.profile)  # An update leaves it unread.
            seconds, buffers = seconds * moves * each.sources[at, source], estimates.flows.buffer_bytes[flows] * moves
            # Members may read an operand from different classes, but each from only one.
            node, share = self._node[each], 1 / sum(number == at for number, _ in each.sources)
            if source is each:
                keys, own = (np.arange(len(reader.tiling)),), (reader.layout, reader.tiling)
                self._add(each, (node,), keys, share * self._own[node], seconds[own], buffers[own], 0.0)
            else:
                ends, pair = (self._node[source], node), (maker.layout, reader.tiling)
                self._add(each, ends, pair, share * self._own[node], seconds, buffers, 0.0)

    def _add_weights(self) -> None:
        estimates, weights = self._estimates, [(each, at) for each in self._ops for at in each.weights]
        if not weights:
            return
        reads = [(each.profile.op.operands[at], split) for each, at in weights for split in self._ops[each].splits]
        flows, which = np.concatenate([estimates.flows_of(*each) for each in weights]), np.arange(len(reads))
        layouts = [sharded_layout(*read) for read in reads]
        shard = [block_bytes(layout.tile, operand.value.dtype) for layout, (operand, _) in zip(layouts, reads)]
        streamed = estimates.dram_seconds[flows]
        if self._machine.dram.is_local:
            streamed = estimates.paired_seconds(flows, [self._facts.dram.layout(*r) for r in reads], which, True)
        gathered, whole = estimates.paired_seconds(flows, layouts, which, False), [window_bytes(*r) for r in reads]
        figures, start = np.array([gathered, streamed, shard, whole]), 0
        for each, at in weights:
            self._add_weight(each, at, *figures[:, start : (start := start + len(self._ops[each].splits))])

    def _add_weight(self, of: OpClass, at: int, gathered: Array, streamed: Array, shard: Array, whole: Array) -> None:
        """So many members keep it sharded and the rest stream it; or all keep it whole, in SRAM or DRAM."""
        members, operand, sram = len(of.members), of.profile.op.operands[at], self._machine.core.sram
        flows = self._estimates.flows_of(of, at)
        buffer, nothing = self._estimates.flows.buffer_bytes[flows], 0 * shard
        # Members that read a weight alike, as the steps of a recurrence do, keep one copy. So all keep it, or none.
        copies = len({(op.operands[at].value.name, op.operands[at].access) for op in of.members})
        is_one_step = copies * shard.min() < tuning.SLIGHT / 2 * sram or 2 * copies <= members
        counts = _spaced(members, 1) if is_one_step else self._counts(members, copies * operand.value.bytes)
        counts = counts[:1] if self._machine.core.runs_kernels else counts
        numbers = counts.ravel().astype(int).tolist()
        rows = [(n * gathered + (members - n) * streamed, buffer, min(n, copies) * shard) for n in numbers]
        if not operand.access.lookups:
            # What is ruled out asks for more SRAM than there is.
            rows.append((nothing, nothing + 2 * sram * self._machine.core.runs_kernels, copies * whole))
            if self._machine.dram.is_local:
                passing = np.where(whole <= self._facts.dram.allowance(operand.value.bytes), buffer, 2 * sram)
                rows.append((members * self._estimates.replica_seconds[flows], passing, nothing))
        if decided := self._facts.pinned.get(of):
            places = {"streamed": 0, "sharded": len(counts) - 1, "resident": len(counts), "replicated": -1}
            rows = [rows[places[decided.weights[at] or "streamed"]]]
        node, options = self._new_node(len(rows))
        self._residence[of, at] = (node, numbers)
        ends, keys = (node, self._node[of]), (options, self._ops[of].tiling)
        self._add(of, ends, keys, self._own[self._node[of]], *np.array(rows).swapaxes(0, 1))

    def _does_not_fit(self, of: OpClass) -> DoesNotFitError:
        estimates, op, sram = self._estimates, of.members[0], self._machine.core.sram
        best = self._at[of].start + int(estimates.least_bytes[self._at[of]].argmin())
        needed, values = estimates.least_bytes[best], [*(operand.value for operand in op.operands), op.result]
        shares = estimates.flows.buffer_bytes[estimates.flows.firsts[best] :]
        largest = sorted(zip(shares, values), key=lambda entry: -entry[0])[:3]
        listed = ", ".join(f"{v.name} {v.dtype}{list(v.shape)} ({format_bytes(share)} a core)" for share, v in largest)
        return DoesNotFitError(
            f"the model does not fit: the op {op.label!r} needs {format_bytes(needed)} of SRAM on a core even in "
            f"its smallest tiles, and core.sram is {format_bytes(sram)}: {format_bytes(needed - sram)} short. "
            f"Its largest tensors: {listed}. Raise it with --set core.sram={needed:.0f} or more."
        )


@lru_cache(maxsize=1024)
def _spaced(members: int, steps: int) -> Array:
    return np.unique(np.linspace(0, members, steps + 1).round())[:, None]
