"""Small helpers that the passes' tests share."""

import numpy as np

from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify
from dojort.dtypes import DType
from tests.random_graphs import assert_same_outputs


def graph_of(function, **shapes):
    """`function` applied to inputs of these shapes; those whose names start with `i` are int64, the rest float32."""
    builder = Builder()
    inputs = [builder.input(name, shape, DType.I64 if name[0] == "i" else DType.F32) for name, shape in shapes.items()]
    result = function(*inputs)
    return builder.finish(result if isinstance(result, dict) else {"y": result})


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def weight(beside, *shape):
    return beside.builder.constant(normal(*shape))


def feeds_for(graph):
    rng = np.random.default_rng(0)
    return {
        v.name: rng.standard_normal(v.shape) if v.dtype.is_float else rng.integers(0, 2, v.shape) for v in graph.inputs
    }


def two_runs(graph, feeds):
    """The second run's outputs and the state after it."""
    state = {}
    if graph.state:
        interpret(graph, feeds, state)
    return {**interpret(graph, feeds, state), **state}


def checked(graph, *passes):
    """`graph` after `passes`, each of which must keep it valid and keep its values."""
    feeds = feeds_for(graph)
    expected = two_runs(graph, feeds)
    for rewrite in passes:
        graph = rewrite(graph)
        verify(graph)
        assert_same_outputs(two_runs(graph, feeds), expected)
    return graph


def bodies(graph):
    """Each op's steps, without loads and numbers."""
    return [" ".join(s.fn for s in op.body if s.fn not in ("load", "const")) for op in graph.ops]
