import pytest

from dojoc.ir.verify import verify
from dojoc.passes.fuse import fuse
from dojoc.passes.inline import collective_steps, has_lookups, is_elementwise
from dojoc.passes.legalize import legalize
from dojoc.passes.precision import to_bf16, to_fp32
from dojoc.passes.simplify import simplify
from tests.passes.graphs import two_runs
from tests.random_graphs import assert_same_outputs, random_graph


def assert_differentiable(op):
    if not is_elementwise(op):
        assert collective_steps(op) == [op.body[-1]]
        assert all(step.fn == "load" for step in op.body[:-1])


@pytest.mark.parametrize("first", range(0, 300, 30))
def test_every_pass_keeps_the_values(first):
    for seed in range(first, first + 30):
        graph, feeds = random_graph(seed)
        expected = two_runs(graph, feeds)
        simple = simplify(graph)
        fused = fuse(simple, cores=(1, 354)[seed % 2], sram_bytes=(1 << 20, 1 << 20, 100)[seed % 3])
        for rewritten in (simple, legalize(to_fp32(fused))):
            verify(rewritten)
            assert_same_outputs(two_runs(rewritten, feeds), expected)
        for op in simple.ops:
            assert_differentiable(op)
        assert all(is_elementwise(op) for op in fused.ops if has_lookups(op))
        narrow = legalize(to_bf16(fused))
        verify(narrow)
        rounded = {name: array.astype(expected[name].dtype) for name, array in two_runs(narrow, feeds).items()}
        assert_same_outputs(rounded, expected, tolerance=0.05)
