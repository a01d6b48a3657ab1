"""The algebra of accesses: their normal form, and reading one through another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

from dojoc.ir.graph import REMEMBERED_FORMS, Op, Operand, Shape
from dojort.kernel.access import Access, Index

# For each factor of one op, its position in terms of another op's factors. The `dims` of these indexes mean nothing.
Places = Mapping[int, Index]


def at_factor(factor: int) -> Index:
    return Index((), ((factor, 1),))


@lru_cache(REMEMBERED_FORMS)
def identity_access(shape: Shape) -> Access:
    return Access.plain([None if length == 1 else dim for dim, length in enumerate(shape)])


def substitute(index: Index, places: Places, sizes: Sequence[int]) -> Index:
    """`index` over the factors of `places`, which have `sizes`."""
    terms: dict[int, int] = {}
    offset = index.offset
    for old, scale in index.terms:
        offset += scale * places[old].offset
        for factor, coefficient in places[old].terms:
            terms[factor] = terms.get(factor, 0) + scale * coefficient
    return Index(
        index.dims, tuple(sorted((f, c) for f, c in terms.items() if c and sizes[f] > 1)), offset, index.lookup
    )


def normalize(operand: Operand, sizes: Sequence[int]) -> Operand:
    """The same elements, with merged dimensions apart wherever that is affine, and no fill unless it can be read."""
    shape, access = operand.value.shape, operand.access
    parts = (part for index in access.indexes for part in separate(index, shape, sizes))
    indexes = tuple(sorted(parts, key=lambda index: index.dims))
    fill = access.fill if access.fill and access.overhangs(shape, sizes) else 0
    return (
        operand if indexes == access.indexes and fill is access.fill else Operand(operand.value, Access(indexes, fill))
    )


def separate(index: Index, shape: Shape, sizes: Sequence[int]) -> list[Index]:
    """`index` cut between its dimensions wherever the inner part never carries into the outer one."""
    if len(index.dims) == 1:
        return [index]
    long = tuple(dim for dim in index.dims if shape[dim] > 1) or index.dims[:1]
    if long != index.dims:
        units = [Index((dim,)) for dim in index.dims if dim not in long]
        return units + separate(replace(index, dims=long), shape, sizes)
    for cut, length in _cuts(index, shape):
        inner = Index(index.dims[cut:], tuple((f, c) for f, c in index.terms if c % length), index.offset)
        first, last = inner.bounds(sizes)
        if (row := first // length) == last // length:
            outer = Index(index.dims[:cut], tuple((f, c // length) for f, c in index.terms if c % length == 0), row)
            inner = replace(inner, offset=index.offset - row * length)
            return separate(outer, shape, sizes) + separate(inner, shape, sizes)
    return [index]


def separating_splits(index: Index, shape: Shape, sizes: Shape) -> Iterator[tuple[int, int]]:
    """Each (factor, inner size) such that splitting the factor in two lets `index` separate."""
    for _, length in _cuts(index, shape):
        for factor, coefficient in index.terms:
            inner, remainder = divmod(length, abs(coefficient))
            if remainder or not 1 < inner < sizes[factor] or sizes[factor] % inner:
                continue
            split = replace(index, terms=(*index.terms, (len(sizes), coefficient * inner)))
            split_sizes = (*sizes[:factor], inner, *sizes[factor + 1 :], sizes[factor] // inner)
            if len(separate(split, shape, split_sizes)) > 1:
                yield factor, inner


def _cuts(index: Index, shape: Shape) -> list[tuple[int, int]]:
    """Each boundary between its dimensions, with the number of elements inside it."""
    if index.lookup is not None:
        return []
    return [(cut, prod(shape[dim] for dim in index.dims[cut:])) for cut in range(1, len(index.dims))]


def align(producer: Op, access: Access) -> tuple[Op, dict[int, Index]] | None:
    """Where a reader with this (normalized) access needs each result factor of `producer`.

    Dimensions that the access merges become one factor of the op that is returned. None if they cannot, or if the
    producer is a user-defined operator, whose factors are its signature's.
    """
    if producer.call:
        return None
    places = {}
    for index in access.indexes:
        if len(index.dims) > 1:
            if (merged := _merge_factors(producer, index.dims)) is None:
                return None
            producer = merged
            places.update({dim: Index(()) for dim in index.dims})
        places[index.dims[-1]] = index
    return producer, places


def _merge_factors(op: Op, factors: Sequence[int]) -> Op | None:
    """`op` with the last of `factors` running over all of them."""
    if pinned_factors(op).intersection(factors) or any(s.fn == "index" and s.factors[0] in factors for s in op.body):
        return None
    strides = {factor: prod(op.sizes[f] for f in factors[at + 1 :]) for at, factor in enumerate(factors)}
    operands = []
    for operand in op.operands:
        if (merged := _merge_in_operand(operand, op.sizes, strides, factors[-1])) is None:
            return None
        operands.append(merged)
    sizes = [1 if factor in strides else size for factor, size in enumerate(op.sizes)]
    sizes[factors[-1]] = prod(op.sizes[factor] for factor in factors)
    result = replace(op.result, shape=tuple(sizes[: op.rank]))
    return replace(op, result=result, sizes=tuple(sizes), operands=tuple(operands))


def _merge_in_operand(operand: Operand, sizes: Shape, strides: Mapping[int, int], last: int) -> Operand | None:
    def weight(index: Index) -> int:
        return max((strides.get(factor, 0) for factor, _ in index.terms), default=0)

    shape, access = operand.value.shape, operand.access
    joined = sorted(filter(weight, access.indexes), key=weight, reverse=True)
    if not joined:
        return operand
    if any(index.overhangs(shape, sizes) for index in joined[1:]):
        return None
    terms: dict[int, int] = {}
    offset = 0
    for index in joined:
        length = index.length(shape)
        terms, offset = {f: c * length for f, c in terms.items()}, offset * length + index.offset
        for factor, coefficient in index.terms:
            terms[factor] = terms.get(factor, 0) + coefficient
    if any(terms.get(factor, 0) != terms.get(last, 0) * stride for factor, stride in strides.items()):
        return None
    kept = tuple((f, c) for f, c in terms.items() if f == last or f not in strides)
    merged = Index(tuple(dim for index in joined for dim in index.dims), kept, offset)
    return Operand(operand.value, Access((merged, *(i for i in access.indexes if not weight(i))), access.fill))


def pinned_factors(op: Op) -> set[int]:
    """The factors that a scan runs along or a scatter aims at. They can be renamed, but not split, merged or cut."""
    if call := op.call:
        return set(call.factors(call.whole))
    scans = {step.factors[0] for step in op.body if step.fn in ("cumsum", "argsort")}
    return scans | {step.number for step in op.body if step.fn.startswith("scatter")}


def through_view(operand: Operand, sizes: Shape, view: Op) -> Operand | None:
    """The same elements as `operand`, read from what `view` reads. None if no single access says that."""
    if (aligned := align(view, operand.access)) is None:
        return None
    view, places = aligned
    source = view.operands[0]
    shape, indexes, fill = source.value.shape, list(source.access.indexes), source.access.fill
    overhanging = {f: place.bounds(sizes) for f, place in places.items() if place.overhangs(operand.value.shape, sizes)}
    if overhanging:
        if fill != operand.access.fill and source.access.overhangs(shape, view.sizes):
            return None
        fill = operand.access.fill
        for factor in overhanging:
            if not any(
                _stays_outside(index, index.length(shape), view.sizes, factor, overhanging) for index in indexes
            ):
                return None
    for factor, place in places.items():
        if place.lookup is not None:
            # Only a whole, unshifted dimension keeps the lookup's range check.
            users = [at for at, index in enumerate(indexes) if factor in dict(index.terms)]
            if len(users) != 1:
                return None
            index = indexes[users[0]]
            if (index.terms, index.offset, index.length(shape)) != (((factor, 1),), 0, view.sizes[factor]):
                return None
            indexes[users[0]] = Index(index.dims, lookup=place.lookup)
    access = Access(tuple(substitute(index, places, sizes) for index in indexes), fill)
    return normalize(Operand(source.value, access), sizes)


def _stays_outside(
    index: Index, length: int, sizes: Shape, factor: int, overhanging: Mapping[int, tuple[int, int]]
) -> bool:
    """Whether `index` is out of range wherever `factor` is, so that it gives the fill and never neighbouring data."""
    if [f for f, _ in index.terms if f in overhanging] != [factor]:
        return False
    coefficient = dict(index.terms)[factor]
    low, high = replace(index, terms=tuple(term for term in index.terms if term[0] != factor)).bounds(sizes)

    def leaves(position: int, upward: bool) -> bool:
        return low + coefficient * position >= length if upward else high + coefficient * position < 0

    first, last = overhanging[factor]
    before = first >= 0 or leaves(-1, coefficient < 0)
    return before and (last < sizes[factor] or leaves(sizes[factor], coefficient > 0))
