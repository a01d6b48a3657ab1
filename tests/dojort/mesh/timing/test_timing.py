"""Modelled times, against bounds and sums that are worked out here from the target's figures."""

import os
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import dojoc
from dojoc.options import Options
from dojort.errors import DoesNotFitError
from dojort.mesh.instructions import Loop
from dojort.mesh.program import MeshProgram
from dojort.mesh.timing import clock
from dojort.mesh.timing.record import record
from tests.dojort.programs import EXAMPLES, ONE_STAGE, compiled, instructions
from tests.frontend.onnx.models import normal, parse
from tests.machines import small

# dojo-d1
CLOCK, CORES, ROWS, SRAM, LINK, DRAM = 2e9, 354, 20, 1.25 * 2**20, 128e9, 800e9
MULTIPLIES_PER_CYCLE, BYTES = {"bf16": 8 * 8 * 4, "fp32": 16}, {"bf16": 2, "fp32": 4}

STRATEGIES = ("auto", "data", "tensor", "greedy")
ONE_CORE = {"die.columns": 1, "die.rows": 1, "die.dead": []}


def matmul(rows, depth, columns):
    return parse(f"""g (float[{rows}, {depth}] x, float[{depth}, {columns}] w) => (float[{rows}, {columns}] y) {{
        y = MatMul(x, w) }}""")


def negation(elements):
    return parse(f"g (float[{elements}] x) => (float[{elements}] y) {{ y = Neg(x) }}")


def mlp(batch=64, width=256):
    text = f"""g (float[{batch}, {width}] x) => (float[{batch}, {width}] y) {{
        a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v) }}"""
    return parse(text, w=normal(width, 4 * width), v=normal(4 * width, width))


def summary(model, **options):
    return dojoc.compile(model, weights=False, **options).summary()


def seconds(model, **options):
    return summary(model, **options)["step_seconds"]


def retimed(program, overrides):
    return MeshProgram(replace(program.code, machine=Options(overrides=overrides).machine()), None).timing.seconds


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("sizes", [(2048, 2048, 2048), (1, 8192, 8192), (50000, 8, 8), (77, 131, 53)])
def test_no_time_is_below_the_compute_or_dram_bound(sizes, precision, strategy):
    rows, depth, columns = sizes
    found = summary(matmul(*sizes), precision=precision, strategy=strategy)
    compute = rows * depth * columns / (CORES * MULTIPLIES_PER_CYCLE[precision] * CLOCK)
    moved = (rows * depth + depth * columns + rows * columns) * BYTES[precision]
    assert found["dram_bytes"] >= moved
    assert found["step_seconds"] >= found["bound_seconds"] >= max(compute, moved / DRAM) * (1 - 1e-9)
    assert found["step_seconds"] >= max(compute, found["dram_bytes"] / DRAM)


def test_a_loop_keeps_two_tiles_under_way():
    trips, latency = 100, 10e-6
    options = {"overrides": ONE_CORE | {"dram.latency": latency}, "weights": False}
    plan = dojoc.compile(negation(16 * trips), **options).code.plan
    (entry,) = plan["stages"][0]["ops"].values()
    entry["trips"] = [trips]
    assert dojoc.compile(negation(16 * trips), plan=plan, **options).timing.seconds == pytest.approx(
        (trips / 2 + 1) * latency, rel=0.02
    )


def test_like_loops_take_as_long_as_when_each_is_walked():
    layers = "\n".join(f"h{at + 1} = MatMul(h{at}, w)" for at in range(4))
    model = parse(f"g (float[96,96] h0) => (float[96,96] h4) {{ {layers} }}", w=normal(96, 96))
    program = dojoc.compile(model, overrides=small(2, 2, core__sram=8192), weights=False, **ONE_STAGE)
    (stage,), floorplan = program.code.stages, program.code.floorplan
    (section,), (own,) = stage.sections, program.timer.clocks(floorplan, stage)
    assert sum(isinstance(each, Loop) for each in section) >= 4
    assert own.time(section).seconds == pytest.approx(record(section, own.costs).moments[-1], rel=1e-9)


def test_weights_beyond_all_sram_come_from_dram_in_every_step():
    sram = 16 * 1024
    found = seconds(mlp(1, 1024), overrides={"core.sram": sram})
    assert found >= (2 * 1024 * 4096 * 4 - CORES * sram) / DRAM


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_time_is_below_the_bisection_bound(strategy):
    """Every input crosses the west edge, and with one lane on a core most of the work has to go past the middle."""
    rows, columns, link, elements = 2, 8, 1e9, 2**18
    overrides = small(columns, rows, noc__bandwidth=link, core__clock=2e7, core__vector_lanes=1)
    step = seconds(negation(elements), overrides=overrides, strategy=strategy)
    assert step >= elements * 4 / (rows * link)
    for cut in range(1, columns):
        done_before_the_cut = step * 2e7 * rows * cut
        assert step >= (elements - done_before_the_cut) * 4 / (rows * link)


@pytest.mark.parametrize("cut", [1, 4, 7])
def test_a_pinned_spread_pays_for_each_cut_that_it_crosses(cut):
    rows, columns, link, elements = 2, 8, 1e9, 2**16
    model, overrides = negation(elements), small(columns, rows, noc__bandwidth=link)
    plan = dojoc.compile(model, overrides=overrides, **ONE_STAGE).code.plan
    (stage,) = plan["stages"]
    stage["mesh"] = [rows, columns]
    stage["ops"] = {name: op | {"y": [rows], "x": [cut + 1], "trips": [1]} for name, op in stage["ops"].items()}
    # Without a loop nothing overlaps: everything crosses the west edge's links one way, and later the other.
    assert seconds(model, overrides=overrides, plan=plan) >= 2 * elements * 4 / (rows * link)


SLOWER = {
    "noc.bandwidth": 2e9,
    "noc.port_bandwidth": 2e9,
    "noc.hop_cycles": 200,
    "dram.bandwidth": 4e9,
    "dram.link_bandwidth": 4e9,
    "dram.latency": 2e-6,
    "core.clock": 5e8,
    "core.load_width": 1,
}


@pytest.mark.parametrize("field", SLOWER)
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_same_program_is_slower_on_a_slower_machine(name, field):
    program, overrides = compiled(name)[0], EXAMPLES[name]()[2]
    assert retimed(program, overrides) == program.timing.seconds
    slower = {"core.vector_lanes": 1} | overrides | {field: SLOWER[field]}
    assert retimed(program, slower) > program.timing.seconds


@pytest.mark.parametrize("field", ["noc.bandwidth", "noc.port_bandwidth", "dram.bandwidth", "core.clock"])
def test_recompiling_for_a_slower_machine_gives_a_slower_step(field):
    usual = {"dram.bandwidth": DRAM, "core.clock": CLOCK}.get(field, LINK)
    times = [seconds(mlp(), precision="bf16", overrides={field: usual / slowdown}) for slowdown in (1, 4, 16)]
    assert times[0] < times[1] < times[2]


@pytest.mark.parametrize(("precision", "cycles"), [("bf16", (64 // 8) * (64 // 8) * (128 // 4)), ("fp32", 64 * 64 * 8)])
def test_a_matmul_on_one_core_by_hand(precision, cycles):
    model = matmul(64, 128, 64)
    plan = dojoc.compile(model, overrides=ONE_CORE, precision=precision).code.plan
    for op in plan["stages"][0]["ops"].values():
        op["trips"] = [1, 1, 1]
    transfers = (2 * 64 * 128 + 64 * 64) * BYTES[precision] / LINK
    latency = 2 * (300e-9 + 40 / CLOCK)  # Once for the loads, which follow each other, and once for the store
    found = seconds(model, overrides=ONE_CORE, precision=precision, plan=plan)
    assert found == pytest.approx(transfers + latency + (cycles + 16) / CLOCK, rel=0.005)


def test_a_stream_through_dram_by_hand():
    elements = 2**28  # 1 GiB in and 1 GiB out, which SRAM cannot hold
    found = summary(negation(elements))
    assert found["dram_bytes"] == pytest.approx(8 * elements, rel=1e-3)
    assert found["bottleneck"] == "DRAM"
    assert 1 <= found["step_seconds"] / (8 * elements / DRAM) < 1.05


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        (mlp(96, 128), small(3, 2, core__sram=4096)),
        (matmul(256, 512, 256), {"core.sram": 2048}),
        (negation(2**22), {"core.sram": 1024}),
        (matmul(200, 300, 100), small(2, 2, core__sram=8192, core__vector_lanes=16, dram__bandwidth=2e10)),
    ],
    ids=["mlp", "matmul", "stream", "slow DRAM"],
)
def test_extrapolating_loops_agrees_with_walking_them(model, overrides, monkeypatch):
    program = dojoc.compile(model, overrides=overrides, weights=False, **ONE_STAGE)
    assert max(each.trips for each in instructions(program) if isinstance(each, Loop)) > 4
    extrapolated = program.timing
    monkeypatch.setattr(clock, "isclose", lambda *args, **keywords: False)
    monkeypatch.setattr(clock, "_MOST_ROUNDS", np.inf)
    walked = MeshProgram(program.code, None).timing
    assert extrapolated.seconds == pytest.approx(walked.seconds, rel=0.01)
    assert extrapolated.dram_bytes == pytest.approx(walked.dram_bytes, rel=0.01)


@pytest.mark.parametrize("on_die", [False, True])
@pytest.mark.parametrize("name", EXAMPLES)
def test_auto_never_loses_to_a_baseline(name, on_die):
    model, _, overrides = EXAMPLES[name]()
    times = [seconds(model, overrides={} if on_die else overrides, strategy=strategy) for strategy in STRATEGIES]
    assert times[0] == min(times)


def test_two_processes_write_the_same_bytes(tmp_path):
    onnx.save(EXAMPLES["attention"]()[0], tmp_path / "model.onnx")
    for seed in "12":
        command = [sys.executable, "-m", "dojoc", "compile", "model.onnx", "-o", f"{seed}.dojo"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert (tmp_path / "1.dojo").read_bytes() == (tmp_path / "2.dojo").read_bytes()


@pytest.mark.parametrize("overrides", [{}, ONE_CORE | {"core.sram": 2048}], ids=["across cores", "in a loop"])
def test_bf16_rounds_its_operands_and_accumulates_in_fp32(overrides):
    def rounded(array):
        return array.astype(ml_dtypes.bfloat16).astype(np.float64)

    # Each 1 + 2^-9 rounds to 1. A sum kept in bf16 would stop growing at 256.
    x, w = np.full((2, 8192), 1 + 2**-9, np.float32), np.abs(normal(8192, 8))
    w[:, 0], w[:, 1] = 1, 0
    w[:2, 1], x[1, 1] = (1, -1), 1
    y = dojoc.compile(matmul(2, 8192, 8), precision="bf16", overrides=overrides).run({"x": x, "w": w})["y"]
    assert (y[0, 0], y[1, 1]) == (8192, 0)
    np.testing.assert_array_equal(y, rounded(rounded(x) @ rounded(w)))


@pytest.mark.parametrize(("field", "size", "tensor"), [("core.sram", 128, "x"), ("dram.size", 10**6, "w")])
def test_a_model_that_does_not_fit_says_why_and_what_would_do(field, size, tensor):
    model = matmul(64, 1024, 1024)
    model.graph.node[0].name = "projection"
    with pytest.raises(DoesNotFitError) as refusal:
        summary(model, overrides={field: size})
    message = str(refusal.value)
    assert "the op 'projection'" in message
    assert f"{tensor} float32[" in message.partition("largest tensors")[2]
    assert " short." in message
    advised = message.partition(f"--set {field}=")[2].split()[0]
    assert summary(model, overrides={field: advised})["step_seconds"] > 0
