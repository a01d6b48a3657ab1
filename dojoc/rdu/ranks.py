"""Divides each op among the ranks, by ILP. Data parallelism and sharded weights are two of its answers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from dojoc.analysis.op_classes import Kind, kinds_of, makers_of
from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.rdu.axes import Axes
from dojoc.rdu.codegen.homes import lifetimes
from dojoc.rdu.solver import new_model, solved_gap
from dojort.kernel.work import multiplied_type
from dojort.rdu.floor import Floor

_MEMORY_SHARE = 0.9
_SHARE_THAT_CROSSES_A_CUT = 0.25  # Of the results, which are then stored and loaded
_NODES = 200


@dataclass(frozen=True)
class Sharding:
    """An op that is not listed runs whole on every rank, and a value that is not listed is on every rank."""

    factors: Mapping[Value, int] = field(default_factory=dict)  # By each op's result
    dims: Mapping[Value, int] = field(default_factory=dict)
    gap: float = field(default=0.0, compare=False)
    seconds: float = field(default=0.0, compare=False)  # A rough estimate, with a heavy price on too much memory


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


def shard(graph: Graph, axes: Mapping[Value, Axes], floor: Floor, strategy: str) -> Sharding:
    """A result stays cut as it was made, or is gathered or combined so that every rank has it all."""
    if floor.ranks == 1 or not graph.ops:
        return Sharding()
    kinds, makers = kinds_of(graph, defaultdict(lambda: 1)), makers_of(graph)
    group: dict[Value, Hashable] = {value: kinds[op.result] for value, op in makers.items()}
    for op in graph.ops:
        for at, operand in enumerate(op.operands):
            group.setdefault(operand.value, (kinds[op.result], at))
    model, costs = new_model(), _Costs(graph, floor)
    examples = {key: value for value, key in group.items()}
    lies = {key: _one_of(model, [d for d, size in enumerate(v.shape) if size > 1]) for key, v in examples.items()}
    cuts = {
        kind: _one_of(model, _choices(kind, axes[kind.members[0].result], strategy))
        for kind in dict.fromkeys(kinds.values())
    }
    seconds = []
    for kind, choices in cuts.items():
        op, count = kind.members[0], len(kind.members)
        if strategy == "data" and len(choices) > 1:  # Replicas divide the batch whether or not that pays.
            model.Add(choices[None] == 0)
        for dim, lie in lies[kind].items():
            if dim is not None:
                model.Add(lie <= choices.get(dim, 0))
                seconds.append(-count * costs.exchange(op, dim) * lie)
        seconds += [count * (costs.work(op, f) + costs.exchange(op, f)) * chosen for f, chosen in choices.items()]
        sources = dict.fromkeys((at, group[o.value]) for op in kind.members for at, o in enumerate(op.operands))
        for at, source in sources:
            needing: dict[int | None, list[Any]] = defaultdict(list)
            for factor, chosen in choices.items():
                needing[None if factor is None else aligned_dim(op, op.operands[at], factor, floor.ranks)].append(
                    chosen
                )
            for dim, lie in lies[source].items():
                if dim is not None:
                    model.Add(lie <= model.Sum(needing[dim]))

    held = Counter[Hashable]()
    for value in _at_the_peak(graph):
        if value in group:
            held[group[value]] += value.bytes
    capacity = sum(floor.capacity(space, 0) for space in floor.machine.memories) * _MEMORY_SHARE
    stored = model.Sum(
        [size / capacity * (1 / floor.ranks + (1 - 1 / floor.ranks) * lies[key][None]) for key, size in held.items()]
    )
    excess = model.NumVar(0, model.infinity(), "")  # Sections keep much off DRAM, so this is a price and not a wall.
    model.Add(stored <= 1 + excess)
    unit = sum(costs.work(op, None) for op in graph.ops) / 1000
    # Among equal times, less memory is better.
    model.Minimize(model.Sum(seconds) * (1 / unit) + 1e6 * excess + stored * (0.01 * capacity / sum(held.values())))
    if (gap := solved_gap(model, _NODES)) is None:
        return Sharding()
    factors, dims = ({key: _chosen(each) for key, each in table.items()} for table in (cuts, lies))
    return Sharding(
        {value: factor for value, kind in kinds.items() if (factor := factors[kind]) is not None},
        {value: dim for value, key in group.items() if (dim := dims[key]) is not None},
        gap,
        model.Objective().Value() * unit,
    )


def _one_of(model: Any, choices: list[int]) -> dict[int | None, Any]:
    variables = {choice: model.BoolVar("") for choice in (None, *choices)}
    model.Add(model.Sum(list(variables.values())) == 1)
    return variables


def _chosen(variables: Mapping[int | None, Any]) -> int | None:
    return max(variables, key=lambda choice: variables[choice].solution_value())


def _choices(kind: Kind, axes: Axes, strategy: str) -> list[int]:
    allowed = {"data": (axes.batch,), "tensor": axes.columns}.get(strategy, (*axes.rows, *axes.columns))
    return [factor for factor in allowed if factor is not None and kind.profile.splittable[factor]]


def _at_the_peak(graph: Graph) -> list[Value]:
    spans = lifetimes(graph, range(len(graph.ops) + 1))
    changes = np.zeros(len(graph.ops) + 2)
    for value, span in spans.items():
        changes[[max(span.first, 0), span.last + 1]] += value.bytes, -value.bytes
    peak = changes.cumsum().argmax()
    return [value for value, span in spans.items() if span.first <= peak <= span.last]


class _Costs:
    """Rough seconds on one rank, which only have to rank the choices."""

    def __init__(self, graph: Graph, floor: Floor) -> None:
        self._floor, self._made = floor, graph.producers
        machine = floor.machine
        sram, on_chip = floor.sites * machine.core.sram, floor.height * machine.noc.bandwidth
        off_chip = floor.memory_rate(next(iter(machine.memories)))
        weights = sum(value.bytes for value in graph.consumers if value not in graph.producers)
        largest = max(value.bytes for value in graph.producers)
        self._weight_rate = on_chip if weights < sram / 2 else off_chip
        self._result_rate = on_chip if largest < sram / 8 else off_chip / _SHARE_THAT_CROSSES_A_CUT

    def work(self, op: Op, factor: int | None) -> float:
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
