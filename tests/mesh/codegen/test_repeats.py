from dataclasses import replace

import numpy as np
import pytest

import dojort
from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.options import Options
from dojoc.report.mesh.listing import listing
from dojort.dtypes import DType
from dojort.mesh.instructions import Repeat, walk
from dojort.mesh.program import MeshProgram
from tests.machines import small


def stack(layers, **options):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.input("x", (12, 16), DType.F32)
    weights = rng.standard_normal((layers, 16, 16), np.float32) / 4
    for number, weight in enumerate(weights):
        with builder.layer(f"layers.{number}"):
            x = ops.apply("tanh", ops.matmul(x, builder.weight(f"w{number}", (16, 16), DType.F32, weight.copy, True)))
    settings = {"overrides": small(core__sram="4KiB"), "replicas": 1, "stages": 1, "microbatches": 1} | options
    return compile_graph(builder.finish({"y": x}), Options(**settings)), weights


def listed(program):
    return len(list(walk(program.code.stages[0].statements)))


@pytest.mark.parametrize("options", [{}, {"train": "sgd", "loss": "mse"}])
def test_ten_times_the_layers_take_hardly_more_instructions(options):
    shallow, deep = (stack(layers, **options)[0] for layers in (30, 300))
    assert listed(deep) < 2 * listed(shallow)
    assert 8 < deep.timing.seconds / shallow.timing.seconds < 14


def test_a_stored_loop_gives_every_layers_values_time_and_name(tmp_path):
    program, weights = stack(40)
    program.save(tmp_path / "stack.dojo")
    loaded = dojort.load(tmp_path / "stack.dojo")
    (stage,) = loaded.code.stages
    assert any(isinstance(each, Repeat) for each in stage.statements)
    expected = x = np.random.default_rng(1).standard_normal((12, 16), np.float32)
    for weight in weights:
        expected = np.tanh(expected @ weight)
    np.testing.assert_allclose(loaded.run({"x": x})["y"], expected, atol=1e-4)
    flat = MeshProgram(replace(loaded.code, stages=(replace(stage, sections=stage.unrolled),)), None)
    assert loaded.timing.spent == pytest.approx({key: each for key, each in flat.timing.spent.items() if each})
    assert {stage.layers[origin][0] for origin, _ in loaded.timing.spent} == {f"layers.{n}" for n in range(40)}
    assert any(line.lstrip().startswith("repeat") for line in listing(loaded.code, 0, 0))


def test_instructions_take_memory_and_a_repeat_saves_it():
    def peaks(layers, size):
        machine = small(core__sram="4KiB", core__instruction_bytes=size, core__code_share=0.25)
        summary = stack(layers, overrides=machine)[0].summary()
        return np.array([summary["sram_peak_bytes"], summary["dram_peak_bytes"]])

    shallow, deep = ((peaks(layers, 1000) - peaks(layers, 0)) for layers in (10, 100))
    assert shallow[0] > 0 and 10_000 < deep[1] < 2 * shallow[1]
