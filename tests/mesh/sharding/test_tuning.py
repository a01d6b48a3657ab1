"""Choices whose worth shows in modelled time."""

import re
from functools import partial

import numpy as np
import pytest

from dojoc.analysis.profile import Profile
from dojoc.compiler import compile_graph, fusion_for, run_passes
from dojoc.ir import ops
from dojoc.mesh.pipeline.search import ranked
from dojoc.options import Options
from dojoc.passes.simplify import simplify
from dojoc.plan.mesh import Tiling
from dojort.dtypes import DType
from dojort.machine.load import load_machine
from tests.mesh.sharding.support import estimates_of
from tests.passes.graphs import graph_of, weight


@pytest.mark.parametrize(
    ("left", "right", "result", "order"),
    [("bti", "io", "bto", (0, 1, 2, 3)), ("bti", "bto", "io", (2, 3, 0, 1)), ("i", "io", "o", (0, 1))],
    ids=["product", "weight's gradient", "vector"],
)
def test_factors_lie_on_the_mesh_as_large_operands_do(left, right, result, order):
    sizes = {"b": 8, "t": 16, "i": 4, "o": 6}
    shapes = {"x": [sizes[f] for f in left], "w": [sizes[f] for f in right]}
    (op,) = simplify(graph_of(lambda x, w: ops.einsum([(x, [*left]), (w, [*right])], [*result]), **shapes)).ops
    assert Profile(op).mesh_order == order


def test_a_batch_is_cut_until_its_activations_fit():
    def wide(x):
        hidden = ops.matmul(x, weight(x, 64, 4096))
        return ops.matmul(ops.softmax(hidden, [-1]), weight(x, 4096, 64))

    die = load_machine("dojo-d1", {})
    small, large = (ranked(simplify(graph_of(wide, x=(rows, 64))), die, 1, replicas=1)[0] for rows in (2**11, 2**17))
    assert small.microbatches == 1
    assert 2**17 * 4096 * 4 / large.microbatches < die.cores * die.core.sram / 2


@pytest.mark.parametrize("trips", [[1, 1, 1], [1, 1, 4], [2, 1, 4]])
def test_an_epilogue_after_a_looped_reduction_is_estimated_as_a_pass_of_its_own(trips):
    graph = graph_of(lambda x: ops.apply("erf", ops.matmul(x, weight(x, 128, 64))), x=(64, 128))
    options = Options(precision="bf16", weights=False, overrides={"die.columns": 1, "die.rows": 1, "die.dead": []})
    plan = compile_graph(graph, options).code.plan
    (entry,) = plan["stages"][0]["ops"].values()
    entry["trips"] = trips
    spent = dict(compile_graph(graph, options.model_copy(update={"plan": plan})).timing.by_limit())
    computing = sum(spent.get(unit, 0) for unit in ("matrix unit", "vector unit", "SRAM ports"))
    (op,) = run_passes(graph, fusion_for(options.machine(), options), options)[1].ops
    counts = Tiling((1, 1, 1), (1, 1, 1), tuple(trips)).counts[None]
    estimated = estimates_of(op, options.machine(), (1, 1), counts).compute
    assert estimated.item() == pytest.approx(computing, rel=0.02)


FEW_CORES = {"die.columns": 2, "die.rows": 2, "die.dead": [], "core.sram": "96KiB"}


def test_a_weight_that_many_ops_share_is_counted_once():
    def recurrence(x):
        shared = weight(x, 128, 128)
        for _ in range(24):
            x = ops.apply("tanh", ops.matmul(x, shared))
        return x

    options = Options(overrides=FEW_CORES, weights=False, replicas=1, stages=1, microbatches=1)
    assert compile_graph(graph_of(recurrence, x=(8, 128)), options).timing.dram_bytes < 3 * 128 * 128 * 4


def test_a_looped_lookup_pays_its_latency_in_every_trip():
    graph = graph_of(lambda x: ops.gather(weight(x, 100, 16), ops.cast(x, DType.I32), 0), x=(64,))
    (op,) = (op for op in simplify(graph).ops if any(operand.access.lookups for operand in op.operands))
    machine = load_machine("dojo-d1", FEW_CORES)
    estimates = estimates_of(op, machine, (2, 2), Tiling((1, 1), (1, 1), (8, 1)).counts[None])
    assert estimates.dram_seconds[len(op.operands) - 1] > 8 * machine.dram.latency


def test_a_die_with_fewer_live_cores_than_rows_is_planned():
    dead = [[0, row] for row in range(1, 7)]
    options = Options(overrides={"die.columns": 1, "die.rows": 8, "die.dead": dead}, weights=False)
    assert compile_graph(graph_of(lambda x: -x, x=(64, 64)), options).summary()["cores"] == 2


def encoder_layer(x):
    hidden = ops.matmul(ops.softmax(ops.matmul(x, weight(x, 384, 1536)), [-1]), weight(x, 1536, 384))
    return ops.softmax(hidden + x, [-1])


WHOLE_TILE = Options(target="dojo-tile", weights=False, replicas=1, stages=1, microbatches=1)


def test_few_tokens_are_kept_within_dies():
    """No op alone would choose it, so the ops' own choices are much slower."""
    graph = graph_of(lambda x: encoder_layer(encoder_layer(x)), x=(1, 100, 384))
    greedy = compile_graph(graph, WHOLE_TILE.model_copy(update={"strategy": "greedy"}))
    assert compile_graph(graph, WHOLE_TILE).timing.seconds < 0.8 * greedy.timing.seconds


def test_the_solvers_figures_describe_the_plan_in_use():
    program = compile_graph(graph_of(encoder_layer, x=(32, 128, 384)), WHOLE_TILE)
    summary = program.summary()
    assert summary["solver"]["predicted_seconds"] == pytest.approx(summary["step_seconds"], rel=0.15)
    assert (summary["solver"]["status"] == "optimal") == (summary["solver"]["gap"] < 1e-6)
    assert re.fullmatch(r"[\d,]+ tilings proposed for \d+ distinct ops", summary["solver"]["among"])


def test_a_thin_region_is_held_back_by_its_links():
    def network(x):
        for number, shape in enumerate([(768, 3072), (3072, 768)] * 12):
            matrix = x.builder.weight(f"w{number}", shape, x.dtype, partial(np.zeros, shape), trainable=True)
            x = ops.apply("tanh", ops.matmul(x, matrix))
        return ops.reduce(x * x, "add", [0, 1, 2])

    tray = load_machine("dojo-tray", {})
    options = Options(target="dojo-tray", train="sgd", precision="bf16", weights=False)
    _, graph = run_passes(graph_of(network, x=(3072, 1024, 768)), fusion_for(tray, options), options)
    shapes = ranked(graph, tray, stages=3, microbatches=96, replicas=16)
    thin = next(shape for shape in shapes if shape.size == (tray.width, 4))
    _, _, links, _ = thin.shares
    best = ranked(graph, tray)[0]
    assert links > 0.5 and thin.seconds > best.seconds
    assert best.size[1] >= tray.die.rows


def test_a_model_that_nearly_fits_streams_only_a_few_of_its_equal_layers():
    def deep(x):
        for layer in range(32):
            x = ops.matmul(x, x.builder.constant(np.full((64, 64), layer + 2, np.float32)))
        return x

    room_for_31 = {"die.columns": 2, "die.rows": 2, "die.dead": [], "core.sram": "124KiB", "dram.bandwidth": 1e9}
    (stage,) = compile_graph(graph_of(deep, x=(1, 64)), Options(overrides=room_for_31)).code.plan["stages"]
    assert 1 <= sum("streamed" in entry["weights"] for entry in stage["ops"].values()) <= 5


def test_loops_keep_a_block_on_the_dram_that_holds_it():
    def network(x):
        for number in range(3):
            matrix = x.builder.weight(f"w{number}", (64, 64), x.dtype, partial(np.zeros, (64, 64)), trainable=True)
            x = ops.apply("tanh", ops.matmul(x, matrix))
        return ops.reduce(x * x, "add", [0, 1, 2, 3])

    def seconds(side):
        one_region = {"replicas": 1, "stages": 1, "microbatches": 1, "strategy": "data"}
        options = Options(
            target="tpu-v3", slice=(side, side), train="sgd", precision="bf16", weights=False, **one_region
        )
        return compile_graph(graph_of(network, x=(256 * side**2, 56, 56, 64)), options).summary()["step_seconds"]

    assert seconds(16) == pytest.approx(seconds(2), rel=0.1)


def test_devices_that_have_room_for_the_weights_share_one_sample_by_its_tokens():
    def layers(x):
        for _ in range(4):
            x = x + ops.matmul(ops.apply("tanh", ops.matmul(x, weight(x, 896, 4864))), weight(x, 4864, 896))
        return x

    options = Options(target="dgx-a100", precision="bf16", weights=False)
    program = compile_graph(graph_of(layers, x=(1, 2048, 896)), options)
    assert len(program.code.stages) == 1 and program.timing.seconds < 1.4 * program.code.facts.bound_seconds
