"""One rank's memories: bytes at real addresses, each marked with the tensor that last wrote it."""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from typing import NamedTuple

import numpy as np

from dojort.checked.memory import FaultError
from dojort.checked.rdu.boxes import Box, block, lengths, within
from dojort.dtypes import Array
from dojort.rdu.code import Home, Space, block_of


def span(home: Home, ranks: int) -> range:
    tensor = home.tensor
    return range(home.address, home.address + prod(block_of(tensor.shape, tensor.shard, ranks)) * tensor.dtype.bytes)


def named(home: Home) -> str:
    return f"{home.tensor.space} {home.address:#x} {home.tensor.dtype}{list(home.tensor.shape)}"


def used_bytes(homes: Collection[Home], ranks: int) -> dict[tuple[Space, int], int]:
    used: dict[tuple[Space, int], int] = {}
    for home in homes:
        used[home.tensor.memory] = max(used.get(home.tensor.memory, 0), span(home, ranks).stop)
    return used


class _Placed(NamedTuple):
    """A rank's block of a tensor, as views of its memory."""

    box: Box
    mark: int
    writers: Array  # With a last axis over the bytes of an element
    elements: Array | None


class Memories:
    def __init__(self, homes: Collection[Home], rank: int, ranks: int, has_values: bool) -> None:
        used = used_bytes(homes, ranks)
        writers = {space: np.zeros(size, np.min_scalar_type(len(homes))) for space, size in used.items()}
        contents = {space: np.zeros(size * has_values, np.uint8) for space, size in used.items()}
        self._placed: dict[Home, _Placed] = {}
        for mark, home in enumerate(homes, 1):
            tensor, where = home.tensor, slice(home.address, span(home, ranks).stop)
            shape = block_of(tensor.shape, tensor.shard, ranks)
            self._placed[home] = _Placed(
                block(tensor.shape, tensor.shard, rank, ranks),
                mark,
                writers[tensor.memory][where].reshape(*shape, tensor.dtype.bytes),
                contents[tensor.memory][where].view(tensor.dtype.numpy).reshape(shape) if has_values else None,
            )

    def own(self, home: Home) -> Box:
        return self._placed[home].box

    def write(self, home: Home, box: Box, data: Array | None) -> None:
        placed, part = self._part(home, box)
        placed.writers[part] = placed.mark
        if placed.elements is not None:
            placed.elements[part] = data

    def write_rows(self, home: Home, box: Box, dim: int, positions: Array | None, data: Array | None) -> None:
        """Along `dim`, each element of `box` goes to its position, if this rank has that. The rest must be there."""
        own, shape = self.own(home), lengths(box)
        held = self.read(home, (*box[:dim], own[dim], *box[dim + 1 :]))
        if held is not None and positions is not None and data is not None:
            places = np.broadcast_to(positions.reshape(positions.shape[: len(shape)]), shape) - own[dim].start
            mine = list(np.nonzero((places >= 0) & (places < len(own[dim]))))
            values, mine[dim] = data.reshape(shape)[tuple(mine)], places[tuple(mine)]
            held[tuple(mine)] = values

    def read(self, home: Home, box: Box) -> Array | None:
        """The box's elements in the stored type, possibly as a view."""
        placed, part = self._part(home, box)
        if (is_wrong := placed.writers[part] != placed.mark).any():
            if not (mark := placed.writers[part][is_wrong][0]):
                raise FaultError("read of unwritten memory", f"nothing has written that part of {named(home)}")
            other = list(self._placed)[mark - 1]
            raise FaultError("read of overwritten memory", f"it reads {named(home)}, where {named(other)} lies")
        return None if placed.elements is None else np.asarray(placed.elements[part])

    def _part(self, home: Home, box: Box) -> tuple[_Placed, tuple[slice, ...]]:
        placed = self._placed[home]
        if any(part.start < own.start or part.stop > own.stop for part, own in zip(box, placed.box)):
            raise FaultError("access out of range", f"another rank holds that part of {named(home)}")
        return placed, within(box, placed.box)
