"""What every step of a stage's search starts from: its op classes, its mesh, and what each class may cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import mode

import numpy as np

from dojoc.analysis.experts import derived_weights, expert_matmuls
from dojoc.analysis.op_classes import OpClass, classes_of
from dojoc.analysis.roofline import Roofline, leads_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.dram import DramBudget
from dojoc.mesh.sharding.gathers import gather_shares
from dojoc.mesh.sharding.layout import split_of
from dojoc.mesh.sharding.liveness import Liveness
from dojoc.mesh.sharding.op_table import OpTable
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.tilings import promising_splits
from dojoc.plan.mesh import OpPlan
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.machine.model import Machine

Allowed = Mapping[OpClass, tuple[bool, ...]]


class StageFacts:
    def __init__(
        self,
        graph: Graph,
        runs: Mapping[int, int],
        machine: Machine,
        pinned: Mapping[Value, OpPlan] | None = None,
        mesh: tuple[int, int] | None = None,
        is_training: bool = False,
    ) -> None:
        """`runs` is by section. The `pinned` ops keep exactly their decisions, which are for `mesh`."""
        self.graph, self.machine, self._mesh, self._is_training = graph, machine, mesh, is_training
        self.class_of = classes_of(graph, runs, pinned)
        self.classes = list(dict.fromkeys(self.class_of.values()))
        self.pinned = {self.class_of[value]: decided for value, decided in (pinned or {}).items()}
        leads = leads_of(graph, machine)
        self._typical = [each.members[len(each.members) // 2] for each in self.classes]
        self.table = OpTable(self.classes, [leads[op.result] for op in self._typical])
        self._roofline = Roofline(machine)
        self._allowed: dict[str, Allowed] = {}

    def gather_shares(self, decided: Mapping[OpClass, OpPlan] | None = None) -> Array | None:
        """Per stream, under that plan. None where nothing is gathered."""
        if not self.machine.core.runs_kernels or self.machine.cores == 1:
            return None
        own = {each: split_of(each.profile, plan.tiling) for each, plan in (decided or {}).items()}
        splits = {value: own[each] for value, each in self.class_of.items()} if decided else None
        return self.table.by_stream(gather_shares(self.graph, self._typical, splits))

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.graph, self.class_of, self.machine, self.pinned)

    @cached_property
    def dram(self) -> DramBudget:
        return DramBudget(self.graph, self.machine, self.rates.shape)

    @cached_property
    def rates(self) -> Rates:
        """The rates on the logical mesh that suits the heaviest ops best, among those close to the die's own."""
        machine, live, height = self.machine, self.machine.die.live, self.machine.die.rows
        near = range(max(1, min(int(height * 0.75), live)), min(int(height * 1.15), live) + 1)
        nearest = sorted(near, key=lambda rows: abs(rows - height))[: max(tuning.CORES_OF_MESHES_TRIED // live, 1)]
        meshes = [self._mesh] if self._mesh else [(rows, live // rows) for rows in sorted(nearest)]
        first, counts = dict[object, OpClass](), Counter[OpClass]()
        for each in self.classes:
            counts[first.setdefault(each.profile, each)] += each.runs * len(each.members)
        heaviest = sorted(counts, key=lambda c: -counts[c] * np.prod(c.profile.op.sizes, dtype=float))

        # Loops hide all but one trip's transfers, unless the links also carry the state and what is saved for it.
        hidden = 0.5 if self.graph.state else 1 - 1 / tuning.TYPICAL_TRIPS

        def seconds(rates: Rates) -> float:
            judges, most = heaviest[: tuning.CLASSES_WEIGHED], tuning.SPLITS_WEIGHED // 4
            splits = {c: promising_splits(c.profile, rates, c.profile.splittable, most) for c in judges}
            estimates = Estimates.of(self.table, rates, splits)
            scores = self.standalone_seconds(estimates, hidden=hidden)
            return sum(counts[each] * scores[at].min() for each, at in estimates.ranges.items())

        options = [Rates(machine, shape) for shape in meshes]
        return min(options, key=seconds) if len(options) > 1 and counts else options[0]

    def standalone_seconds(self, estimates: Estimates, weights_in_place: bool = False, hidden: float = 0.5) -> Array:
        """A guess that ignores each op's neighbours. Of the transfers that its compute could hide, that share is."""
        flows = estimates.flows
        moving = estimates.total(estimates.typical_seconds * ~(self.table.is_weight[flows.stream] & weights_in_place))
        latencies = estimates.latency * (flows.results - flows.firsts)
        return estimates.compute + moving - hidden * np.minimum(estimates.compute, np.maximum(moving - latencies, 0))

    def rough_seconds(self, of: OpClass) -> float:
        """The time of one run of one member, with a latency across the mesh."""
        return self._roofline.seconds(of.profile.op) + float(self.rates.latency(*np.array(self.rates.sides))) / 2

    @cached_property
    def resident_share(self) -> float:
        """The share of every weight that each core has room for."""
        if self.machine.core.runs_kernels:
            return 0.0
        table = self.table
        members = np.array([len(each.members) for each in self.classes])[table.owner]
        total = (members * table.tensor_bytes)[table.is_weight & ~table.is_lookup].sum()
        return float(tuning.SRAM_SHARES[1] * self.machine.core.sram / max(total, 1))

    def spared(self, estimates: Estimates, waits: Array) -> Array:
        """Per flow of tilings without loops: what is left of its `waits` if weights lie as near as there is room for.

        That is with their readers in SRAM, or else whole in each reader's own DRAM.
        """
        table, flows = self.table, estimates.flows
        kept = (table.tensor_bytes * (table.is_weight & ~table.is_lookup))[flows.stream]
        if self.machine.dram.is_local:
            is_replicated = (kept > 0) & (flows.tile_bytes <= self.dram.allowance(kept))
            waits = np.where(is_replicated, np.minimum(waits, estimates.replica_seconds), waits)
        return np.asarray(waits * np.maximum(1 - self.resident_share * kept / flows.tile_bytes, 0))

    def allowed(self, strategy: str) -> Allowed:
        """`data` cuts only the batch. `tensor` never does, and cuts a matmul only where that cuts its weight.

        But experts are trained across data-parallel devices, so beside them `tensor` may cut the batch too.
        """
        if strategy not in self._allowed:
            cut = {each: set(range(self.table.width)) for each in self.classes}
            inputs = [value for value in self.graph.inputs if value.shape and value not in self._weights]
            if strategy == "data":
                cut = self._batch_factors(inputs)
            elif strategy == "tensor":  # Another stage may send a tied weight, which has no batch.
                length = mode([value.shape[0] for value in inputs] or [0])
                batch = self._batch_factors([value for value in inputs if value.shape[0] == length])
                cut = {each: self._weight_factors.get(each, cut[each]) - batch[each] for each in cut}
                if self.trained_experts:
                    cut = {each: cut[each] | batch[each] for each in cut} | self.trained_experts
            self._allowed[strategy] = {
                each: tuple(can and f in cut[each] for f, can in enumerate(each.profile.splittable)) for each in cut
            }
        return self._allowed[strategy]

    @cached_property
    def _weights(self) -> set[Value]:
        return derived_weights(self.graph)

    @cached_property
    def trained_experts(self) -> dict[OpClass, set[int]]:
        """For the experts' matmuls of a training step, their weight's factors."""
        found = expert_matmuls(self.graph, self._weights) if self._is_training else {}
        return {self.class_of[value]: set(factors) for value, factors in found.items()}

    @cached_property
    def _weight_factors(self) -> dict[OpClass, set[int]]:
        """For the matmuls that multiply by a weight, that weight's factors."""
        found = {}
        for each in self.classes:
            op = each.members[0]
            multiplied = (op.body[arg] for step in op.body if step.fn == "dot" for arg in step.args)
            for step in multiplied:
                if step.fn == "load" and op.operands[step.number].value in self._weights:
                    found[each] = set(op.operand_factors[step.number])
        return found

    def _batch_factors(self, inputs: Sequence[Value]) -> dict[OpClass, set[int]]:
        """What descends from their first dimension."""
        given = {value: {0} for value in inputs}
        found: dict[OpClass, set[int]] = {}
        for each in self.classes:
            found[each] = set()
            for operand in each.members[0].operands:
                value = operand.value
                marked = found[self.class_of[value]] if value in self.class_of else given.get(value, set())
                for index in operand.access.indexes:
                    if index.terms and any(dim in marked and value.shape[dim] > 1 for dim in index.dims):
                        found[each].add(max(index.terms, key=lambda term: abs(term[1]))[0])
        return found
