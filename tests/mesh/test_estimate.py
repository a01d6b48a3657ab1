"""The planner's estimate of a whole plan, on programs that spend nearly all of their time waiting."""

import pytest

from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.options import Options
from tests.machines import small
from tests.passes.graphs import graph_of, weight

SLOW_DRAM = small(dram__latency=1e-5)


def times(graph, target="dojo-d1", overrides=SLOW_DRAM, **shape):
    shape = {"replicas": 1, "stages": 1, "microbatches": 1} | shape
    program = compile_graph(graph, Options(target=target, overrides=overrides, weights=False, **shape))
    return program.code.facts.predicted_seconds, program.timing.seconds


def layers(x):
    for _ in range(4):
        x = ops.apply("tanh", ops.matmul(x, weight(x, 16, 16)))
    return x


def test_operands_that_are_fetched_together_wait_once():
    predicted, _ = times(graph_of(lambda a, b, c: a * b + c, a=(4, 8), b=(4, 8), c=(4, 8)))
    assert predicted == pytest.approx(2e-5, rel=0.02)  # Once on the way in, and once on the way out


def test_a_loop_waits_for_its_loads_beside_its_stores():
    predicted, clock = times(graph_of(lambda x: -x, x=(64, 256)), overrides=SLOW_DRAM | {"core.sram": 2048})
    assert clock > 4e-5
    assert predicted == pytest.approx(clock, rel=0.05)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_sends_between_stages_count(microbatches):
    graph, dies = graph_of(layers, x=(8, 16)), small(1, 1, tile__rows=2, die__edge_latency=1e-5)
    predicted, clock = times(graph, overrides=dies, stages=2, microbatches=microbatches)
    assert clock > 1e-5
    assert predicted == pytest.approx(clock, rel=0.1)


def test_sums_among_replicas_count():
    graph, options = graph_of(lambda x: ops.reduce(layers(x), "add", [0]), x=(8, 16)), {"die.edge_latency": 1e-4}
    predicted, clock = times(graph, "dgx-a100", options, replicas=8)
    assert clock > 1e-3
    assert predicted == pytest.approx(clock, rel=0.1)
