"""Hands out buffers before they have addresses, and tracks where each value lives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from dojoc.ir.graph import Value
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.mesh.instructions import Buffer, Fetch, Instruction, Shards, Space, Wait
from dojort.mesh.split import Split, window


class Storage:
    """Until allocation, a buffer's address is its serial number."""

    def __init__(self, copies: Mapping[Value, int], dram_layouts: Mapping[Value, Split]) -> None:
        self._copies, self._dram_layouts = copies, dram_layouts
        self.names: list[str] = []  # Per serial number, for messages
        self.homes: dict[Value, Shards] = {}
        self.setup: list[Instruction] = []
        self._preloaded: dict[tuple[Shards, Split, Access, Space], Buffer] = {}
        self._tags = count()

    def tag(self) -> int:
        return next(self._tags)

    def buffer(
        self, name: str, space: Space, shape: Sequence[int], dtype: DType, slots: int = 1, depth: int = 0
    ) -> Buffer:
        self.names.append(name)
        return Buffer(space, len(self.names) - 1, tuple(shape), dtype, slots, depth)

    def in_dram(self, value: Value) -> Shards:
        return self._home(value, "dram", self._dram_layouts.get(value) or Split.whole(value.shape))

    def in_sram(self, value: Value, layout: Split) -> Shards:
        return self._home(value, "sram", layout)

    def visiting(self, value: Value, layout: Split) -> Shards:
        """A copy that lasts only within one run of a section."""
        return Shards(self.buffer(value.name, "sram", layout.tile, value.dtype), layout)

    def _home(self, value: Value, space: Space, layout: Split) -> Shards:
        buffer = self.buffer(value.name, space, layout.tile, value.dtype)
        return Shards(replace(buffer, copies=self._copies.get(value, 1)), layout)

    def preload(self, source: Shards, split: Split, access: Access, origin: int, space: Space = "sram") -> Buffer:
        """A window of a tensor in DRAM, fetched once before the first step."""
        if (source, split, access, space) not in self._preloaded:
            shape = window(access, split.tile).shape
            buffer = self.buffer(self.names[source.buffer.address], space, shape, source.buffer.dtype)
            fetch = Fetch(source, split, access, buffer, "load", self.tag(), origin=origin)
            self.setup += [fetch, Wait(fetch.tag, origin)]
            self._preloaded[source, split, access, space] = buffer
        return self._preloaded[source, split, access, space]

    def preload_shards(self, source: Shards, layout: Split, origin: int) -> Shards:
        return Shards(self.preload(source, layout, Access.plain(range(len(layout.sizes))), origin), layout)
