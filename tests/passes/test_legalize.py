import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.passes.accesses import identity_access
from dojoc.passes.legalize import legalize
from dojort.dtypes import DType
from tests.passes.graphs import bodies, checked, graph_of, normal
from tests.random_graphs import random_graph


def state(x, name, scale=1):
    return x.builder.state(name, x.shape, DType.F32, lambda: normal(*x.shape) * scale)


def assert_legal(graph):
    changed = [item for item in graph.state if item.update != item.value]
    assert len({item.update for item in changed}) == len(changed)
    for item in changed:
        op = graph.producers[item.update]
        assert all(o.access == identity_access(item.value.shape) for o in op.operands if o.value == item.value)
        assert all(graph.ops.index(reader) <= graph.ops.index(op) for reader in graph.consumers[item.value])
    assert set(graph.outputs.values()).isdisjoint(v for item in graph.state for v in (item.value, item.update))


def read_after_update(x, a, b):
    x.builder.update(a, a + x)
    return a * x


def old_and_new_together(x, a, b):
    x.builder.update(a, new := a + x)
    return new * a


def swap(x, a, b):
    x.builder.update(a, b)
    x.builder.update(b, a)
    return -x


def shifted(x, a, b):
    x.builder.update(a, ops.flip(a, 0))
    return -x


def shared(x, a, b):
    x.builder.update(a, new := -x)
    x.builder.update(b, new)
    return x * x


def shown(x, a, b):
    x.builder.update(a, new := a + x)
    return {"new": new, "unchanged": b}


@pytest.mark.parametrize(
    ("step", "copies"),
    [(read_after_update, 0), (old_and_new_together, 1), (swap, 3), (shifted, 1), (shared, 1), (shown, 2)],
)
def test_updates_can_overwrite_their_state(step, copies):
    graph = graph_of(lambda x: step(x, state(x, "a"), state(x, "b", 2)), x=(4,))
    legal = checked(graph, legalize)
    assert_legal(legal)
    assert len(legal.ops) == len(graph.ops) + copies


def test_random_graphs_become_legal():
    graphs = [graph for graph, _ in map(random_graph, range(150)) if graph.state]
    assert len(graphs) > 50
    for graph in graphs:
        assert_legal(legalize(graph))


def test_an_update_follows_its_gradient_and_constant_work_waits_for_its_reader():
    def step(x):
        table = ops.apply("sin", x.builder.constant(np.ones(4, np.float32)))
        w = state(x, "w")
        gradient = ops.apply("exp", x)
        y = ops.apply("tanh", x) * table
        x.builder.update(w, w - gradient)
        return y

    assert bodies(checked(graph_of(step, x=(4,)), legalize)) == ["exp", "sub", "tanh", "sin", "mul"]
