"""Divides each op among the ranks, by ILP. Data parallelism and sharded weights are two of its answers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np
from scipy import sparse

from dojoc.analysis.liveness import Liveness
from dojoc.analysis.op_classes import OpClass, classes_of, makers_of, weights_of
from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.ir.update import base_of, work_done
from dojoc.rdu.axes import Axes, axes_of
from dojoc.search import tuning
from dojoc.search.ilp import Solution, solve
from dojoc.search.problem import Problem, Table
from dojort.dtypes import Array
from dojort.kernel.work import multiplied_type
from dojort.rdu.floor import Floor

# The factor that the ranks divide, and the dimension along which the result then stays cut
Option = tuple[int | None, int | None]


@dataclass(frozen=True)
class Sharding:
    """An op that is not listed runs whole on every rank, and a value that is not listed is on every rank."""

    factors: Mapping[Value, int] = field(default_factory=dict)  # By each op's result
    dims: Mapping[Value, int] = field(default_factory=dict)
    solution: Solution | None = field(default=None, compare=False)

    @property
    def seconds(self) -> float:
        """A rough estimate, with a heavy price on too much memory."""
        return self.solution.seconds if self.solution else 0.0


def aligned_dim(op: Op, operand: Operand, factor: int, ranks: int) -> int | None:
    """The dimension of which each rank reads only its own block, when the ranks divide `factor`."""
    shape = operand.value.shape
    indexes = [index for index in operand.access.indexes if factor in dict(index.terms)]
    if len(indexes) != 1 or not (dims := [dim for dim in indexes[0].dims if shape[dim] > 1]):
        return None
    index, block = indexes[0], -(-op.sizes[factor] // ranks)
    first, last = index.bounds([block if f == factor else size for f, size in enumerate(op.sizes)])
    held = -(-shape[dims[0]] // ranks) * prod(shape[dim] for dim in dims[1:])
    return dims[0] if dict(index.terms)[factor] * block == held and first >= 0 and last < held else None


def exchange_seconds(op: Op, factor: int, floor: Floor) -> float:
    """On the links between ranks, to gather a result that they cut along `factor`, or to sum and gather it."""
    width = op.result.dtype.bytes + (factor >= op.rank) * op.result.dtype.wide.bytes
    return op.result.size * width * (1 - 1 / floor.ranks) / floor.peer_rate


def _state_to_cut(graph: Graph, shard_state: str) -> set[Value]:
    """What `--shard-state` asks for."""
    weights = weights_of(graph).union(graph.state_dict.values())
    moments = {state.value for state in graph.state} - weights
    return {"optimizer": moments, "all": moments | weights}.get(shard_state, set())


def shard(graph: Graph, floor: Floor, strategy: str, effort: float, shard_state: str = "auto") -> Sharding:
    """The nodes are the classes of op, and given values by their first reader. A cut value needs aligned readers."""
    if floor.ranks == 1 or not graph.ops:
        return Sharding()
    classes, axes, costs = classes_of(graph, defaultdict(lambda: 1)), axes_of(graph), _RankSeconds(graph, floor)
    to_cut = _state_to_cut(graph, shard_state)
    options: dict[Hashable, list[Option]] = {
        op_class: _options(op_class, axes[op_class.members[0].result], strategy, bool(to_cut))
        for op_class in dict.fromkeys(classes.values())
    }
    node_of: dict[Value, Hashable] = {value: classes[op.result] for value, op in makers_of(graph).items()}
    reads: dict[tuple[Hashable, OpClass, int], None] = {}
    for op in graph.ops:
        for at, operand in enumerate(op.operands):
            if (node := node_of.setdefault(operand.value, (classes[op.result], at))) not in options:
                options[node] = [(None, None), *((None, d) for d, size in enumerate(operand.value.shape) if size > 1)]
            reads[node, classes[op.result], at] = None
    number, held = {node: at for at, node in enumerate(options)}, Counter[Hashable]()
    asked = Counter(node_of.get(value) for value in to_cut)
    for value in _at_the_peak(graph):
        held[node_of.get(value)] += value.bytes
    unit, total, tables = sum(costs.work(op, None) for op in graph.ops), sum(held.values()) or 1, []
    for node, own in options.items():
        stored, seconds = (
            held[node] / np.array([1 if dim is None else floor.ranks for _, dim in own]),
            np.zeros(len(own)),
        )
        seconds += [1e3 * unit * asked[node] * (dim is None) for _, dim in own]  # A price, since not all can be cut
        if isinstance(node, OpClass):
            op = node.members[0]
            seconds += [len(node.members) * (costs.work(op, f) + costs.exchange(op, f) * (d is None)) for f, d in own]
        tables.append(_table([number[node]], seconds + 1e-5 * unit * stored / total, stored))  # Memory breaks ties.
    for source, reader, at in reads:
        op = reader.members[0]
        wanted = [None if f is None else aligned_dim(op, op.operands[at], f, floor.ranks) for f, _ in options[reader]]
        seconds = np.array([[0 if dim in (None, each) else np.inf for each in wanted] for _, dim in options[source]])
        nodes = list(dict.fromkeys([number[source], number[reader]]))
        tables.append(_table(nodes, seconds if len(nodes) > 1 else seconds.diagonal(), 0))
    # Sections keep much off DRAM, so its size is a price and not a wall: a last node buys room beyond it.
    room = min(sum(floor.capacity(space, 0) for space in floor.spaces) * tuning.USABLE_SHARE, total)
    bought = (total - room) * np.append(np.geomspace(1, 1e-3, 64), 0)
    tables.append(_table([len(options)], 1e3 * unit * bought / total, total - room - bought))
    counts = (*map(len, options.values()), len(bought))
    problem = Problem(counts, tuple(tables), sparse.csc_array((1, len(tables))), total * (1 + 1e-4))
    solution = solve(problem, [0] * len(counts), effort)
    chosen = {node: own[pick] for (node, own), pick in zip(options.items(), solution.picks)}
    return Sharding(
        {value: factor for value, op_class in classes.items() if (factor := chosen[op_class][0]) is not None},
        {value: dim for value, node in node_of.items() if (dim := chosen[node][1]) is not None},
        solution,
    )


def _options(op_class: OpClass, axes: Axes, strategy: str, cuts_state: bool) -> list[Option]:
    """The first gives every rank the whole result. Replicas divide the batch whether or not that pays.

    Where they divide their state too, they may divide any op that has no batch.
    """
    strategy = "auto" if cuts_state and strategy == "data" and axes.batch is None else strategy
    allowed = {"data": (axes.batch,), "tensor": axes.columns}.get(strategy, (*axes.rows, *axes.columns))
    factors = [factor for factor in allowed if factor is not None and op_class.profile.splittable[factor]]
    if base_of(op_class.profile.op):  # Each rank writes the rows of its own block, so there is nothing to gather.
        return [(None, None), *((factor, factor) for factor in factors)]
    gathered: list[Option] = [(f, None) for f in (factors if factors and strategy == "data" else [None, *factors])]
    return gathered + [(factor, factor) for factor in factors if factor < op_class.profile.op.rank]


def _table(nodes: list[int], seconds: Array, stored: Array | float) -> Table:
    zeros = np.zeros(seconds.shape)
    return Table(tuple(nodes), tuple(map(np.arange, seconds.shape)), seconds, zeros, zeros + stored)


def _at_the_peak(graph: Graph) -> list[Value]:
    liveness = Liveness(graph)
    first, last, is_held, _ = liveness.lifetimes()
    peak = liveness.crossing(np.array([value.bytes for value in liveness.values], float)).argmax()
    return [liveness.values[at] for at in np.flatnonzero(is_held & (first <= peak) & (peak <= last))]


class _RankSeconds:
    """Rough seconds on one rank, which only have to rank the choices."""

    def __init__(self, graph: Graph, floor: Floor) -> None:
        self._floor, self._made = floor, graph.producers
        machine = floor.machine
        sram, on_chip = floor.sites * machine.core.sram, floor.height * machine.noc.bandwidth
        off_chip = floor.memory_rate(next(iter(machine.memories)))
        weights = sum(value.bytes for value in graph.consumers if value not in graph.producers)
        largest = max(value.bytes for value in graph.producers)
        self._weight_rate = on_chip if weights < sram / 2 else off_chip
        self._result_rate = on_chip if largest < sram / 8 else off_chip / tuning.CROSSING_SHARE

    def work(self, op: Op, factor: int | None) -> float:
        op = work_done(op)
        share = 1 if factor is None else -(-op.sizes[factor] // self._floor.ranks) / op.sizes[factor]
        pcu = self._floor.machine.pcu
        operations = op.flops / 2 / pcu.products(multiplied_type(op.body)) + op.result.size * len(op.body)
        seconds = share * operations / (self._floor.sites * pcu.lanes * pcu.stages * self._floor.machine.core.clock)
        seconds += (share if factor is not None and factor < op.rank else 1) * op.result.bytes / self._result_rate
        for operand, factors in zip(op.operands, op.operand_factors):
            size = min(operand.value.size, prod(op.sizes[f] for f in factors)) * operand.value.dtype.bytes
            rate = self._result_rate if operand.value in self._made else self._weight_rate
            seconds += size * (share if factor in factors else 1) / rate
        return seconds

    def exchange(self, op: Op, factor: int | None) -> float:
        """To give every rank the whole result."""
        if factor is None:
            return 0.0
        return exchange_seconds(op, factor, self._floor) + (1 + (factor >= op.rank)) * self._floor.peer_latency
