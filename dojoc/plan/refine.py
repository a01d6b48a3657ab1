"""Further candidates for the ops on which a plan loses time, found in the surroundings that the plan gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dojoc.plan import tilings
from dojoc.plan.cost import Estimates, Rates
from dojoc.plan.kinds import Kind
from dojoc.plan.layout import result_layout, split_of
from dojoc.plan.plan import Plan
from dojort.dtypes import Array
from dojort.program.split import Split

_SPLITS_ADDED, _WIDER_ADDED = 3, 2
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

    def waits(self, estimates: Estimates) -> Array:
        """What its transfers add to each tiling."""
        seconds = estimates.store_seconds(self.is_spilled)
        for at, stream in enumerate(estimates.operands):
            in_dram = at in self.in_dram
            if at in self.layouts and (estimates.rates.machine.dram.is_local or not in_dram):
                seconds = seconds + estimates.fetch_seconds(at, [self.layouts[at]], in_dram=in_dram)[0]
            else:
                seconds = seconds + (estimates.dram_seconds(stream) if in_dram else estimates.typical_seconds(at))
        return seconds


def better_tilings(
    plan: Plan, losses: Mapping[Kind, float], seconds: float, rates: Rates, allowed: Mapping[Kind, tuple[bool, ...]]
) -> dict[Kind, Array]:
    """For the kinds whose `losses` are largest beside the plan's `seconds`: (tiling, y/x/trips, factor)."""
    found = {}
    for kind in sorted(losses, key=losses.__getitem__, reverse=True)[:_MOST_KINDS]:
        if losses[kind] > _WORTHWHILE * seconds:
            profile, around = kind.profile, Surroundings.of(kind, plan)
            splits = tilings.all_splits(profile.op.sizes, allowed[kind], rates.rows, rates.columns)
            estimates = Estimates(profile, rates, splits)
            waits = around.waits(estimates)
            # Loops hide most of the shorter of the two.
            scores = estimates.compute + waits - 0.75 * np.minimum(estimates.compute, waits)
            best = tilings.best_of_each_pattern(splits, scores, _SPLITS_ADDED)
            now = plan.ops[kind.members[0].result.name].tiling
            own = np.array([now.y, now.x, [1] * len(now.y)], np.int64)
            # A wider split pays only if the neighbours widen too, so it is judged as if they had.
            wider = tilings.widened(profile, rates, allowed[kind], own)
            wider = tilings.cheapest(profile, rates, wider, range(len(profile.op.operands)), _WIDER_ADDED)
            splits = tilings.distinct(np.concatenate([splits[best], wider, [own]]))
            found[kind] = tilings.with_loops(profile, rates, splits, around.waits, _SHARES)
    return found
