"""Narrows many splits of every op to the few that suit each other, with loops and homes only sketched."""

from __future__ import annotations

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import layout_of
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.mesh.sharding.surroundings import Surroundings
from dojoc.search import tuning
from dojoc.search.message_passing import beliefs
from dojort.dtypes import Array


def shortlist(facts: StageFacts, splits: Tilings, around: Surroundings) -> dict[OpClass, Array]:
    """Results are taken to lie in the memories that `around` has them in."""
    table, machine = facts.table, facts.machine
    estimates = Estimates.of(
        table, facts.rates, splits, will_loop=True, with_leads=True, gather_shares=facts.gather_shares()
    )
    coupled = [
        (each, at, source)
        for each in splits
        for at, source in each.sources
        if source is not each and (machine.dram.is_local or not around.in_dram[table.stream(each, at)])
    ]
    streams = estimates.flows.stream
    in_dram = np.where(table.is_weight, facts.resident_share * machine.cores < 1, around.in_dram)[streams]
    waits = facts.spared(estimates, np.where(in_dram, estimates.dram_seconds, estimates.typical_seconds))
    seconds = estimates.compute + estimates.total(waits * ~table.marked(edge[:2] for edge in coupled)[streams])
    own = [each.runs * len(each.members) * seconds[at] for each, at in estimates.ranges.items()]

    layouts = {each: [layout_of(each.profile, counts) for counts in splits[each]] for each in splits if each.readers}
    edges = [(c, at, layouts[s], len(layouts[s]) * around.in_dram[table.stream(c, at)]) for c, at, s in coupled]
    node, pairs = {each: number for number, each in enumerate(splits)}, dict[tuple[int, int], Array]()
    for (each, at, source), (fetch, _) in zip(coupled, estimates.crossed_seconds(edges)):
        ends = node[source], node[each]
        pairs[ends] = pairs.get(ends, 0) + each.runs * each.sources[at, source] * fetch
    ranks = (np.argsort(each, kind="stable")[: tuning.SPLITS_PROPOSED] for each in beliefs(own, pairs))
    return {each: counts[best] for (each, counts), best in zip(splits.items(), ranks)}
