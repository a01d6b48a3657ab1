"""Models and machines at the stated limits take no more host memory than a laptop has."""

import tracemalloc
from contextlib import contextmanager

import pytest

from dojoc import compile
from dojort.errors import DoesNotFitError
from tests.frontend.onnx.models import parse
from tests.paths import ROOT


@contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("target", ["dojo-d1", "tpu-v3"])
def test_the_largest_tensor_is_refused_without_a_run_for_each_row(target):
    model = parse(f"g (float[{2**24}, {2**24}] x) => (y) {{ y = Relu(x) }}")
    with allocating_at_most(2e8), pytest.raises(DoesNotFitError, match="does not fit"):
        compile(model, target=target)


@pytest.mark.parametrize("side", [256, pytest.param(1024, marks=pytest.mark.slow)])
def test_memory_grows_no_faster_than_the_die(side):
    model = ROOT / "examples/tiny_cnn.onnx"
    with allocating_at_most(3.5e9 * (side / 1024) ** 2):
        summary = compile(model, overrides={"die.columns": side, "die.rows": side}).summary()
    assert summary["cores"] > 0.99 * side**2
