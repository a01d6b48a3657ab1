"""The options of one op class: its tilings, each with a home for its result."""

from __future__ import annotations

from math import prod

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.analysis.repeats import unique_and_inverse
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.plan.mesh import Home, Tiling
from dojoc.search import tuning
from dojort.dtypes import Array, DType
from dojort.machine.model import Machine
from dojort.mesh.instructions import aligned
from dojort.mesh.split import Split


def block_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return aligned(prod(shape) * dtype.bytes)


class OpOptions:
    """Every tiling with its result in DRAM, and then those whose result can stay in SRAM; or only the pinned `home`.

    `work` is, per tiling, the SRAM that it needs with its result staying and with it spilled.
    """

    def __init__(
        self, of: OpClass, machine: Machine, counts: Array, work: Array, may_offload: bool, home: Home | None
    ) -> None:
        self.counts, result, sram = counts, of.profile.op.result, machine.core.sram
        self.tilings = [Tiling.of(row) for row in counts]
        self.splits = [split_of(of.profile, tiling) for tiling in self.tilings]
        homes = [result_layout(result.shape, split) for split in self.splits]
        held = np.array([block_bytes(each.tile, result.dtype) for each in homes])
        kept = held * (1 if may_offload else max(of.copies, 1))
        fits = (kept + work[0] <= sram) & (kept <= tuning.LARGEST_RESULT * sram) & (not of.is_output)
        fits &= not machine.core.runs_kernels
        spilled, staying = map(
            np.flatnonzero, ([home == "dram"], [home != "dram"]) if home else (work[1] <= sram, fits)
        )

        self.tiling = np.concatenate([spilled, staying])
        self.spilled = np.arange(len(self.tiling)) < len(spilled)
        self.held = held[self.tiling] * ~self.spilled
        # The result's homes are numbered through those in DRAM, and then those in SRAM.
        # At the edge, all homes in DRAM are alike.
        whole = Split.whole(result.shape)
        self.dram_layouts, dram_numbers = unique_and_inverse(
            [homes[at] if machine.dram.is_local else whole for at in spilled]
        )
        self.layouts, numbers = unique_and_inverse([homes[at] for at in staying])
        self.layout = np.concatenate([dram_numbers, len(self.dram_layouts) + numbers])

    def by_home(self, staying: Array, spilled: Array) -> Array:
        """Each option's figure, given each tiling's with its result staying and with it spilled."""
        return np.where(self.spilled, spilled[self.tiling], staying[self.tiling])
