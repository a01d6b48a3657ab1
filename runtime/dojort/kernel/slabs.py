"""Evaluates an op on whole tensors, a slab of its result at a time, so that its intermediates stay small."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np

from dojort.dtypes import Array, DType, convert
from dojort.kernel.access import Access
from dojort.kernel.body import Body, needed_whole, step_factors
from dojort.kernel.evaluate import Evaluator, Frame
from dojort.kernel.rewrite import between_seams, prologue, seams, with_fewer_passes
from dojort.kernel.views import broadcast, reading
from dojort.kernel.winograd import Winograd

# Elements of an intermediate. Slabs small enough for the host's cache were measured to be slower.
_ELEMENTS = 2**22
_MOST_SEAMS = 8

Factors = frozenset[int]
Operands = Sequence[tuple[tuple[int, ...], Access]]  # Each one's shape, and how it is read


class Slabs:
    """A function from the operands' tensors, each in its own type or its carrier, to the result in its carrier.

    A tensor that comes again, as the same object, must hold the same values. The caller silences NumPy's warnings.
    """

    def __init__(self, body: Body, operands: Operands, frame: Frame, rank: int, dtype: DType) -> None:
        self._dtype, self._shape, lengths = dtype, frame.sizes[:rank], list(frame.sizes)
        body, self._prologue = with_fewer_passes(body, frame.sizes), None
        if first := prologue(body, [access for _, access in operands], frame.sizes):
            image = Frame.whole(first.sizes, frame.microbatch, frame.replica)
            self._prologue = Slabs(first.body, operands, image, len(first.sizes), first.dtype)
            body, operands = first.rest, [*operands, (first.sizes, first.access)]
        self.are_small = prod(lengths) <= _ELEMENTS or _shorten(lengths, body, [each for _, each in operands], rank)
        # Cut where it changes branch, a concatenation only copies.
        is_elementwise = all(step.fn == "index" or not (step.factors or step.call) for step in body)
        turns = {at: seam for at, seam in seams(body, frame.sizes).items() if is_elementwise and seam.factor < rank}
        if len({seam[:2] for seam in turns.values()}) > _MOST_SEAMS:
            turns = {}
        cuts = [
            _cuts(size, length, [at for each, at, _ in turns.values() if each == factor and 0 < at < size])
            for factor, (size, length) in enumerate(zip(frame.sizes, lengths))
        ]
        self._slabs = [
            _Slab(between_seams(body, turns, [cut.start for cut in box]), operands, frame, box, rank, dtype)
            for box in product(*cuts)
        ]

    def __call__(self, *tensors: Array) -> Array:
        if self._prologue:
            tensors = *tensors, self._prologue(*tensors)
        if len(self._slabs) == 1:
            return broadcast(self._slabs[0](tensors), self._shape)
        result = np.empty(self._shape, self._dtype.carrier)
        for slab in self._slabs:
            result[slab.place] = slab(tensors)
        return result


class _Slab:
    def __init__(
        self, body: Body, operands: Operands, frame: Frame, box: tuple[slice, ...], rank: int, dtype: DType
    ) -> None:
        shape = tuple(cut.stop - cut.start for cut in box)
        if shape != frame.shape:
            positions = tuple(at + cut.start for at, cut in zip(np.indices(shape, sparse=True), box))
            frame = replace(frame, shape=shape, positions=positions)
            operands = [(stored, _moved(access, box)) for stored, access in operands]
        self.place, self._dtype = box[:rank], dtype
        self._whole = _prepared(body, operands, frame)
        self._winograd = Winograd.of(body, [access for _, access in operands], shape)
        self._epilogue = _prepared(self._winograd.epilogue, operands, frame) if self._winograd else self._whole

    def __call__(self, tensors: Sequence[Array]) -> Array:
        sums = self._winograd(tensors) if self._winograd else None
        evaluate, readings = self._whole if sums is None else self._epilogue
        operands = [*tensors] if sums is None else [*tensors, sums]
        for number, view, fill, carrier in readings:
            operands[number] = view(tensors[number], fill, carrier)
        result = convert(evaluate(operands), self._dtype)
        return result.reshape(result.shape[: len(self.place)])


def _prepared(body: Body, operands: Operands, frame: Frame) -> tuple[Evaluator, list[Any]]:
    """With how to read each operand that it loads."""
    carriers = {step.number: step.dtype.carrier for step in body if step.fn == "load"}
    return Evaluator(body, frame), [
        (number, reading(access.indexes, frame.shape, stored).view, access.fill, carriers[number])
        for number, (stored, access) in enumerate(operands)
        if number in carriers
    ]


def _moved(access: Access, box: Sequence[slice]) -> Access:
    indexes = (replace(i, offset=i.offset + sum(c * box[f].start for f, c in i.terms)) for i in access.indexes)
    return Access(tuple(indexes), access.fill)


def _unfolds(access: Access) -> bool:
    return any(len(index.terms) > 1 for index in access.indexes)


def _cuts(size: int, longest: int, turns: Sequence[int]) -> list[slice]:
    length = -(-size // -(-size // longest))
    return [slice(*ends) for ends in pairwise(sorted({*range(0, size, length), *turns, size}))]


def _shorten(lengths: list[int], body: Body, accesses: Sequence[Access], rank: int) -> bool:
    """Cuts `lengths` down to a slab's. False if what is too large lies along factors that cannot be cut."""
    made = _intermediates(body, accesses, len(lengths))
    free = set(range(rank)) - needed_whole(body, rank, len(lengths))

    def count(factors: Factors) -> int:
        return prod(lengths[factor] for factor in factors)

    def read_again(factor: int) -> int:
        return sum(count(access.factors) for access in accesses if factor not in access.factors)

    while (size := count(largest := max(made, key=count, default=frozenset()))) > _ELEMENTS:
        factor = min((f for f in sorted(largest & free) if lengths[f] > 1), key=read_again, default=None)
        if factor is None:
            return False
        lengths[factor] = max(lengths[factor] * _ELEMENTS // size, 1)
    return True


def _intermediates(body: Body, accesses: Sequence[Access], count: int) -> list[Factors]:
    """The factors of each array that evaluating the body makes, besides its result."""
    if any(step.call or step.fn.startswith("scatter") for step in body):  # What these make is not seen.
        return [frozenset(range(count))]
    steps = zip(body[:-1], step_factors(body, [access.factors for access in accesses]))
    # An operand is there already, unless it is widened or a product unfolds its overlapping windows.
    return [
        factors
        for step, factors in steps
        if step.fn != "load" or step.dtype.bytes < 4 or _unfolds(accesses[step.number])
    ]
