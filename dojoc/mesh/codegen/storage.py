"""Hands out buffers before they have addresses, and tracks where each value lives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy

from dojoc.ir.graph import Value
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.mesh.execute.blocks import plain_access, window_shape
from dojort.mesh.instructions import Buffer, Fetch, Instruction, Shards, Space, Wait
from dojort.mesh.split import Split


class Storage:
    """Until allocation, a buffer's address is its serial number."""

    def __init__(self, copies: Mapping[Value, int], dram_layouts: Mapping[Value, Split]) -> None:
        self._copies, self._dram_layouts = copies, dram_layouts
        self.buffers: list[Buffer] = []  # By serial number
        self.names: list[str] = []  # Likewise, for messages
        self.homes: dict[Value, Shards] = {}
        self.images: dict[Value, Shards] = {}  # Where the host puts weights and state
        self.setup: list[Instruction] = []
        self._preloaded: dict[tuple[int, Split, Access, Space], Buffer] = {}

    def copy(self) -> Storage:
        """One that hands out further buffers without changing this one."""
        other = copy(self)
        other.buffers, other.names = list(self.buffers), list(self.names)
        return other

    def buffer(
        self,
        name: str,
        space: Space,
        shape: Sequence[int],
        dtype: DType,
        slots: int = 1,
        depth: int = 0,
        copies: int = 1,
    ) -> Buffer:
        self.names.append(name)
        self.buffers.append(Buffer(space, len(self.buffers), tuple(shape), dtype, slots, depth, copies))
        return self.buffers[-1]

    def in_dram(self, value: Value, *sharers: Value) -> Shards:
        return self._home(value, "dram", self._dram_layouts.get(value) or Split.whole(value.shape), *sharers)

    def in_sram(self, value: Value, layout: Split) -> Shards:
        return self._home(value, "sram", layout)

    def visiting(self, value: Value, layout: Split) -> Shards:
        """A copy that lasts only within one run of a section."""
        return Shards(self.buffer(value.name, "sram", layout.tile, value.dtype), layout)

    def _home(self, value: Value, space: Space, layout: Split, *sharers: Value) -> Shards:
        copies = max(self._copies.get(each, 1) for each in (value, *sharers))
        return Shards(self.buffer(value.name, space, layout.tile, value.dtype, copies=copies), layout)

    def preload(self, source: Shards, split: Split, access: Access, origin: int, space: Space = "sram") -> Buffer:
        """A window of a tensor in DRAM, fetched once before the first step."""
        if (key := (source.buffer.address, split, access, space)) not in self._preloaded:
            shape = window_shape(split, access)
            buffer = self._preloaded[key] = self.buffer(self.names[key[0]], space, shape, source.buffer.dtype)
            fetch = Fetch(source, split, access, buffer, "load", len(self.setup), origin=origin)
            self.setup += [fetch, Wait(fetch.tag, origin)]
        return self._preloaded[key]

    def preload_shards(self, source: Shards, layout: Split, origin: int) -> Shards:
        return Shards(self.preload(source, layout, plain_access(len(layout.sizes)), origin), layout)
