"""What a target gives for free, the cautious ends of what it assumes, and the time at those ends."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import dojoc
import dojort
from dojoc.report.describe import describe
from dojoc.report.page.render import page
from dojoc.report.summary import summary_lines
from dojort.checked import run_checked
from dojort.errors import TargetError
from dojort.machine.load import load_machine, target_names, target_text
from dojort.machine.model import Machine
from dojort.machine.units import format_seconds, parse_quantity
from dojort.mesh.program import MeshProgram
from dojort.mesh.timing import costs
from dojort.rdu.program import RduProgram
from tests.dojort.programs import EXAMPLES, ONE_STAGE, compiled
from tests.frontend.onnx.models import parse
from tests.paths import VERSION_1
from tests.rdu.support import small

FOUR = {"die.columns": 2, "die.rows": 2, "die.dead": []}
MATMUL = "g (float[512, 512] x, float[512, 512] w) => (y) { a = MatMul(x, w)  y = Tanh(a) }"
LOOKUP = "g (int64[512] i) => (y) { y = Gather(table, i) }"
MESHES = [name for name in target_names() if isinstance(load_machine(name), Machine)]


def on(program, machine):
    return MeshProgram(replace(program.code, machine=machine), None)


@cache
def product(target="dojo-d1", **options):
    return dojoc.compile(parse(MATMUL), target=target, precision="bf16", weights=False, **ONE_STAGE, **options)


@pytest.mark.parametrize("name", MESHES)
def test_a_built_in_mesh_marks_what_is_free_and_has_a_cautious_end_for_it(name):
    text, machine = target_text(name), load_machine(name)
    for field in ("multicast_efficiency", "reduce_efficiency", "relay_latency", "transpose_width", "overlap"):
        assert re.search(rf"^{field} = .*# assumed", text, re.MULTILINE)
    assert len(re.findall(r"^efficiency = .*# (assumed|fitted)", text, re.MULTILINE)) == 3
    cautious = machine.at_cautious_ends()
    assert max(cautious.matrix.efficiency, cautious.noc.efficiency, cautious.dram.efficiency, cautious.core.overlap) < 1
    assert cautious.core.transpose_width and cautious.noc.lookup_skew == 8


@pytest.mark.parametrize("name", target_names())
def test_every_cautious_end_of_a_built_in_target_is_worse_than_its_field(name):
    machine = load_machine(name)
    cautious = machine.at_cautious_ends()
    assert machine.cautious
    for section, field in (key.split(".") for key, _ in machine.cautious):
        assert getattr(getattr(machine, section), field) != getattr(getattr(cautious, section), field)


PROGRAMS = {name: lambda name=name: compiled(name)[0] for name in EXAMPLES} | {
    "torus": lambda: product("tpu-v2", slice=(16, 1)),
    "dies": lambda: product("dojo-tile", slice=(2, 1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cautious_time_is_that_of_the_cautious_machine_and_counts_no_traffic_again(name, monkeypatch):
    code = PROGRAMS[name]().code
    program = MeshProgram(code, None)
    seconds, afresh = program.timing.seconds, on(program, code.machine.at_cautious_ends()).timing.seconds
    monkeypatch.delattr(costs, "load_of")
    assert seconds < program.summary()["cautious_seconds"] == pytest.approx(afresh, rel=2e-3)


def lookup():
    model = parse(LOOKUP, table=np.zeros((4096, 64), np.float32))
    options = {"overrides": FOUR | {"core.sram": "4MiB", "dram.bandwidth": "9TB/s"}, "weights": False}
    return dojoc.compile(model, strategy="data", **options, **ONE_STAGE), options["overrides"]


def small_product(text=MATMUL):
    return dojoc.compile(parse(text), overrides=FOUR, precision="bf16", weights=False, **ONE_STAGE), FOUR


def example(name):
    return compiled(name)[0], EXAMPLES[name]()[2]


@pytest.mark.parametrize(
    ("make", "field", "value"),
    [
        (small_product, "core.overlap", 0),
        (small_product, "core.vector_efficiency", 0.05),
        (small_product, "noc.multicast_efficiency", 0.02),
        (lambda: small_product("g (float[256, 512] x) => (y) { y = Transpose(x) }"), "core.transpose_width", "1B"),
        (lambda: example("reductions"), "noc.reduce_efficiency", 0.001),
        (lambda: example("reductions"), "noc.relay_latency", "10us"),
        (lambda: example("gathers"), "dram.random_share", 0.001),
        (lookup, "noc.lookup_skew", 8),
    ],
)
def test_the_clock_and_checked_mode_both_charge_what_is_free_by_default(make, field, value):
    program, overrides = make()
    slower = on(program, load_machine("dojo-d1", overrides | {field: value}))
    before, after = (run_checked(each.code).summary["step_seconds"] for each in (program, slower))
    assert after > 1.02 * before and slower.timing.seconds > 1.02 * program.timing.seconds
    assert slower.timing.seconds == pytest.approx(after, rel=0.3)


@cache
def rdu_program():
    text = """g (int64[8] i, float[8, 64] x) => (y) {
        a = Gather(table, i)  b = Add(a, x)  c = MatMul(b, w)  d = Tanh(c)  y = ReduceSum(d) }"""
    model = parse(text, table=np.zeros((99, 64), np.float32), w=np.zeros((64, 8), np.float32))
    return dojoc.compile(model, mapping="temporal", strategy="greedy", weights=False, **small(pmu__banks=16))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("pcu.efficiency", 0.1),
        ("pcu.overlap", 0),
        ("pcu.sum_cycles", 1000),
        ("pmu.lookup_skew", 16),
        ("noc.efficiency", 0.01),
        ("dram.efficiency", 0.1),
        ("dram.burst", "64KiB"),
    ],
)
def test_both_clocks_of_an_rdu_charge_what_is_free_by_default(field, value):
    code = rdu_program().code
    slower = replace(code, machine=load_machine("sn10", small(pmu__banks=16)["overrides"] | {field: value}))
    before, after = (run_checked(each).summary["step_seconds"] for each in (code, slower))
    seconds = RduProgram(slower, None).timing.seconds
    assert after > before and seconds > rdu_program().timing.seconds
    assert seconds == pytest.approx(after, rel=0.1)


def test_an_rdu_is_cautious_about_each_reconfiguration():
    program = dojoc.compile(parse(MATMUL.replace("Tanh", "Softmax")), target="sn10", mapping="temporal", weights=False)
    summary = program.summary()
    assert summary["plan"]["sections"] > 1
    assert summary["cautious_seconds"] > summary["step_seconds"] + 90e-6 * summary["plan"]["sections"]


def test_setting_a_field_drops_its_cautious_end_and_an_end_never_helps(tmp_path):
    stated = load_machine("dojo-d1", {"dram.latency": "1ns"}).at_cautious_ends()
    assert (stated.dram.latency, stated.dram.efficiency) == (1e-9, 0.8)
    (tmp_path / "mine.toml").write_text('extends = "dojo-d1"\ndram.latency = "1ns"\ncautious.dram.latency = "2ns"')
    assert load_machine(tmp_path / "mine.toml").at_cautious_ends().dram.latency == 2e-9
    assert load_machine("dojo-d1", {"cautious.dram.latency": "1ns"}).at_cautious_ends().dram.latency > 1e-7


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("cautious.core.sram", "1KiB", "cautious.core.sram is no rate"),
        ("cautious.dram.latncy", "1us", "did you mean 'dram.latency'"),
        ("cautious.dram.latency", "fast", "cautious.dram.latency: "),
        ("cautious.matrix.efficiency", 83, "cautious.matrix.efficiency: .* 1, not 83"),
        ("cautious.dram.latency", [1], "cautious"),
        ("cautious", True, "cautious"),
    ],
)
def test_a_bad_cautious_end_is_named(key, value, words):
    with pytest.raises(TargetError, match=words):
        load_machine("dojo-d1", {key: value})


def test_the_summary_shows_it_and_a_saved_program_keeps_it(tmp_path):
    product().save(tmp_path / "a.dojo")
    seconds = product().summary()["cautious_seconds"]
    assert dojort.load(tmp_path / "a.dojo").summary()["cautious_seconds"] == pytest.approx(seconds)
    assert f"{format_seconds(seconds)} at the cautious ends" in "\n".join(summary_lines(product()))


def test_the_report_shows_it():
    seconds = format_seconds(product().summary()["cautious_seconds"])
    assert re.search(rf"{seconds}.{{1,40}}at the cautious ends of what", page(describe(product()), "a"), re.DOTALL)


def test_a_released_program_has_no_cautious_ends_and_says_so():
    program = dojort.load(VERSION_1 / "step.dojo")
    assert program.summary()["cautious_seconds"] == program.summary()["step_seconds"]
    assert "no cautious ends" in "\n".join(summary_lines(program))


def test_fp32_says_that_the_matrix_units_are_idle_and_what_bf16_would_gain():
    wide = dojoc.compile(parse(MATMUL), overrides=FOUR, weights=False, **ONE_STAGE).summary()
    narrow = small_product()[0].summary()
    (note,) = wide["notes"]
    estimate = parse_quantity(re.search(r"--precision bf16 .* at (.*?), or", note)[1], "time")
    assert wide["step_seconds"] > 8 * narrow["step_seconds"]
    assert 0.9 < estimate / narrow["step_seconds"] < 1.6  # Its tiles are cut for the vector units.
    assert narrow["notes"] == []


@pytest.mark.parametrize(
    ("text", "formats"), [(MATMUL, ["float32"]), ("g (float[64] x) => (y) { y = Neg(x) }", ["bfloat16"])]
)
def test_fp32_has_no_note_where_bf16_would_wake_no_unit(text, formats):
    assert dojoc.compile(parse(text), overrides=FOUR | {"matrix.formats": formats}).summary()["notes"] == []
