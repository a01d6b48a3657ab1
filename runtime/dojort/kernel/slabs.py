"""Evaluates an op on whole tensors, a slab of its result at a time, so that its intermediates stay small."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from dojort.dtypes import Array, DType, convert
from dojort.kernel.access import Access
from dojort.kernel.body import Body, needed_whole, step_factors
from dojort.kernel.evaluate import Evaluator, Frame
from dojort.kernel.views import broadcast, reading

# Elements of an intermediate. Slabs small enough for the host's cache were measured to be slower.
_ELEMENTS = 2**22

Factors = frozenset[int]


class Slabs:
    """A function from the operands' tensors, each in its own type or its carrier, to the result in its carrier."""

    def __init__(
        self, body: Body, operands: Sequence[tuple[tuple[int, ...], Access]], frame: Frame, rank: int, dtype: DType
    ) -> None:
        self._evaluate, self._frame, self._dtype, self._shape = Evaluator(body), frame, dtype, frame.sizes[:rank]
        accesses = [access for _, access in operands]
        # An operand is widened slab by slab, unless its windows overlap or are filled, which is done once for all.
        is_early = [_unfolds(access) or access.overhangs(shape, frame.sizes) for shape, access in operands]
        carriers = {step.number: step.dtype.carrier for step in body if step.fn == "load" and is_early[step.number]}
        self._readings = [
            (reading(access.indexes, frame.sizes, shape).view, access.fill, carriers.get(number))
            for number, (shape, access) in enumerate(operands)
        ]
        lengths = list(frame.sizes)
        self.are_small = prod(lengths) <= _ELEMENTS or _shorten(lengths, body, accesses, rank)
        cuts = [_cuts(size, length) for size, length in zip(frame.sizes, lengths)]
        self._slabs = [self._slab(box, accesses) for box in product(*cuts)] if tuple(lengths) != frame.sizes else []

    def _slab(self, box: tuple[slice, ...], accesses: Sequence[Access]) -> tuple[Any, list[Any], Frame]:
        def part(factors: Factors) -> tuple[slice, ...]:
            return tuple(cut if factor in factors else slice(None) for factor, cut in enumerate(box))

        positions = tuple(at[part(frozenset([factor]))] for factor, at in enumerate(self._frame.positions))
        frame = replace(self._frame, shape=tuple(at.size for at in positions), positions=positions)
        return box[: len(self._shape)], [part(access.factors) for access in accesses], frame

    def __call__(self, *tensors: Array) -> Array:
        operands = [view(tensor, fill, dtype) for (view, fill, dtype), tensor in zip(self._readings, tensors)]
        if not self._slabs:
            return broadcast(self._result(operands, self._frame), self._shape)
        result = np.empty(self._shape, self._dtype.carrier)
        for place, parts, frame in self._slabs:
            result[place] = self._result([operand[part] for operand, part in zip(operands, parts)], frame)
        return result

    def _result(self, operands: Sequence[Array], frame: Frame) -> Array:
        result = convert(self._evaluate(operands, frame), self._dtype)
        return result.reshape(result.shape[: len(self._shape)])


def _unfolds(access: Access) -> bool:
    return any(len(index.terms) > 1 for index in access.indexes)


def _cuts(size: int, longest: int) -> list[slice]:
    length = -(-size // -(-size // longest))
    return [slice(start, start + length) for start in range(0, size, length)]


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
