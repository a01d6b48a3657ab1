"""Takes tokens to the blocks of their experts and back, without a sort. The first dimension is always the pools."""

from __future__ import annotations

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.capacity import Room
from dojoc.ir.ops.elementwise import apply, cast, iota
from dojoc.ir.ops.movement import broadcast_to, reshape, slice_axis
from dojoc.ir.ops.reduction import cumsum, reduce
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step


def route(chosen: Tensor, experts: int, room: Room) -> tuple[Tensor, Tensor, Tensor]:
    """From the experts of each (token, choice): its row among all blocks, each row's token, and each block's expert.

    Padding repeats the first token, and nothing reads what comes of it.
    """
    builder, chosen, (pools, tokens, choices) = chosen.builder, cast(chosen, DType.I64), chosen.shape
    column, block = reshape(chosen, (*chosen.shape, 1)), iota(builder, (1, room.blocks), 1)
    seen = cumsum(_count(apply("eq", column, iota(builder, (experts,), 0)), 2), 1)
    is_later = iota(builder, (1, choices), 1) >= iota(builder, (choices, 1), 0)  # A token may choose an expert twice.
    repeats = _count(apply("eq", column, reshape(chosen, (pools, tokens, 1, choices))) & is_later, 3)
    # One flat lookup, or the runs of a long sum would cut the tokens of all that follows in two.
    entries = iota(builder, (tokens, 1), 0) * experts + chosen
    turns = cast(_entries(seen, entries) - repeats, DType.I64)
    if room.is_whole:
        places, owners = chosen * room.length + turns, broadcast_to(block, (pools, experts))
    elif room.length == 1:
        places = broadcast_to(reshape(block, (tokens, choices)), chosen.shape)
        owners = reshape(chosen, (pools, room.blocks))
    else:
        taken = apply("div", cast(slice_axis(seen, 1, -1, None), DType.I64) + (room.length - 1), room.length)
        ends = cumsum(taken, 2)
        places = _entries(ends - taken, chosen) * room.length + turns
        owners = apply("min", cast(_count(reshape(block, (room.blocks, 1)) >= ends, 2), DType.I64), experts - 1)
    body = [
        Step("load", DType.I64, value=0),
        Step("index", DType.I64, factors=(2,)),
        Step("scatter_add", DType.I64, (0, 1), value=1, factors=(2, 3)),
    ]
    shape, read = (pools, room.blocks * room.length), [(places, Access.plain([0, 2, 3]))]
    sources = builder.emit(shape, DType.I64, read, body, [tokens, choices])
    return places, reshape(sources, (pools, room.blocks, room.length)), owners


def take_rows(x: Tensor, places: Tensor) -> Tensor:
    """(pool, ..., width) at (pool, i, j) gives (pool, i, j, width)."""
    operands = [(places, Access.plain(range(3))), (x, _rows(x, 3))]
    return x.builder.emit((*places.shape, x.shape[-1]), x.dtype, operands, [Step("load", x.dtype, value=1)])


def mix_rows(x: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    """The sum over j of those rows times their `shares`, without storing them."""
    wide, by_choice = x.dtype.wide, Access.plain([0, 1, 3])
    operands = [(places, by_choice), (x, _rows(x, 2)), (cast(shares, wide), by_choice)]
    body = [Step("load", x.dtype, value=1), Step("cast", wide, (0,)), Step("load", wide, value=2)]
    body += [Step("mul", wide, (1, 2)), Step("reduce_add", wide, (3,), factors=(3,))]
    return x.builder.emit((*places.shape[:2], x.shape[-1]), wide, operands, body, places.shape[2:])


def _entries(table: Tensor, places: Tensor) -> Tensor:
    return reshape(take_rows(reshape(table, (*table.shape, 1)), places), places.shape)


def _rows(x: Tensor, along: int) -> Access:
    looked_up = Index(tuple(range(1, x.rank - 1)), lookup=0)
    return Access((Index((0,), ((0, 1),)), looked_up, Index((x.rank - 1,), ((along, 1),))))


def _count(mask: Tensor, axis: int) -> Tensor:
    return reduce(cast(mask, DType.I32), "add", [axis])
