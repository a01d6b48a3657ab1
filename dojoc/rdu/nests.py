"""Ways to cut one op into tiles over time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import log, prod

from dojoc.plan.profile import Profile
from dojort.rdu.code import Nest, block_of
from dojort.rdu.pcu import Task, scratch_bytes

_TILES_TO_OVERLAP = 32
_SLOTS = 3


def streamed(profile: Profile, order: Sequence[int], count: int, shard: int | None, ranks: int) -> Nest:
    """About `count` tiles: the first factor of `order` is cut as finely as it takes, then the next."""
    op = profile.op
    tile, loops = list(block_of(op.sizes, shard, ranks)), list[int]()
    for factor in order:
        is_within_a_sum = loops and loops[-1] >= op.rank > factor
        if count > 1 and tile[factor] > 1 and profile.splittable[factor] and not is_within_a_sum:
            loops.append(factor)
            tile[factor], count = -(-tile[factor] // count), count // tile[factor]
    return Nest(op.sizes, tuple(tile), tuple(loops), shard)


def blocked(profile: Profile, task: Task, shard: int | None, ranks: int, room: float) -> Nest:
    """Blocks that fit in `room` bytes and read the operands again as little as they can, for an op on its own."""
    op = profile.op
    block = block_of(op.sizes, shard, ranks)

    def nest_of(tile: Sequence[int]) -> Nest:
        return Nest(op.sizes, tuple(tile), tuple(f for f in profile.loop_order if tile[f] < block[f]), shard)

    def held_and_moved(nest: Nest) -> tuple[float, float]:
        trips = nest.trips(ranks)
        result = prod(nest.tile[: op.rank]) * op.result.dtype.bytes
        held = scratch_bytes(replace(task, tile=nest.tile)) + result * (_SLOTS if result < op.result.bytes else 1)
        moved = prod(block[: op.rank]) * op.result.dtype.bytes
        for operand, factors in zip(op.operands, op.operand_factors):
            size, shape = operand.value.dtype.bytes, operand.value.shape
            if operand.access.lookups:
                continue
            for index in operand.access.indexes:
                first, last = index.bounds(nest.tile)
                size *= min(last + 1 - first, index.length(shape))
            depth = max((level + 1 for level, factor in enumerate(nest.loops) if factor in factors), default=0)
            held, moved = held + size * (_SLOTS if depth else 1), moved + size * prod(trips[:depth])
        return held, moved

    nest = nest_of(block)
    held, moved = held_and_moved(nest)
    while held > room or prod(nest.trips(ranks)) < _TILES_TO_OVERLAP:
        halves = [
            nest_of([-(-length // 2) if f == factor else length for f, length in enumerate(nest.tile)])
            for factor, length in enumerate(nest.tile)
            if length > 1 and profile.splittable[factor]
        ]
        if not halves:
            break

        def price(half: Nest, held: float = held, moved: float = moved) -> float:
            """Traffic gained for memory saved. The first cut of a whole operand adds slots, and pays off later."""
            new_held, new_moved = held_and_moved(half)
            saved = log(held / new_held)
            return (
                (log(new_moved / moved) + 0.02) / saved if saved > 0.01 else 1e3 + new_held / held + new_moved / moved
            )

        best = min(halves, key=price)
        if held <= room and held_and_moved(best)[1] > 1.02 * moved:
            break
        nest, (held, moved) = best, held_and_moved(best)
    return nest
