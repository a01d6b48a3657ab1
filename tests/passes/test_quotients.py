import pytest

from dojoc.ir import ops
from dojoc.passes.quotients import defer_quotients
from dojoc.passes.simplify import simplify
from tests.passes.graphs import bodies, checked, graph_of


def attend(between=lambda p, m: p, axis=-1):
    def function(s, v, m):
        return ops.matmul(between(ops.softmax(s, [axis]), m), v)

    return simplify(graph_of(function, s=(2, 6, 6), v=(2, 6, 3), m=(2, 6, 6)))


@pytest.mark.parametrize("between", [lambda p, m: p, lambda p, m: ops.where(m > 0, p / 0.9, 0), lambda p, m: p * m])
def test_the_division_follows_the_product(between):
    assert bodies(checked(attend(between), defer_quotients))[-2:] == ["dot", "div"]


@pytest.mark.parametrize(
    "graph",
    [
        attend(axis=-2),
        attend(lambda p, m: p * p),
        attend(lambda p, m: p + m),
        attend(lambda p, m: m / p),
        attend(lambda p, m: ops.where(m > 0, p, 1)),
        attend(lambda p, m: p * ops.apply("tanh", p)),
    ],
)
def test_what_is_not_proportional_is_left(graph):
    assert defer_quotients(graph).ops == graph.ops
