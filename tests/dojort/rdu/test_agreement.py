"""The executor and its clock beside checked mode, and both beside times worked out by hand."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dojoc
from dojoc.cli.commands.run import command
from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.options import Options
from dojort.checked import run_checked
from dojort.checked.rdu.sharing import Job, fair_rates
from dojort.dtypes import DType
from dojort.machine.load import doubled
from dojort.rdu.clock import time_step
from tests.frontend.onnx.models import normal, parse
from tests.rdu.support import small

EXAMPLES = Path(__file__).parents[3] / "examples"
PROGRAMS = ["pipeline", "sections", "sharded", "updating"]


def both_times(code):
    return time_step(code).seconds, run_checked(code).summary["step_seconds"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_time_agree(request, name):
    program, feeds = request.getfixturevalue(name)
    program = type(program)(program.code, program._arrays)
    checked = run_checked(program.code, program._array, [feeds] * 2)
    for outputs in checked.outputs:
        np.testing.assert_allclose(outputs["y"], program.run(feeds)["y"], atol=2e-5)
    assert checked.state.keys() == set(program.code.state)
    for key, array in checked.state.items():
        np.testing.assert_array_equal(array, program._array(key))
    assert checked.summary == run_checked(program.code).summary
    assert program.timing.seconds == pytest.approx(checked.summary["step_seconds"], rel=0.05)


@pytest.mark.parametrize("key", ["dram.bandwidth", "noc.bandwidth", "pmu.bandwidth", "socket.bandwidth", "core.clock"])
@pytest.mark.parametrize("name", ["pipeline", "sharded"])
def test_slower_hardware_is_never_faster_and_in_the_end_is_slower(request, name, key):
    code = request.getfixturevalue(name)[0].code
    section, field = key.split(".")
    part = getattr(code.machine, section)
    machine = code.machine.model_copy(update={section: part.model_copy(update={field: getattr(part, field) / 4**7})})
    times = []
    for _ in range(8):
        times.append(time_step(replace(code, machine=machine)).seconds)
        if len(times) == 1:
            assert times[0] == pytest.approx(both_times(replace(code, machine=machine))[1], rel=0.1)
        machine = doubled(doubled(machine, [key]), [key])
    assert times == sorted(times, reverse=True)
    assert times[0] > 1.05 * times[-1] or (name, key) == ("pipeline", "socket.bandwidth")


def test_a_memory_that_is_always_busy_sets_the_time():
    """The store may not begin until the load of the old value has ended, so the two never share the memory."""
    builder, start = Builder(), normal(64, 32)
    state, x = builder.state("s", (64, 32), DType.F32, lambda: start), builder.input("x", (32,), DType.F32)
    y = builder.apply("tanh", state)
    builder.update(state, ops.broadcast_to(x, (64, 32)) * 2)
    options = Options(mapping="spatial", strategy="greedy", **small(dram__bandwidth=1e8))
    code = compile_graph(builder.finish({"y": y}), options).code
    assert both_times(code) == pytest.approx([4 * (3 * 64 * 32 + 32) / 1e8] * 2, rel=0.02)


@pytest.mark.parametrize("mapping", ["spatial", "temporal"])
def test_a_state_that_is_replaced_by_its_transpose_has_no_race(mapping):
    builder, start = Builder(), normal(24, 24)
    state, x = builder.state("s", (24, 24), DType.F32, lambda: start), builder.input("x", (24, 24), DType.F32)
    builder.update(state, ops.transpose(state, (1, 0)) + x)
    options = Options(mapping=mapping, strategy="greedy", **small(core__sram=1024, dram__bandwidth=1e10))
    program, feeds = compile_graph(builder.finish({"y": x * 2}), options), {"x": normal(24, 24)}
    checked = run_checked(program.code, program._array, [feeds])
    program.run(feeds)
    for array in (checked.state["s"], program._array("s")):
        np.testing.assert_array_equal(array, start.T + feeds["x"])


def test_halos_and_lookups_stream_through_rings():
    text = """g (int64[1, 30, 9] i) => (y) {
        e = Gather(table, i)  t = Transpose<perm = [0, 3, 1, 2]>(e)  a = Conv<pads = [1, 1, 1, 1]>(t, w)  y = Relu(a)
    }"""
    model, feeds = parse(text, table=normal(50, 3), w=normal(4, 3, 3, 3)), {"i": np.arange(270).reshape(1, 30, 9) % 50}
    for mapping in ("spatial", "temporal"):
        program = dojoc.compile(model, mapping=mapping, strategy="greedy", **small(core__sram=512))
        checked = run_checked(program.code, program._array, [feeds])
        np.testing.assert_allclose(checked.outputs[0]["y"], program.run(feeds)["y"], atol=1e-5)
        assert program.timing.seconds == pytest.approx(checked.summary["step_seconds"], rel=0.1)
    with pytest.raises(dojoc.DojocError, match="index 50 is out of range"):
        run_checked(program.code, program._array, [{"i": feeds["i"] + 1}])


def test_a_program_of_one_section_pays_its_launch():
    model = parse("g (float[8, 8] x) => (y) { y = Tanh(x) }")
    usual, free = (dojoc.compile(model, target="sn10", overrides=each) for each in ({}, {"socket.launch_latency": 0}))
    assert np.subtract(both_times(usual.code), both_times(free.code)) == pytest.approx([5e-7] * 2)
    assert usual.summary()["seconds_by_limit"]["launch"] == 5e-7


@pytest.mark.parametrize(
    ("parts", "remote_share", "crossing"),
    [
        ((16, 1, 1), 0, 64 * 64 / 2),  # All read the weights,
        ((1, 1, 16), 0, 16 * 64 / 2),  # all add to the result,
        ((16, 1, 1), 1, 64 * 64 / 2 + 16 * 64 / 4),  # and each one's own rows lie anywhere.
    ],
)
def test_traffic_within_a_patch_crosses_the_edge_between_its_tiles(parts, remote_share, crossing):
    """So does a quarter of its input and of its output, on their way between all address units and all PMUs."""
    model = parse("g (float[16, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    options = small(die__edge_bandwidth=1e6, core__sram=2**16, pmu__remote_share=remote_share)
    program = dojoc.compile(model, mapping="spatial", strategy="greedy", **options)
    entry = {"tile": [16, 64, 64], "loops": [], "parts": list(parts), "first_site": 0, "sites": 16}
    sections = [{"ops": {name: op | entry for name, op in program.code.plan["sections"][0]["ops"].items()}}]
    code = dojoc.compile(model, plan=program.code.plan | {"sections": sections}, **options).code
    streams = 2 * 16 * 64 / 4
    assert both_times(code) == pytest.approx([4 * (crossing + streams) / 1e6] * 2, rel=0.01)


def job(seconds, own=0.0, is_queued=False):
    return Job((0, 0), np.array(list(seconds)), np.array(list(seconds.values()), float), own, is_queued)


@pytest.mark.parametrize(
    ("jobs", "rates"),
    [
        ([job({0: 1}), job({0: 2})], [1 / 2, 1 / 4]),
        ([job({0: 1}), job({0: 1}, own=10)], [0.9, 0.1]),
        ([job({0: 1, 1: 0.01}), job({1: 1})], [1, 0.99]),
        ([job({0: 1}, is_queued=True), job({0: 1}, is_queued=True), job({0: 1})], [0.5, 0, 0.5]),
        ([job({0: 1}, own=4, is_queued=True), job({0: 1}, is_queued=True)], [0.25, 0.75]),
    ],
)
def test_resources_serve_their_users_in_turn(jobs, rates):
    assert fair_rates(jobs) == pytest.approx(rates)


def test_the_command_checks_a_whole_sn10(tmp_path):
    dojoc.compile(EXAMPLES / "tiny_cnn.onnx", target="sn10", mapping="spatial").save(path := tmp_path / "cnn.dojo")
    arguments = [str(path), "--checked", "--inputs", str(EXAMPLES / "tiny_cnn_inputs.npz"), "--json"]
    facts = json.loads(CliRunner().invoke(command, arguments, catch_exceptions=False).stdout)["checked"]
    assert facts["cores"] > 100
    assert facts["executor_value_error"] < 1e-5
    assert abs(facts["executor_time_error"]) < 0.05


def test_a_stream_that_fills_its_buffer_and_waits_competes_only_for_those_tiles():
    """The second layer's weights start beside the first's, and have the memory to themselves later."""
    text = "g (float[2, 32] x) => (y) { a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  y = Tanh(c) }"
    model = parse(text, u=normal(32, 96), v=normal(96, 32))
    executor, checked = both_times(
        dojoc.compile(model, mapping="spatial", strategy="greedy", **small(core__sram=512, dram__bandwidth=1e9)).code
    )
    assert executor == pytest.approx(checked, rel=0.04)


@pytest.mark.parametrize(("layers", "width"), [(8, 24), (14, 16)])
def test_layers_that_run_in_turn_do_not_compete_for_the_memory(layers, width):
    steps = " ".join(f"a{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(a{n})" for n in range(layers))
    weights = {f"w{n}": normal(width, width) for n in range(layers)}
    model = parse(f"g (float[2, {width}] x0) => (x{layers}) {{ {steps} }}", **weights)
    code = dojoc.compile(model, mapping="spatial", strategy="greedy", **small(core__sram=512, dram__bandwidth=1e9)).code
    executor, checked = both_times(code)
    assert executor == pytest.approx(checked, rel=0.02)
