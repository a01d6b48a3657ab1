"""Further candidates for the ops on which a plan loses time, found in the surroundings that the plan gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dojoc.analysis.op_classes import Kind
from dojoc.mesh.sharding import tilings
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.reshard_distance import Owners
from dojoc.plan.mesh import Plan
from dojort.dtypes import Array
from dojort.mesh.split import Split

_SPLITS_WEIGHED, _SPLITS_ADDED, _WIDER_ADDED = 800, 3, 2
_SHARES = (np.inf, 0.6, 0.3, 0.1)
_MOST_KINDS = 40
# A kind is worth another look if it waits for more than this share of the step.
_WORTHWHILE = 0.002


@dataclass(frozen=True)
class Surroundings:
    """Where a plan has an op's operands and result."""

    layouts: Mapping[int, Split]  # Of the operands that other ops make
    in_dram: frozenset[int]
    is_spilled: bool

    @staticmethod
    def of(kind: Kind, plan: Plan) -> Surroundings:
        decided, op = plan.ops[kind.members[0].result.name], kind.profile.op
        layouts, in_dram = {}, {at: weight in (None, "streamed") for at, weight in enumerate(decided.weights)}
        for (at, source), _ in reversed(kind.sources.most_common()):
            made = plan.ops[source.members[0].result.name]
            layouts[at] = result_layout(op.operands[at].value.shape, split_of(source.profile, made.tiling))
            in_dram[at] = made.home == "dram"
        return Surroundings(layouts, frozenset(at for at in in_dram if in_dram[at]), decided.home == "dram")

    def has_owners(self, operand: int, rates: Rates) -> bool:
        """Whether it lies with cores, so that its layout matters."""
        return operand in self.layouts and (rates.machine.dram.is_local or operand not in self.in_dram)

    def waits(self, estimates: Estimates) -> Array:
        """What its transfers add to each tiling."""
        seconds = estimates.store_seconds(self.is_spilled)
        for at, stream in enumerate(estimates.operands):
            in_dram = at in self.in_dram
            if self.has_owners(at, estimates.rates):
                owners = Owners([self.layouts[at]], self.layouts[at].sizes)
                seconds = seconds + estimates.fetch_seconds(at, owners, in_dram=in_dram)[0]
            else:
                seconds = seconds + (estimates.dram_seconds(stream) if in_dram else estimates.typical_seconds(at))
        return seconds


def better_tilings(
    plan: Plan, losses: Mapping[Kind, float], seconds: float, rates: Rates, allowed: Mapping[Kind, tuple[bool, ...]]
) -> dict[Kind, Array]:
    """For the kinds whose `losses` are largest beside the plan's `seconds`: (tiling, row, factor)."""
    found = {}
    for kind in sorted(losses, key=losses.__getitem__, reverse=True)[:_MOST_KINDS]:
        if losses[kind] > _WORTHWHILE * seconds:
            profile, around = kind.profile, Surroundings.of(kind, plan)
            splits = tilings.all_splits(profile.op.sizes, allowed[kind], rates.rows, rates.columns)
            splits = tilings.cheapest(profile, rates, splits, list(around.layouts), _SPLITS_WEIGHED)
            estimates = Estimates(profile, rates, splits, will_loop=True)
            best = tilings.best_of_each_pattern(splits, estimates.compute + around.waits(estimates), _SPLITS_ADDED)
            own = tilings.unlooped(plan.ops[kind.members[0].result.name].tiling.counts[None])[0]
            # A wider split pays only if the neighbours widen too, so it is judged as if they had.
            wider = tilings.widened(profile, rates, allowed[kind], own)
            wider = tilings.cheapest(profile, rates, wider, range(len(profile.op.operands)), _WIDER_ADDED)
            splits = tilings.distinct(np.concatenate([splits[best], wider, [own]]))
            found[kind] = tilings.with_loops(profile, rates, splits, around.waits, _SHARES)
    return found
