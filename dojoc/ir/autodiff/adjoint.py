"""The adjoint of an access: each element of the tensor receives the sum over all the points that read it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod

from dojoc.ir.autodiff.digits import Change, to_digits
from dojoc.ir.autodiff.summand import Summand, extent
from dojoc.ir.builder import Builder, Tensor, broadcast_access
from dojoc.ir.graph import Shape
from dojoc.ir.ops import cast, full, iota, pad, view, where
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step


def adjoint(summand: Summand, access: Access, shape: Shape, looked_up: Callable[[int], Tensor]) -> Tensor:
    """A tensor of `shape`. `looked_up` gives a lookup's positions, broadcasting against the summand's factors."""
    regular: list[Index] = []
    irregular: list[Index] = []
    for index in access.indexes:
        is_regular = (
            index.lookup is None
            and Access((index,)).factors.isdisjoint(Access(tuple(regular)).factors)
            and to_digits(index, summand.sizes, index.length(shape)) is not None
        )
        (regular if is_regular else irregular).append(index)
    if irregular:
        summand, bins = _scatter(summand, irregular, Access(tuple(regular)).factors, shape, looked_up)
        regular.append(bins)
    digits = []
    for index in sorted(regular, key=lambda index: index.dims):
        for change in to_digits(index, summand.sizes, index.length(shape)) or ():
            summand, index = _changed(summand, change), change.apply(index)
        digits.append(index)
    return _place(summand, digits, shape)


def _changed(summand: Summand, change: Change) -> Summand:
    for factor, new in change.substitution.items():
        first, last = new.bounds(change.sizes)
        if first < 0 or last >= summand.sizes[factor]:
            summand = summand.zero_beyond(factor)
    return summand.substitute(change.substitution, change.sizes)


def _place(summand: Summand, indexes: Sequence[Index], shape: Shape) -> Tensor:
    """Sums to a dimension per digit, pads each digit to its radix, and reads the digits as one position."""
    kept: list[int | None] = []
    radices: list[int] = []
    placed = []
    for index in indexes:
        digits: list[tuple[int | None, int]] = [*sorted(index.terms, key=lambda term: -term[1])]
        if not digits or digits[-1][1] > 1:
            digits.append((None, 1))
        leading = digits[0][0]
        radices.append(1 if leading is None else summand.sizes[leading])
        radices += [higher // lower for (_, higher), (_, lower) in pairwise(digits)]
        strides = [(dim, prod(shape[d] for d in index.dims[at + 1 :])) for at, dim in enumerate(index.dims)]
        placed.append(Index(tuple(range(len(kept), len(radices))), tuple(strides), -index.offset))
        kept += [factor for factor, _ in digits]
    compact = summand.total(kept)
    spaced = pad(compact, [(0, radix - length) for radix, length in zip(radices, compact.shape)])
    access = Access(tuple(placed))
    return (
        spaced if spaced.shape == shape and access == Access.plain(range(len(shape))) else view(spaced, shape, access)
    )


def _scatter(
    summand: Summand, indexes: Sequence[Index], kept: frozenset[int], shape: Shape, looked_up: Callable[[int], Tensor]
) -> tuple[Summand, Index]:
    """Adds up by computed position, for lookups and for diagonals. The bins become a new factor."""
    sizes, builder = summand.sizes, summand.reads[0][0].builder
    position: Tensor | None = None
    for index in indexes:
        length = index.length(shape)
        at = _positions(builder, index, sizes) if index.lookup is None else cast(looked_up(index.lookup), DType.I64)
        # A negative position names no bin, and stays negative through later digits.
        combined = at if position is None else position * length + at
        position = where((at >= 0) & (at < length), combined, -1) if index.overhangs(shape, sizes) else combined
    assert position is not None
    varying = broadcast_access(position.shape, len(sizes)).factors
    updates = summand.reduced_to(kept | varying)
    dims = tuple(dim for index in indexes for dim in index.dims)
    bins = len(sizes)
    summed = sorted(varying - kept) or [bins + 1]
    sizes = (*sizes, prod(shape[dim] for dim in dims), 1)

    # The bins stand where the looked-up dimension does, so an embedding's gradient needs no transpose.
    order = sorted(kept)
    order.insert(min(dims[0], len(order)), bins)
    rank = len(order)
    order += summed
    operands = [
        (x, Access.plain([order.index(bins - x.rank + d) if n > 1 else None for d, n in enumerate(x.shape)]))
        for x in (position, updates)
    ]
    body = [
        Step("load", DType.I64, value=0),
        Step("load", updates.dtype, value=1),
        Step("scatter_add", updates.dtype, (0, 1), order.index(bins), tuple(range(rank, len(order)))),
    ]
    lengths = [sizes[factor] for factor in order]
    binned = builder.emit(lengths[:rank], updates.dtype, operands, body, lengths[rank:])
    remaining = Summand(extent(kept | {bins}, sizes), ((binned, Access.plain(order[:rank])),))
    return remaining, Index(dims, ((bins, 1),))


def _positions(builder: Builder, index: Index, sizes: Shape) -> Tensor:
    total = full(builder, (), index.offset, DType.I64)
    for factor, coefficient in index.terms:
        total = total + iota(builder, extent(frozenset({factor}), sizes), factor) * coefficient
    return total
