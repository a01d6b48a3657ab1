"""Arbitrary accesses, as folding views leaves them. Each op is linear in x, so <g, op(x)> = <gradient, x> exactly."""

import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.interpret import interpret
from dojoc.ir.ops.contraction import dot
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from tests.ir.autodiff.gradients import backward_graph


def random_access(rng, sizes):
    """A shape, and an access with merged dimensions, shared factors, either sign and overhangs."""
    shape = [int(n) for n in rng.integers(1, 7, rng.integers(1, 4))]
    groups = np.split(rng.permutation(len(shape)), np.flatnonzero(rng.random(len(shape) - 1) < 0.7) + 1)
    indexes = []
    for dims in groups:
        factors = rng.permutation(len(sizes))[: rng.integers(0, 4)]
        terms = tuple((int(f), int(rng.choice([1, 1, 1, 2, 3, 4, -1, -2]))) for f in factors)
        indexes.append(Index(tuple(int(dim) for dim in dims), terms, int(rng.integers(-2, 3))))
    return shape, Access(tuple(indexes))


@pytest.mark.parametrize("kind", ["view", "sum", "dot", "lookup"])
def test_random_accesses(kind):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        sizes = [int(n) for n in rng.integers(1, 5, rng.integers(2, 5))]
        (x_shape, x_access), (y_shape, y_access) = random_access(rng, sizes), random_access(rng, sizes)
        x, y = rng.standard_normal(x_shape), rng.standard_normal(y_shape)
        if kind == "lookup":
            y = rng.integers(0, x_access.indexes[0].length(x_shape), y_shape)
            x_access = Access((Index(x_access.indexes[0].dims, lookup=0), *x_access.indexes[1:]))

        def function(x, y, sizes=sizes, x_access=x_access, y_access=y_access):
            if kind == "view":
                return ops.view(x, sizes, x_access)
            if kind == "dot":
                return dot(sizes[:-1], sizes[-1:], (x, x_access), (y, y_access))
            reads = [(y, y_access), (x, x_access)] if kind == "lookup" else [(x, x_access)]
            total = Step("reduce_add", x.dtype, (0,), factors=(len(sizes) - 1,))
            body = [Step("load", x.dtype, value=len(reads) - 1), total]
            return x.builder.emit(sizes[:-1], x.dtype, reads, body, sizes[-1:])

        graph = backward_graph(function, [x, y])
        g = rng.standard_normal(graph.outputs["y"].shape)
        found = interpret(graph, {"x0": x, "x1": y, "g": g})
        for name, array in [("d0", x), ("d1", y)][: 2 if kind == "dot" else 1]:
            assert found[name].shape == array.shape
            assert (found[name] * array).sum() == pytest.approx((g * found["y"]).sum(), abs=1e-10), seed
