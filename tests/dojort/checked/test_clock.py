"""The executor's clock against checked mode's, on programs in which one kind of transfer is most of the step."""

import numpy as np
import pytest

from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.options import Options
from dojort.checked import run_checked
from dojort.dtypes import DType

NARROW = {"overrides": {"die.columns": 8, "die.rows": 2, "die.dead": [], "noc.bandwidth": "8GB/s"}}
SLOW_HBM = {"target": "tpu-v3", "slice": (4, 2), "overrides": {"dram.bandwidth": "20GB/s"}}
SLOW_PORTS = {"overrides": {"die.columns": 2, "die.rows": 2, "die.dead": [], "noc.port_bandwidth": "8GB/s"}}
TWO_CORES = {"die.columns": 1, "die.rows": 2, "die.dead": []}
TWO_REPLICAS = {"stages": 1, "replicas": 2, "microbatches": 1, "strategy": "greedy"}
SHARDED_TRAINING = {"train": "sgd", "loss": "mse", "shard_state": "all"}
TWO_STAGES = {"stages": 2, "replicas": 1, "strategy": "data"}


def layers(*shape):
    builder, width = Builder(), shape[-1]
    x = builder.input("x", shape, DType.F32)
    for name in "ab":
        with builder.layer(name):
            weight = builder.weight(name, (width, width), DType.F32, lambda: np.eye(width), trainable=True)
            x = ops.apply("tanh", ops.matmul(x, weight))
    return builder.finish({"y": x})


def assert_agree(graph, **options):
    program = compile_graph(graph, Options(weights=False, **options))
    assert program.timing.seconds == pytest.approx(run_checked(program.code).summary["step_seconds"], rel=0.05)


@pytest.mark.parametrize(("dies", "computing"), [(2, 0), (5, 0), (5, 1e-3), (5, 1e-2)])
def test_the_ready_signal_crosses_every_edge_that_the_data_does(dies, computing):
    """The farthest core asks for its input and gets it. While it computes, the DRAM asks for the result."""
    builder, edge = Builder(), 1e-3
    graph = builder.finish({"y": ops.apply("tanh", builder.input("x", (dies * 64,), DType.F32))})
    overrides = {"die.columns": 1, "die.rows": 1, "die.dead": [], "die.edge_latency": edge}
    overrides["core.issue_cycles"] = int(computing * 2e9)
    options = {"target": "dojo-tile", "slice": (dies, 1), "weights": False}
    plan = compile_graph(graph, Options(overrides=overrides, **options)).code.plan
    plan["stages"][0] |= {"columns": dies}
    (op,) = plan["stages"][0]["ops"].values()
    op |= {"y": [1], "x": [dies], "trips": [1]}
    program = compile_graph(graph, Options(overrides=overrides, plan=plan, **options))
    crossing = (dies - 1) * edge
    expected = pytest.approx(3 * crossing + max(crossing, computing), rel=0.01)
    assert program.timing.seconds == expected
    assert run_checked(program.code).summary["step_seconds"] == expected


def test_a_stage_is_busy_until_its_dram_has_given_up_the_tensor():
    assert_agree(layers(8, 4), overrides={"die.columns": 1, "die.rows": 2}, microbatches=8, **TWO_STAGES)


def test_a_link_enters_the_mesh_by_the_ends_of_its_rows():
    overrides = NARROW["overrides"] | {"ethernet.bandwidth": "1GB/s", "core.sram": 8192}
    assert_agree(layers(1024, 8), overrides=overrides, microbatches=1, **TWO_STAGES)


def test_two_tiles_of_a_stream_do_not_hold_each_other_up():
    assert_agree(layers(1024, 8), **NARROW, microbatches=1, **TWO_STAGES)


def test_a_link_uses_only_the_local_dram_that_holds_its_tensor():
    assert_agree(layers(1, 2048, 8), **SLOW_HBM, microbatches=1, **TWO_STAGES)


def test_a_port_sends_and_receives_an_all_reduce_at_once():
    assert_agree(layers(2, 64), **SLOW_PORTS, replicas=2, stages=1, train="sgd", loss="mse", strategy="greedy")


def test_each_owner_of_a_looked_up_row_sends_a_packet():
    builder = Builder()
    table = builder.weight("table", (3, 64), DType.F32, lambda: np.zeros((3, 64)))
    rows = ops.gather(table, builder.input("ids", (2048,), DType.I64), 0)
    graph = builder.finish({"y": ops.mean(rows, [1], False)})
    assert_agree(graph, target="tpu-v3", slice=(2, 1), stages=1, replicas=1, microbatches=1, strategy="data")


def test_a_link_crosses_dies_on_its_way_to_every_column():
    dies = {"die.columns": 1, "die.rows": 1, "die.dead": [], "ethernet.latency": "1ms"}
    assert_agree(layers(1, 16, 16), target="dojo-tile", slice=(5, 2), overrides=dies, microbatches=1, **TWO_STAGES)


def test_a_send_holds_its_buffer_until_software_has_started_it():
    assert_agree(layers(8, 4), target="dgx-a100", overrides={"tile.rows": 2}, microbatches=8, **TWO_STAGES)


def test_an_all_reduce_is_set_up_once():
    builder = Builder()
    graph = builder.finish({"y": ops.reduce(builder.input("x", (8, 4), DType.F32), "add", [0])})
    assert_agree(graph, overrides=TWO_CORES | {"noc.setup_cycles": 10**6}, **TWO_REPLICAS)


def test_an_all_reduce_takes_the_time_to_add():
    builder = Builder()
    graph = builder.finish({"y": ops.reduce(builder.input("x", (2, 8192), DType.F32), "add", [0])})
    assert_agree(graph, overrides=TWO_CORES | {"core.vector_lanes": 1}, **TWO_REPLICAS)


@pytest.mark.parametrize("options", [TWO_STAGES | {"microbatches": 2}, TWO_REPLICAS | SHARDED_TRAINING])
def test_a_stall_shortens_the_waits_for_just_those_transfers_that_began_before_it(options):
    builder = Builder()
    x = builder.input("x", (2, 4), DType.F32)
    for name in "abcd":
        with builder.layer(name):
            weight = builder.weight(name, (4, 4), DType.F32, lambda: np.eye(4), trainable=True)
            x = ops.matmul(x, weight) + builder.input(f"{name}_bias", (2, 4), DType.F32)
    assert_agree(builder.finish({"y": x}), overrides=TWO_CORES | {"dram.latency": 1e-4}, **options)


@pytest.mark.parametrize("ethernet", ["1MB/s", "50GB/s"])
def test_a_gather_takes_the_drams_links_both_ways_at_once_or_over_ethernet_not_at_all(ethernet):
    builder = Builder()
    weight = builder.weight("w", (64, 64), DType.F32, lambda: np.eye(64))
    graph = builder.finish({"y": ops.matmul(builder.input("x", (2, 64), DType.F32), weight)})
    overrides = TWO_CORES | {"dram.link_bandwidth": "1GB/s", "ethernet.bandwidth": ethernet, "core.sram": 8192}
    assert_agree(graph, overrides=overrides, shard_state="all", **TWO_REPLICAS)


def test_a_combining_store_adds_no_padding():
    builder = Builder()
    graph = builder.finish({"y": ops.reduce(builder.input("x", (4096,), DType.F32), "add", [0])})
    overrides = TWO_CORES | {"noc.packet": 4096, "core.vector_lanes": 1, "noc.bandwidth": "1TB/s"}
    assert_agree(graph, overrides=overrides, stages=1, replicas=1)


def test_a_gather_collects_its_shards_down_a_ring_the_shorter_way():
    builder = Builder()
    table = builder.weight("table", (12, 6), DType.F32, lambda: np.zeros((12, 6)))
    graph = builder.finish({"y": ops.gather(table, builder.input("ids", (2,), DType.I64), 0)})
    assert_agree(
        graph, target="tpu-v3", overrides={"tile.columns": 2, "tile.rows": 3}, shard_state="all", **TWO_REPLICAS
    )
