import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojort.errors import InputError

rng = np.random.default_rng(0)


def built(function, *arrays):
    builder = Builder()
    return function(*(builder.constant(array) for array in arrays)).numpy()


def normal(*shape):
    return rng.standard_normal(shape)


@pytest.mark.parametrize("shape", [(6, 20), (1, 4, 30, 1), (120,), (2, 3, 2, 2, 5), (10, 12)])
def test_reshape(shape):
    x = normal(2, 3, 1, 4, 5)
    np.testing.assert_array_equal(built(lambda t: ops.reshape(t, shape), x), x.reshape(shape))


def test_slices_pads_and_concatenations():
    x = normal(7, 5)
    np.testing.assert_array_equal(built(lambda t: ops.slice_axis(t, 0, -2, None, -2), x), x[-2::-2])
    padded = np.pad(x, [(2, 1), (0, 0)], constant_values=3)[:, 1:]
    np.testing.assert_array_equal(built(lambda t: ops.pad(t, [(2, 1), (-1, 0)], 3), x), padded)
    parts = [normal(3, length) for length in (1, 0, 4, 2, 5, 1, 3)]
    np.testing.assert_array_equal(built(lambda *t: ops.concat(t, -1), *parts), np.concatenate(parts, 1))


@pytest.mark.parametrize(("a", "b"), [((4,), (4,)), ((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((3, 0), (0, 2))])
def test_matmul(a, b):
    a, b = normal(*a), normal(*b)
    np.testing.assert_allclose(built(ops.matmul, a, b), a @ b)


@pytest.mark.parametrize(("groups", "stride", "dilation"), [(1, 1, 1), (2, 2, 1), (4, 3, 2), (1, 2, 3)])
def test_convolutions(groups, stride, dilation):
    x, weight = normal(2, 4, 11, 9), normal(4, 4 // groups, 3, 2)
    windows = [ops.Window(3, stride, dilation, 1, 1), ops.Window(2, stride, dilation)]
    settings = {"stride": stride, "padding": (1, 0), "dilation": dilation, "groups": groups}
    for ours, theirs in [(ops.conv, F.conv2d), (ops.conv_transpose, F.conv_transpose2d)]:
        expected = theirs(torch.tensor(x), torch.tensor(weight), **settings)
        result = built(lambda *t, op=ours: op(*t, windows, groups), x, weight)
        np.testing.assert_allclose(result, expected, atol=1e-12)


def test_a_pool_larger_than_its_image_reads_only_the_image():
    def pooled(t):
        result = ops.pool(t, "add", [ops.Window(1280, 1280, before=1, after=1275)] * 2)
        assert t.builder.finish({"y": result}).ops[-1].sizes == (2, 1, 1, 5, 6)
        return result

    x = np.arange(40, dtype=np.float32).reshape(2, 4, 5)
    np.testing.assert_array_equal(built(pooled, x), x.sum((1, 2), keepdims=True))


def test_max_pool_ignores_its_padding():
    x = -np.abs(normal(1, 2, 7, 7))
    pooled = built(lambda t: ops.pool(t, "max", [ops.Window(3, 2, 1, 1, 1)] * 2), x)
    np.testing.assert_array_equal(pooled, F.max_pool2d(torch.tensor(x), 3, 2, 1))


def test_gather_and_scatter():
    x, indices = normal(3, 6, 2), np.array([[5, 0], [2, 2]])
    np.testing.assert_array_equal(built(lambda t, i: ops.gather(t, i, 1), x, indices), x.take(indices, 1))
    bins = np.array([3, 0, 3, 1, 9, 0]).reshape(1, 6, 1)
    expected = np.stack([x[:, 1] + x[:, 5], x[:, 3], 0 * x[:, 0], x[:, 0] + x[:, 2]], 1)
    np.testing.assert_allclose(built(lambda t, i: ops.scatter(t, i, 1, 4, "add"), x, bins), expected)
    with pytest.raises(InputError, match="index 6 is out of range"):
        built(lambda t, i: ops.gather(t, i, 1), x, indices + 1)


def test_integers_divide_toward_zero():
    assert built(lambda a, b: a / b, np.array([7, -7, 7]), np.array([2, 2, -2])).tolist() == [3, -3, -3]
