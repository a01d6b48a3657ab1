"""One core's part in a compute instruction."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial
from math import prod

import numpy as np

from dojort.checked.core import Core, Order
from dojort.checked.memory import FaultError, slot_of
from dojort.checked.notation import compute_text
from dojort.checked.parcels import Origin, origins, trip_offsets
from dojort.dtypes import Array, convert
from dojort.kernel.access import Access
from dojort.kernel.evaluate import UFUNCS, Frame, evaluate
from dojort.kernel.views import affine_view
from dojort.mesh.instructions import Compute, View, iteration_number
from dojort.mesh.split import Split


class Operand:
    """A view of a buffer at one trip of the loops."""

    def __init__(self, view: View, split: Split, counters: tuple[int, ...], microbatch: int) -> None:
        self.slot = slot_of(view.buffer, microbatch, iteration_number(split, counters, view.buffer.depth))
        offsets = trip_offsets(split, counters if view.whole else ())
        self.elements = partial(_elements, view.buffer.shape, view.access, split.tile, offsets)
        self.part = self._inside if view.whole and split.loops else None

    def read(self, core: Core) -> Array:
        """With an axis per factor; empty in a run without values."""
        held = core.memories["sram"].read(self.slot, self.part).elements
        if not core.team.world.has_values:
            return held
        return np.asarray(held[self.elements()]).astype(self.slot.buffer.dtype.carrier, copy=False)

    def _inside(self) -> Array:
        elements = self.elements()
        return elements[elements >= 0]


class ComputeOrder(Order):
    def __init__(
        self, compute: Compute, counters: tuple[int, ...], microbatch: int, columns: int, seconds: float
    ) -> None:
        self._compute, self._microbatch, self._seconds = compute, microbatch, seconds
        split = compute.split
        self._origins, self._offsets = origins(split, columns), trip_offsets(split, counters)
        self._operands = [Operand(view, split, counters, microbatch) for view in compute.operands]
        self._result = Operand(compute.result, split, counters, microbatch)
        self._scratch = compute.scratch and slot_of(compute.scratch, microbatch)
        self._combine = compute.accumulate if any(counters[compute.result.buffer.depth :]) else None
        self._replaced = [operand for operand in self._operands if operand.slot == self._result.slot]
        self._is_safe = all(np.all(old.elements() == self._result.elements()) for old in self._replaced)

    def run(self, core: Core) -> bool:
        if core.member not in self._origins:
            return True
        sram, result, site = core.memories["sram"], self._result, self._text
        if not self._is_safe:
            raise FaultError("race", f"it writes {result.slot} in place, but reads it at other elements")
        earlier = result.read(core) if self._combine or self._replaced else None
        # It writes while it reads, so an operand that lies under its scratch or its result is lost.
        if self._scratch:
            sram.write(self._scratch, site)
        region = sram.write(result.slot, site, result.part)
        operands = [operand.read(core) for operand in self._operands]
        if self._scratch:
            sram.read(self._scratch)
        if core.team.world.has_values:
            tile = evaluate(self._compute.body, operands, self._frame(core))
            tile = UFUNCS[self._combine](earlier, tile) if self._combine else tile
            region.elements[result.elements()] = convert(tile, result.slot.buffer.dtype)
        core.seconds += self._seconds
        return True

    def shown(self, core: Core) -> str:
        return self._text()

    def _text(self) -> str:
        return compute_text(self._compute)

    def _frame(self, core: Core) -> Frame:
        split = self._compute.split
        starts = zip(_within(split.tile), self._origins[core.member], self._offsets)
        positions = tuple(within + (origin + offset) for within, origin, offset in starts)
        axes = tuple(range(len(split.tile)))
        return Frame(split.tile, axes, positions, split.sizes, self._microbatch, core.team.replica)


@lru_cache(maxsize=256)
def _within(tile: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(np.indices(tile, sparse=True))


@lru_cache(maxsize=256)
def _elements(shape: tuple[int, ...], access: Access, tile: tuple[int, ...], offsets: Origin) -> Array:
    """Where each point of a tile lies in a buffer. Padding may lie past its end, and is given as -1."""
    indexes = [
        replace(index, offset=index.offset + sum(step * offsets[factor] for factor, step in index.terms))
        for index in access.indexes
    ]
    return affine_view(np.arange(prod(shape)).reshape(shape), indexes, tile, -1)
