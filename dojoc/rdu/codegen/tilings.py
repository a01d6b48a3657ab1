"""Ways to cut one op into tiles over time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import count, product
from math import ceil, log2, prod

import numpy as np

from dojoc.analysis.profile import Profile
from dojoc.rdu.axes import cuttable
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.rdu.code import Nest, block_of


class Tilings:
    """For an op of which the ranks divide the factor `shard`. An operand with no `element_bytes` takes no buffer."""

    def __init__(self, profile: Profile, element_bytes: Sequence[int], shard: int | None, ranks: int) -> None:
        self._profile, self._op, self._element_bytes = profile, profile.op, element_bytes
        self._cuttable = cuttable(profile)
        self._shard, self._block = shard, block_of(profile.op.sizes, shard, ranks)
        self.streamed = cache(self._streamed)

    def _streamed(self, order: tuple[int, ...], tiles: int, side: int) -> Nest:
        """About so many tiles: the first factor of `order` is cut as finely as it takes, then the next.

        A length that is near a multiple of `side` becomes that multiple, and no tile has far fewer points than that.
        """
        tile, loops = list(self._block), list[int]()
        if side > 1:
            tiles = min(tiles, ceil(prod(tile[f] for f in order if f < self._op.rank) / (tuning.USABLE_SHARE * side)))
        for factor in order:
            is_within_a_sum = loops and loops[-1] >= self._op.rank > factor
            if tiles > 1 and tile[factor] > 1 and self._cuttable[factor] and not is_within_a_sum:
                loops.append(factor)
                tile[factor], tiles = -(-tile[factor] // tiles), tiles // tile[factor]
                tile[factor] = min(round(tile[factor] / side) * side or tile[factor], self._block[factor])
        return Nest(self._op.sizes, tuple(tile), tuple(loops), self._shard)

    def blocked(self, room: float) -> Nest:
        """Blocks that fit in `room` bytes and read the operands again as little as they can, for an op on its own."""
        tiles, held, moved, counts = self._blocks
        # Few tiles cannot overlap their transfers, and many spend their time starting.
        price = moved * (1 + 2 / counts + counts / tuning.MOST_TILES)
        tile = tiles[np.where(held <= room, price, np.inf).argmin() if held.min() <= room else held.argmin()].tolist()
        loops = tuple(factor for factor in self._profile.loop_order if tile[factor] < self._block[factor])
        return Nest(self._op.sizes, tuple(tile), loops, self._shard)

    def may_fit(self, nests: Sequence[Nest], room: float) -> list[bool]:
        tiles = np.array([nest.tile for nest in nests], float).reshape(len(nests), len(self._block))
        return (self._held(tiles, 1) <= room).tolist()

    @cached_property
    def _blocks(self) -> tuple[Array, Array, Array, Array]:
        """Tiles whose sides are halved again and again, with the bytes that each holds and moves, and its count."""
        block, op = np.array(self._block, float), self._op
        steps = [ceil(log2(size)) * may for size, may in zip(self._block, self._cuttable)]
        stride = next(each for each in count(1) if prod(-(-step // each) + 1 for step in steps) <= tuning.MOST_CHOICES)
        cuts = np.array(list(product(*(range(0, step + stride, stride) for step in steps))), float)
        tiles = np.ceil(block / 2**cuts)
        trips = np.ceil(block / tiles)
        tiles, trips = (each[trips.prod(axis=1) <= tuning.MOST_TILES] for each in (tiles, trips))
        moved = np.full(len(tiles), block[: op.rank].prod() * op.result.dtype.bytes)
        for window, factors in zip(self._windows(tiles), op.operand_factors):
            again, is_outer = np.ones(len(tiles)), np.zeros(len(tiles), bool)
            for factor in reversed(self._profile.loop_order):
                is_outer |= (trips[:, factor] > 1) & (factor in factors)
                again *= np.where(is_outer, trips[:, factor], 1)
            moved += window * again
        return tiles.astype(int), self._held(tiles, slots=3), moved, trips.prod(axis=1)

    def _held(self, tiles: Array, slots: int) -> Array:
        """The bytes in a kernel's buffers, of which those that change take so many slots."""
        op, is_cut = self._op, tiles < self._block
        results = tiles[:, : op.rank].prod(axis=1)
        held = results * op.result.dtype.bytes * np.where(is_cut[:, : op.rank].any(axis=1), slots, 1)
        kept = sum(tiles[:, list(factors)].prod(axis=1) for factors in self._profile.work.kept)
        held += (kept + results * is_cut[:, op.rank :].any(axis=1)) * op.result.dtype.wide.bytes
        for window, factors in zip(self._windows(tiles), op.operand_factors):
            held += window * np.where(is_cut[:, list(factors)].any(axis=1), slots, 1)
        return held

    def _windows(self, tiles: Array) -> Iterator[Array]:
        """The bytes of each operand that a tile reads."""
        for operand, size in zip(self._op.operands, self._element_bytes):
            window = np.full(len(tiles), float(size))
            for index in operand.access.indexes:
                span = 1 + sum(abs(coefficient) * (tiles[:, factor] - 1) for factor, coefficient in index.terms)
                length = index.length(operand.value.shape)
                window *= np.minimum(span, length) if index.lookup is None else length
            yield window
