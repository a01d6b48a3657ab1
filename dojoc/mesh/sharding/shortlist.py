"""Narrows many splits of every op to the few that suit each other, with loops and homes only sketched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dojoc.analysis.op_classes import Kind
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.global_shardings import resident_share, share_gathered
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.refine import Surroundings
from dojoc.mesh.sharding.reshard_distance import Owners
from dojoc.plan.mesh import Plan, Tiling
from dojoc.search.message_passing import beliefs
from dojort.dtypes import Array

_KEPT = 3


def shortlist(
    splits: Mapping[Kind, Array], plan: Plan, leads: Mapping[Kind, Sequence[float]], rates: Rates
) -> dict[Kind, Array]:
    """Results are taken to lie in the memories where the `plan` has them."""
    node = {kind: number for number, kind in enumerate(splits)}
    owners = {kind: _owners(kind, each) for kind, each in splits.items()}
    resident = resident_share(list(splits), rates)
    own: list[Array] = []
    pairs: dict[tuple[int, int], Array] = {}
    for kind, each in splits.items():
        around = Surroundings.of(kind, plan)
        estimates = Estimates(kind.profile, rates, each, leads[kind], will_loop=True)
        seconds, members = estimates.compute + estimates.store_seconds(around.is_spilled), len(kind.members)
        coupled = [(at, source) for at, source in kind.sources if source is not kind and around.has_owners(at, rates)]
        for at in set(range(len(estimates.operands))).difference(at for at, _ in coupled):
            is_weight = at in kind.weights
            is_loaded = resident * rates.machine.cores < 1 if is_weight else at in around.in_dram
            moving = estimates.dram_seconds(estimates.operands[at]) if is_loaded else estimates.typical_seconds(at)
            seconds = seconds + moving * (share_gathered(estimates, at, resident) if is_weight else 1)
        own.append(kind.runs * members * seconds)
        for at, source in coupled:
            fetch = estimates.fetch_seconds(at, owners[source], in_dram=at in around.in_dram)
            ends = node[source], node[kind]
            pairs[ends] = pairs.get(ends, 0) + kind.runs * kind.sources[at, source] * fetch
    ranks = (np.argsort(each, kind="stable")[:_KEPT] for each in beliefs(own, pairs))
    return {kind: each[best] for (kind, each), best in zip(splits.items(), ranks)}


def _owners(kind: Kind, splits: Array) -> Owners:
    shape = kind.profile.op.result.shape
    return Owners([result_layout(shape, split_of(kind.profile, Tiling.of(counts))) for counts in splits], shape)
