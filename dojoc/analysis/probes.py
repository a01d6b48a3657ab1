"""A few points of an op, which stand for all when distances are estimated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from dojoc.ir.graph import Op
from dojort.dtypes import Array

# Points that are spread evenly give the mean distance. Corners are added for the longest.
SPREAD, _CORNERS = 32, 8
POINTS = SPREAD + _CORNERS


@cache
def unit_points(dimensions: int) -> Array:
    """(dimension, point) in [0, 1). Steps of square roots keep in step with no regular cut, nor with each other."""
    primes = [n for n in range(2, 8 * dimensions + 3) if all(n % d for d in range(2, n))][:dimensions]
    spread = (0.5 + np.sqrt(primes)[:, None] * np.arange(SPREAD)) % 1
    signs = np.bitwise_count((np.arange(dimensions)[:, None] % 4 + _CORNERS // 2) & np.arange(_CORNERS)) % 2
    return np.hstack([spread, signs * (1 - 1e-12)])


@dataclass(frozen=True)
class Probes:
    """Points of an op's factors, and the element that each reads of one operand."""

    factors: Array  # (factor, point)
    element: Array  # (dimension, point)
    major: Array  # Per dimension, the factor that moves furthest along it; -1 if there is none
    covered: Array  # Per dimension, the share of it that the op reads

    @staticmethod
    def of(op: Op, operand: int) -> Probes:
        shape, indexes = op.operands[operand].value.shape, op.operands[operand].access.indexes
        points = unit_points(len(op.sizes) + len(indexes))
        factors = (points[: len(op.sizes)] * np.array(op.sizes)[:, None]).astype(np.int64)
        element = np.zeros((len(shape), points.shape[1]), np.int64)
        major, covered = np.full(len(shape), -1), np.ones(len(shape))
        for index, anywhere in zip(indexes, points[len(op.sizes) :]):
            dims, length = list(index.dims), index.length(shape)
            position = sum((coefficient * factors[f] for f, coefficient in index.terms), 0 * element[0] + index.offset)
            if index.lookup is not None:
                position = (anywhere * length).astype(np.int64)
            element[dims] = np.unravel_index(position.clip(0, length - 1), [shape[dim] for dim in dims])
            lead = next((dim for dim in dims if shape[dim] > 1), dims[0])
            major[lead] = max(index.terms, key=lambda term: abs(term[1]) * (op.sizes[term[0]] - 1), default=(-1,))[0]
            first, last = index.bounds(op.sizes)
            covered[lead] = 1 if index.lookup is not None else min((last - first + 1) / length, 1)
        return Probes(factors, element, major, covered)
