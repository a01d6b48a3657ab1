"""How much of the machine a program takes, and in what shape."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import dojoc
from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.mesh.pipeline.search import Shape
from dojoc.mesh.shapes import ShapeSearch
from dojoc.options import Options
from dojoc.report.mesh.listing import listing
from dojort.checked import run_checked
from dojort.errors import DoesNotFitError
from dojort.mesh.timing.passages import Passages
from dojort.mesh.timing.step import Timer
from models import MODELS
from tests.passes.graphs import graph_of, weight
from tests.training.eager import SGD, assert_follows_eager, feeds

SMALL_DIES = {"die.columns": 2, "die.rows": 2}


def layers(batch, *widths):
    def network(x):
        for ins, outs in pairwise(widths):
            x = ops.apply("tanh", ops.matmul(x, weight(x, ins, outs)))
        return x

    return graph_of(network, x=(batch, widths[0]))


def seconds(graph, **options):
    return compile_graph(graph, Options(precision="bf16", weights=False, **options)).timing.seconds


def test_more_hardware_is_no_slower():
    graph = layers(8, 256, 512, 64)
    on_a_die = seconds(graph)
    assert seconds(graph, target="dojo-tray") <= 1.03 * on_a_die
    assert seconds(graph, target="tpu-v3") <= 1.03 * seconds(graph, target="tpu-v3", devices=1)


def test_a_baseline_takes_all_the_devices_that_it_is_given():
    options = Options(target="tpu-v3", devices=16, replicas=2, stages=1, strategy="tensor", weights=False)
    (stage,) = compile_graph(layers(8, 64, 64), options).code.stages
    assert sum(region.columns * region.rows for region in stage.regions) == 32


def test_one_more_sample_costs_little():
    even, odd = (seconds(layers(batch, 256, 512, 64), target="dojo-tile") for batch in (4096, 4097))
    assert odd <= 1.15 * even


def test_a_heavy_stage_gets_a_larger_region():
    graph = layers(256, 64, 64, 2048)
    options = Options(target="dojo-tile", overrides=SMALL_DIES, slice=(1, 4), replicas=1, stages=2, microbatches=8)
    light, heavy = (stage.regions[0] for stage in compile_graph(graph, options).code.stages)
    assert light.columns * light.rows < heavy.columns * heavy.rows


@pytest.mark.parametrize(
    ("target", "overrides"),
    [
        ("dojo-tile", SMALL_DIES | {"tile.columns": 4, "tile.rows": 3, "system.dead": [[0, 1]]}),
        ("tpu-v3", {"tile.columns": 4, "tile.rows": 3}),
    ],
)
def test_unequal_regions_side_by_side_train_a_batch_that_they_do_not_divide(target, overrides):
    torch.manual_seed(0)
    module, batch = MODELS["mlp"](size="tiny", batch=7, loss=True)
    options = SGD | {"target": target, "overrides": overrides, "strategy": "greedy"}
    rows = Options(**options).machine().die.rows
    stages = [
        {"columns": 2, "rows": rows, "first_columns": [6, 2], "first_rows": [0, rows]},
        {"columns": 4, "rows": rows, "first_columns": [0, 4], "first_rows": [0, rows]},
    ]
    fusion = {"cores": 4, "sram_bytes": 2**20, "local_dram": target == "tpu-v3"}
    plan = {"format": 2, "fusion": fusion, "microbatches": 3, "partition": {}, "stages": stages}
    program = dojoc.compile(module, batch, **options, plan=plan)
    checked = run_checked(program.code, program._array, [feeds(module, batch)])
    np.testing.assert_allclose(checked.outputs[0]["loss"], module(*batch).item(), rtol=1e-5)
    assert checked.summary["step_seconds"] == pytest.approx(program.timing.seconds, rel=0.3)
    assert "of stage 1, replica 1" in listing(program.code, 7, rows)[0]
    assert_follows_eager(module, [batch, batch], **options, plan=program.code.plan)


def test_the_search_goes_on_when_the_clock_belies_an_estimate():
    """The shapes with replicas promise the most, but their exchanges take far longer than was thought."""
    shapes = [Shape(count, 1, 1, (1, 1), 1.0, (0.5, 0, 0, 0), 1) for count in (8, 7, 6)]
    shapes.append(Shape(1, 1, 1, (8, 1), 1.5, (0, 0, 0, 0), 1))

    def plan(shape):
        return SimpleNamespace(estimate=shape.seconds, seconds=3.0 if shape.replicas > 1 else 1.5, work=1)

    assert ShapeSearch(shapes, plan, budget=10, limit=100).fastest().seconds == 1.5


def test_real_plans_overrule_the_closed_forms_and_a_refused_shape_makes_way():
    real = {1: None, 2: 3.0, 4: 2.0, 8: 1.5}
    shapes = [Shape(count, 1, 1, (1, 1), 1 + count / 100, (0, 0.5, 0, 0), 1) for count in real]

    def plan(shape):
        if real[shape.replicas] is None:
            raise DoesNotFitError("too large")
        return SimpleNamespace(estimate=real[shape.replicas], seconds=real[shape.replicas], work=1)

    search = ShapeSearch(shapes, plan, budget=10, limit=100)
    assert search.fastest().seconds == 1.5
    assert [str(error) for error in search.refusals] == ["too large"]
    with pytest.raises(DoesNotFitError, match="too large"):
        ShapeSearch(shapes[:1], plan, budget=10, limit=100).fastest()


def test_after_a_shape_that_does_not_fit_come_those_that_need_far_less():
    shapes = [Shape(1, 1, count, (1, 1), 1 + count / 100, (0, 0, 0, 0), 1, 1 - count / 100) for count in range(1, 50)]

    def plan(shape):
        if shape.fullness > 0.7:
            raise DoesNotFitError("too large")
        return SimpleNamespace(estimate=shape.seconds, seconds=shape.seconds, work=1)

    assert ShapeSearch(shapes, plan, budget=10, limit=100).fastest().seconds < 1.4


def test_a_small_model_in_a_corner_is_fused_as_on_that_corner_alone():
    torch.manual_seed(0)
    module, batch = MODELS["mlp"](size="small", batch=1024, layers=1, loss=True)
    options = {"target": "dgx-a100", "train": "sgd", "precision": "bf16", "weights": False}
    one, all_eight = (dojoc.compile(module, batch, **options, devices=count).timing.seconds for count in (1, 8))
    assert all_eight <= 1.03 * one


@pytest.mark.parametrize("target", ["dojo-tile", "tpu-v4"])
def test_a_send_slows_the_stage_that_it_crosses(target):
    machine = {"overrides": SMALL_DIES, "slice": (1, 3)} if target == "dojo-tile" else {"slice": (2, 3, 1)}
    options = Options(target=target, **machine, replicas=1, stages=3, microbatches=8, strategy="tensor", weights=False)
    code = compile_graph(layers(512, 256, 256, 256, 256), options).code
    by_row = sorted((stage.regions for stage in code.stages), key=lambda own: (own[0].y, own[0].x))

    def placed(*order):
        return replace(code, stages=tuple(replace(s, regions=by_row[at]) for s, at in zip(code.stages, order)))

    in_line, crossing = placed(0, 1, 2), placed(0, 2, 1)
    assert Passages(in_line).crossing_seconds() == [0, 0, 0]
    first, second, third = Passages(crossing).crossing_seconds()
    assert first == second == 0
    machine = code.machine
    lines = 1 if target == "dojo-tile" else 2
    rate = min(machine.die.edge_bandwidth, machine.die.columns * machine.noc.link_rate) * lines
    assert third == pytest.approx(512 * 256 * 4 / rate)
    with patch.object(Passages, "crossing_seconds", return_value=[0, 0, 0]):
        unhindered = Timer().step(crossing).seconds
    uses_links = any(time.busy.get("links") for time in Timer().sections(crossing.floorplan, crossing.stages[2]))
    assert uses_links or target != "dojo-tile"
    assert (Timer().step(crossing).seconds > unhindered) == uses_links
