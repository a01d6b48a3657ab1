"""Emitted programs for small PCU/PMU machines, each with its feeds."""

import numpy as np
import pytest

import dojoc
from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.options import Options
from dojort.dtypes import DType
from tests.frontend.onnx.models import normal, parse
from tests.rdu.support import small

_BLOCK = """g (float[64, 12] x) => (y) {
    [up] a = MatMul(x, u)  b = Tanh(a)  [down] c = MatMul(b, d)  [norm] e = Softmax(c)  y = Add(e, x)
}"""


def _block(**options):
    model = parse(_BLOCK, u=normal(12, 12) / 3, d=normal(12, 12) / 3)
    return dojoc.compile(model, **options), {"x": normal(64, 12)}


@pytest.fixture(scope="session")
def pipeline():
    """One section, through which tiles stream."""
    return _block(mapping="spatial", strategy="greedy", **small(core__sram=2048, dram__bandwidth=2e10))


@pytest.fixture(scope="session")
def sections():
    return _block(mapping="temporal", strategy="greedy", **small())


@pytest.fixture(scope="session")
def sharded():
    """Three sockets, which divide a sum and do not divide it evenly."""
    model = parse("g (float[200, 7] x) => (y, a) { a = Tanh(x) [total] y = ReduceSum(a, axes) }", axes=np.array([0]))
    return dojoc.compile(model, replicas=3, **small(sockets=3, dram__bandwidth=1e9)), {"x": normal(200, 7)}


@pytest.fixture(scope="session")
def updating():
    """One kernel reads a state, and another replaces it."""
    builder, start = Builder(), normal(24, 24)
    state, x = builder.state("s", (24, 24), DType.F32, lambda: start), builder.input("x", (24, 24), DType.F32)
    y = ops.matmul(x, state)
    builder.update(state, x * 0.5)
    options = Options(mapping="spatial", strategy="greedy", **small(dram__bandwidth=1e9))
    return compile_graph(builder.finish({"y": y}), options), {"x": normal(24, 24) + 1}
