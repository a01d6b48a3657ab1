"""The tilings among which the search chooses: each op's own best, and those that suit its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dojoc.analysis.op_classes import Kind, weights_of
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.sharding import tilings
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.mesh.sharding.rates import Rates
from dojoc.plan.mesh import Tiling
from dojort.dtypes import Array
from dojort.machine.model import Machine

Allowed = Mapping[Kind, tuple[bool, ...]]


@dataclass(frozen=True)
class _Breadth:
    # How many splits an op gets of its own, from its producers, and from its readers
    for_products: tuple[int, int, int]
    for_others: tuple[int, int, int]
    memory_shares: tuple[float, ...]  # Each split is offered at its best speed within these shares of SRAM


# The solver's time grows with the kinds, and faster than the square of each one's candidates.
_WIDE = _Breadth((5, 3, 2), (2, 8, 3), (np.inf, 0.9, 0.45, 0.15, 0.04))
_NARROW = _Breadth((3, 2, 1), (1, 4, 2), (0.9, 0.3, 0.04))
_MOST_KINDS_FOR_WIDE = 250
_AROUND = (0, 3, 2)
_KINDS_THAT_CHOOSE_THE_MESH = 8
_CORES_OF_MESHES_TRIED = 2**16  # Each shape is routed core by core, and a large die gains little from another.


def allowed_factors(graph: Graph, kinds: Mapping[Value, Kind], strategy: str) -> Allowed:
    """`data` splits only what descends from the inputs' first dimension, and `tensor` only what does from weights."""
    if strategy not in ("data", "tensor"):
        return {kind: kind.profile.splittable for kind in kinds.values()}
    weights = weights_of(graph) | {state.value for state in graph.state}
    if strategy == "data":
        marked = {value: {0} for value in graph.inputs if value not in weights}
    else:
        marked = {value: set(range(len(value.shape))) for value in weights}
    allowed: dict[Kind, tuple[bool, ...]] = {}
    for op in graph.ops:
        factors = {
            max(index.terms, key=lambda term: abs(term[1]))[0]
            for operand in op.operands
            for index in operand.access.indexes
            if index.terms
            and any(d in marked.get(operand.value, ()) and operand.value.shape[d] > 1 for d in index.dims)
        }
        marked[op.result] = factors
        kind = kinds[op.result]
        allowed.setdefault(kind, tuple(can and f in factors for f, can in enumerate(kind.profile.splittable)))
    return allowed


def choose_mesh(machine: Machine, kinds: Sequence[Kind]) -> Rates:
    """The shape of logical mesh that suits the heaviest ops best, among those close to the die's own."""
    live, height = machine.die.live, machine.die.rows
    near = range(max(1, min(int(height * 0.75), live)), min(int(height * 1.15), live) + 1)
    nearest = sorted(near, key=lambda rows: abs(rows - height))[: max(_CORES_OF_MESHES_TRIED // live, 1)]
    meshes = [Rates(machine, (rows, live // rows)) for rows in sorted(nearest)]
    weight: dict[Profile, tuple[Kind, int]] = {}
    for kind in kinds:
        weight[kind.profile] = (kind, weight.get(kind.profile, (kind, 0))[1] + kind.runs * len(kind.members))
    heaviest = sorted(weight.values(), key=lambda entry: -entry[1] * np.prod(entry[0].profile.op.sizes, dtype=float))

    def seconds(rates: Rates) -> float:
        total = 0.0
        for kind, count in heaviest[:_KINDS_THAT_CHOOSE_THE_MESH]:
            splits = tilings.best_splits(kind.profile, rates, kind.profile.splittable, kind.weights, 1)
            total += count * tilings.standalone_seconds(Estimates(kind.profile, rates, splits), kind.weights)[-1].min()
        return total

    return min(meshes, key=seconds)


def candidate_tilings(
    kinds: Sequence[Kind], rates: Rates, allowed: Allowed, batch: Allowed | None = None
) -> dict[Kind, Array]:
    """Per kind, (tiling, row, factor). Given the `batch` factors, the data-parallel split is among them."""
    best_splits = cache(tilings.best_splits)
    splits: dict[Kind, Array] = {}
    breadth = _WIDE if len(kinds) <= _MOST_KINDS_FOR_WIDE else _NARROW

    def quota(kind: Kind) -> tuple[int, int, int]:
        return breadth.for_products if kind.profile.work.products else breadth.for_others

    for kind in kinds:
        splits[kind] = best_splits(kind.profile, rates, allowed[kind], kind.weights, quota(kind)[0])
    _add_neighbours_splits(splits, rates, allowed, quota)
    for kind, factors in (batch or {}).items():
        splits[kind] = (
            np.unique(np.concatenate([splits[kind], tilings.across_mesh(kind.profile, rates, factors)]), axis=0)
            if any(factors)
            else splits[kind]
        )
    return {kind: looped(kind, rates, splits[kind], breadth.memory_shares) for kind in kinds}


def tilings_around(seeds: Mapping[Kind, Array], rates: Rates, allowed: Allowed) -> dict[Kind, Array]:
    """The `seeds`, and the tilings by which each kind would suit those of its neighbours."""
    splits = {kind: tilings.unlooped(counts) for kind, counts in seeds.items()}
    known = {kind: {row.tobytes() for row in each} for kind, each in splits.items()}
    _add_neighbours_splits(splits, rates, allowed, lambda _: _AROUND)
    found = dict(seeds)
    for kind, each in splits.items():
        if new := [row for row in each if row.tobytes() not in known[kind]]:
            found[kind] = tilings.distinct(np.concatenate([seeds[kind], looped(kind, rates, np.array(new))]))
    return found


def looped(kind: Kind, rates: Rates, splits: Array, shares: Sequence[float] = _NARROW.memory_shares) -> Array:
    return tilings.with_loops(kind.profile, rates, splits, partial(tilings.typical_waits, kind.weights), shares)


def _add_neighbours_splits(
    splits: dict[Kind, Array], rates: Rates, allowed: Allowed, quota: Callable[[Kind], tuple[int, int, int]]
) -> None:
    """First those that suit each kind's readers, and then those that suit its producers."""

    def adopt(kind: Kind, offers: list[Array], free: Sequence[int], most: int) -> None:
        if offers:
            taken = tilings.cheapest(kind.profile, rates, tilings.distinct(np.concatenate(offers)), free, most)
            splits[kind] = np.unique(np.concatenate([splits[kind], taken]), axis=0) if taken.size else splits[kind]

    for kind in reversed(splits):
        offers = [tilings.leading(kind.profile, allowed[kind], r.profile, at, splits[r]) for at, r in kind.readers]
        adopt(kind, offers, range(len(kind.profile.op.operands)), quota(kind)[2])
    for kind in splits:
        operands = kind.profile.op.operands
        largest = max((operands[at].value.size for at, _ in kind.sources), default=0)
        followed = [(at, source) for at, source in kind.sources if operands[at].value.size == largest]
        offers = []
        for at, source in followed:
            made = (split_of(source.profile, Tiling.of(counts)) for counts in splits[source])
            layouts = [result_layout(operands[at].value.shape, split) for split in made]
            offers.append(tilings.following(kind.profile, allowed[kind], at, layouts))
        adopt(kind, offers, [*kind.weights, *(at for at, _ in followed)], quota(kind)[1])
