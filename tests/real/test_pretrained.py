"""Unedited files with their real weights, against onnxruntime."""

import numpy as np
import pytest

import dojoc
import dojort
from benchmarks import real_models
from tests.slow import slow

MACHINES = real_models.MACHINES | {target: {"target": target} for target in ("sn10", "sn40l")}
CASES = [("minilm", machine) for machine in (*real_models.MACHINES, "sn10")]
CASES += [("resnet50", "die"), slow("resnet50", "128KiB"), slow("resnet50", "sn40l")]


@pytest.mark.parametrize(("name", "machine"), CASES)
def test_matches_onnxruntime(name, machine, tmp_path):
    path, feeds = real_models.onnx_file(name), real_models.inputs(name)
    dojoc.compile(path, dims=real_models.dims(name), **MACHINES[machine]).save(tmp_path / "model.dojo")
    program = dojort.load(tmp_path / "model.dojo")
    expected = real_models.onnxruntime_session(path).run(None, feeds)
    for got, want in zip(program.run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max(), strict=True)
    summary = program.summary()
    assert summary["flops"] == pytest.approx({"minilm": 2.87e9, "resnet50": 8.18e9}[name], rel=0.005)
    assert summary["step_seconds"] >= summary["flops"] / summary["peak_flops"]
    assert summary["sram_peak_bytes"] <= summary["sram_bytes"]
    (tmp_path / "model.dojo").unlink()
