"""Sums of products."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import full
from dojort.errors import ModelError
from dojort.kernel.access import Access
from dojort.kernel.body import Step

Labels = Sequence[Hashable]


def dot(
    shape: Sequence[int],
    reduced: Sequence[int],
    left: tuple[Tensor, Access],
    right: tuple[Tensor, Access],
    useful: float = 1.0,
) -> Tensor:
    """The sum of `left * right` over the factors that follow those of `shape`."""
    dtype = left[0].dtype
    if right[0].dtype != dtype:
        raise ModelError(f"cannot multiply {dtype} by {right[0].dtype}")
    if left[0].size == 0 or right[0].size == 0:
        return full(left[0].builder, shape, 0, dtype)
    factors = tuple(range(len(shape), len(shape) + len(reduced)))
    body = [Step("load", dtype, value=0), Step("load", dtype, value=1), Step("dot", dtype, (0, 1), factors=factors)]
    return left[0].builder.emit(shape, dtype, [left, right], body, reduced, useful)


def einsum(operands: Sequence[tuple[Tensor, Labels]], result: Labels) -> Tensor:
    """Each operand comes with a label per dimension. Dimensions of length 1 broadcast; pairs contract left to right."""
    while len(operands) > 2:
        later = {*result, *(label for _, labels in operands[2:] for label in labels)}
        kept = [label for label in dict.fromkeys([*operands[0][1], *operands[1][1]]) if label in later]
        operands = [(einsum(operands[:2], kept), kept), *operands[2:]]
    sizes = _label_sizes(operands)
    order = [*result, *(label for label in sizes if label not in result)]
    shape, reduced = [sizes[label] for label in result], [sizes[label] for label in order[len(result) :]]
    read = [
        (x, Access.plain([None if length == 1 else order.index(label) for length, label in zip(x.shape, labels)]))
        for x, labels in operands
    ]
    if len(read) == 2:
        return dot(shape, reduced, read[0], read[1])
    x = read[0][0]
    if x.size == 0:
        return full(x.builder, shape, 0, x.dtype)
    total = [Step("reduce_add", x.dtype, (0,), factors=tuple(range(len(shape), len(order))))] if reduced else []
    return x.builder.emit(shape, x.dtype, read, [Step("load", x.dtype, value=0), *total], reduced)


def contract(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """`einsum` in NumPy's notation."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ModelError(f"the equation {equation!r} does not have {len(operands)} operands")
    spares = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    if any(letter not in left or right.count(letter) > 1 for letter in right.replace("...", "")):
        raise ModelError(f"the result of the equation {equation!r} has a repeated or unknown label")
    labelled = [(x, _labels(term, spare)) for x, term, spare in zip(operands, terms, spares)]
    return einsum(labelled, _labels(right, max(spares)))


def _labels(term: str, spare: int) -> list[str | int]:
    """An ellipsis stands for `spare` dimensions, numbered from the back so that they broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-spare if ellipsis else 0, 0), *after]


def _label_sizes(operands: Sequence[tuple[Tensor, Labels]]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for x, labels in operands:
        if len(labels) != x.rank:
            raise ModelError(f"the shape {x.shape} does not have {len(labels)} dimensions")
        for length, label in zip(x.shape, labels):
            if sizes.get(label, 1) == 1:
                sizes[label] = length
            elif length not in (1, sizes[label]):
                raise ModelError(f"cannot contract the shapes {[tensor.shape for tensor, _ in operands]}")
    return sizes


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul: vectors on either side, and batches that broadcast."""
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise ModelError(f"cannot multiply the matrices {a.shape} and {b.shape}")
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    a_batch, b_batch = range(2 - a.rank, 0), range(2 - b.rank, 0)
    result: Labels = [*max(a_batch, b_batch, key=len), *rows, *columns]
    return einsum([(a, [*a_batch, *rows, "k"]), (b, [*b_batch, "k", *columns])], result)
