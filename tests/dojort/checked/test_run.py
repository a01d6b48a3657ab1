"""Programs that the random cases do not draw."""

from dataclasses import replace

import numpy as np
import pytest

from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.options import Options
from dojort.checked import run_checked
from dojort.dtypes import DType
from dojort.mesh.execute.system import has_weight_inputs
from tests.machines import small
from tests.random_graphs import assert_same_outputs, random_network


def test_weights_that_the_host_feeds_are_loaded_for_each_step_and_state_lasts():
    builder, rng = Builder(), np.random.default_rng(0)
    x, w = builder.input("x", (6, 8), DType.F32), builder.input("w", (8, 8), DType.F32)
    total = builder.state("total", (6, 8), DType.F32, lambda: np.zeros((6, 8), np.float32))
    builder.update(total, new := total + ops.matmul(x, w))
    graph = replace(builder.finish({"y": new * 2}), weight_inputs=frozenset([w.value]))
    program = compile_graph(graph, Options(overrides=small(2, 2, dram__latency="1us"), stages=1, replicas=1))
    assert has_weight_inputs(program.code)
    steps = [{"x": rng.random((6, 8), np.float32), "w": rng.random((8, 8), np.float32)} for _ in range(3)]
    checked = run_checked(program.code, program._array, steps)
    totals = np.cumsum([feeds["x"] @ feeds["w"] for feeds in steps], axis=0)
    np.testing.assert_allclose([outputs["y"] for outputs in checked.outputs], 2 * totals, rtol=1e-5)
    np.testing.assert_allclose(checked.state["total"], totals[-1], rtol=1e-5)


def test_a_pipeline_of_replicas_round_a_dead_die():
    graph, feeds = random_network(2)
    feeds["labels"] = np.ones(graph.outputs["y"].shape, np.float32)
    machine = {
        "target": "dojo-tray",
        "slice": (2, 5),
        "overrides": {"die.columns": 1, "die.rows": 1, "system.dead": [[0, 1]]},
    }
    shape = {"stages": 2, "replicas": 2, "microbatches": 2, "strategy": "greedy"}
    program = compile_graph(graph, Options(train="sgd", loss="mse", lr=0.1, **machine, **shape))
    checked = run_checked(program.code, program._array, [feeds] * 2)
    for outputs in checked.outputs:
        assert_same_outputs(outputs, program.run(feeds))
    assert program.timing.seconds == pytest.approx(checked.summary["step_seconds"], rel=0.1)
