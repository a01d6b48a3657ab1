from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import dojoc
from dojort.errors import TargetError
from dojort.machine.load import load_machine
from dojort.mesh.timing.step import Timer


def compiled(signature, node, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {node} }}')
    return dojoc.compile(model, target="wormhole", precision="bf16", strategy="greedy", **options)


def product(**options):
    return compiled("(float[512, 512] a, float[512, 512] b) => (float[512, 512] c)", "c = MatMul(a, b)", **options)


def timing_with(program, changes):
    return Timer().step(replace(program.code, machine=load_machine("wormhole", changes)))


def test_a_product_is_right_and_the_peak_is_the_published_one():
    program = product()
    a, b = np.random.default_rng(0).integers(-1, 2, (2, 512, 512)).astype(np.float32)
    np.testing.assert_array_equal(program.run({"a": a, "b": b})["c"], a @ b)
    assert (program.summary()["cores"], program.summary()["peak_flops"]) == (64, 65.536e12)


def test_the_planner_and_the_clock_both_see_the_matrix_units_efficiency():
    summary = product(overrides={"matrix.efficiency": 0.1}).summary()
    least = summary["flops"] / summary["peak_flops"] / 0.1
    assert least < summary["step_seconds"] < 1.5 * least
    assert least < summary["solver"]["predicted_seconds"] < 1.5 * least


def test_rates_and_the_launch_apply_to_a_program():
    program = compiled("(float[4096, 4096] x) => (float[4096, 4096] y)", "y = Neg(x)", weights=False)
    moved, seconds = 2 * 2 * 4096**2, program.timing.seconds
    assert seconds == pytest.approx(moved / (12 * 24e9 * 0.93), rel=0.1)
    for changes in ({"dram.bandwidth": "12GB/s"}, {"dram.devices": 3}, {"dram.efficiency": 0.465}):
        assert timing_with(program, changes).seconds == pytest.approx(2 * seconds, rel=0.1)
    narrow, lossy = (timing_with(program, c).seconds for c in ({"noc.bandwidth": "3.2GB/s"}, {"noc.efficiency": 0.091}))
    assert narrow == pytest.approx(lossy) and narrow > 2 * seconds
    assert seconds - timing_with(program, {"core.launch_cycles": 0}).seconds == pytest.approx(3e-6)


@pytest.mark.parametrize(
    ("target", "key", "value"),
    [
        ("wormhole", "matrix.efficiency", 83),
        ("wormhole", "noc.efficiency", 0),
        ("wormhole", "dram.efficiency", float("nan")),
        ("wormhole", "replay.dram", [[[10, 0]]]),
        ("tpu-v3", "dram.devices", 2),
    ],
)
def test_a_bad_field_is_named(target, key, value):
    with pytest.raises(TargetError, match=key):
        load_machine(target, {key: value})
