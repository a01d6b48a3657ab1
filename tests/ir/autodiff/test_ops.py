import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dojoc.ir import ops
from tests.ir.autodiff.gradients import assert_gradients, normal

TIED = np.round(normal(3, 6, 4))  # Has zeros and repeated values
BINS = np.array([3, 0, 3, 1, 0, 0]).reshape(1, 6, 1)
REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
NO_GRADIENT = {"Window", "apply", "argsort", "cast", "full", "iota", "uniform", "where"}  # Or in test_derivatives.py

# The name of an op, its use, the same in PyTorch, and the arguments
CASES = [
    ("broadcast_to", lambda x: ops.broadcast_to(x, (2, 3, 4)), lambda x: x.expand(2, 3, 4), [normal(3, 1)]),
    ("concat", lambda *x: ops.concat(x, 1), lambda *x: torch.cat(x, 1), [normal(2, n) for n in (1, 4, 2, 5, 1, 3)]),
    ("concat", lambda x: ops.concat([x, -x, x], 0), lambda x: torch.cat([x, -x, x]), [normal(2, 3)]),
    ("contract", lambda x: ops.contract("...ij,...kj", [x, x]), lambda x: x @ x.mT, [TIED]),
    ("cumprod", lambda x: ops.cumprod(x, 1), lambda x: x.cumprod(1), [TIED]),
    ("cumsum", lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1), [normal(2, 5, 3)]),
    ("delayed", lambda x: ops.delayed(x, -1, 2, 7), lambda x: F.pad(x, (2, -2), value=7), [TIED]),
    ("detach", lambda x, y: x * ops.detach(x * y), lambda x, y: x * (x * y).detach(), [normal(3), normal(1)]),
    ("dilate", lambda x: ops.dilate(x, 0, 3), lambda x: x.new_zeros(7, 2).slice_scatter(x, step=3), [normal(3, 2)]),
    ("einsum", lambda x: ops.einsum([(x, "iji")], "ji"), lambda x: torch.einsum("iji->ji", x), [normal(3, 2, 3)]),
    ("einsum", lambda x: ops.einsum([(x, "ii")], ""), torch.trace, [normal(3, 3)]),
    (
        "einsum",
        lambda x, y: ops.einsum([(x, "abck"), (y, "kbde")], "dba"),
        lambda x, y: torch.einsum("abck,kbde->dba", x, y),
        [normal(2, 3, 4, 5), normal(5, 3, 2, 3)],
    ),
    ("flip", lambda x: ops.flip(x, 1), lambda x: x.flip(1), [normal(2, 5)]),
    ("gather", lambda x, i: ops.gather(x, i, 1), lambda x, i: x[:, i], [TIED, np.array([[5, 0], [2, 2]])]),
    ("gather", lambda x, i: ops.gather(x, i, 0), lambda x, i: x[i], [TIED, np.array(2, np.int32)]),
    ("gather_elements", lambda x, i: ops.gather_elements(x, i, 1), lambda x, i: x.gather(1, i), [TIED, BINS]),
    ("matmul", ops.matmul, torch.matmul, [normal(2, 1, 3, 4), normal(5, 4, 2)]),
    ("matmul", ops.matmul, torch.matmul, [normal(4), normal(4, 3)]),
    ("matmul", lambda x: ops.matmul(x, x), lambda x: x @ x, [normal(3, 3)]),
    ("mean", lambda x: ops.mean(x, [0, 2], True), lambda x: x.mean((0, 2), True), [TIED]),
    ("pad", lambda x: ops.pad(x, [(2, -1), (-1, 3)], 7), lambda x: F.pad(x, (-1, 3, 2, -1), value=7), [normal(3, 4)]),
    ("patches", lambda x: ops.patches(x, [ops.Window(3, 2)]), lambda x: x.unfold(1, 3, 2), [normal(2, 8)]),
    ("reshape", lambda x: ops.reshape(x, (2, 1, 9, 4)), lambda x: x.reshape(2, 1, 9, 4), [TIED]),
    ("slice_axis", lambda x: ops.slice_axis(x, 1, 1, None, 2), lambda x: x[:, 1::2], [TIED]),
    ("slice_axis", lambda x: ops.slice_axis(x, 1, 4, 0, -3), lambda x: x[:, [4, 1]], [TIED]),
    ("slice_axis", lambda x: ops.slice_axis(x, 1, 2, 3), lambda x: x[:, 2:3], [TIED]),
    ("softmax", lambda x: ops.softmax(x, [1]), lambda x: x.softmax(1), [np.where(BINS == 0, -np.inf, TIED)]),
    ("transpose", lambda x: ops.transpose(x, (1, 2, 0)), lambda x: x.permute(1, 2, 0), [TIED]),
]


def test_every_op_is_covered():
    tested_apart = {"conv", "conv_transpose", "pool", "reduce", "scatter", "view", "grouped_matmul", "grouped_outer"}
    assert {name for name, *_ in CASES} | tested_apart | NO_GRADIENT >= set(ops.__all__)


@pytest.mark.parametrize(("name", "ours", "theirs", "arrays"), CASES, ids=[case[0] for case in CASES])
def test_gradient(name, ours, theirs, arrays):
    assert_gradients(ours, theirs, *arrays)


@pytest.mark.parametrize("combine", REDUCTIONS)
@pytest.mark.parametrize("keepdims", [False, True])
def test_reduce(combine, keepdims):
    theirs = getattr(torch, REDUCTIONS[combine])
    assert_gradients(lambda x: ops.reduce(x, combine, [2], keepdims), lambda x: theirs(x, 2, keepdims), TIED)


@pytest.mark.parametrize("combine", REDUCTIONS)
def test_scatter(combine):
    def theirs(x, bins):
        empty = torch.full((3, 5, 4), {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf}[combine], dtype=x.dtype)
        return empty.scatter_reduce(1, bins.expand_as(x), x, REDUCTIONS[combine])[:, :3]

    # The last bin is left out, so its updates are ignored.
    assert_gradients(lambda x, bins: ops.scatter(x, bins, 1, 3, combine), theirs, TIED, BINS)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "padding", "groups"),
    [
        (3, 1, 1, 1, 1),
        (3, 2, 1, 1, 1),
        (7, 2, 1, 3, 2),
        (4, 2, 1, 1, 4),
        (1, 2, 1, 0, 1),
        (2, 2, 1, 0, 1),
        (2, 3, 1, 0, 2),
        (3, 3, 2, 1, 1),
        (3, 2, 2, 1, 1),
        (3, 2, 3, 0, 2),
    ],
)
def test_convolutions(transposed, taps, stride, dilation, padding, groups):
    ours, theirs = (ops.conv_transpose, F.conv_transpose2d) if transposed else (ops.conv, F.conv2d)
    windows = [ops.Window(taps, stride, dilation, padding, padding)] * 2
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    graph = assert_gradients(
        lambda x, w: ours(x, w, windows, groups),
        lambda x, w: theirs(x, w, **settings),
        normal(2, 4, 12, 9),
        normal(4, 4 // groups, taps, taps),
    )
    forward, *backward = [op for op in graph.ops if op.has_dot]
    assert [op.flops for op in backward] == [forward.flops] * 2
    assert not any(step.fn.startswith("scatter") for op in graph.ops for step in op.body)


def test_a_strided_convolutions_gradient_multiplies_no_inserted_zeros():
    graph = assert_gradients(
        lambda x, w: ops.conv(x, w, [ops.Window(4, 2, 1, 2, 2)]),
        lambda x, w: F.conv1d(x, w, stride=2, padding=2),
        normal(2, 3, 32),
        normal(5, 3, 4),
    )
    forward, *backward = [op for op in graph.ops if op.has_dot]
    assert all(np.prod(op.sizes) <= np.prod(forward.sizes) for op in backward)


@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "padding"), [(3, 2, 1, 1), (2, 2, 1, 0), (3, 1, 1, 1), (2, 3, 2, 1), (7, 1, 1, 0)]
)
def test_pooling(taps, stride, dilation, padding):
    x = np.maximum(np.round(normal(2, 2, 7, 7)), 0)  # As after a ReLU, most windows hold ties.
    windows = [ops.Window(taps, stride, dilation, padding, padding)] * 2
    settings = (taps, stride, padding, dilation)
    assert_gradients(lambda x: ops.pool(x, "max", windows), lambda x: F.max_pool2d(x, *settings), x)
    assert_gradients(lambda x: ops.pool(x, "min", windows), lambda x: -F.max_pool2d(-x, *settings), x)
    ones = torch.ones(2, 1, taps, taps, dtype=torch.float64)
    assert_gradients(lambda x: ops.pool(x, "add", windows), lambda x: F.conv2d(x, ones, None, *settings[1:], 2), x)


def test_a_concatenations_gradients_are_plain_slices():
    graph = assert_gradients(lambda *x: ops.concat(x, 0), lambda *x: torch.cat(x), normal(2), normal(3), normal(1))
    assert all(op.is_view for op in graph.ops[1:])
