from dataclasses import replace

import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Graph, Operand
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify
from dojoc.passes.simplify import simplify
from dojort.dtypes import DType
from dojort.errors import ModelError
from dojort.kernel.scalar import FUNCTIONS
from tests.random_graphs import random_graph

SEEDS = range(120)


def in_float64(graph):
    """Also without `detach`, which finite differences cannot see."""

    def widened(typed):
        return replace(typed, dtype=DType.F64) if typed.dtype.is_float else typed

    def step(old):
        if old.fn in FUNCTIONS and FUNCTIONS[old.fn].result:
            return old
        return widened(replace(old, fn="cast") if old.fn == "detach" else old)

    return Graph(
        tuple(map(widened, graph.inputs)),
        tuple(replace(constant, value=widened(constant.value)) for constant in graph.constants),
        tuple(
            replace(
                op,
                result=widened(op.result),
                operands=tuple(Operand(widened(operand.value), operand.access) for operand in op.operands),
                body=tuple(map(step, op.body)),
            )
            for op in graph.ops
        ),
        {"y": widened(graph.outputs["y"])},
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_against_finite_differences(seed):
    graph, feeds = random_graph(seed, state=False)
    graph = in_float64(simplify(graph) if seed % 4 else graph)
    rng = np.random.default_rng(seed)
    builder = Builder.resume(graph)
    y = Tensor(builder, graph.outputs["y"])
    g = rng.standard_normal(y.shape)
    inputs = [Tensor(builder, value) for value in graph.inputs if value.dtype.is_float]
    gradients = vjp([y], [builder.constant(g)], inputs)
    backward = builder.finish({x.value.name: d for x, d in zip(inputs, gradients) if d is not None})
    if not any(step.fn == "uniform" for op in graph.ops for step in op.body):  # Its float32 is now out of place.
        verify(backward)
        backward = simplify(backward)
    found = interpret(backward, feeds)
    direction = {x.value.name: rng.standard_normal(x.shape) for x in inputs}

    def moved(distance):
        shifted = {name: feeds[name] + distance * along for name, along in direction.items()}
        return (interpret(graph, feeds | shifted)["y"] * g).sum()

    slope = sum((gradient * direction[name]).sum() for name, gradient in found.items())
    assert slope == pytest.approx((moved(1e-7) - moved(-1e-7)) / 2e-7, rel=1e-5, abs=1e-6)


def test_intermediate_results_and_second_derivatives():
    builder = Builder()
    x, unrelated = builder.constant(np.array(2.0)), builder.constant(np.array(5.0))
    one = ops.full(builder, (), 1, DType.F64)
    square = x * x
    by_x, by_square, by_unrelated = vjp([square * x], [one], [x, square, unrelated])
    assert (by_x.numpy(), by_square.numpy(), by_unrelated) == (12, 2, None)
    assert vjp([by_x], [one], [x])[0].numpy() == 12


def test_every_backward_op_is_needed_and_names_its_layer():
    builder = Builder()
    x, w, g = (builder.input(name, (3, 3), DType.F32) for name in "xwg")
    with builder.layer("dense"):
        y = ops.apply("tanh", ops.matmul(ops.apply("exp", x), w) * x + 1)
    (gradient,) = vjp([y], [g], [w])
    graph = builder.finish({"w": gradient})
    assert all(graph.consumers[op.result] for op in graph.ops[:-1])
    assert {op.layers for op in graph.ops} == {("dense",)}


def test_a_cotangent_of_the_wrong_shape_is_refused():
    x = Builder().input("x", (3,), DType.F32)
    with pytest.raises(ModelError, match="gradient of shape"):
        vjp([ops.mean(x, [0])], [x], [x])
