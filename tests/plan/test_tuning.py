"""Choices whose worth shows in modelled time."""

import pytest

from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.options import Options
from dojoc.partition.search import ranked
from dojoc.passes.simplify import simplify
from dojoc.plan import planner
from dojoc.plan.profile import Profile
from dojort.machine.load import load_machine
from tests.passes.graphs import graph_of, weight


@pytest.mark.parametrize(
    ("left", "right", "result", "order"),
    [("bti", "io", "bto", (0, 1, 2, 3)), ("bti", "bto", "io", (2, 3, 0, 1)), ("i", "io", "o", (0, 1))],
    ids=["product", "weight's gradient", "vector"],
)
def test_factors_lie_on_the_mesh_as_large_operands_do(left, right, result, order):
    sizes = {"b": 8, "t": 16, "i": 4, "o": 6}
    shapes = {"x": [sizes[f] for f in left], "w": [sizes[f] for f in right]}
    (op,) = simplify(graph_of(lambda x, w: ops.einsum([(x, [*left]), (w, [*right])], [*result]), **shapes)).ops
    assert Profile(op).mesh_order == order


def test_a_batch_is_cut_until_its_activations_fit():
    def wide(x):
        hidden = ops.matmul(x, weight(x, 64, 4096))
        return ops.matmul(ops.softmax(hidden, [-1]), weight(x, 4096, 64))

    die = load_machine("dojo-d1", {})
    small, large = (ranked(simplify(graph_of(wide, x=(rows, 64))), die, 1, replicas=1)[0] for rows in (2**11, 2**17))
    assert small.microbatches == 1
    assert 2**17 * 4096 * 4 / large.microbatches < die.cores * die.core.sram / 2


def test_refining_finds_a_faster_program(monkeypatch):
    def layer(x):
        hidden = ops.matmul(ops.softmax(ops.matmul(x, weight(x, 384, 1536)), [-1]), weight(x, 1536, 384))
        return ops.softmax(hidden + x, [-1])

    graph = graph_of(layer, x=(32, 128, 384))
    options = Options(target="dojo-tile", precision="bf16", weights=False, replicas=1, stages=1, microbatches=1)
    refined = compile_graph(graph, options).summary()["solver"]["predicted_seconds"]
    monkeypatch.setattr(planner, "_REFINEMENTS", 0)
    assert refined < 0.99 * compile_graph(graph, options).summary()["solver"]["predicted_seconds"]
