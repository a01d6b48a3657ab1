"""What every step of a stage's search starts from: its op classes, its mesh, and what each class may cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dojoc.analysis.op_classes import OpClass, classes_of, weights_of
from dojoc.analysis.roofline import Roofline, leads_of
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.dram import DramBudget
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
    ) -> None:
        """`runs` is by section. The `pinned` ops keep exactly their decisions, which are for `mesh`."""
        self.graph, self.machine, self._mesh = graph, machine, mesh
        self.class_of = classes_of(graph, runs, pinned)
        self.classes = list(dict.fromkeys(self.class_of.values()))
        self.pinned = {self.class_of[value]: decided for value, decided in (pinned or {}).items()}
        leads = leads_of(graph, machine)
        self.table = OpTable(self.classes, {c: leads[c.members[len(c.members) // 2].result] for c in self.classes})
        self._roofline = Roofline(machine)
        self._allowed: dict[str, Allowed] = {}

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.graph, self.class_of, self.machine, self.pinned)

    @cached_property
    def dram(self) -> DramBudget:
        return DramBudget(self.graph, self.machine, self.rates.shape)

    @cached_property
    def rates(self) -> Rates:
        """On the shape of logical mesh that suits the heaviest ops best, among those close to the die's own."""
        machine, live, height = self.machine, self.machine.die.live, self.machine.die.rows
        near = range(max(1, min(int(height * 0.75), live)), min(int(height * 1.15), live) + 1)
        nearest = sorted(near, key=lambda rows: abs(rows - height))[: max(tuning.CORES_OF_MESHES_TRIED // live, 1)]
        meshes = [self._mesh] if self._mesh else [(rows, live // rows) for rows in sorted(nearest)]
        first, counts = dict[object, OpClass](), Counter[OpClass]()
        for each in self.classes:
            counts[first.setdefault(each.profile, each)] += each.runs * len(each.members)
        heaviest = sorted(counts, key=lambda c: -counts[c] * np.prod(c.profile.op.sizes, dtype=float))

        def seconds(rates: Rates) -> float:
            judges, most = heaviest[: tuning.CLASSES_WEIGHED], tuning.SPLITS_WEIGHED // 4
            splits = {c: promising_splits(c.profile, rates, c.profile.splittable, most) for c in judges}
            scores = self.standalone_seconds(estimates := Estimates.of(self.table, rates, splits))
            return sum(counts[each] * scores[at].min() for each, at in estimates.ranges.items())

        options = [Rates(machine, shape) for shape in meshes]
        return min(options, key=seconds) if len(options) > 1 and counts else options[0]

    def standalone_seconds(self, estimates: Estimates, weights_in_place: bool = False) -> Array:
        """A guess that ignores each op's neighbours."""
        flows = estimates.flows
        moving = estimates.total(estimates.typical_seconds * ~(self.table.is_weight[flows.stream] & weights_in_place))
        latencies = estimates.latency * (flows.results - flows.firsts)
        return estimates.compute + moving - np.minimum(estimates.compute, np.maximum(moving - latencies, 0)) / 2

    def rough_seconds(self, of: OpClass) -> float:
        """Of one run of one member, with a latency across the mesh."""
        return self._roofline.seconds(of.profile.op) + float(self.rates.latency(*np.array(self.rates.sides))) / 2

    @cached_property
    def resident_share(self) -> float:
        """The share of every weight that each core has room for."""
        table = self.table
        members = np.array([len(each.members) for each in self.classes])[table.owner]
        total = (members * table.tensor_bytes)[table.is_weight & ~table.is_lookup].sum()
        return float(tuning.SRAM_SHARES[1] * self.machine.core.sram / max(total, 1))

    def share_gathered(self, estimates: Estimates) -> Array:
        """Per flow: how much of what a core reads is beyond its room for that weight. 1 for anything else."""
        table = self.table
        room = self.resident_share * table.tensor_bytes * (table.is_weight & ~table.is_lookup)
        return np.maximum(1 - room[estimates.flows.stream] / estimates.flows.tile_bytes, 0)

    def allowed(self, strategy: str) -> Allowed:
        """`data` cuts only what descends from the inputs' first dimension, and `tensor` only what does from weights."""
        if strategy not in self._allowed:
            is_free = strategy not in ("data", "tensor")
            cut = {each: range(self.table.width) for each in self.classes} if is_free else self._descended(strategy)
            self._allowed[strategy] = {
                each: tuple(can and f in cut[each] for f, can in enumerate(each.profile.splittable)) for each in cut
            }
        return self._allowed[strategy]

    def _descended(self, strategy: str) -> dict[OpClass, set[int]]:
        graph = self.graph
        weights = weights_of(graph) | graph.gathered | {state.value for state in graph.state}
        if strategy == "data":
            given = {value: {0} for value in graph.inputs if value not in weights}
        else:
            given = {value: set(range(len(value.shape))) for value in weights}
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
