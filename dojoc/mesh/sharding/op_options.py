"""The options of one kind of op: its tilings, each with a home for its result."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from dojoc.analysis.op_classes import Kind
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.mesh.sharding.rates import Rates
from dojoc.mesh.sharding.reshard_distance import Owners
from dojoc.plan.mesh import Home, Tiling
from dojort.dtypes import Array, DType
from dojort.mesh.instructions import aligned
from dojort.mesh.split import Split

# A larger result leaves its readers no room to work in, and the relaxation would keep a fraction of it.
_LARGEST_SHARE = 0.75


def block_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return aligned(prod(shape) * dtype.bytes)


def _numbered(layouts: list[Split]) -> tuple[list[Split], Array]:
    """The distinct ones, and each layout's place among them."""
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
    return list(numbers), np.array([numbers[layout] for layout in layouts], int)


class Menu:
    """Every tiling with its result in DRAM, and then those whose result can stay in SRAM; or only the pinned `home`."""

    def __init__(
        self, kind: Kind, rates: Rates, counts: Array, leads: Sequence[float], parks: bool, home: Home | None = None
    ) -> None:
        self.kind, self.op, self.counts = kind, kind.profile.op, counts
        self.estimates = estimates = Estimates(kind.profile, rates, counts, leads)
        self.tilings = [Tiling.of(row) for row in counts]
        self.splits = [split_of(kind.profile, tiling) for tiling in self.tilings]
        sram = rates.machine.core.sram
        homes = [result_layout(self.op.result.shape, split) for split in self.splits]
        held = np.array([block_bytes(each.tile, self.op.result.dtype) for each in homes])
        spilled = np.flatnonzero(estimates.work_bytes(spilled=True) <= sram)
        kept = held * (1 if parks else max(kind.copies, 1))
        fits = (kept + estimates.work_bytes(spilled=False) <= sram) & (kept <= _LARGEST_SHARE * sram)
        staying = np.flatnonzero(fits & (not kind.is_output))
        if home:
            spilled, staying = np.flatnonzero([home == "dram"]), np.flatnonzero([home != "dram"])
        self.tiling = np.concatenate([spilled, staying])
        self.spilled = np.arange(len(self.tiling)) < len(spilled)
        self.held = held[self.tiling] * ~self.spilled
        # The result's homes are numbered through those in DRAM, and then those in SRAM.
        # At the edge, all homes in DRAM are alike.
        whole = Split.whole(self.op.result.shape)
        in_dram = [homes[at] if rates.machine.dram.is_local else whole for at in spilled]
        self.dram_layouts, dram_numbers = _numbered(in_dram)
        self.layouts, numbers = _numbered([homes[at] for at in staying])
        self.layout = np.concatenate([dram_numbers, len(self.dram_layouts) + numbers])
        self.dram_owners, self.owners = (Owners(each, whole.sizes) for each in (self.dram_layouts, self.layouts))

    def by_home(self, figure: str) -> Array:
        """A method of the estimates, for each option."""
        spilled, staying = (getattr(self.estimates, figure)(spilled)[self.tiling] for spilled in (True, False))
        return np.where(self.spilled, spilled, staying)
