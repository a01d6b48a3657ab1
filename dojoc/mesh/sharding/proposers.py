"""Proposers: functions without state that add splits to those among which the ILP chooses.

A new way to shard is a new function here, called from `first_proposals` or from `further_proposals`.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.mesh.sharding import tilings
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.global_shardings import globally_sharded
from dojoc.mesh.sharding.layout import layout_of
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.shortlist import shortlist
from dojoc.mesh.sharding.stage_facts import Allowed, StageFacts
from dojoc.mesh.sharding.surroundings import Surroundings
from dojoc.mesh.sharding.tilings import joined
from dojoc.plan.mesh import OpPlan
from dojoc.search import tuning
from dojort.dtypes import Array


def first_proposals(facts: StageFacts, strategy: str) -> dict[OpClass, Array]:
    """A baseline gets what each op would choose, alone or beside its neighbours. `auto` gets the best of far more."""
    allowed = facts.allowed(strategy)
    own = _with_pins(facts, own_best(facts, allowed))
    field = suiting_neighbours(facts, own, allowed)
    if strategy != "tensor":
        batch = data_parallel(facts)
        field = {each: joined(field[each], batch[each]) for each in field}
    elif facts.trained_experts:
        field |= {each: joined(field[each], splits) for each, splits in beside_experts(facts, allowed).items()}
    # Among devices, one resharding can cost more than an op. The plan that needs fewest is among these.
    if facts.machine.is_network:
        field = {c: joined(field[c], tilings.along_each_factor(c.profile, facts.rates, allowed[c])) for c in field}
    if strategy != "auto":
        return field
    shared = globally_sharded(facts)
    field = _with_pins(facts, {each: joined(field[each], *shared[each]) for each in field})
    # The shortlist knows nothing of memory, and is apt to follow one global sharding throughout.
    best = shortlist(facts, field, Surroundings.guessed(facts.table, facts.rates))
    best |= {each: joined(best[each], splits) for each, splits in beside_their_tables(facts).items()}
    return {c: joined(best[c], own[c][:1], batch[c], *(splits[:1] for splits in shared[c][:2])) for c in best}


def further_proposals(
    facts: StageFacts, around: Surroundings, decided: Mapping[OpClass, OpPlan], losses: Mapping[OpClass, float]
) -> dict[OpClass, Array]:
    """For a plan that has `decided`, and in which some classes lose those shares of the step."""
    seeds = {each: tilings.unlooped(plan.tiling.counts[None]) for each, plan in decided.items()}
    losing = {each: seeds[each] for each in seeds if losses[each] > tuning.WORTH_REFINING and each not in facts.pinned}
    if not losing:
        return {}
    seeds |= {each: joined(seeds[each], splits) for each, splits in suiting_plan(facts, around, losing).items()}
    return suiting_neighbours(facts, seeds, facts.allowed("auto"), is_own=False)


def own_best(facts: StageFacts, allowed: Allowed) -> dict[OpClass, Array]:
    """What each op would choose alone, with its weights in place and with them gathered."""
    first: dict[object, OpClass] = {}
    like = {each: first.setdefault((each.profile, each.weights, allowed[each]), each) for each in allowed}
    splits = {}
    for each in first.values():
        ways = [(), each.weights] if each.weights and each.profile.work.matmuls else [()]
        most = tuning.SPLITS_WEIGHED // (1 if each.profile.work.matmuls else 2)
        found = (tilings.promising_splits(each.profile, facts.rates, allowed[each], most, free) for free in ways)
        splits[each] = np.concatenate(list(found))
    estimates = Estimates.of(facts.table, facts.rates, splits)
    guesses = [facts.standalone_seconds(estimates, in_place) for in_place in (True, False)]
    for each, at in estimates.ranges.items():
        most = tuning.SPLITS_PROPOSED + (2 if each.profile.work.matmuls else -1)
        splits[each] = joined(*(splits[each][tilings.best_of_each_pattern(splits[each], g[at], most)] for g in guesses))
    return {each: splits[like[each]] for each in allowed}


def beside_their_tables(facts: StageFacts) -> dict[OpClass, Array]:
    """Where every core takes its part of each matrix that is looked up, none has to cross the network."""
    allowed = {}
    for each in facts.classes:
        op = each.profile.op
        choosing = {f for at in each.weights for by in op.operands[at].access.lookups for f in op.operand_factors[by]}
        if choosing and op.has_dot and each not in facts.pinned:
            allowed[each] = tuple(can and f not in choosing for f, can in enumerate(each.profile.splittable))
    return own_best(facts, allowed) if allowed else {}


def data_parallel(facts: StageFacts) -> dict[OpClass, Array]:
    """No op alone favours the split that keeps every activation with the cores that made it."""
    return {c: tilings.across_mesh(c.profile, facts.rates, cut) for c, cut in facts.allowed("data").items()}


def beside_experts(facts: StageFacts, allowed: Allowed) -> dict[OpClass, Array]:
    """Data parallelism for all other ops, and tensor parallelism where there are more cores than samples."""
    others = ((each, splits) for each, splits in data_parallel(facts).items() if each not in facts.trained_experts)
    return {each: tilings.filling(each.profile, facts.rates, allowed[each], splits) for each, splits in others}


def suiting_neighbours(
    facts: StageFacts, seeds: Tilings, allowed: Allowed, is_own: bool = True
) -> dict[OpClass, Array]:
    """The `seeds`, then the splits that suit each class's readers, and then those that suit its producers."""
    splits, most = dict(seeds), tuning.SPLITS_PROPOSED

    def adopt(each: OpClass, offers: list[Array], free: list[int], count: int) -> None:
        if offers and each not in facts.pinned:
            splits[each] = joined(
                splits[each], tilings.cheapest(each.profile, facts.rates, joined(*offers), free, count)
            )

    for each in reversed(splits):
        offers = [tilings.leading(each.profile, allowed[each], r.profile, at, splits[r]) for at, r in each.readers]
        adopt(each, offers, list(range(len(each.profile.op.operands))), most - 1)
    for each in splits:
        operands = each.profile.op.operands
        largest = max((operands[at].value.size for at, _ in each.sources), default=0)
        followed = [(at, source) for at, source in each.sources if operands[at].value.size == largest]
        offers = [
            tilings.following(each.profile, allowed[each], at, [layout_of(source.profile, c) for c in splits[source]])
            for at, source in followed
        ]
        is_light = is_own and not each.profile.work.matmuls
        adopt(each, offers, [*each.weights, *(at for at, _ in followed)], most * (3 if is_light else 1))
    return splits


def suiting_plan(facts: StageFacts, around: Surroundings, own: Tilings) -> dict[OpClass, Array]:
    """The splits that would be best where the plan has those classes' operands, and some wider than their `own`."""
    rates, splits = facts.rates, {}
    for each in own:
        free = [at for at, _ in each.sources if facts.table.stream(each, at) in around.layouts]
        splits[each] = tilings.promising_splits(
            each.profile, rates, each.profile.splittable, tuning.SPLITS_WEIGHED, free
        )
    estimates = Estimates.of(facts.table, rates, splits, will_loop=True)
    seconds = around.seconds(estimates)
    for each, at in estimates.ranges.items():
        best = splits[each][tilings.best_of_each_pattern(splits[each], seconds[at], tuning.SPLITS_PROPOSED)]
        # A wider split pays only if the neighbours widen too, so it is judged as if they had.
        wider = tilings.widened(each.profile, rates, each.profile.splittable, own[each][0])
        everything = range(len(each.profile.op.operands))
        splits[each] = joined(
            best, tilings.cheapest(each.profile, rates, wider, everything, tuning.SPLITS_PROPOSED - 1)
        )
    return splits


def _with_pins(facts: StageFacts, splits: Tilings) -> dict[OpClass, Array]:
    return {**splits, **{each: decided.tiling.counts[None] for each, decided in facts.pinned.items()}}
