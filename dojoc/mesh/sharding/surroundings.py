"""Where the operands and the result of each op are taken to lie, while its own tilings are weighed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.mesh.sharding.op_table import OpTable
from dojoc.mesh.sharding.rates import Rates
from dojoc.plan.mesh import OpPlan
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.mesh.split import Split


@dataclass(frozen=True)
class Surroundings:
    table: OpTable
    rates: Rates
    in_dram: Array  # Per stream
    layouts: Mapping[int, Split] = field(default_factory=dict)  # Of the streams that are known to lie with cores

    @staticmethod
    def typical(table: OpTable, rates: Rates) -> Surroundings:
        """Weights and large operands come from DRAM, so that loops are found which would stream them."""
        is_large = table.tensor_bytes > rates.machine.cores * rates.machine.core.sram * tuning.LARGE_SHARE
        is_large[table.results] = False
        return Surroundings(table, rates, table.is_weight | is_large | rates.machine.core.runs_kernels)

    @staticmethod
    def guessed(table: OpTable, rates: Rates) -> Surroundings:
        """Results lie in SRAM, but for outputs, the largest, and those that last if there are too many."""
        room = 0 if rates.machine.core.runs_kernels else rates.machine.cores * rates.machine.core.sram
        sizes = {each: each.profile.op.result.bytes for each in table.classes}
        is_full = sum(size * each.copies * len(each.members) for each, size in sizes.items()) > room / 2
        spilled = {c for c, size in sizes.items() if c.is_output or size > room / 2 or (c.copies and is_full)}
        in_dram = ~table.marked((c, at) for c in table.classes for at, source in c.sources if source not in spilled)
        in_dram[table.results] = [each in spilled for each in table.classes]
        return Surroundings(table, rates, in_dram)

    @staticmethod
    def planned(table: OpTable, rates: Rates, decided: Mapping[OpClass, OpPlan]) -> Surroundings:
        in_dram, layouts = list[bool](), {}
        for each in table.classes:
            own = [weight in (None, "streamed") for weight in decided[each].weights]
            for (at, source), _ in reversed(each.sources.most_common()):
                own[at] = decided[source].home == "dram"
                split = split_of(source.profile, decided[source].tiling)
                layouts[table.stream(each, at)] = result_layout(source.profile.op.result.shape, split)
            in_dram += [*own, decided[each].home == "dram"]
        with_cores = {at: each for at, each in layouts.items() if rates.machine.dram.is_local or not in_dram[at]}
        return Surroundings(table, rates, np.array(in_dram, bool), with_cores)

    def waits(self, estimates: Estimates) -> Array:
        """What each flow adds to its op."""
        streams = estimates.flows.stream
        in_dram = self.in_dram[streams]
        seconds = np.where(in_dram, estimates.dram_seconds, estimates.typical_seconds)
        which = np.full(len(self.in_dram), -1)
        which[list(self.layouts)] = np.arange(len(self.layouts))
        if (known := np.flatnonzero(which[streams] >= 0)).size:
            layouts = list(self.layouts.values())
            seconds[known] = estimates.paired_seconds(known, layouts, which[streams[known]], in_dram[known])
        return seconds

    def seconds(self, estimates: Estimates) -> Array:
        return estimates.compute + estimates.total(self.waits(estimates))
