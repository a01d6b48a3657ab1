"""One core's bytes, and what it is known to have put where."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.mesh.instructions import Buffer

# The elements of a buffer that something touches; None for all of them. They are listed only if they could matter.
Part = Callable[[], Array] | None
# The instruction that touches them, as text
Site = Callable[[], str]

_POISON = 0xFF  # NaN in most float types


class FaultError(Exception):
    """A broken rule, yet to be blamed on a core and an instruction."""

    def __init__(self, kind: str, detail: str, element: int | None = None) -> None:
        super().__init__(detail)
        self.kind, self.element = kind, element


class Slot(NamedTuple):
    """The bytes that one trip of one micro-batch uses of a buffer."""

    buffer: Buffer
    start: int
    end: int
    contents: Hashable  # Equal for a write and the reads that are meant to see it

    def __str__(self) -> str:
        return f"{self.buffer.space.upper()} {self.start:#08x}"


def slot_of(buffer: Buffer, microbatch: int, iteration: int = 0) -> Slot:
    start = buffer.address + (microbatch % buffer.copies * buffer.slots + iteration % buffer.slots) * buffer.slot_bytes
    contents = (buffer.address, buffer.shape, buffer.dtype, iteration, microbatch if buffer.copies > 1 else 0)
    return Slot(buffer, start, start + prod(buffer.shape) * buffer.dtype.bytes, contents)


class Use(NamedTuple):
    """A transfer's hold on some elements, from the instruction that starts it until its wait."""

    tag: Hashable
    is_write: bool
    part: Part
    site: Site
    is_update: bool = False


@dataclass(eq=False, slots=True)
class Region:
    slot: Slot
    writer: Site
    elements: Array  # A flat view of the memory's bytes; empty in a run without values
    missing: Array | None = None  # While it is filled piece by piece: the elements yet to be written
    uses: list[Use] = field(default_factory=list)


class Memory:
    def __init__(self, capacity: int, simulated_bytes: int) -> None:
        self._capacity = capacity
        self._bytes = np.zeros(min(simulated_bytes, capacity), np.uint8)
        self._regions: dict[int, Region] = {}
        self._starts: list[int] = []

    def read(self, slot: Slot, part: Part = None) -> Region:
        region = self._regions.get(slot.start)
        if region is None or region.slot.contents != slot.contents:
            for other in self.overlapping(slot):
                kind = "race" if other.uses else "read of overwritten memory"
                raise FaultError(kind, f"it reads {slot}, which holds other data, from `{other.writer()}`")
            raise FaultError("read of unwritten memory", f"it reads {slot}, which nothing has written")
        for use in region.uses:
            if use.is_write and (element := _shared(part, use.part)) is not None:
                detail = f"it reads {slot} without a wait for `{use.site()}`"
                raise FaultError("read of in-flight memory", detail, element)
        if region.missing is not None:
            elements = np.flatnonzero(region.missing) if part is None else part()
            if (unwritten := elements[region.missing[elements]]).size:
                detail = f"it reads element {unwritten[0]} of {slot}, which nothing has written"
                raise FaultError("read of unwritten memory", detail, int(unwritten[0]))
        return region

    def write(self, slot: Slot, site: Site, part: Part = None, needed: Part = None) -> Region:
        """Notes a write, which the caller then makes. Of a buffer written in parts, only `needed` must be filled."""
        region = self._regions.get(slot.start)
        if region is None or region.slot.contents != slot.contents:
            region = self._replace(slot, site)
            if part is not None:
                region.missing = np.full(prod(slot.buffer.shape), needed is None)
                if needed is not None:
                    region.missing[needed()] = True
        for use in region.uses:
            if (element := _shared(part, use.part)) is not None:
                raise _race(slot, use, element)
        region.writer = site
        if part is None:
            region.missing = None
        elif region.missing is not None:
            region.missing[part()] = False
            region.missing = region.missing if region.missing.any() else None
        return region

    def update(self, slot: Slot, site: Site) -> Region:
        """Notes a write to unknown elements of what is there. Other such writes may be under way: their rows agree."""
        region = self.read(slot, _nothing)
        for use in region.uses:
            if not use.is_update:
                raise _race(slot, use, None)
        region.writer = site
        return region

    def overlapping(self, slot: Slot) -> list[Region]:
        last = first = bisect_left(self._starts, slot.end)
        while first and self._regions[self._starts[first - 1]].slot.end > slot.start:
            first -= 1
        return [self._regions[start] for start in self._starts[first:last]]

    def _replace(self, slot: Slot, site: Site) -> Region:
        if slot.start < 0 or slot.end > self._capacity:
            detail = f"it writes {slot} to {slot.end:#08x}, but there are {self._capacity:,} bytes"
            raise FaultError("access out of range", detail)
        for other in self.overlapping(slot):
            if other.uses:
                raise _race(slot, other.uses[0], None)
            del self._regions[other.slot.start]
            self._starts.remove(other.slot.start)
        held = self._bytes[slot.start : slot.end]
        held.fill(_POISON)  # What stays unwritten is padding, which no result may depend on.
        self._regions[slot.start] = region = Region(slot, site, held.view(slot.buffer.dtype.numpy))
        insort(self._starts, slot.start)
        return region


def _nothing() -> Array:
    return np.zeros(0, int)


def _race(slot: Slot, use: Use, element: int | None) -> FaultError:
    verb = "writing" if use.is_write else "reading"
    return FaultError("race", f"it writes {slot} while `{use.site()}` may still be {verb} there", element)


def _shared(one: Part, other: Part) -> int | None:
    """An element that is in both."""
    listed = [part() for part in (one, other) if part is not None]
    if not listed:
        return 0
    both = listed[0][np.isin(listed[0], listed[1])] if listed[1:] else listed[0]
    return int(both.flat[0]) if both.size else None
