"""Machines that run kernels, as GPUs do, and the software from before blockwise attention."""

import numpy as np
import onnx
import pytest

import dojoc
from dojoc.report.mesh.listing import listing
from dojort.checked import run_checked

GPU = {"target": "dgx-a100", "devices": 1}
LAYER = """g (float[64, 256] x, float[256] g, float[256, 256] w) => (y) {
    a = MatMul(x, w)  b = LayerNormalization(a, g)  y = MatMul(b, w) }"""
ATTENTION = """g (float[512, 16] q, float[16, 512] k, float[512, 16] v) => (y) {
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def test_each_matmul_is_a_kernel_and_so_is_the_norm_between_them():
    programs = [
        dojoc.compile(parse(LAYER), **GPU, overrides={"core.kernel_cycles": cycles}) for cycles in (14_100, 28_200)
    ]
    assert programs[1].timing.seconds - programs[0].timing.seconds == pytest.approx(3 * 10e-6)
    assert run_checked(programs[0].code).summary["step_seconds"] == pytest.approx(programs[0].timing.seconds, rel=0.02)
    assert sum(line.strip() == "launch" for line in listing(programs[0].code, 0, 0)) == 3


def test_materialized_attention_stores_its_scores_and_gives_the_same_values():
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal((16, 512) if name == "k" else (512, 16), np.float32) for name in "qkv"}
    options = GPU | {"overrides": {"core.sram": "256KiB"}}
    kept, stored = (dojoc.compile(parse(ATTENTION), attention=way, **options) for way in ("blockwise", "materialized"))
    assert stored.summary()["dram_bytes"] > 2 * 4 * 512 * 512 > kept.summary()["dram_bytes"]
    np.testing.assert_allclose(stored.run(feeds)["y"], kept.run(feeds)["y"], atol=1e-4)
