"""Views and products, in whatever order their operands lie in memory, against plain NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf

from dojort.dtypes import DType
from dojort.kernel.access import Index
from dojort.kernel.body import Step
from dojort.kernel.evaluate import Frame, evaluate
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


@pytest.mark.parametrize("largest", [255, 2**15, 2**30])
def test_integer_products_over_several_axes_are_exact(largest):
    rng = np.random.default_rng(0)
    left, right = (rng.integers(largest // 2, largest, shape) for shape in [(3, 2, 1, 5, 401), (1, 2, 4, 5, 401)])
    expected = (left * right).sum((1, 3, 4), keepdims=True)
    np.testing.assert_array_equal(dot(left, right, (1, 3, 4), left.dtype), expected, strict=True)


@pytest.mark.parametrize(("channels", "side"), [(80, 6), (7, 70)], ids=["at once", "in pieces"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)])
@pytest.mark.parametrize(("batch", "stride", "tap"), [(1, 1, 1), (2, 2, 1), (2, 1, -1), (1, 1, 2)])
def test_depthwise_products(channels, side, order, batch, stride, tap):
    rng = np.random.default_rng(0)
    images = rng.integers(-9, 9, (batch, channels, side, side + 1)).astype(np.float32)
    images[0, 1, 2, 2] = np.nan  # It must reach only the windows that hold it.
    images = images.transpose(order).copy().transpose(np.argsort(order))
    windows = sliding_window_view(images, (3, 3), (2, 3))[:, :, ::stride, ::stride, ::tap, ::tap]
    filters = scrambled(rng, (1, channels, 1, 1, *windows.shape[4:]))
    expected = (windows * filters).sum((4, 5), keepdims=True)
    for operands in [(windows, filters), (filters, windows)]:
        np.testing.assert_array_equal(dot(*operands, (4, 5), windows.dtype), expected, strict=True)


@pytest.mark.parametrize("columns", [33, 128, 500])
@pytest.mark.parametrize("count", [3, 20])
def test_a_few_rows_by_a_large_matrix(count, columns):
    rng = np.random.default_rng(0)
    rows, matrix = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(count, 300), (columns, 300)])
    np.testing.assert_array_equal(dot(rows[:, None], matrix[None], (2,), rows.dtype)[..., 0], rows @ matrix.T)


@pytest.mark.parametrize(("name", "ufunc"), [("max", np.maximum), ("min", np.minimum)])
@pytest.mark.parametrize("bound", [0, np.nan, np.inf, -np.inf])
def test_bounds(name, ufunc, bound):
    x, bound = np.array([-np.inf, -2, 0, 3, np.inf, np.nan] * 9, np.float32), np.full((1, 1), bound, np.float32)
    np.testing.assert_array_equal(FUNCTIONS[name].apply(x, bound), ufunc(x, bound), strict=True)


@pytest.mark.parametrize("bounds", [(0, 6), (6, 0), (np.nan, 1), (0, np.nan), (-np.inf, np.inf)])
def test_two_bounds_leave_the_first_for_its_other_reader(bounds):
    x = np.array([-np.inf, -2, 0, 3, 9, np.inf, np.nan] * 999, np.float32)
    steps = [("load", (), 0), ("const", (), bounds[0]), ("const", (), bounds[1]), ("neg", (0,)), ("max", (3, 1))]
    body = tuple(Step(fn, DType.F32, *rest) for fn, *rest in [*steps, ("min", (4, 2)), ("add", (5, 4))])
    lower = np.maximum(-x, np.float32(bounds[0]))
    clipped = np.minimum(lower, np.float32(bounds[1]))
    np.testing.assert_array_equal(evaluate(body[:-1], [x], Frame.whole(x.shape)), clipped, strict=True)
    np.testing.assert_array_equal(evaluate(body, [x], Frame.whole(x.shape)), clipped + lower, strict=True)


@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2), (0,)])
def test_maxima_keep_nans(axes):
    x = np.random.default_rng(0).standard_normal((5, 7, 130), np.float32)
    x[0, 1, 70], x[1, 2] = np.nan, -np.inf
    body = Step("load", DType.F32, value=0), Step("reduce_max", DType.F32, (0,), factors=axes)
    np.testing.assert_array_equal(evaluate(body, [x], Frame.whole(x.shape)), x.max(axes, keepdims=True), strict=True)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_sums_along_rows(order):
    x = np.random.default_rng(0).integers(-9, 9, (5, 7, 130)).astype(np.float32).transpose(order)
    body = Step("load", DType.F32, value=0), Step("reduce_add", DType.F32, (0,), factors=(axis := order.index(2),))
    np.testing.assert_array_equal(evaluate(body, [x], Frame.whole(x.shape)), x.sum(axis, keepdims=True), strict=True)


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
