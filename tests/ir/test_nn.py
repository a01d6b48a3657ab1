"""The composites' gradients, which the spelling decides. Their values are tested through the frontends."""

import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.ir.ops import Window, nn
from dojort.dtypes import DType


def resized(x, outputs, mode):
    coordinates = (np.arange(outputs) + 0.5) * x.shape[1] / outputs - 0.5
    return nn.resample(x, 1, *nn.resize_taps(coordinates, x.shape[1], mode))


COMPOSITES = {
    "log_softmax": lambda x: nn.log_softmax(x, [1]),
    "exact_log_softmax": lambda x: nn.log_softmax(x, [1], exact=True),
    "logsumexp": lambda x: nn.logsumexp(x, [1]),
    "softplus": nn.softplus,
    "gelu": nn.gelu,
    "normalize": lambda x: nn.normalize(x, [1], 1e-5)[0],
    "average_pool": lambda x: nn.average_pool(x, [Window(3, 2, before=1)], ceil_mode=True),
    "reflect": lambda x: nn.pad_from_input(x, [(1, 0), (2, 9)], "reflect"),
    "doubled": lambda x: resized(x, 14, "cubic"),
    "shrunk": lambda x: resized(x, 5, "linear"),
    "overwritten": lambda x: nn.scatter_nd(x, [x.builder.constant([-1, 1])], x * x),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_gradient_matches_finite_differences_at_zeros_and_ties(name):
    rng = np.random.default_rng(0)
    point, direction = np.array([[0, 2, 2, -1, 0.5, 0, 1], [3, -2, 0, 1, 1, -4, 0.25]]), rng.standard_normal((2, 7))
    builder = Builder()
    x = builder.input("x", point.shape, DType.F64)
    y = COMPOSITES[name](x)
    weights = builder.constant(rng.standard_normal(y.shape))
    graph = builder.finish({"sum": ops.reduce(y * weights, "add", range(y.rank)), "slope": vjp([y], [weights], [x])[0]})
    low, middle, high = (interpret(graph, {"x": point + step * direction}) for step in (-1e-6, 0, 1e-6))
    assert (middle["slope"] * direction).sum() == pytest.approx((high["sum"] - low["sum"]) / 2e-6, rel=1e-6)
