import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.interpret import interpret
from dojoc.passes.affines import fold_affines
from dojoc.passes.simplify import simplify
from dojort.dtypes import DType
from tests.passes.graphs import bodies, checked, graph_of, normal, weight

WINDOWS = [ops.Window(3, before=1, after=1)] * 2
IMAGE = (2, 4, 5, 5)


def folded(function, **shapes):
    return checked(graph_of(function, **shapes), simplify, fold_affines)


def norm(x):
    mean, gain, scale, bias = (x.builder.constant(row) for row in normal(4, x.shape[1], 1, 1))
    return (x - mean) * gain * scale + bias


@pytest.mark.parametrize(("outputs", "groups"), [(6, 1), (4, 4), (6, 2)])
def test_a_convolution_takes_the_scale_into_its_weight(outputs, groups):
    def model(x):
        return -norm(ops.conv(x, weight(x, outputs, 4 // groups, 3, 3), WINDOWS, groups))

    graph = folded(model, x=IMAGE)
    assert bodies(graph) == ["dot", "add", "neg"]
    assert sum(constant.value.size for constant in graph.constants) == outputs * (36 // groups + 1)


def test_a_scale_alone_leaves_only_the_product():
    def model(x):
        with x.builder.layer("linear"):
            y = ops.matmul(x, weight(x, 5, 3))
        with x.builder.layer("scale"):
            return y * weight(x, 3) * 0.3

    assert [op.layers for op in folded(model, x=(4, 5)).ops] == [("linear", "scale")]


def test_after_no_product_a_large_mean_is_taken_off_first():
    mean, gain, x = (
        (normal(4, 1, 1) + 1e5).astype(np.float32),
        normal(4, 1, 1),
        (normal(*IMAGE) + 1e5).astype(np.float32),
    )

    def model(x):
        return (x - x.builder.constant(mean)) * x.builder.constant(gain) * 3 + 1

    graph = fold_affines(simplify(graph_of(model, x=IMAGE)))
    assert bodies(graph) == ["sub", "mul add"]
    (y,) = interpret(graph, {"x": x}).values()
    np.testing.assert_allclose(y, (x.astype(np.float64) - mean) * gain * 3 + 1, atol=1e-5)


def test_a_shared_weight_or_product_stays_unscaled():
    def tied(x):
        w = weight(x, 4, 4, 3, 3)
        return ops.conv(norm(ops.conv(x, w, WINDOWS)), w, WINDOWS)

    def tapped(x):
        y = ops.conv(x, weight(x, 4, 4, 3, 3), WINDOWS)
        return {"raw": y, "normed": norm(y)}

    assert bodies(folded(tied, x=IMAGE)) == ["dot", "sub", "mul add", "dot"]
    assert bodies(folded(tapped, x=IMAGE)) == ["dot", "sub", "mul add"]


def test_a_run_ends_where_its_value_is_needed_or_negated():
    def model(x):
        middle = norm(x)
        return {"middle": middle, "last": norm(weight(x, 4, 1, 1) - middle)}

    assert bodies(folded(model, x=IMAGE)) == ["sub", "mul add", "sub", "sub", "mul add"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * weight(x, 5) + weight(x, 5),
        lambda x: (x + 1) * 3 * 5,
        lambda x: x * weight(x, 5) * weight(x, 4, 1) + weight(x, 5),
        lambda x: ops.matmul(x, weight(x, 5, 3)) * weight(x, 4, 1),
        lambda x: (h := ops.cast(x, DType.F16)) * (w := h.builder.constant(normal(5).astype(np.float16))) * w + w,
    ],
)
def test_what_would_gain_nothing_or_round_otherwise_is_left(function):
    graph = simplify(graph_of(function, x=(4, 5)))
    assert fold_affines(graph) is graph
