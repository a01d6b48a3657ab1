"""Switches, tori of three axes and machines without DRAM."""

import numpy as np
import onnxruntime
import pytest
import torch

import dojoc
from dojoc.mesh.sharding.layout import result_layout
from dojoc.options import Options
from dojort.checked import run_checked
from dojort.errors import TargetError
from dojort.machine.region import Rectangle, fault_of
from dojort.mesh.split import Axis, Split
from dojort.mesh.timing.doubling import seconds_if_doubled
from dojort.mesh.timing.network_ways import NetworkWays
from models import MODELS
from models.gpt import GPT, Size
from tests.machines import EAGER
from tests.paths import ROOT
from tests.slow import slow
from tests.training import workloads
from tests.training.eager import ADAMW, SGD, assert_follows_eager, feeds, train_eagerly

EXAMPLES = ROOT / "examples"
QUICK = EAGER | {"core.kernel_cycles": 0, "die.edge_latency": 0, "tile.edge_latency": 0, "noc.packet": 4}
CLUSTER = {"target": "dgx-a100", "devices": 8, "overrides": QUICK | {"tile.rows": 4}}
CUBE = {"target": "tpu-v4", "slice": (2, 2, 2), "overrides": QUICK | {"tile.block": 2}}
RINGS = {"target": "tpu-v4", "slice": (3, 2, 2), "overrides": QUICK | {"tile.block": 1}}


def machine(target, **options):
    return Options(target=target, **options).machine()


def gathering(own):
    """By axis: the bytes on the busiest link, when all devices gather one byte."""
    ways = NetworkWays(own)
    seconds, _ = ways.all_gather([Rectangle(x, y, 1, 1) for x in range(own.width) for y in range(own.height)])
    down, across = own.setting.axes
    return [each.max() * own.link_of(axis)[0] for axis, each in zip((*across, *down), seconds) if axis.count > 1]


def test_an_all_gather_sends_each_shard_to_each_node_once():
    assert gathering(machine("dgx-a100", devices=32)) == pytest.approx([3 / 32, 7 / 8])


def test_an_all_gather_loads_all_six_links_of_a_torus_alike():
    assert gathering(machine("tpu-v4", devices=64)) == pytest.approx([63 / 64 / 6] * 3)


@pytest.mark.parametrize(
    ("target", "devices", "tiles", "sides", "kind"),
    [
        ("dgx-h100", None, 1, (1, 8, 1), "switch"),
        ("dgx-h100", 2, 1, (1, 2, 1), "switch"),
        ("dgx-h100", 3072, 384, (1, 8, 1), "switch"),
        ("tpu-v4", 32, 1, (4, 4, 2), "line"),
        ("tpu-v4", 192, 1, (12, 4, 4), "ring"),
        ("tpu-v5e", 64, 1, (8, 8, 1), "line"),
        ("tpu-v5e", 512, 2, (16, 16, 1), "ring"),
    ],
)
def test_devices_take_the_fewest_tiles_and_wrap_by_their_rules(target, devices, tiles, sides, kind):
    own = machine(target, devices=devices)
    assert (own.system.columns, own.tile_sides, own.setting.axes[0][0].kind) == (tiles, sides, kind)
    assert own.cores == (devices or 8)


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("dgx-a100", {"devices": 9}, "--devices 8 or 10"),
        ("dgx-a100", {"slice": (2, 8)}, "larger than a tile's 1x8"),
        ("tpu-v4", {"slice": (2, 2, 17)}, "larger than a tile's 16x16x16"),
        ("tpu-v3", {"slice": (2, 2, 2)}, "two numbers"),
        ("dojo-tile", {"overrides": {"tile.topology": "torus"}}, "one core on each die"),
    ],
)
def test_a_network_that_cannot_be_is_refused(target, options, words):
    with pytest.raises(TargetError, match=words):
        machine(target, **options)


def test_a_region_lies_within_a_layer_or_holds_whole_ones():
    own = machine("tpu-v4", slice=(4, 4, 4))
    faults = [fault_of(own, Rectangle(x, 0, columns, 4)) for x, columns in [(1, 3), (4, 8), (3, 2), (2, 4)]]
    assert [fault is None for fault in faults] == [True, True, False, False]


@pytest.mark.parametrize(
    "target",
    ["dgx-v100", "dgx-a100", "dgx-a100-40gb", "dgx-h100", "tpu-v4", "tpu-v5e", "tpu-v5p", "wse-2", "groq-lpu", "gc200"],
)
def test_an_onnx_model_matches_onnxruntime(target):
    given = dict(np.load(EXAMPLES / "tiny_cnn_inputs.npz"))
    fewer = {"devices": 8} if "tpu" in target else {"overrides": {"die.columns": 6, "die.rows": 5}}
    options = fewer if machine(target).cores > 16 else {}
    (got,) = dojoc.compile(EXAMPLES / "tiny_cnn.onnx", target=target, **options).run(given).values()
    (wanted,) = onnxruntime.InferenceSession(EXAMPLES / "tiny_cnn.onnx").run(None, given)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def on_few_tiles(layer, rows, host, **options):
    fewer = {"die.columns": 2, "die.rows": 2, "dram.bandwidth": host}
    inputs = (torch.zeros(rows, layer.in_features),)
    return dojoc.compile(layer, inputs, target="gc200", overrides=fewer, weights=False, **options).summary()


@pytest.mark.parametrize(("precision", "multiply_adds"), [("fp16", 64), ("fp32", 16)])
def test_an_array_that_accumulates_nears_its_peak(precision, multiply_adds):
    summary = on_few_tiles(torch.nn.Linear(256, 256, bias=False), 256, "1TB/s", precision=precision)
    computing = sum(summary["seconds_by_limit"].get(unit, 0) for unit in ("matrix unit", "vector unit", "SRAM ports"))
    assert summary["peak_flops"] == pytest.approx(4 * 2 * multiply_adds * 1.33e9)
    assert 0 < computing < 1.5 * summary["flops"] / summary["peak_flops"]


def test_weights_that_outgrow_sram_stream_from_the_host_with_a_note():
    summary = on_few_tiles(torch.nn.Linear(2048, 2048, bias=False), 1, "1GB/s", precision="fp16")
    assert summary["step_seconds"] > (2 * 2048**2 - 4 * summary["sram_bytes"]) / 1e9
    assert any("host's link" in note for note in summary["notes"])


def test_a_vector_on_many_cores_stays_with_those_that_make_it():
    """Each of 100 columns sums 3 elements over 90 rows. Dealt over the rows too, they would fill only 4 columns."""
    split = Split((1, 300, 900), (1, 3, 10), (Axis("x", 1, 100, 1), Axis("y", 1, 90, 2)))
    layout = result_layout((1, 300), split)
    assert [layout.origin(0, column)[1] for column in range(100)] == list(range(0, 300, 3))


@pytest.mark.parametrize("network", [CLUSTER, CUBE], ids=["switches", "torus"])
@pytest.mark.parametrize(("replicas", "stages"), [(1, 1), (2, 2)])
def test_training_follows_eager(network, replicas, stages):
    layout = {"replicas": replicas, "stages": stages, "microbatches": 1, "strategy": "greedy"}
    program = assert_follows_eager(*workloads.tiny("mlp", 8, batch=8), **network, **layout, **SGD)
    assert program.summary()["cores_used"] == 8


@pytest.mark.parametrize(
    ("network", "sharding", "rate"),
    [
        (CLUSTER, None, 4e8),
        (CLUSTER, "all", 1e7),
        (RINGS, "none", 1e7),
        slow(CLUSTER, "none", 1e7),
        slow(RINGS, None, 1e7),
        slow(RINGS, "all", 1e7),
    ],
)
def test_the_clock_and_checked_mode_agree_where_links_decide(network, sharding, rate):
    slower = {"die.edge_bandwidth": rate, "tile.edge_bandwidth": rate / 4}
    options = network | {"overrides": network["overrides"] | slower}
    count = machine(**network).cores
    layout = {"replicas": count, "shard_state": sharding} if sharding else {"replicas": 1, "strategy": "data"}
    module, (batch,) = workloads.tiny("mlp", 1, batch=24 * 32, width=48, layers=1)
    program = dojoc.compile(module, batch, train="sgd", weights=False, stages=1, microbatches=1, **layout, **options)
    seconds = program.timing.seconds
    assert seconds_if_doubled(program.code)["links"] < 0.85 * seconds
    assert run_checked(program.code).summary["step_seconds"] == pytest.approx(seconds, rel=0.15)


def test_the_hosts_memory_costs_nothing():
    assert machine("wse-2").parts.dram_gb == 0 < machine("dgx-a100").parts.dram_gb


def test_a_shard_that_an_update_gathers_is_made_before_it_is_gathered():
    layout = {"replicas": 2, "stages": 1, "microbatches": 2, "shard_state": "all", "recompute": "all"}
    torch.manual_seed(0)
    module, batch = GPT(Size(1, 256, 2, 64, 512), dropout=0), tuple(torch.randint(512, (2, 4, 64)))
    program = dojoc.compile(module, batch, target="dgx-a100", devices=2, precision="bf16", **layout, **ADAMW)
    losses = [float(program.run(feeds(module, batch))["loss"]) for _ in range(2)]
    assert losses == pytest.approx(train_eagerly(module, [batch] * 2, torch.float32, **ADAMW)[0], rel=0.02)


@pytest.mark.parametrize("target", ["dgx-h100", "tpu-v4"])
def test_replicas_on_fast_links_share_the_update(target):
    with torch.device("meta"):
        module, batch = MODELS["mlp"](size="large", batch=32768, layers=2, loss=True)
    options = {"target": target, "devices": 8, "replicas": 8, "train": "adamw", "precision": "bf16", "weights": False}
    auto, whole = (dojoc.compile(module, batch, shard_state=mode, **options) for mode in ("auto", "none"))
    assert auto.timing.seconds < 0.95 * whole.timing.seconds
