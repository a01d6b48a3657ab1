"""How an operand is indexed by an op's factors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from dojort.dtypes import Scalar


@dataclass(frozen=True)
class Index:
    """The position `offset + sum(coefficient * factor)` along `dims` of a tensor, flattened in the order given.

    A convolution reads `2*out + tap - 1`, a head split `64*head + d`, a broadcast dimension has no terms, and a merging
    reshape has several `dims`. With `lookup`, the position is instead the value of that (earlier) operand.
    An index with no `dims` adds a dimension of length 1 to a fetched window.
    """

    dims: tuple[int, ...]
    terms: tuple[tuple[int, int], ...] = ()  # (factor, coefficient)
    offset: int = 0
    lookup: int | None = None

    def length(self, shape: Sequence[int]) -> int:
        return prod(shape[dim] for dim in self.dims)

    def bounds(self, sizes: Sequence[int]) -> tuple[int, int]:
        """The first and last position read, when each factor runs over `sizes`."""
        first = last = self.offset
        for factor, coefficient in self.terms:
            if coefficient > 0:
                last += coefficient * (sizes[factor] - 1)
            else:
                first += coefficient * (sizes[factor] - 1)
        return first, last

    def overhangs(self, shape: Sequence[int], sizes: Sequence[int]) -> bool:
        first, last = self.bounds(sizes)
        return first < 0 or last >= self.length(shape)


@dataclass(frozen=True)
class Access:
    """Every dimension of the tensor is in exactly one index. Positions outside it read `fill`; lookups refuse them."""

    indexes: tuple[Index, ...]
    fill: Scalar = 0

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Many tables are keyed by access. Integers alone, so that it holds in another process too."""
        return hash(tuple((index.dims, index.terms, index.offset) for index in self.indexes))

    @staticmethod
    def plain(factors: Sequence[int | None]) -> Access:
        """Dimension d is indexed by `factors[d]`, or stays at 0 where that is None."""
        return Access(tuple(Index((d,), () if f is None else ((f, 1),)) for d, f in enumerate(factors)))

    @cached_property
    def factors(self) -> frozenset[int]:
        """The factors in its terms; a lookup also varies with those of the operand that it names."""
        return frozenset(factor for index in self.indexes for factor, _ in index.terms)

    @cached_property
    def lookups(self) -> tuple[int, ...]:
        return tuple(index.lookup for index in self.indexes if index.lookup is not None)

    @property
    def looks_up_rows(self) -> bool:
        """As opposed to whole matrices, such as experts, which a memory streams like any other data."""
        last = max((index.dims[-1] for index in self.indexes if index.lookup is not None), default=None)
        return last is not None and sum(bool(i.terms) and min(i.dims, default=0) > last for i in self.indexes) < 2

    def overhangs(self, shape: Sequence[int], sizes: Sequence[int]) -> bool:
        return any(index.overhangs(shape, sizes) for index in self.indexes)


def operand_factors(accesses: Sequence[Access]) -> list[frozenset[int]]:
    """The factors that each operand varies with, through lookups too."""
    found: list[frozenset[int]] = []
    for access in accesses:
        found.append(access.factors.union(*(found[operand] for operand in access.lookups)))
    return found
