"""Whole programs on tori with DRAM on each die."""

import re

import numpy as np
import pytest
import torch

import dojoc
import dojort
from dojoc.compiler import compile_graph
from dojoc.ir.interpret import interpret
from dojoc.options import Options
from dojoc.report.mesh.listing import listing
from dojort.errors import DoesNotFitError, OptionError, TargetError
from dojort.kernel.access import Access, Index
from dojort.mesh.execute.blocks import windows
from dojort.mesh.split import Axis, Split
from tests.machines import EAGER
from tests.random_graphs import assert_same_outputs, random_graph
from tests.training import workloads
from tests.training.eager import SGD, assert_follows_eager

ONE_BAND = {"replicas": 1, "stages": 1, "microbatches": 1}


def tiny_torus(columns, rows, vmem):
    quick = {"die.edge_latency": 0, "noc.hop_cycles": 0, "noc.packet": 4}
    return EAGER | quick | {"tile.columns": columns, "tile.rows": rows, "core.sram": vmem}


def linear(rows, ins, outs, **options):
    """Timed only."""
    with torch.device("meta"):
        module, x = torch.nn.Linear(ins, outs, bias=False), torch.empty(rows, ins)
    return dojoc.compile(
        module, (x,), **{"target": "tpu-v3", "precision": "bf16", **ONE_BAND, **options}, weights=False
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_on_small_tori(seed):
    rng = np.random.default_rng(seed)
    graph, feeds = random_graph(seed)
    overrides = tiny_torus(int(rng.integers(1, 4)), int(rng.integers(1, 5)), int(rng.choice([2048, 4096])))
    strategy = ["auto", "greedy", "data", "tensor", "auto"][seed % 5]
    program, state = compile_graph(graph, Options(target="tpu-v2", overrides=overrides, strategy=strategy)), {}
    for _ in range(2):
        assert_same_outputs(program.run(feeds), interpret(graph, feeds, state))
    assert program.summary()["step_seconds"] >= program.summary()["bound_seconds"]


def test_training_with_state_in_each_cores_dram():
    module, batches = workloads.tiny("mlp", 3, batch=6)
    machine = {"target": "tpu-v3", "overrides": tiny_torus(2, 3, 1024)}
    (stage,) = assert_follows_eager(module, batches, strategy="greedy", **machine, **ONE_BAND, **SGD).code.stages
    assert any(home.buffer.space == "dram" and home.layout.axes for home in stage.state.values())


@pytest.mark.parametrize("residence", ["replicated", "streamed"])
def test_weights_in_dram_give_the_same_values_after_saving(tmp_path, residence):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(5, 7, 3, 2, 1), torch.nn.Flatten(), torch.nn.Linear(175, 13))
    x = torch.randn(11, 5, 9, 9)
    options = {"target": "tpu-v2", "overrides": tiny_torus(2, 3, "4KiB"), **ONE_BAND}
    plan = dojoc.compile(module, (x,), **options).code.plan
    for entry in plan["stages"][0]["ops"].values():
        entry["weights"] = [weight and residence for weight in entry["weights"]]
    dojoc.compile(module, (x,), plan=plan, **options).save(tmp_path / "p.dojo")
    program = dojort.load(tmp_path / "p.dojo")
    (result,) = program.run({"input": x.numpy()}).values()
    np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)
    text = "\n".join(listing(program.code, 1, 1))
    assert re.search(r"from DRAM 0x\w+ of this core", text)
    assert ("into its own DRAM" in text) == (residence == "replicated")


def test_a_replicated_weight_may_be_read_through_merged_dimensions():
    weight = np.arange(24, dtype=np.float32).reshape(12, 2)
    split = Split((6, 4), (1, 4), (Axis("x", 1, 6, 0),))
    access = Access((Index(()), Index((0, 1), ((0, 1), (1, 6)))))
    np.testing.assert_array_equal(windows(weight, split, access, 0).reshape(6, 4), weight.reshape(4, 6).T)


def test_a_large_product_nears_the_peak_as_predicted():
    summary = linear(65536, 8192, 8192, slice=(2, 2)).summary()
    assert summary["utilization"] > 0.85
    assert summary["solver"]["predicted_seconds"] == pytest.approx(summary["step_seconds"], rel=0.1)


def test_wrap_around_speeds_an_all_reduce():
    class ScaledByTotal(torch.nn.Module):
        def forward(self, x):
            return x * x.sum(0, keepdim=True)

    def seconds(wrap):
        options = {"target": "tpu-v2", "overrides": {"system.wrap": wrap}, "strategy": "data", **ONE_BAND}
        program = dojoc.compile(ScaledByTotal(), (torch.empty(512, 2**21, device="meta"),), weights=False, **options)
        return program.summary()["step_seconds"]

    assert seconds(True) < 0.6 * seconds(False)


def test_a_weight_is_replicated_only_where_it_fits():
    def residences(program):
        return {weight for entry in program.code.plan["stages"][0]["ops"].values() for weight in entry["weights"]}

    roomy, tight = (
        linear(8192, 4096, 4096, slice=(2, 2), strategy="data", overrides={"dram.size": size, "core.sram": "4MiB"})
        for size in ("1GiB", "64MiB")
    )
    assert "replicated" in residences(roomy) - residences(tight)
    assert roomy.summary()["step_seconds"] < tight.summary()["step_seconds"]


def test_a_refusal_names_the_size_of_one_chips_dram():
    with pytest.raises(DoesNotFitError, match=r"dram\.size is 1 MiB") as refusal:
        linear(1024, 4096, 4096, slice=(2, 2), overrides={"dram.size": "1MiB"})
    enough = int(re.search(r"--set dram\.size=(\d+)", str(refusal.value))[1])
    assert 12 * 2**20 <= enough < 13 * 2**20  # 48 MiB over four chips
    linear(1024, 4096, 4096, slice=(2, 2), overrides={"dram.size": enough})


def test_dram_at_the_edge_allows_neither_rings_nor_replicas():
    with pytest.raises(TargetError, match=r"dram\.place"):
        linear(8, 8, 8, overrides={"dram.place": "edge"})
    plan = linear(8, 8, 8, target="dojo-d1").code.plan
    for entry in plan["stages"][0]["ops"].values():
        entry["weights"] = [weight and "replicated" for weight in entry["weights"]]
    with pytest.raises(OptionError, match="needs DRAM on each die"):
        linear(8, 8, 8, target="dojo-d1", plan=plan)
