"""Sums that are not built yet, so that their variables can still be changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from dojoc.ir.builder import Tensor, broadcast_access
from dojoc.ir.graph import Shape
from dojoc.ir.ops import full, view, where
from dojoc.ir.ops.contraction import dot
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step

Read = tuple[Tensor, Access]

# Old factors in terms of new ones, each as an `Index` with no dims
Substitution = Mapping[int, Index]


@dataclass(frozen=True)
class Summand:
    """A number at each point of `sizes`: the one read, `formula` of the reads, or the product of a dot's two reads.

    A formula is zero wherever its first read is.
    """

    sizes: Shape
    reads: tuple[Read, ...]
    formula: Callable[..., Tensor] | None = None
    multiply_adds: float | None = None  # For a dot: how many the model asked for

    @staticmethod
    def of(x: Tensor, sizes: Shape) -> Summand:
        """`x` broadcast against the last factors."""
        return Summand(sizes, ((x, broadcast_access(x.shape, len(sizes))),))

    def total(self, kept: Sequence[int | None]) -> Tensor:
        """The sum over all other factors. None in `kept` gives a dimension of length 1."""
        order = [*kept, *(f for f, size in enumerate(self.sizes) if size > 1 and f not in kept)]
        sizes = tuple(1 if factor is None else self.sizes[factor] for factor in order)
        shape, reduced = sizes[: len(kept)], sizes[len(kept) :]
        moved = {f: Index((), ((order.index(f), 1),) if f in order else ()) for f in range(len(self.sizes))}
        reads = self.substitute(moved, sizes).reads
        if self.multiply_adds is not None:
            used = reads[0][1].factors.union(reads[1][1].factors, range(len(kept), len(sizes)))
            useful = min(self.multiply_adds / prod(sizes[factor] for factor in used), 1.0)
            return dot(shape, reduced, reads[0], reads[1], useful)
        if self.formula is not None:
            return Summand.of(self.formula(*(lay_out(read, sizes) for read in reads)), sizes).total(range(len(kept)))
        x, access = reads[0]
        if not reduced:
            return x if x.shape == shape and _is_broadcast(reads[0], shape) else view(x, shape, access)
        summed = tuple(range(len(shape), len(sizes)))
        body = [Step("load", x.dtype, value=0), Step("reduce_add", x.dtype, (0,), factors=summed)]
        return x.builder.emit(shape, x.dtype, reads, body, reduced)

    def reduced_to(self, factors: frozenset[int]) -> Tensor:
        """The sum over all other factors, with a dimension for each factor."""
        return self.total([factor if factor in factors else None for factor in range(len(self.sizes))])

    def substitute(self, substitution: Substitution, sizes: Shape) -> Summand:
        return replace(self, sizes=sizes, reads=tuple((x, substitute(a, substitution)) for x, a in self.reads))

    def zero_beyond(self, factor: int) -> Summand:
        """The same, and also zero wherever `factor` is out of its range."""
        is_dot = self.multiply_adds is not None
        if any(_ends_with(read, factor, self.sizes) for read in self.reads[: 2 if is_dot else 1]):
            return self
        if is_dot:
            # A dot has no room for a mask, so its smaller operand becomes a tensor of exactly the right extent.
            shapes = [extent(access.factors | {factor}, self.sizes) for _, access in self.reads]
            at = int(prod(shapes[1]) < prod(shapes[0]))
            x, access = self.reads[at]
            exact = (view(x, shapes[at], access), broadcast_access(shapes[at], len(self.sizes)))
            return replace(self, reads=(exact, self.reads[1 - at]))
        inside = (full(self.reads[0][0].builder, (self.sizes[factor],), True, DType.BOOL), Access.plain([factor]))
        formula = self.formula or (lambda x: x)
        return Summand(self.sizes, (*self.reads, inside), lambda *xs: where(xs[-1], formula(*xs[:-1]), 0))


def substitute(access: Access, substitution: Substitution) -> Access:
    return Access(tuple(substitute_index(index, substitution) for index in access.indexes), access.fill)


def substitute_index(index: Index, substitution: Substitution) -> Index:
    terms: Counter[int] = Counter()
    offset = index.offset
    for factor, coefficient in index.terms:
        new = substitution.get(factor) or Index((), ((factor, 1),))
        offset += coefficient * new.offset
        for inner, scale in new.terms:
            terms[inner] += coefficient * scale
    return Index(index.dims, tuple(sorted(term for term in terms.items() if term[1])), offset, index.lookup)


def lay_out(read: Read, sizes: Shape) -> Tensor:
    """What is read at each point, as a tensor that broadcasts against `sizes`."""
    x, access = read
    return x if _is_broadcast(read, sizes) else view(x, extent(access.factors, sizes), access)


def _is_broadcast(read: Read, sizes: Shape) -> bool:
    x, access = read
    fits = x.rank <= len(sizes) and all(have in (1, want) for have, want in zip(x.shape[::-1], sizes[::-1]))
    return fits and access.indexes == broadcast_access(x.shape, len(sizes)).indexes


def extent(factors: frozenset[int], sizes: Shape) -> Shape:
    return tuple(size if factor in factors else 1 for factor, size in enumerate(sizes))


def _ends_with(read: Read, factor: int, sizes: Shape) -> bool:
    """Whether the read leaves its tensor, and so gives zero, as soon as `factor` leaves its range."""
    x, access = read
    return access.fill == 0 and any(
        index.terms in (((factor, 1),), ((factor, -1),)) and index.bounds(sizes) == (0, index.length(x.shape) - 1)
        for index in access.indexes
    )
