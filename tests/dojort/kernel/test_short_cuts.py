"""Views and products, in whatever order their operands lie in memory, against plain NumPy."""

import numpy as np
import pytest

from dojort.kernel.access import Index
from dojort.kernel.product import dot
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
        np.testing.assert_array_equal(got := dot(left, right, summed), expected)
        assert got.shape == expected.shape


def test_views():
    rng = np.random.default_rng(0)
    for _ in range(300):
        array, lengths = scrambled(rng, (4, 5)), rng.integers(1, 4, 3).tolist()
        indexes = []
        for dim in rng.permutation(2).tolist():
            terms = tuple((axis, int(rng.integers(-2, 3))) for axis in rng.permutation(3)[: rng.integers(3)].tolist())
            indexes.append(Index((dim,), terms, int(rng.integers(-2, 5))))
        grid, at = np.indices(lengths), {}
        for index in indexes:
            at[index.dims[0]] = sum((c * grid[axis] for axis, c in index.terms), np.full(lengths, index.offset))
        expected = np.pad(array, 20, constant_values=77)[at[0] + 20, at[1] + 20]
        view = affine_view(array, indexes, lengths, 77)
        np.testing.assert_array_equal(np.broadcast_to(view, lengths), expected)
        assert not view.flags.writeable
