from dataclasses import replace

import pytest

import dojoc
import dojort
from dojort.machine.load import doubled
from dojort.mesh.program import MeshProgram
from dojort.mesh.timing import costs
from dojort.mesh.timing.doubling import DOUBLED_FIELDS
from tests.dojort.programs import EXAMPLES, compiled
from tests.frontend.onnx.models import parse
from tests.paths import VERSION_1

PIPELINE = VERSION_1 / "step.dojo"
MATMUL = "g (float[512, 512] x, float[512, 512] w) => (float[512, 512] y) { y = MatMul(x, w) }"
NEGATION = "g (float[67108864] x) => (float[67108864] y) { y = Neg(x) }"
PROGRAMS = {name: lambda name=name: compiled(name)[0] for name in EXAMPLES} | {
    "pipeline": lambda: dojort.load(PIPELINE),
    "torus": lambda: dojoc.compile(parse(MATMUL), target="tpu-v2", slice=(16, 1), precision="bf16"),
    "dies": lambda: dojoc.compile(parse(MATMUL), target="dojo-tile", slice=(2, 1), precision="bf16"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_rescaling_agrees_with_timing_the_doubled_machine_afresh(name):
    program = PROGRAMS[name]()
    found = program.summary()["seconds_if_doubled"]
    assert list(found) == ["compute", "links", "dram"]
    for resource, seconds in found.items():
        afresh = MeshProgram(
            replace(program.code, machine=doubled(program.code.machine, DOUBLED_FIELDS[resource])), None
        ).timing
        assert seconds == pytest.approx(afresh.seconds, rel=1e-3)
    assert program.timing.seconds / 2 <= min(found.values()) < program.timing.seconds


@pytest.mark.parametrize(
    ("text", "overrides", "resource"),
    [
        (MATMUL, {"core.vector_lanes": 1, "core.clock": 1e8}, "compute"),
        (NEGATION, {"noc.bandwidth": 1e9}, "links"),
        (NEGATION, {"dram.bandwidth": 1e10}, "dram"),
    ],
)
def test_only_the_scarce_resource_helps(text, overrides, resource):
    summary = dojoc.compile(parse(text), overrides=overrides).summary()
    gains = {name: summary["step_seconds"] / seconds for name, seconds in summary["seconds_if_doubled"].items()}
    assert gains.pop(resource) == pytest.approx(2, abs=0.1)
    assert list(gains.values()) == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize("field", ["core.kernel_cycles", "core.launch_cycles"])
def test_more_compute_does_not_shorten_launches(field):
    text = "g (float[8] x) => (float[8] y) { y = Neg(x) }"
    summary = dojoc.compile(parse(text), target="dgx-h100", devices=1, overrides={field: 10**6}).summary()
    assert summary["seconds_if_doubled"]["compute"] == pytest.approx(summary["step_seconds"], rel=0.01)


def test_no_traffic_is_counted_again(monkeypatch):
    program = dojort.load(PIPELINE)
    seconds = program.timing.seconds
    monkeypatch.delattr(costs, "load_of")
    assert min(program.summary()["seconds_if_doubled"].values()) < seconds
