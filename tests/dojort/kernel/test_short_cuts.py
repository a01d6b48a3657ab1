"""Views and products, in whatever order their operands lie in memory, against plain NumPy."""

import numpy as np
import pytest
from scipy.special import erf

from dojort.kernel.access import Index
from dojort.kernel.product import dot
from dojort.kernel.scalar import FUNCTIONS
from dojort.kernel.views import affine_view


def scrambled(rng, shape, dtype=np.float32):
    order = rng.permutation(len(shape))
    stored = rng.integers(-9, 9, [2 * shape[axis] for axis in order]).astype(dtype)
    array = stored.transpose(np.argsort(order))
    return array[tuple(slice(None, None, rng.choice([2, -2])) if rng.random() < 0.3 else slice(n) for n in shape)]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_products(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        lengths, roles = rng.integers(1, 5, 5), rng.choice(["left", "right", "both", "summed"], 5)
        left, right = (scrambled(rng, np.where(roles == other, 1, lengths), dtype) for other in ("right", "left"))
        summed = tuple(np.flatnonzero(roles == "summed").tolist())
        expected = (left * right).sum(summed, keepdims=True)
        np.testing.assert_array_equal(got := dot(left, right, summed, left.dtype), expected)
        assert got.shape == expected.shape


@pytest.mark.parametrize("depth", [3, 300, 70_000])
def test_products_of_bytes_are_exact_and_wrap(depth):
    left, right = np.full((1, depth), 255, np.uint8), np.full((2, depth), -127, np.int8)
    expected = (left.astype(np.int64) * right).sum(1, keepdims=True).astype(np.int32)
    np.testing.assert_array_equal(dot(left, right, (1,), np.dtype(np.int32)), expected, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 4, 3), (150, 7, 31)])
def test_erf(shape):
    x = scrambled(np.random.default_rng(0), shape) if shape else np.array(-3, np.float32)
    x *= 0.47
    np.testing.assert_allclose(FUNCTIONS["erf"].apply(x), erf(x.astype(np.float64)), 5e-7)


def test_views():
    rng = np.random.default_rng(0)
    for _ in range(600):
        array, lengths = scrambled(rng, (4, 5)), rng.integers(1, 4, 3).tolist()
        indexes = []
        for dim in rng.permutation(2).tolist():
            terms = tuple((axis, int(rng.integers(-3, 4))) for axis in rng.permutation(3)[: rng.integers(3)].tolist())
            indexes.append(Index((dim,), terms, int(rng.integers(-2, 5))))
        grid, at = np.indices(lengths), {}
        for index in indexes:
            at[index.dims[0]] = sum((c * grid[axis] for axis, c in index.terms), np.full(lengths, index.offset))
        expected = np.pad(array, 20, constant_values=77)[at[0] + 20, at[1] + 20]
        view = affine_view(array, indexes, lengths, 77)
        np.testing.assert_array_equal(np.broadcast_to(view, lengths), expected)
        assert not view.flags.writeable
