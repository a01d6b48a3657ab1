"""Receivers say early that a buffer is free, so that a transfer between dies pays its route once and not twice."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import dojoc
import dojort
from dojort.checked import run_checked
from dojort.errors import ProgramError
from dojort.mesh.instructions import Compute, Ready, Repeat, walk
from dojort.mesh.program import MeshProgram
from tests.dojort.programs import ONE_STAGE, small
from tests.frontend.onnx.models import parse

LAYERS, WIDTH = 14, 48


@cache
def compiled():
    """Layers of one row, each of which needs the whole of the last one's from four dies."""
    rng = np.random.default_rng(0)
    weights = {f"w{at}": rng.standard_normal((WIDTH, WIDTH), np.float32) / 4 for at in range(LAYERS)}
    nodes = " ".join(f"m{at} = MatMul(x{at}, w{at})  x{at + 1} = Tanh(m{at})" for at in range(LAYERS))
    model = parse(f"g (float[1, {WIDTH}] x0) => (float[1, {WIDTH}] x{LAYERS}) {{ {nodes} }}", **weights)
    machine = small(1, 1, core__sram=2**16, core__vector_lanes=1, dram__latency=0) | {"tile.columns": 2, "tile.rows": 2}
    feeds = {"x0": (expected := rng.standard_normal((1, WIDTH), np.float32))}
    for weight in weights.values():
        expected = np.tanh(expected @ weight)
    return dojoc.compile(model, overrides=machine, strategy="tensor", **ONE_STAGE), feeds, expected


def with_each_signal(edit):
    def block(old):
        parts = (
            edit(e) if isinstance(e, Ready) else [replace(e, body=block(e.body)) if isinstance(e, Repeat) else e]
            for e in old
        )
        return tuple(each for part in parts for each in part)

    code = compiled()[0].code
    return replace(code, stages=(replace(code.stages[0], sections=tuple(map(block, code.stages[0].sections))),))


def test_they_save_time_on_both_clocks_and_change_no_value(tmp_path):
    program, feeds, expected = compiled()
    repeats = [each for each in program.code.stages[0].statements if isinstance(each, Repeat)]
    assert any(isinstance(each, Ready) for each in walk(repeats))
    checked = run_checked(program.code, program._array, [feeds])
    program.save(tmp_path / "p.dojo")
    for outputs in (checked.outputs[0], dojort.load(tmp_path / "p.dojo").run(feeds)):
        np.testing.assert_allclose(outputs[f"x{LAYERS}"], expected, atol=1e-4)
    late = with_each_signal(lambda _: [])
    seconds, late_seconds = program.timing.seconds, MeshProgram(late, None).timing.seconds
    assert seconds < 0.9 * late_seconds
    assert checked.summary["step_seconds"] == pytest.approx(seconds, rel=0.1)
    assert run_checked(late).summary["step_seconds"] == pytest.approx(late_seconds, rel=0.1)


def test_one_for_a_buffer_in_use_is_refused():
    computes = [each for each in walk(compiled()[0].code.stages[0].statements) if isinstance(each, Compute)]
    code = with_each_signal(lambda each: [replace(each, buffer=computes[1].result.buffer)])
    for attempt in (run_checked, lambda code: MeshProgram(code, None).summary()):
        with pytest.raises(ProgramError):
            attempt(code)
