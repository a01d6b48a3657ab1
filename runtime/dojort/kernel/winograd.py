"""Convolutions of 3 x 3 with a quarter, or four ninths, of the multiplications (Lavin and Gray, 2016)."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dojort.dtypes import Array, DType
from dojort.kernel.access import Access
from dojort.kernel.body import Body, Step, prune, step_factors
from dojort.kernel.evaluate import Frame, as_multiplied, evaluate
from dojort.kernel.views import affine_view, grouped, is_finite, packed, ungrouped

# By the side of a tile of results. Those for 4 round several times less than the usual 0, 1 and 2.
_POINTS = {4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 2: (0, 1, -1)}
_CHANNELS = 32  # With fewer, the transforms take longer than the products that they spare.
# Transformed filters of up to so many elements are kept, and pay with so many tiles. Larger ones need more tiles.
_KEPT_ELEMENTS, _KEPT_TILES = 2**22, 16
_MOST_ELEMENTS, _TILES = 2**25, 48
_BLOCK = 64  # Features. BLAS reads a matrix of so few columns as it lies.

_KEPT: dict[Hashable, Array | None] = {}


class _Factors(NamedTuple):
    images: tuple[int, ...]
    down: int
    across: int
    features: tuple[int, ...]
    channels: tuple[int, ...]
    taps: tuple[int, int]


class Winograd:
    """A body's one product, from the operands' tensors. Its `epilogue` loads that as one more operand."""

    @staticmethod
    def of(body: Body, accesses: Sequence[Access], shape: tuple[int, ...]) -> Winograd | None:
        """If the product is such a convolution, and large enough to gain."""
        dots = [at for at, step in enumerate(body) if step.fn == "dot"]
        if len(dots) != 1 or len((dot := body[dots[0]]).factors) < 3 or dot.dtype.wide != DType.F32:
            return None
        if dot.value:  # Of integers, whose sums must be exact
            return None
        varies = step_factors(body, [access.factors for access in accesses])
        for image, filters in (dot.args, dot.args[::-1]):
            made = prune(body, filters)
            if body[image].fn != "load" or any(s.factors or s.call or s.fn in ("microbatch", "replica") for s in made):
                continue
            if not (factors := _factors(accesses[body[image].number], varies[filters], dot.factors, shape)):
                continue
            images, *pair = (
                prod(shape[f] for f in each) for each in (factors.images, factors.features, factors.channels)
            )
            for side in _POINTS:
                elements = prod(pair) * (side + 2) ** 2
                tiles = images * -(-shape[factors.down] // side) * -(-shape[factors.across] // side)
                pays = tiles >= (_KEPT_TILES if elements <= _KEPT_ELEMENTS else _TILES)
                if pays and elements <= _MOST_ELEMENTS and min(pair) >= _CHANNELS:
                    load = Step("load", dot.dtype, value=len(accesses))
                    epilogue = prune([*body[: dots[0]], load, *body[dots[0] + 1 :]], len(body) - 1)
                    return Winograd(body[image].number, made, epilogue, accesses, shape, factors, side)
        return None

    def __init__(
        self,
        image: int,
        filters: Body,
        epilogue: Body,
        accesses: Sequence[Access],
        shape: tuple[int, ...],
        factors: _Factors,
        side: int,
    ) -> None:
        self.epilogue, self._image, self._filters, self._factors, self._side = epilogue, image, filters, factors, side
        self._shape, self._loads = shape, {s.number: accesses[s.number] for s in filters if s.fn == "load"}
        pair = [(factor, shape[factor]) for factor in (*factors.features, *factors.channels)]
        self._how = repr(filters), *self._loads.values(), *pair, factors.taps, side
        # The image is read without taps, and as far as whole tiles reach.
        self._indexes = [
            replace(index, terms=tuple(term for term in index.terms if term[0] not in factors.taps))
            for index in accesses[image].indexes
        ]
        self._lengths = [n + -n % side + 2 if f in (factors.down, factors.across) else n for f, n in enumerate(shape)]

    def __call__(self, tensors: Sequence[Array]) -> Array | None:
        """None if there is a NaN or an infinity, which a tile would spread beyond the windows that hold it."""
        factors, shape = self._factors, self._shape
        image = affine_view(tensors[self._image], self._indexes, self._lengths, 0)
        image = grouped(image, [factors.images, (factors.down,), (factors.across,), factors.channels])
        sums = _convolved(np.ascontiguousarray(image, np.float32), self._kept_filters(tensors), self._side)
        if not is_finite(sums):
            return None
        made = [*factors.images, factors.down, factors.across, *factors.features]
        # Copied into the usual order: with the features innermost, later ops would lose more than that takes.
        return ungrouped(sums[:, : shape[factors.down], : shape[factors.across]], shape, made).copy()

    def _kept_filters(self, tensors: Sequence[Array]) -> Array:
        """Kept from their second use, while their tensors live. Runs, replicas and micro-batches share them."""
        key = self._how, *(id(tensors[number]) for number in self._loads)
        if (kept := _KEPT.get(key)) is not None:
            return kept
        operands, factors = list(tensors), self._factors
        for number, access in self._loads.items():
            operands[number] = affine_view(tensors[number], access.indexes, self._shape, access.fill)
        filters = as_multiplied(evaluate(self._filters, operands, Frame.whole(self._shape)), self._filters[-1])
        made = _transformed(grouped(filters, [factors.features, factors.channels, factors.taps]), self._side)
        if key in _KEPT:
            _KEPT[key] = made
        elif made.size <= _KEPT_ELEMENTS:
            _KEPT[key] = None
            for number in self._loads:
                weakref.finalize(tensors[number], _KEPT.pop, key, None)
        return made


def _factors(image: Access, filters: frozenset[int], summed: Sequence[int], shape: Sequence[int]) -> _Factors | None:
    sliding = [
        (place, tap)
        for index in image.indexes
        if len(index.terms) == 2
        for (place, step), (tap, tap_step) in (index.terms, index.terms[::-1])
        if step == tap_step == 1 and place not in summed and tap in summed and shape[tap] == 3
    ]
    is_each_once = sum(len(index.terms) for index in image.indexes) == len(image.factors)
    features = filters - image.factors
    if len(sliding) != 2 or image.fill or not is_each_once or not features or filters - features != set(summed):
        return None
    (down, tap), (across, next_tap) = sliding
    images, channels = image.factors - filters - {down, across}, set(summed) - {tap, next_tap}
    return _Factors(
        tuple(sorted(images)), down, across, tuple(sorted(features)), tuple(sorted(channels)), (tap, next_tap)
    )


@cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """For filters, images and sums. Polynomials are evaluated at the points and at infinity, multiplied, and fitted."""

    def values(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    filters, images, sums = np.kron(values(3), values(3)), np.linalg.inv(values(side + 2)).T, values(side).T
    return filters.astype(np.float32), images.astype(np.float32, "C"), sums.astype(np.float32, "C")


def _transformed(filters: Array, side: int) -> Array:
    """By the place in a tile, the block of features, the channel, and the feature within its block."""
    features, channels = filters.shape[:2]
    block = common if (common := gcd(features, _BLOCK)) >= _CHANNELS else features
    blocks = packed(filters.reshape(-1, block, channels, 9).swapaxes(1, 2)).reshape(-1, 9)
    size = len(blocks) * (side + 2) ** 2
    spare = np.empty(size + 16, np.float32)  # BLAS reads a tenth faster from the start of a cache line.
    aligned = spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(-1, len(blocks))
    return np.matmul(_matrices(side)[0], blocks.T, out=aligned).reshape(-1, features // block, channels, block)


def _convolved(image: Array, filters: Array, side: int) -> Array:
    """Channels and features are innermost, so that each transform is a product on a view."""
    (images, height, width, channels), span, (_, of_images, of_sums) = image.shape, side + 2, _matrices(side)
    rows, across, features = images * ((height - 2) // side), (width - 2) // side, filters.shape[1] * filters.shape[3]
    lines = np.matmul(of_images, _spans(image.reshape(images, height, -1), side))
    tiles = np.empty((span, span, rows, across, channels), np.float32)
    spans = _spans(lines.reshape(-1, width, channels), side).reshape(rows, span, across, span, channels)
    np.matmul(of_images, spans, out=tiles.transpose(2, 0, 3, 1, 4))
    products = np.empty((span**2, rows * across, *filters.shape[1::2]), np.float32)
    np.matmul(tiles.reshape(span**2, 1, -1, channels), filters, out=products.swapaxes(1, 2))
    lines = np.matmul(of_sums, products.reshape(span, span, -1, features).swapaxes(1, 2))
    return np.matmul(of_sums, lines.reshape(span, rows, -1).swapaxes(0, 1)).reshape(images, height - 2, -1, features)


def _spans(array: Array, side: int) -> Array:
    """The middle one of three axes, as the overlapping stretches that tiles read."""
    (count, length, inner), (outer, step, last) = array.shape, array.strides
    return as_strided(array, (count, (length - 2) // side, side + 2, inner), (outer, step * side, step, last))
